"""baselines/opd.py, against its equations in plain transformers."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from support import (
    SMALL,
    VOCABULARY,
    lines,
    make_model,
    make_tokenizer,
    plain_model,
    recorded_gradients,
    relative_error,
    result,
)

from baselines import opd
from common.episodes import flatten, turns_of
from common.rollouts import Player
from common.run import parse
from envs import UsageError


def distributions(model, turns):
    """(reply tokens, vocabulary) probabilities at SMALL's temperature, from one ordinary pass a turn."""
    logits = [model(torch.tensor([t.prompt + t.reply])).logits[0, len(t.prompt) - 1 : -1, :VOCABULARY] for t in turns]
    return (torch.cat(logits).double() / 0.6).softmax(1)


def kl(p, q):
    return (p * (p / q).log()).sum(1)


@pytest.fixture
def rollouts(monkeypatch):
    """The turns of each call to `play`."""
    calls, play = [], Player.play

    def record(*arguments, **options):
        groups = play(*arguments, **options)
        calls.append(turns_of(flatten(groups)))
        return groups

    monkeypatch.setattr(Player, "play", record)
    return calls


@pytest.mark.parametrize(
    ("kind", "top_k", "teacher_has_windows"),
    [
        ("reverse", None, False),
        ("forward", None, False),
        ("jsd", None, False),
        ("sampled", None, False),
        ("reverse", 5, False),
        ("jsd", 5, False),
        ("reverse", None, True),  # such a teacher cannot read the student's packed trees
        ("sampled", None, True),
    ],
)
def test_an_update_has_the_gradient_of_its_equation(
    student, teacher, tmp_path, rollouts, kind, top_k, teacher_has_windows
):
    if teacher_has_windows:
        teacher = make_model(tmp_path / "teacher", "mistral", seed=1, sliding_window=8)
    changes = {"updates": 1, "minibatch_turns": 100, "micro_batch_tokens": 200, "kl": kind, "top_k": top_k}
    with recorded_gradients() as steps:
        opd.train(opd.Config(**SMALL | changes, student=student, teacher=teacher, out=str(tmp_path / "run")))

    (turns,), model = rollouts, plain_model(student)
    p, q = distributions(model, turns), distributions(plain_model(teacher), turns).detach()
    if top_k:
        order = q.argsort(1, descending=True)
        p, q = (x.gather(1, order) for x in (p, q))
        p, q = (torch.cat([x[:, :top_k], x[:, top_k:].sum(1, keepdim=True)], 1) for x in (p, q))
    if kind == "sampled":
        sampled = torch.tensor([token for turn in turns for token in turn.reply])[:, None]
        log_p, log_q = p.gather(1, sampled).log(), q.gather(1, sampled).log()
        value, loss = log_p - log_q, log_p * (log_p - log_q).detach()  # REINFORCE
    else:
        middle = (p + q) / 2
        value = loss = {"reverse": kl(p, q), "forward": kl(q, p), "jsd": (kl(p, middle) + kl(q, middle)) / 2}[kind]
    loss.mean().backward()
    assert relative_error(steps[0], torch.cat([weight.grad.flatten() for weight in model.parameters()])) < 1e-4
    assert lines(tmp_path / "run" / "metrics.jsonl")[0]["loss"] == approx(value.mean().item(), rel=1e-4)


def test_without_any_reward_the_held_out_kl_is_exact_and_falls(student, teacher, tmp_path, rollouts, capsys):
    changes = {"env_args": {"winnable": False}, "updates": 8, "max_turns": 1, "eval_tasks": 7, "eval_temperature": 0.6}
    changes |= {"kl": "forward", "top_k": 50, "lr": 3e-3, "micro_batch_tokens": 100}
    weights = Path(teacher, "model.safetensors").read_bytes()
    opd.train(opd.Config(**SMALL | changes, student=student, teacher=teacher, out=str(tmp_path)))

    before, final = (result(tmp_path)["details"][when]["test"]["teacher_kl"] for when in ("before", "final"))
    for reported, model, turns in [(before, student, rollouts[0]), (final, tmp_path / "model", rollouts[-1])]:
        p, q = (distributions(plain_model(name), turns) for name in (model, teacher))
        assert reported == approx(kl(p, q).mean().item(), rel=1e-4)
    assert final < 0.8 * before and f"teacher_kl {before:.3f} -> {final:.3f}" in capsys.readouterr().out
    assert Path(teacher, "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("kind", ["sampled", "reverse", "forward", "jsd"])
def test_a_teacher_equal_to_the_student_gives_no_gradient(student, tmp_path, kind):
    with recorded_gradients() as steps:
        opd.train(opd.Config(**SMALL | {"updates": 1}, student=student, teacher=student, kl=kind, out=str(tmp_path)))
    assert steps[0].norm() < 1e-4


def test_a_resumed_run_ends_as_an_unbroken_one(student, teacher, tmp_path):
    for name, updates in [("straight", 2), ("resumed", 1), ("resumed", 2)]:
        opd.train(
            opd.Config(**SMALL | {"updates": updates}, student=student, teacher=teacher, out=f"{tmp_path}/{name}")
        )
    straight, resumed = (tmp_path / name / "model" / "model.safetensors" for name in ("straight", "resumed"))
    assert straight.read_bytes() == resumed.read_bytes()


def test_bad_input_is_refused_before_a_run_begins(student, tmp_path):
    with pytest.raises(UsageError, match="Leave out --top_k"):
        opd.Config(kl="sampled", top_k=5)
    with pytest.raises(UsageError, match="--top_k must be at least 1"):
        opd.Config(top_k=0)
    foreign = make_model(tmp_path / "foreign", tokenizer=make_tokenizer(swap=True))
    with pytest.raises(UsageError, match=r"has another tokenizer.* --kl forward"):
        opd.train(opd.Config(**SMALL, kl="forward", student=student, teacher=foreign, out=str(tmp_path / "run")))
    assert not (tmp_path / "run" / "config.yaml").exists()


@pytest.mark.slow
def test_the_shipped_student_learns_chores_from_the_shipped_teacher(tmp_path):
    opd.train(
        parse(opd.Config, opd.LAPTOP, ["--updates=30", "--eval_every=0", "--eval_samples=1", f"--out={tmp_path}"])
    )
    assert result(tmp_path)["before"]["test"] < 0.1 and result(tmp_path)["final"]["test"] > 0.5
