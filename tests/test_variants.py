"""docs/variants.md: each diff is applied from the page's text, and checked against its formula in plain transformers.

A run has two updates of several steps, and its last step is checked. By then the student, the old policy and the
student before training all differ, so a diff that confuses them fails.
"""

import importlib.util
import re
import shutil
import sys
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from pages import follow
from support import (
    ROOT,
    SMALL,
    VOCABULARY,
    lines,
    make_tokenizer,
    plain_model,
    recorded_gradients,
    relative_error,
)
from torch import Tensor

from common.episodes import flatten, turns_of
from common.packing import split_minibatches
from common.policy import Student
from common.rollouts import Player

SECTIONS = dict(re.findall(r"^### (.*?)\n(.*?)(?=^##|\Z)", (ROOT / "docs/variants.md").read_text(), re.M | re.S))
SETTINGS = SMALL | {"tasks_per_update": 3, "minibatch_turns": 12, "micro_batch_tokens": 300}
TEMPERATURE = SETTINGS["temperature"]


@dataclass
class Step:
    """A run's last optimiser step. p, q and old are (tokens, vocabulary) probabilities, and only p has a gradient."""

    episodes: list
    model: torch.nn.Module
    gradient: Tensor
    p: Tensor
    q: Tensor
    old: Tensor

    def sampled(self, probabilities):
        tokens = [token for turn in turns_of(self.episodes) for token in turn.reply]
        return probabilities[range(len(tokens)), tokens]

    @property
    def r(self):
        return self.sampled(self.p / self.old)

    @property
    def g(self):
        return self.sampled(self.q / self.old).log()

    def check(self, loss):
        loss.mean().backward()
        expected = torch.cat([weight.grad.flatten() for weight in self.model.parameters()])
        assert relative_error(self.gradient, expected) < 1e-4


def distributions(model, episodes, prompt_of=lambda episode, turn: turn.prompt):
    logits = []
    for episode in episodes:
        for turn in episode.turns:
            prompt = prompt_of(episode, turn)
            logits.append(model(torch.tensor([prompt + turn.reply])).logits[0, len(prompt) - 1 : -1, :VOCABULARY])
    return (torch.cat(logits).double() / TEMPERATURE).softmax(1)


def kl(p, q):
    return (p * (p / q).log()).sum(1)


def is_mixed(conditions):
    return conditions.any() and not conditions.all()


def ppo_loss(r, advantage):
    is_clipped = ((r > 1.2) & (advantage > 0)) | ((r < 0.8) & (advantage < 0))
    assert is_mixed(is_clipped)
    return -torch.where(is_clipped, r.detach(), r) * advantage  # the value differs, but only the gradient is compared


class Fork:
    """Trains an edited copy of a baseline, and keeps the episodes and the weights that it had on the way."""

    def __init__(self, student, teacher, folder, monkeypatch):
        self.student = student
        self.teacher = teacher
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.rollouts = []  # the groups of each call to `play` or `demonstrate`
        self.weights = []  # before each step
        play = Player.play
        demonstrate = Player.demonstrate
        step = Student.step

        def record_play(*arguments, **options):
            self.rollouts.append(play(*arguments, **options))
            return self.rollouts[-1]

        def record_demonstrations(*arguments):
            self.rollouts.append([demonstrate(*arguments)])
            return self.rollouts[-1][0]

        def record_step(model):
            self.weights.append({name: weight.detach().clone() for name, weight in model.parameters.items()})
            step(model)

        monkeypatch.setattr(Player, "play", record_play)
        monkeypatch.setattr(Player, "demonstrate", record_demonstrations)
        monkeypatch.setattr(Student, "step", record_step)
        monkeypatch.setattr("common.run._logs.Logs.draw", lambda *_, **__: None)  # charts would take most of the time

    def train(self, title, baseline="opd", **changes):
        (self.folder / "mine").mkdir()
        file = shutil.copy(ROOT / "baselines" / f"{baseline}.py", self.folder / "mine" / "variant.py")
        page = self.folder / "variants.md"
        page.write_text(SECTIONS[title].replace("\n@@\n", "\n```\n```diff\n"))
        follow(page, self.folder)
        spec = importlib.util.spec_from_file_location("variant", file)
        module = importlib.util.module_from_spec(spec)
        self.monkeypatch.setitem(sys.modules, "variant", module)
        spec.loader.exec_module(module)

        self.baseline = baseline
        if baseline == "opd":
            changes["teacher"] = self.teacher
        with recorded_gradients() as self.gradients:
            module.train(module.Config(**SETTINGS | changes, student=self.student, out=str(self.folder / "run")))
        self.metrics = lines(self.folder / "run" / "metrics.jsonl")

    def model_before(self, step):
        model = plain_model(self.student)
        model.load_state_dict(self.weights[step])
        return model

    def old_policy(self):
        return self.model_before(-self.metrics[-1]["optimizer_steps"])

    def last_step(self, trained_on=None):
        episodes = split_minibatches(trained_on or flatten(self.rollouts[-1]), SETTINGS["minibatch_turns"])[-1]
        with torch.no_grad():
            old = distributions(self.old_policy(), episodes)
            if self.baseline == "opd":
                q = distributions(plain_model(self.teacher), episodes)
            else:
                q = distributions(plain_model(self.student), episodes, with_skills)
        model = self.model_before(-1)
        return Step(episodes, model, self.gradients[-1], distributions(model, episodes), q, old)


def with_skills(episode, turn):
    """The prompt, with the skills of tests/parity.py at the start of its first message."""
    tokenizer = make_tokenizer()
    header = tokenizer.encode("<|im_start|>user\n")
    assert turn.prompt[: len(header)] == header
    return header + tokenizer.encode(f"SECRET for {episode.task}\n\n") + turn.prompt[len(header) :]


@pytest.fixture
def fork(student, teacher, tmp_path, monkeypatch):
    return Fork(student, teacher, tmp_path, monkeypatch)


@pytest.mark.parametrize("on_policy", [0, 1])
def test_gkds_mixing_takes_the_students_or_the_experts_episodes(fork, on_policy):
    fork.train("GKD's mixing", on_policy=on_policy, kl="jsd")
    is_experts = {turn.text == "win" for groups in fork.rollouts for turn in turns_of(flatten(groups))}
    assert is_experts == {not on_policy}
    step = fork.last_step()
    m = (step.p + step.q) / 2
    step.check((kl(step.q, m) + kl(step.p, m)) / 2)


def test_gkds_mixing_draws_anew_for_each_update(fork):
    fork.train("GKD's mixing", kl="jsd", updates=6, tasks_per_update=1, group_size=2)
    assert {groups[0][0].last_reply == "win" for groups in fork.rollouts} == {True, False}


def test_distillms_skew_reverse_kl(fork):
    fork.train("DistiLLM")
    step = fork.last_step()
    step.check(kl(step.p, 0.1 * step.p + 0.9 * step.q))


def test_distillms_skew_forward_kl(fork):
    fork.train("DistiLLM", kl="skew_forward")
    step = fork.last_step()
    step.check(kl(step.q, 0.1 * step.q + 0.9 * step.p))


def test_top_k_reverse_kl(fork):
    fork.train("Top-k reverse KL")
    step = fork.last_step()
    likeliest = step.q.argsort(1, descending=True)[:, :32]
    p = step.p.gather(1, likeliest)
    q = step.q.gather(1, likeliest)
    step.check(kl(p / p.sum(1, keepdim=True), q / q.sum(1, keepdim=True)))


def test_minillm(fork):
    fork.train("MiniLLM", gamma=0.7)
    step = fork.last_step()
    advantages = []
    for end in accumulate(len(turn.reply) for turn in turns_of(step.episodes)):
        for token in range(len(advantages), end):
            ahead = step.g[token:end].tolist()
            advantages.append(sum(0.7**i * g for i, g in enumerate(ahead)) / sum(0.7**i for i in range(len(ahead))))
    step.check(kl(step.p, step.q) - step.r * torch.tensor(advantages))


def test_exopd(fork):
    fork.train("ExOPD")
    step = fork.last_step()
    start = distributions(plain_model(fork.student), step.episodes).detach()
    target = step.q**1.25 / start**0.25
    step.check(-step.r * step.sampled(target / step.old).log())


def test_eopd(fork):
    fork.train("EOPD", entropy_threshold=3.7)  # about the median of a random teacher
    step = fork.last_step()
    is_uncertain = -(step.q * step.q.log()).sum(1) > 3.7
    assert is_mixed(is_uncertain)
    likeliest = step.q.argsort(1, descending=True)[:, :16]
    q = step.q.gather(1, likeliest)
    forward = kl(q / q.sum(1, keepdim=True), step.p.gather(1, likeliest))
    step.check(ppo_loss(step.r, step.g) + is_uncertain * forward)


def test_tcod_lengthens_training_episodes_and_evaluates_whole_ones(fork):
    changes = {"env_args": {"winnable": False}, "updates": 6, "tasks_per_update": 1, "group_size": 1, "eval_tasks": 1}
    fork.train("TCOD", updates_per_turn=2, eval_every=2, **changes)
    by_split = {"train": [], "test": []}
    for ((episode,),) in fork.rollouts:
        by_split[episode.task.split()[0]].append(episode)
    assert [len(episode.turns) for episode in by_split["train"]] == [1, 2, 2, 3, 3, 3]  # the environment's limit is 3
    assert [len(episode.turns) for episode in by_split["test"]] == [3, 3, 3, 3]
    step = fork.last_step(by_split["train"][-1:])
    step.check(kl(step.p, step.q))


def test_sdpos_importance_ratio(fork):
    fork.train("SDPO's importance ratio", baseline="opsd", ratio_cap=1.1)
    step = fork.last_step()
    assert is_mixed(step.r > 1.1)
    step.check(step.r.detach().clamp(max=1.1) * kl(step.p, step.q))


def test_rlsd(fork):
    fork.train("RLSD", baseline="opsd", teacher_weight=0.7)
    step = fork.last_step()
    of_episode = {}
    for group in fork.rollouts[-1]:
        rewards = torch.tensor([float(episode.success) for episode in group])
        of_episode |= zip(group, (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6), strict=True)
    advantage = torch.tensor([of_episode[e] for e in step.episodes for turn in e.turns for _ in turn.reply])
    assert is_mixed(advantage > 0)
    weight = torch.where(advantage > 0, step.sampled(step.q / step.old), step.sampled(step.old / step.q))
    step.check(ppo_loss(step.r, advantage * (0.3 + 0.7 * weight.clamp(0.8, 1.2))))
