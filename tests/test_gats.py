import gc
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from parity import Parity
from pytest import approx
from support import (
    SMALL,
    VOCABULARY,
    lines,
    make_tokenizer,
    naive_logprobs,
    plain_model,
    recorded_gradients,
    relative_error,
)

import gats
from baselines import grpo, sft
from common.chat import Chat
from common.episodes import Episode, Turn
from common.packing import pack
from common.policy import Policy
from common.rollouts import Player
from common.run import configure, resolve
from envs import UsageError


def test_the_gap_schedule_withdraws_at_equality_and_for_good():
    progress, weights = gats.Progress(teacher_score=0.5), []
    for update, success in enumerate([0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0, 0, 0, 0.125], 1):
        weights.append(gats.teacher_weight(gats.Config(), progress, update))
        progress.record(success, 5)
    assert weights == [1, 1, 0.875, 0.75, 0.625, 0.5, 0.25, 0, 0, 0, 0]
    assert progress.withdrawn_at == 8

    progress, weights = gats.Progress(teacher_score=0.5), []  # a lucky batch, before the window is full
    for update, success in enumerate([0.75, 0, 0, 0.25, 0, 0], 1):
        weights.append(gats.teacher_weight(gats.Config(), progress, update))
        progress.record(success, 5)
    assert weights == approx([1, 0, 0.25, 0.5, 0.5, 0.6]) and progress.withdrawn_at is None


@pytest.mark.parametrize(
    ("schedule", "expected"),
    {
        "fixed": [1, 1, 1, 1, 1],
        "linear": [0.75, 0.5, 0.25, 0, 0],
        "cosine": [0.853553, 0.5, 0.146447, 0, 0],
        "step": [1, 1, 1, 1, 0],
        "sod": [1, 1, 1, 1, 1],
        "atod": [0.775, 0.55, 0.325, 0.1, 0.1],
    }.items(),
)
def test_the_other_schedules_ignore_success(schedule, expected):
    cfg, progress = gats.Config(schedule=schedule, schedule_updates=4), gats.Progress("", 0.5, [1.0])
    assert [gats.teacher_weight(cfg, progress, update) for update in range(1, 6)] == approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("advantage", "value", "slope"),
    [(0, -0.125, [-0.125, 0.25, -0.25]), (1, -1.125, [-0.458333, -0.083333, -0.583333])],
)
def test_worked_loss(advantage, value, slope):
    turn = Turn([1], [1, 2, 3], [])
    episodes, logprobs = [Episode("", turns=[turn])], torch.tensor([-1, -0.5, -2], requires_grad=True)
    gain = torch.tensor([-0.5, -1.5, -1]) - logprobs.detach()
    (batch,) = pack(episodes, 100, tree=True)
    ratio = (logprobs - logprobs.detach()).exp()
    loss = gats.grpo_loss(ratio, batch.per_token({turn: advantage}), 0.2) + 0.75 * gats.opd_loss(ratio, gain)
    batch.episode_mean(loss).backward()
    assert batch.episode_mean(loss).item() == approx(value)
    assert logprobs.grad.tolist() == approx(slope, abs=1e-6)


def test_the_clip_range_is_the_given_one():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, -1.0, -1.0, 1.0])
    for method in (grpo, gats):
        assert method.grpo_loss(ratio, advantage, 0.2).tolist() == approx([-1.2, 0.8, 1.5, -0.5])
        assert method.grpo_loss(ratio, advantage, 0.35).tolist() == approx([-1.35, 0.65, 1.5, -0.5])


@pytest.mark.parametrize(
    ("schedule", "reward_weight", "weights"), [("sod", 1, [1, 0.500001, 1.2, 1]), ("atod", 1.5, [1, 1, 0.5, 0.75])]
)
def test_worked_advantages_of_the_baselines(schedule, reward_weight, weights):
    turns = [Turn([1], [1, 2], []) for _ in range(4)]
    old = {turn: torch.tensor([-h - 0.05, -h + 0.05]) for turn, h in zip(turns, [0.3, 0.1, 0.2, 1], strict=True)}
    g = {turn: torch.tensor([d, -d]) for turn, d in zip(turns, [0.2, 0.4, 0.1, 0.7], strict=True)}
    episodes = [Episode("", turns=turns[:3]), Episode(""), Episode("", turns=turns[3:])]
    student, teacher = SimpleNamespace(score=lambda _: old), {turn: old[turn] + g[turn] for turn in turns}
    cfg = gats.Config(schedule=schedule)
    found = gats.baseline_advantages(cfg, 40, 0.55, student, episodes, dict.fromkeys(turns, 2.0), teacher)
    for turn, weight in zip(turns, weights, strict=True):
        assert found[turn].tolist() == approx((2 * reward_weight + 0.55 * weight * g[turn]).tolist(), abs=1e-6)


@pytest.mark.parametrize(("schedule", "is_clipped"), [("fixed", False), ("sod", True)])
def test_only_the_baselines_clip_the_teachers_term(settings, monkeypatch, schedule, is_clipped):
    monkeypatch.setattr(gats, "grpo_loss", lambda ratio, *_: 0 * ratio)
    gats.train(gats.Config(**settings | {"updates": 1, "schedule": schedule}))
    assert (lines(Path(settings["out"], "metrics.jsonl"))[0]["gradient_norm"] == 0) == is_clipped


def test_the_expected_distillation_gradient_is_that_of_reverse_kl():
    logits, teacher = torch.tensor([0.0, 0.5, 1.0], requires_grad=True), torch.tensor([2.0, 1.0, 0.0]).log_softmax(0)
    new = logits.log_softmax(0)
    old = new.detach()
    over_all_samples = (old.exp() * gats.opd_loss((new - old).exp(), teacher - old)).sum()
    exact = (new.exp() * (new - teacher)).sum()
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (over_all_samples, exact)))


@pytest.mark.parametrize("method", [gats, grpo])
def test_advantages_give_each_episode_one_vote_and_stay_bounded(method):
    def episode(success, turns=1, valid=True):
        return Episode("", turns=[Turn([1], [1], [], valid=valid) for _ in range(turns)], success=success)

    def advantages(group, penalty=0.0):
        return list(method.group_advantages([group], penalty).values())

    win, loss = episode(True, 2), episode(False, 8)
    assert advantages([win, loss]) == approx([1] * 2 + [-1] * 8, abs=1e-5)
    (batch,) = pack([win, loss], 100, tree=True)
    assert batch.episode_mean(batch.per_token({t: float(t in win.turns) for t in batch.turns})).item() == approx(0.5)
    assert advantages([episode(True)]) == [0]
    assert advantages([episode(False) for _ in range(8)]) == [0] * 8
    alike = [episode(True, valid=False) for _ in range(8)]
    assert advantages(alike, 0.65) == [0] * 8
    assert advantages([*alike[:7], episode(False)], 0.65) == approx([7**-0.5] * 7 + [-(7**0.5)], abs=1e-4)


def test_a_whole_update_has_the_gradient_of_the_papers_equations(settings, monkeypatch):
    played, play = [], Player.play
    monkeypatch.setattr(Player, "play", lambda *arguments: played.extend(play(*arguments)) or played)
    with recorded_gradients() as steps:
        gats.train(gats.Config(**settings | {"updates": 1, "minibatch_turns": 100, "micro_batch_tokens": 200}))
    student, teacher, losses = plain_model(settings["student"]), plain_model(settings["teacher"]), []
    assert any(len({episode.success for episode in group}) == 2 for group in played)
    for group in played:
        rewards = torch.tensor([float(episode.success) for episode in group])
        for episode, advantage in zip(
            group, (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6), strict=True
        ):
            ours, theirs = (torch.cat([naive_logprobs(m, t, 0.6) for t in episode.turns]) for m in (student, teacher))
            losses.append(-(ours * (advantage + (theirs - ours).detach())).mean())
    torch.stack(losses).mean().backward()
    assert relative_error(steps[0], torch.cat([weight.grad.flatten() for weight in student.parameters()])) < 1e-5


def test_a_teacher_equal_to_the_student_leaves_grpo(settings, tmp_path):
    shared = SMALL | {"student": settings["student"], "updates": 1}
    with recorded_gradients() as ours:
        gats.train(gats.Config(**settings | shared | {"teacher": settings["student"]}))
    with recorded_gradients() as baseline:
        grpo.train(grpo.Config(**shared, out=str(tmp_path / "grpo")))
    assert len(ours) > 1 and relative_error(torch.stack(ours), torch.stack(baseline)) < 1e-4


def test_without_any_reward_the_student_still_approaches_the_teacher(settings):
    changes = {"env_args": {"winnable": False}, "updates": 25, "max_turns": 1, "max_new_tokens": 1, "group_size": 32}
    gats.train(gats.Config(**settings | changes | {"minibatch_turns": 64, "temperature": 1.0, "save_every": 0}))
    metrics = lines(Path(settings["out"], "metrics.jsonl"))
    assert all(line["success"] == 0 and line["teacher_weight"] == 1 for line in metrics)

    prompt = torch.tensor([Chat(make_tokenizer()).opening(Parity.instructions + "\n\nThis is train 0.")])
    before, after, teacher = (
        plain_model(name)(prompt).logits[0, -1, :VOCABULARY].log_softmax(0)
        for name in (settings["student"], Path(settings["out"], "model"), settings["teacher"])
    )
    assert (after.exp() * (after - teacher)).sum() < 0.6 * (before.exp() * (before - teacher)).sum()
    assert max(line["logprob_gap"] for line in metrics) < 1e-4


def test_withdrawal_frees_the_teacher(settings, monkeypatch):
    alive, play = [], Player.play

    def count_teachers(*arguments):
        gc.collect()
        alive.append(sum(type(thing) is Policy for thing in gc.get_objects()))
        return play(*arguments)

    monkeypatch.setattr(Player, "play", count_teachers)
    gats.train(gats.Config(**settings | {"teacher_score": 0.01, "window": 1}))
    assert alive[1] == alive[0] - 1
    assert [line["teacher_weight"] for line in lines(Path(settings["out"], "metrics.jsonl"))] == [1, 0]
    assert json.loads(Path(settings["out"], "result.json").read_text())["withdrawn_at"] == 2


def test_a_run_folder_brings_its_score(student, tmp_path, monkeypatch):
    grpo.train(grpo.Config(**SMALL | {"updates": 1}, student=student, out=str(tmp_path)))

    def prepare(rates, **changes):
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps({"success": rate}) + "\n" for rate in rates))
        return gats.prepare_teacher(gats.Config(**SMALL | changes, student=student, teacher=str(tmp_path)))

    assert prepare([0.125, 0.25, 0.375, 0.5, 0.625, 0.75]) == (str(tmp_path / "model"), 0.5)
    assert prepare([0], teacher_score=0.25)[1] == 0.25
    with pytest.raises(UsageError, match="is 0: it has nothing to teach"):
        prepare([1, 0, 0, 0, 0, 0])
    monkeypatch.setattr(gats, "_measure", lambda model, cfg: {str(tmp_path / "model"): 0.125}[model])
    for other in {"env": "chores"}, {"env_args": {"padding": 1}}, {"max_new_tokens": 4}, {"temperature": 1.0}:
        assert prepare([1], **other)[1] == 0.125  # measured again
    assert prepare([0], schedule="fixed")[1] == prepare([1], schedule="fixed", env="chores")[1] == 0
    (tmp_path / "result.json").unlink()
    with pytest.raises(UsageError, match="is unfinished"):
        prepare([1])


@pytest.mark.parametrize("skills", [False, True])
def test_sft_learns_the_expert_and_can_teach(student, tmp_path, skills, monkeypatch):
    trained_on = []
    monkeypatch.setattr(
        "common.policy.pack", lambda episodes, *a, **k: trained_on.extend(episodes) or pack(episodes, *a, **k)
    )
    sft.train(
        sft.Config(
            **SMALL | {"updates": 20, "lr": 1e-2, "max_turns": 1}, skills=skills, student=student, out=str(tmp_path)
        )
    )
    tokenizer = Policy(student, gats.Config()).tokenizer
    assert {"SECRET" in tokenizer.decode(episode.turns[0].prompt) for episode in trained_on if episode.task} == {skills}
    assert gats.prepare_teacher(gats.Config(**SMALL, max_turns=1, student=student, teacher=str(tmp_path)))[1] >= 0.9


@pytest.mark.slow
def test_a_base_teacher_is_trained_once_and_reused(settings, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    settings |= {"teacher_score": None, "teacher_updates": 3, "updates": 1}
    gats.train(gats.Config(**settings))
    assert "An extra stage comes first: baselines.grpo" in capfd.readouterr().out
    (stage,) = Path("runs/stages").iterdir()
    rates = [line["success"] for line in lines(stage / "metrics.jsonl")]
    assert len(rates) == 3
    assert json.loads(Path(settings["out"], "result.json").read_text())["teacher_score"] == approx(sum(rates) / 3)
    shutil.rmtree(settings["out"])
    (stage / "result.json").unlink()  # as if it had been stopped
    gats.train(gats.Config(**settings | {"eval_temperature": 0.0}))
    assert f"Resuming {stage}" in capfd.readouterr().out
    shutil.rmtree(settings["out"])
    monkeypatch.setattr("common.run.stage.subprocess", None)
    gats.train(gats.Config(**settings | {"schedule": "fixed", "micro_batch_tokens": 99, "eval_samples": 2}))
    assert f"Reusing {stage}" in capfd.readouterr().out
    monkeypatch.chdir(stage)  # where there is no runs/stages: a resumed run keeps the teacher that it began with
    gats.train(gats.Config(**settings | {"schedule": "fixed", "updates": 2, "eval_samples": 2}))
    assert len(lines(Path(settings["out"], "metrics.jsonl"))) == 2


@pytest.mark.slow
def test_an_sft_teacher_is_scored_on_its_own_rollouts(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings |= {"teacher_score": None, "teacher_training": "sft", "teacher_updates": 20, "teacher_lr": 1e-2}
    gats.train(gats.Config(**settings | {"updates": 1, "max_turns": 1}))
    (stage,) = Path("runs/stages").iterdir()
    theirs, ours = (json.loads(Path(run, "result.json").read_text()) for run in (stage, settings["out"]))
    assert ours["teacher_score"] == theirs["train_success"] >= 0.9


@pytest.mark.parametrize("method", [gats, grpo])
def test_a_second_epoch_moves_the_ratio(settings, method):
    own = settings if method is gats else {name: settings[name] for name in (*SMALL, "student", "out")}
    method.train(method.Config(**own | {"updates": 1, "minibatch_turns": 100, "lr": 1e-2}, epochs=2))
    (line,) = lines(Path(settings["out"], "metrics.jsonl"))
    assert line["optimizer_steps"] == 2 and line["clip_fraction"] > 0 and line["logprob_gap"] < 1e-4
    with pytest.raises(UsageError, match="--epochs must be at least 1"):
        method.Config(epochs=0)


@pytest.mark.parametrize("schedule", ["fixed", "linear", "cosine", "step", "sod", "atod"])
def test_only_the_gap_schedule_needs_a_score(settings, schedule, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings |= {"teacher_score": None, "teacher_updates": 0, "updates": 1}
    gats.train(gats.Config(**settings, schedule=schedule))
    (line,) = lines(Path(settings["out"], "metrics.jsonl"))
    assert line["teacher_weight"] > 0.9 and line["teacher_kl"] > 0 and line["teacher_success"] is None
    assert not Path("runs").exists()  # no teacher was trained


@pytest.mark.slow
def test_a_teacher_that_is_used_as_it_is_gets_its_score_measured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"teacher": "tiny-expert", "teacher_updates": 0, "updates": 1, "eval_tasks": 0, "out": "run"}
    result = gats.train(configure(gats, **settings))
    assert result["teacher"] == resolve("tiny-expert") and result["teacher_score"] > 0.9
    (measured,) = Path("runs/stages").iterdir()
    assert gats.stored_score(measured, configure(gats, env_args={"world": 1})) < 0.2  # it knows only world 0
