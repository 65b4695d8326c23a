"""lab/two_hints.py against worked values, and against its equations in plain transformers."""

from dataclasses import replace

import pytest
import torch
from pytest import approx
from support import (
    CHATML,
    RESCUES,
    VOCABULARY,
    launch,
    lines,
    make_model,
    make_speller,
    make_tokenizer,
    plain_model,
    recorded_gradients,
    relative_error,
)
from support import flags as as_flags

from baselines import grpo
from common.episodes import Episode, Turn
from common.rollouts import Player
from common.run import configure
from envs import UsageError
from lab import two_hints
from lab.two_hints import Config


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    given = RESCUES | {"student": make_speller(tmp_path_factory.mktemp("speller")), "group_size": 8, "lr": 1e-3}
    return {name: value for name, value in given.items() if name != "skill_check_tasks"}


def test_worked_values():
    def episode(turns, success):
        return Episode("", turns=[Turn([1], [1], []) for _ in range(turns)], success=success)

    # The returns are 1/2, 1/4 and 0.
    advantages = two_hints.group_advantages([[episode(1, True), episode(2, True), episode(1, False)]], 0.5)
    assert list(advantages.values()) == approx([1.5**0.5, 0, 0, -(1.5**0.5)], abs=1e-4)
    assert [two_hints.skill_weight(Config(), update) for update in range(1, 7)] == [2, 1.5, 1, 0.5, 0, 0]
    p, q = torch.tensor([[0.5, 0.5, 0.0]]).log(), torch.tensor([[0.2, 0.4, 0.4]]).log()
    assert two_hints.total_variation(p, q).item() == approx(0.4)
    with pytest.raises(UsageError, match="--discount"):
        Config(discount=0)


def test_a_later_update_has_the_gradient_of_the_headers_equations(settings, tmp_path, monkeypatch):
    two_hints.train(Config(**settings | {"updates": 1, "out": str(tmp_path / "first")}))
    played, play = [], Player.play
    monkeypatch.setattr(Player, "play", lambda *given: played.append((given[0], play(*given))) or played[-1][1])
    with recorded_gradients() as steps:
        two_hints.train(Config(**settings | {"micro_batch_tokens": 300, "out": str(tmp_path / "second")}))
    (_, _), (player, groups) = played
    student, teacher, losses = plain_model(tmp_path / "first" / "model"), plain_model(settings["student"]), []

    def distributions(model, episode, hint="", role="user"):
        player.hint_role = role
        turns = player.retell(episode, hint).turns
        logits = [model(torch.tensor([t.prompt + t.reply])).logits[0, len(t.prompt) - 1 : -1] for t in turns]
        return (torch.cat(logits)[:, :VOCABULARY] / settings["temperature"]).softmax(1)

    assert {any(episode.success for episode in group) for group in groups} == {True, False}
    for group in groups:
        returns = torch.tensor([episode.success * 0.95 ** len(episode.turns) for episode in group], dtype=float)
        advantages = (returns - returns.mean()) / (returns.std(correction=0) + 1e-6)
        actions = [player.pool.env.parse(turn.text) for turn in group[returns.argmax()].turns]
        attempt = "An earlier attempt at this task:" + "".join(f"\nAction: {action}" for action in actions)
        for episode, advantage in zip(group, advantages, strict=True):
            pi, sampled = distributions(student, episode), [token for turn in episode.turns for token in turn.reply]
            loss = -advantage * pi[range(len(sampled)), sampled].log()
            if not episode.success:
                p = distributions(teacher, episode, player.pool.env.skills(episode.task)).detach()
                change = (p - distributions(teacher, episode).detach()).abs().sum(1) / 2
                loss = loss + 1.5 * change * (p * (p / pi).log()).sum(1)
            if not episode.success and returns.any():
                p = distributions(teacher, episode, attempt, "system").detach()
                loss = loss + 0.5 * (p * (p / pi).log()).sum(1)
            losses.append(loss.mean())
    torch.stack(losses).mean().backward()
    assert relative_error(steps[1], torch.cat([weight.grad.flatten() for weight in student.parameters()])) < 1e-4


def test_without_hints_or_a_discount_it_is_grpo(settings, tmp_path):
    with recorded_gradients() as ours:
        two_hints.train(Config(**settings, discount=1, skill_updates=0, success_weight=0, out=str(tmp_path / "a")))
    with recorded_gradients() as theirs:
        grpo.train(grpo.Config(**settings, out=str(tmp_path / "b")))
    assert relative_error(torch.stack(ours), torch.stack(theirs)) < 1e-4


def test_a_template_without_a_system_message_is_refused_before_training(settings, tmp_path):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    student = make_model(tmp_path / "model", tokenizer=make_tokenizer(refusing))
    cfg = Config(**settings | {"student": student, "updates": 1, "tasks_per_update": 1, "out": str(tmp_path / "run")})
    with pytest.raises(UsageError, match="--hint_role user"):
        two_hints.train(cfg)
    assert two_hints.train(replace(cfg, hint_role="user"))["updates"] == 1


@pytest.mark.slow
def test_two_ranks_train_as_one(settings, tmp_path):
    for ranks in (0, 2):
        launch(["-m", "lab.two_hints", *as_flags(**settings, out=tmp_path / str(ranks))], ranks)
    one, two = ([line["gradient_norm"] for line in lines(tmp_path / name / "metrics.jsonl")] for name in "02")
    assert one == approx(two, rel=1e-3) and min(one) > 0


@pytest.mark.slow
def test_it_learns_chores(tmp_path):
    result = two_hints.train(configure(two_hints, updates=30, eval_every=0, out=str(tmp_path)))
    assert result["before"]["test"] < 0.1 and result["final"]["test"] > 0.6
