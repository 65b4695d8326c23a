"""baselines/sft.py with --teacher."""

import json

import pytest
import torch
from pages import follow
from pytest import approx
from support import (
    END,
    ROOT,
    SMALL,
    lines,
    make_model,
    make_speller,
    make_tokenizer,
    naive_logprobs,
    plain_model,
    recorded_gradients,
    relative_error,
    result,
)

from baselines import sft
from common.episodes import Episode, Turn
from common.run import parse, saved
from envs import UsageError

OTHER_TEMPLATE = (
    "{% for m in messages %}<|im_start|>[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>[assistant] {% endif %}"
)
SETTINGS = SMALL | {"updates": 1, "tasks_per_update": 4, "minibatch_turns": 1000, "score_tasks": 1}


@pytest.mark.parametrize("skills", [False, True])
def test_an_update_teaches_the_teachers_successes_in_the_students_tokens_and_prompts(tmp_path, played, skills):
    teacher = make_speller(tmp_path / "teacher")
    tokenizer = make_tokenizer(OTHER_TEMPLATE)
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]  # the teacher writes these
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer.model)(ids, [("h", "e")])
    student = make_model(tmp_path / "student", tokenizer=tokenizer)
    with recorded_gradients() as steps:
        sft.train(sft.Config(**SETTINGS, student=student, teacher=teacher, skills=skills, out=str(tmp_path / "run")))

    assert tokenizer.encode("a") == make_tokenizer().encode("b")
    assert make_tokenizer().decode(played[0][0].turns[0].prompt).startswith("<|im_start|>user\nSay anything")
    successes = [episode for episode in played[0] if episode.success]
    assert len(successes) < len(played[0]) == 16 and any(len(episode.turns) > 1 for episode in successes)
    assert {turn.cut_off for episode in successes for turn in episode.turns} == {False, True}
    model = plain_model(student)
    logprobs = []
    for episode in successes:
        hint = f"SECRET for {episode.task}\n\n" if skills else ""
        first = f"{hint}Say anything at all, as long as it is not nothing.\n\n{episode.opening}"
        chat = [{"role": "user", "content": first}]
        for turn in episode.turns:
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            reply = tokenizer.encode(turn.text) + ([] if turn.cut_off else [END])
            logprobs.append(naive_logprobs(model, Turn(prompt, reply, []), 0.6))
            chat += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": turn.observation}]
    (-torch.cat(logprobs).mean()).backward()
    assert relative_error(steps[0], torch.cat([weight.grad.flatten() for weight in model.parameters()])) < 1e-4
    assert lines(tmp_path / "run" / "metrics.jsonl")[0]["kept"] == approx(len(successes) / 16)


def test_samples_that_cannot_be_judged_are_kept_and_wrong_ones_are_not(student, speller, tmp_path):
    rows = [{"question": f"Say {i}.", "split": "train"} for i in range(4)]
    rows[0]["answer"] = "42"
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = SETTINGS | {"env": str(tmp_path / "rows.jsonl"), "student": student, "teacher": speller}
    sft.train(sft.Config(**settings, out=str(tmp_path / "run")))
    assert lines(tmp_path / "run" / "metrics.jsonl")[0]["kept"] == 0.75


def test_a_run_resumes_only_with_the_same_teacher(student, tmp_path):
    teacher = make_model(tmp_path / "teacher", seed=1)
    settings = SETTINGS | {"student": student, "teacher": teacher, "lr_schedule": "constant"}
    for name, updates in [("straight", 2), ("resumed", 1), ("resumed", 2)]:
        sft.train(sft.Config(**settings | {"updates": updates}, out=str(tmp_path / name)))
    straight, resumed = (tmp_path / name / "model" / "model.safetensors" for name in ("straight", "resumed"))
    assert straight.read_bytes() == resumed.read_bytes()

    make_model(tmp_path / "teacher", seed=2)
    with pytest.raises(UsageError, match=r"The teacher .* has changed"):
        sft.train(sft.Config(**settings | {"updates": 3}, out=str(tmp_path / "resumed")))


def test_a_group_needs_a_teacher():
    assert parse(sft.Config, sft.LAPTOP, ["--group_size=4", "--teacher=tiny-expert"]).group_size == 4
    with pytest.raises(UsageError, match="--group_size would have no effect"):
        parse(sft.Config, sft.LAPTOP, ["--group_size=4"])


@pytest.mark.slow
def test_the_how_to_warms_the_student_up_and_distillation_goes_on_from_there(tmp_path):
    follow(ROOT / "docs" / "how-to" / "sft-then-distil.md", tmp_path)
    warm, distilled = (result(tmp_path / "runs" / name) for name in ("warm", "distilled"))
    assert warm["before"]["test"] < warm["final"]["test"] == distilled["before"]["test"]
    assert distilled["final"]["test"] > warm["final"]["test"] + 0.2


def test_a_teachers_reasoning_before_a_tool_call_is_kept(student):
    said = '<think>Multiply.</think>\n<tool_call>\n{"name": "multiply", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    cfg = sft.Config(**SETTINGS | {"env": str(ROOT / "docs" / "calculator.py"), "max_context": 2048}, student=student)
    with saved.player(cfg) as player:
        episode = Episode("1000", "Go.", [Turn([1], [2], [0.0], said, "2")], success=True)
        (turn,) = sft.as_student(episode, player, player.pool.env, "").turns
    assert make_tokenizer().decode(turn.reply) == said + "<|im_end|>"
    assert '"name": "multiply"' in make_tokenizer().decode(turn.prompt)
