"""baselines/gated.py, against its equations in plain transformers, where d is a true Jacobian-vector product."""

import signal

import pytest
import torch
from forks import Job
from pytest import approx
from support import VOCABULARY, lines, naive_logprobs, plain_model, random_episodes, recorded_gradients, relative_error
from torch.func import functional_call, jvp

import gats
from baselines import gated
from common.episodes import flatten, turns_of
from common.packing import split_minibatches
from common.policy import Student
from common.rollouts import Player
from common.run import configure, parse
from envs import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:`torch.jit.script`")
KILLED_IN_UPDATE_3 = """
import os, signal
from common.run import Run

log = Run.log
Run.log = lambda run, *given, **named: (
    os.kill(os.getpid(), signal.SIGKILL) if run.saved_update() == 2 else log(run, *given, **named)
)
"""


def true_slopes(model, turn, direction, temperature=1.0):
    def logprobs(weights):
        logits = functional_call(model, weights, torch.tensor([turn.prompt + turn.reply])).logits
        logits = logits[0, len(turn.prompt) - 1 : -1, :VOCABULARY] / temperature
        return logits.log_softmax(1)[range(len(turn.reply)), turn.reply]

    model.set_attn_implementation("eager")  # the fused kernels have no forward mode
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return jvp(logprobs, (weights,), ({name: direction[name] for name in weights},))[1]


def gradient_of(objective, model):
    weights = dict(model.named_parameters())
    return dict(zip(weights, torch.autograd.grad(objective, list(weights.values())), strict=True))


def test_every_step_has_the_gradient_of_the_headers_equations(settings, monkeypatch):
    """Update 1 has no m, and update 3 has no reward, so both follow the teacher on every token."""
    rollouts, weights_at_steps = [], []
    play, step = Player.play, Student.step

    def record_rollouts(*arguments):
        rollouts.append(play(*arguments))
        if len(rollouts) == 3:
            for episode in flatten(rollouts[-1]):
                episode.reward = 0.0
        return rollouts[-1]

    def record_weights(student):
        weights_at_steps.append({name: weight.detach().clone() for name, weight in student.parameters.items()})
        step(student)

    monkeypatch.setattr(Player, "play", record_rollouts)
    monkeypatch.setattr(Student, "step", record_weights)
    changes = {"updates": 4, "lr": 1e-4, "minibatch_turns": 8, "max_turns": 2, "micro_batch_tokens": 200}
    cfg = gated.Config(**settings | changes, gradient_decay=0.5)
    with recorded_gradients() as steps:
        result = gated.train(cfg)
    metrics = lines(result["folder"] / "metrics.jsonl")

    student, teacher = plain_model(cfg.student), plain_model(cfg.teacher)
    m = {name: torch.zeros_like(weight) for name, weight in student.named_parameters()}
    v = dict(m)
    successes = []
    for groups, line in zip(rollouts, metrics, strict=True):
        student.load_state_dict(weights_at_steps[0])
        episodes = flatten(groups)
        advantage = {}
        for group in groups:
            rewards = torch.tensor([episode.reward for episode in group])
            advantage |= zip(group, (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6), strict=True)

        def logprobs(model, episode):
            return torch.cat([naive_logprobs(model, turn, cfg.temperature) for turn in episode.turns])

        old = {episode: logprobs(student, episode) for episode in episodes}
        g = {episode: (logprobs(teacher, episode) - old[episode]).detach() for episode in episodes}
        kept = dict(g)
        if any(advantage.values()):
            r = gradient_of(torch.stack([advantage[e] * old[e].mean() for e in episodes]).mean(), student)
            v = {name: 0.999 * v[name] + 0.001 * r[name] ** 2 for name in v}
            directions = [{name: x[name] / (v[name].sqrt() + 1e-8) for name in v} for x in (m, r)]
            for e in episodes:
                d_m, d_r = (
                    torch.cat([true_slopes(student, t, u, cfg.temperature) for t in e.turns]) for u in directions
                )
                kept[e] = g[e].masked_fill((g[e] * d_m < 0) & (g[e] * d_r < 0), 0)
            m = {name: 0.5 * m[name] + 0.5 * r[name] for name in m}
        all_g, all_kept = torch.cat(list(g.values())), torch.cat(list(kept.values()))
        assert line["kept_share"] == approx(float(all_kept.abs().sum() / all_g.abs().sum()), rel=1e-4)
        assert line["teacher_kl"] == approx(float(-all_g.mean()), rel=1e-4)

        teacher_weight = 1 - sum(successes) / max(len(successes), 1)  # M_T is 1
        minibatches = split_minibatches(episodes, cfg.minibatch_turns)
        for minibatch in minibatches:
            student.load_state_dict(weights_at_steps.pop(0))
            loss = 0
            for e in minibatch:
                rho = (logprobs(student, e) - old[e].detach()).exp()
                grpo = torch.minimum(rho * advantage[e], rho.clamp(0.8, 1.2) * advantage[e])
                loss -= (grpo + teacher_weight * rho * kept[e]).mean() * len(minibatches) / len(episodes)
            expected = torch.cat([part.flatten() for part in gradient_of(loss, student).values()])
            assert relative_error(steps.pop(0), expected) < 1e-4
        successes.append(sum(episode.success for episode in episodes) / len(episodes))
    assert not steps and max(line["optimizer_steps"] for line in metrics) > 1
    assert [line["kept_share"] < 1 for line in metrics] == [False, True, False, True]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.1)])
@pytest.mark.parametrize("scale", [1e-2, 1e2])
def test_slopes_are_near_the_true_ones_and_leave_the_weights_as_they_were(
    student, precision, tolerance, lora_rank, scale
):
    """Whatever the direction's `scale`. In bf16, a move that suits fp32 would give mostly rounding noise."""
    learner = Student(gated.Config(student=student, precision=precision, lora_rank=lora_rank))
    episodes = random_episodes(0, count=12)
    advantages = {turn: (-1.0) ** number for number, turn in enumerate(turns_of(episodes))}
    r = gated.reward_gradient(learner, episodes, advantages)
    v = {name: (r[name] / scale) ** 2 for name in r}
    before = {name: weight.detach().clone() for name, weight in learner.parameters.items()}
    d = gated.slopes(learner, episodes, r, v, gated.PROBE_NATS[precision])
    assert all(torch.equal(weight, before[name]) and weight.grad is None for name, weight in learner.parameters.items())

    model = plain_model(student)
    u = {name: r[name] / (v[name].sqrt() + 1e-8) for name in r}
    direction = {name: u.get(name, torch.zeros_like(weight)) for name, weight in model.named_parameters()}
    for name in (name for name in u if ".lora_B." in name):  # the weight is W + 2 B A, and B is still 0
        direction[name.replace("lora_B.default.", "")] = 2 * u[name] @ before[name.replace("lora_B", "lora_A")]
    ours = torch.cat(list(d.values()))
    true = torch.cat([true_slopes(model, turn, direction) for turn in d])
    assert relative_error(ours / ours.norm(), true / true.norm()) < tolerance


def test_the_rewards_gradient_does_not_depend_on_the_minibatches(student):
    episodes = random_episodes(0)
    advantages = dict.fromkeys(turns_of(episodes), 1.0)
    learners = [Student(gated.Config(student=student, minibatch_turns=turns)) for turns in (3, 100)]
    split, whole = (gated.reward_gradient(learner, episodes, advantages) for learner in learners)
    assert relative_error(split["lm_head.weight"], whole["lm_head.weight"]) < 1e-5


def test_a_gradient_that_overflows_does_not_reach_the_running_one(student):
    episodes = random_episodes(0)
    r = gated.reward_gradient(Student(gated.Config(student=student)), episodes, dict.fromkeys(turns_of(episodes), 1e39))
    assert all(part.isfinite().all() for part in r.values())


@pytest.mark.parametrize(
    "changes",
    [{"env_args": {"winnable": False}}, {"schedule": "step", "schedule_updates": 1}],
    ids=["without a reward", "withdrawn after the first update"],
)
def test_where_nothing_is_gated_it_is_gats(settings, tmp_path, changes):
    gradients = []
    for method in (gated, gats):
        with recorded_gradients() as steps:
            result = method.train(method.Config(**settings | changes | {"out": str(tmp_path / method.__name__)}))
        gradients.append(torch.stack(steps))
        assert result["withdrawn_at"] == (2 if "schedule" in changes else None)
    assert relative_error(*gradients) < 1e-3


def test_the_control_keeps_a_seeded_half_of_the_tokens(settings):
    episodes = random_episodes(0, count=200)
    first, again, other = (torch.cat(list(gated.random_gate(episodes, seed).values())) for seed in "aab")
    assert torch.equal(first, again)
    assert [first.float().mean(), (first == other).float().mean()] == approx([0.5, 0.5], abs=0.05)
    result = gated.train(gated.Config(**settings | {"updates": 1}, gate="random"))
    assert 0.3 < lines(result["folder"] / "metrics.jsonl")[0]["kept_share"] < 0.7


@pytest.mark.parametrize("flags", ["--gradient_decay 1", "--gradient_decay 0.5 --gate random", "--schedule sod"])
def test_bad_flags_are_refused_by_name(flags):
    with pytest.raises(UsageError, match=flags.split()[0].lstrip("-")):
        parse(gated.Config, gated.LAPTOP, flags.split())


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(settings, tmp_path):
    settings |= {"updates": 4, "save_every": 2}
    gated.train(gated.Config(**settings | {"out": str(tmp_path / "straight")}))
    Job("baselines.gated", settings, before=KILLED_IN_UPDATE_3).wait(-signal.SIGKILL)
    gated.train(gated.Config(**settings))
    assert lines(tmp_path / "run" / "metrics.jsonl")[2]["kept_share"] < 1
    assert len({(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("straight", "run")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "tolerance"), [({}, 1e-3), ({"precision": "bf16", "lora_rank": 2}, 0.15)], ids=["fp32", "bf16 and LoRA"]
)
def test_two_ranks_that_stop_and_resume_train_as_one(settings, tmp_path, changes, tolerance):
    settings |= {"updates": 3, "lr": 1e-6, **changes}
    gated.train(gated.Config(**settings | {"out": str(tmp_path / "one")}))
    for updates in (2, 3):
        Job("baselines.gated", settings | {"updates": updates}, ranks=2).wait()
    one, two = (lines(tmp_path / name / "metrics.jsonl") for name in ("one", "run"))
    for name in ("kept_share", "gradient_norm", "loss"):
        assert [line[name] for line in two] == approx([line[name] for line in one], rel=tolerance)
    assert one[-1]["kept_share"] < 0.9


@pytest.mark.slow
def test_it_learns_chores(tmp_path):
    teacher = {"teacher": "tiny-expert", "teacher_score": 1.0}
    result = gated.train(configure(gated, **teacher, updates=40, eval_every=0, out=str(tmp_path)))
    assert result["before"]["test"] < 0.1 and result["final"]["test"] > 0.6
