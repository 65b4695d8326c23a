"""Training and evaluating on a researcher's own tables, from the command's point of view."""

import json
import shutil
from pathlib import Path

import pytest
from support import CHATML, SMALL, lines, make_model, make_tokenizer, plain_model
from transformers import AutoTokenizer

from baselines import grpo, sft
from common.rollouts import Player
from envs import UsageError
from tools import evaluate

SHORT = SMALL | {"max_new_tokens": 2, "group_size": 1, "env_args": {"reasoning": False}}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def questions(name, numbers, column="question", **more):
    return table(name, [{column: f"Is it thing {n}?", "answer": "yes", **more} for n in numbers])


def test_a_file_is_evaluated_whole_unless_it_names_its_splits_or_was_trained_on(student):
    def tasks(model, file, *flags):
        cfg = evaluate.configure(model, [f"--env={file}", "--max_new_tokens=1", "--eval_samples=1", *flags])
        found = evaluate.evaluate(cfg, model)
        found["folder"].rename(f"done-{len(list(Path().glob('done-*')))}")
        return {split: metrics["tasks"] for split, metrics in found["details"]["final"].items()}

    assert tasks(student, questions("all.jsonl", range(150))) == {"test": 150}  # more than --eval_tasks' default
    assert tasks(student, "all.jsonl", "--eval_tasks=128") == {"test": 128}
    rows = [{"question": f"{n}?", "answer": "yes", "split": "dev" if n < 3 else "train"} for n in range(9)]
    assert tasks(student, table("named.jsonl", rows)) == {"dev": 3}
    changes = {"env": questions("own.jsonl", range(30)), "eval_tasks": 99}
    trained = grpo.train(grpo.Config(**SHORT | changes, student=student))
    own = trained["details"]["final"]["test"]["tasks"]
    assert 0 < own < 30 and tasks(str(trained["folder"]), "own.jsonl") == {"test": own}
    assert tasks(str(trained["folder"]), shutil.copy("own.jsonl", "copy.jsonl")) == {"test": own}
    Path("own.jsonl").unlink()
    assert tasks(str(trained["folder"]), "all.jsonl") == {"test": 150}


def test_further_tables_are_evaluated_whole_and_never_trained_on(student, monkeypatch, capsys):
    asked, play = {}, Player.play

    def record(player, tasks, size, key, *more):
        groups = play(player, tasks, size, key, *more)
        asked.setdefault(key == "evaluation", []).extend(player.chat.decode(g[0].turns[0].prompt) for g in groups)
        return groups

    monkeypatch.setattr(Player, "play", record)
    others = f"{questions('a.jsonl', range(7, 12), 'problem')}, {questions('b.jsonl', [0, 20])}"
    changes = {"env": questions("train.jsonl", range(10), split="train"), "eval_env": others, "eval_tasks": 1}
    changes |= {"tasks_per_update": 6, "env_args": {"system": "Be brief."}}
    found = grpo.train(grpo.Config(**SHORT | changes, student=student))
    assert {split: metrics["tasks"] for split, metrics in found["details"]["final"].items()} == {"a": 5, "b": 2}
    assert {n for n in range(10) for prompt in asked[False] if f"thing {n}?" in prompt} == {1, 2, 3, 4, 5, 6}
    assert all("Be brief." in prompt for prompt in asked[True])
    assert "3 training tasks are also in a" in capsys.readouterr().out


def test_a_further_table_is_a_split_like_any_other(student):
    def evaluated(*flags):
        out = f"--out=out-{len(list(Path().glob('out-*')))}"
        found = evaluate.evaluate(evaluate.configure("run", [*flags, out]), "run")
        return {split: metrics["tasks"] for split, metrics in found["details"]["final"].items()}

    changes = {"env": questions("train.jsonl", range(30)), "eval_env": questions("test.jsonl", range(40, 43))}
    changes |= {"eval_tasks": 2, "student": student, "out": "run"}
    grpo.train(grpo.Config(**SHORT | changes))
    assert evaluated() == {"test": 2, "test.jsonl": 3}
    assert evaluated("--split=test") == {"test": 2} and evaluated("--split=test.jsonl") == {"test.jsonl": 3}
    assert evaluated("--env=test.jsonl") == {"test": 3}
    questions("test.jsonl", range(40, 45))
    with pytest.raises(UsageError, match="--eval_env have changed"):
        grpo.train(grpo.Config(**SHORT | changes | {"updates": 3}))


def test_sft_on_chats_gives_a_base_model_the_replies_and_the_template():
    base = make_model("base", tokenizer=make_tokenizer(template=None, eos="<|endoftext|>"), initializer_range=0.05)
    replies = {"Shout.": "OK!", "Whisper.": "psst"}
    chats = [
        [
            {"role": "system", "content": system},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": reply},
        ]
        for system, reply in replies.items()
    ]
    rows = [{"messages": chat, "split": "train"} for chat in chats] + [{"messages": chats[0][1:], "split": "test"}]
    settings = SMALL | {"env": table("chats.jsonl", rows), "updates": 120, "lr": 5e-3, "temperature": 1.0}
    settings |= {"student": base, "save_every": 0, "eval_every": 0, "eval_tasks": 1, "gradient_checkpointing": False}
    with pytest.raises(UsageError, match="--chat_template"):
        sft.train(sft.Config(**settings))
    Path("chatml.jinja").write_text(CHATML)
    found = sft.train(sft.Config(**settings, chat_template="chatml.jinja", out="run"))
    assert found["final"] == {"test": None} and lines("run/metrics.jsonl")[0]["success"] is None  # nothing is judged

    tokenizer, model = AutoTokenizer.from_pretrained("run/model"), plain_model("run/model")
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:2], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(written) == chat[2]["content"] + "<|im_end|>"
