"""baselines/opsd.py and common/ema.py, against their equations in plain transformers."""

import json
import signal

import pytest
import torch
import torch.distributed.checkpoint as sharded
from pytest import approx
from support import (
    SMALL,
    VOCABULARY,
    flags,
    launch,
    lines,
    make_model,
    make_tokenizer,
    plain_model,
    recorded_gradients,
    relative_error,
)

from baselines import opsd
from common.episodes import flatten
from common.policy import Student
from common.rollouts import Player
from common.run import parse
from envs import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RATE = 0.3
EMA = SMALL | {"teacher_weights": "ema", "ema_rate": RATE, "lr": 1e-2, "updates": 4, "max_turns": 2, "group_size": 2}
KILLED_IN_UPDATE_3 = """
import os, signal
from baselines import opsd
from common.run import Run, main

log = Run.log
Run.log = lambda run, *given, **named: (
    os.kill(os.getpid(), signal.SIGKILL) if run.saved_update() == 2 else log(run, *given, **named)
)
main(opsd.train, opsd.Config, {})
"""


@pytest.fixture
def rollouts(monkeypatch):
    """The groups of each call to `play`."""
    calls = []
    play = Player.play

    def record(*arguments, **options):
        calls.append(play(*arguments, **options))
        return calls[-1]

    monkeypatch.setattr(Player, "play", record)
    return calls


@pytest.fixture
def weights(monkeypatch):
    """The trained weights before each optimiser step."""
    before = []
    step = Student.step

    def record(student):
        before.append({name: weight.detach().clone() for name, weight in student.parameters.items()})
        step(student)

    monkeypatch.setattr(Student, "step", record)
    return before


def expected_text(context, episode, group):
    def written(attempt):
        return "\n".join(f"{turn.text.strip()}\n{turn.observation}".strip() for turn in attempt.turns)

    if context == "hint":
        return f"SECRET for {episode.task}"
    if context == "feedback":
        return opsd.FEEDBACK.format(written(episode))
    others = [other for other in group if other is not episode and other.success]
    return opsd.SUCCESS.format(written(others[0])) if others else None


def distribution(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1, :VOCABULARY]
    return (logits.double() / 0.6).softmax(1)


def model_with(folder, weights):
    """A plain model with these trained weights. An adapter's product is added to the weight beneath it."""
    model = plain_model(folder)
    state = model.state_dict()
    for name, weight in weights.items():
        if ".lora_A." in name:
            state[name.replace("lora_A.default.", "")] += 2 * weights[name.replace("lora_A", "lora_B")] @ weight
        elif ".lora_B." not in name:
            state[name].copy_(weight)
    return model


def mean_divergence(groups, context, student, teacher, kind="reverse"):
    tokenizer = make_tokenizer()
    header = tokenizer.encode("<|im_start|>user\n")
    terms = []
    for group in groups:
        for episode in group:
            text = expected_text(context, episode, group)
            for turn in episode.turns if text else []:
                assert text not in tokenizer.decode(turn.prompt)
                hinted = (
                    header + tokenizer.encode(f"{text}\n\n", split_special_tokens=True) + turn.prompt[len(header) :]
                )
                p = distribution(student, turn.prompt, turn.reply)
                q = distribution(teacher, hinted, turn.reply).detach()
                terms.append(p * (p / q).log() if kind == "reverse" else q * (q / p).log())
    return torch.cat(terms).sum(1).mean()


def average(weights):
    ema = weights[0]
    for later in weights[1:]:
        ema = {name: (1 - RATE) * ema[name].double() + RATE * later[name].double() for name in ema}
    return {name: weight.float() for name, weight in ema.items()}


def saved_ema(run):
    """The tensors that `run.remember_weights` saved, and into how many pieces the most divided one is cut."""
    (shards,) = (run / "checkpoint").glob("update-*")
    stored = sharded.FileSystemReader(shards).read_metadata().state_dict_metadata
    stored = {name: entry for name, entry in stored.items() if name.startswith("remembered ema.")}
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    sharded.load(tensors, checkpoint_id=shards, no_dist=True)
    pieces = max(len(entry.chunks) for entry in stored.values())
    return {name.removeprefix("remembered ema."): tensor for name, tensor in tensors.items()}, pieces


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("teacher_weights", ["frozen", "ema", "live"])
@pytest.mark.parametrize("context", ["hint", "feedback", "success"])
def test_an_update_has_the_gradient_of_its_equation(student, tmp_path, rollouts, weights, context, teacher_weights):
    """The third update, at which the three kinds of weights differ, and the average has two terms."""
    kind = "forward" if context == "feedback" else "reverse"
    changes = {"updates": 3, "minibatch_turns": 100, "micro_batch_tokens": 400, "tasks_per_update": 3, "kl": kind}
    settings = EMA | changes | {"context": context, "teacher_weights": teacher_weights}
    with recorded_gradients() as steps:
        opsd.train(opsd.Config(**settings, student=student, out=str(tmp_path)))

    assert len(steps) == 3
    model = model_with(student, weights[2])
    teacher = model_with(student, {"frozen": weights[0], "ema": average(weights), "live": weights[2]}[teacher_weights])
    loss = mean_divergence(rollouts[2], context, model, teacher, kind)
    loss.backward()
    assert relative_error(steps[2], torch.cat([weight.grad.flatten() for weight in model.parameters()])) < 1e-4
    line = lines(tmp_path / "metrics.jsonl")[2]
    assert line["loss"] == approx(loss.item(), rel=1e-4)
    has_text = [bool(expected_text(context, episode, group)) for group in rollouts[2] for episode in group]
    assert line["with_context"] == approx(sum(has_text) / len(has_text))
    assert 0 < line["top_k_overlap"] < 1  # even live weights differ from the student, by the text
    assert context != "success" or 0 < line["with_context"] < 1


def test_with_lora_the_teacher_has_the_average_of_each_factor(student, tmp_path, rollouts, weights):
    opsd.train(opsd.Config(**EMA | {"updates": 3, "lora_rank": 2}, student=student, out=str(tmp_path)))
    loss = mean_divergence(rollouts[2], "hint", model_with(student, weights[2]), model_with(student, average(weights)))
    assert lines(tmp_path / "metrics.jsonl")[2]["loss"] == approx(loss.item(), rel=1e-4)
    assert saved_ema(tmp_path)[0].keys() == weights[0].keys()


def test_in_bf16_the_average_follows_steps_that_bf16_would_round_away(student, tmp_path, weights):
    settings = EMA | {"precision": "bf16", "lr": 1e-5, "student": student, "out": str(tmp_path)}
    opsd.train(opsd.Config(**settings | {"updates": 1}))
    ema, _ = saved_ema(tmp_path)
    opsd.train(opsd.Config(**settings | {"updates": 2}))  # records the weights after the first step
    start = flat(weights[0])
    assert relative_error(flat(ema) - start, RATE * (flat(weights[1]) - start)) < 0.01


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(student, tmp_path):
    settings = EMA | {"student": student, "save_every": 2}
    opsd.train(opsd.Config(**settings, out=str(tmp_path / "straight")))
    (tmp_path / "job.py").write_text(KILLED_IN_UPDATE_3)
    launch([tmp_path / "job.py", *flags(**settings, out=tmp_path / "killed")], status=-signal.SIGKILL)
    opsd.train(opsd.Config(**settings, out=str(tmp_path / "killed")))

    straight, killed = (tmp_path / name for name in ("straight", "killed"))
    assert (straight / "model/model.safetensors").read_bytes() == (killed / "model/model.safetensors").read_bytes()
    assert torch.equal(flat(saved_ema(straight)[0]), flat(saved_ema(killed)[0]))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"lora_rank": 2}, marks=pytest.mark.grid),
        pytest.param({"teacher_weights": "live", "ema_rate": 0.05, "context": "success"}, marks=pytest.mark.grid),
    ],
    ids=["ema", "lora", "live"],
)
@pytest.mark.slow
def test_two_ranks_restore_update_and_save_what_one_does(student, tmp_path, changes):
    settings = EMA | changes | {"student": student, "lr": 1e-3, "out": str(tmp_path / "mixed")}
    opsd.train(opsd.Config(**settings | {"out": str(tmp_path / "straight")}))
    opsd.train(opsd.Config(**settings | {"updates": 1}))
    launch(["-m", "baselines.opsd", *flags(**settings | {"updates": 3})], ranks=2)
    assert settings["teacher_weights"] != "ema" or saved_ema(tmp_path / "mixed")[1] == 2
    opsd.train(opsd.Config(**settings))

    straight, mixed = (lines(tmp_path / name / "metrics.jsonl") for name in ("straight", "mixed"))
    assert [line["loss"] for line in mixed] == approx([line["loss"] for line in straight], rel=1e-4)


def test_a_table_needs_no_answers_for_hints_and_rows_without_one_add_no_loss(student, tmp_path):
    rows = [{"question": f"Say {i}.", "hint": "Be brief." if i % 2 else "", "split": "train"} for i in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = SMALL | {"env": str(tmp_path / "rows.jsonl"), "student": student, "updates": 1, "tasks_per_update": 4}
    opsd.train(opsd.Config(**settings, out=str(tmp_path / "hint")))
    assert lines(tmp_path / "hint" / "metrics.jsonl")[0]["with_context"] == 0.5

    opsd.train(opsd.Config(**settings, context="feedback", out=str(tmp_path / "feedback")))
    assert lines(tmp_path / "feedback" / "metrics.jsonl")[0]["optimizer_steps"] == 0
    with pytest.raises(UsageError, match="needs a reward"):
        opsd.train(opsd.Config(**settings, context="success", out=str(tmp_path / "success")))


def test_feedback_that_the_model_cannot_read_whole_is_left_out(tmp_path, rollouts):
    student = make_model(tmp_path / "short", max_position_embeddings=240)
    settings = SMALL | {"student": student, "updates": 1, "max_context": 240, "minibatch_turns": 100}
    opsd.train(opsd.Config(**settings, context="feedback", out=str(tmp_path / "run")))

    def length(episode):
        text = expected_text("feedback", episode, []) + "\n\n"
        last = episode.turns[-1]
        return len(make_tokenizer().encode(text, split_special_tokens=True) + last.prompt + last.reply)

    short = [episode for episode in flatten(rollouts[0]) if length(episode) <= 240]
    (line,) = lines(tmp_path / "run" / "metrics.jsonl")
    assert 0 < line["with_context"] == len(short) / 8 < 1
    model = plain_model(student)
    assert line["loss"] == approx(mean_divergence([short], "feedback", model, model).item(), rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ema_rate 0.1", "--ema_rate would have no effect"),
        ("--context feedback --skills mine.yaml", "--skills would have no effect"),
        ("--teacher_weights ema --ema_rate 0", "--ema_rate must be above 0"),
        ("--context success --group_size 1", "needs --group_size 2"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        parse(opsd.Config, opsd.LAPTOP, arguments.split())
