"""Questions from any table: formats, columns, choices and checkers."""

import csv
import datetime
import gzip
import hashlib
import itertools
import json
import os
import random
import re
import sys
from pathlib import Path

import numpy
import pytest
from support import ROOT, SMALL, lines

from baselines import grpo, opd
from common.run import parse
from envs import UsageError, make
from envs.check import check
from envs.pool import EnvError, Pool

REAL = Path(os.environ.get("BENCHMARK_DATA", ROOT.parent / "shared" / "data"), "questions")
ROWS = [
    {"id": "007", "question": 'Say "NA",\nplease.', "answer": "NA"},
    {"id": "8", "question": "Café\tor tea?", "answer": "0.10"},
    *({"id": f"n{n}", "question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(9)),
]
PLANETS = ["Mars", "Venus", "Saturn"]


def save(path, rows):
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
            book.active.append(cells)
        book.save(path)
    elif path.suffix == ".parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def load(tmp_path):
    def load(rows, suffix=".jsonl", **env_args):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}"
        if isinstance(rows, bytes):
            path.write_bytes(rows)
        return make(str(path) if isinstance(rows, bytes) else save(path, rows), {"instructions": ""} | env_args)

    return load


def contents(env):
    return {task: (split, env.reset(task), env.expert()) for split, tasks in env.splits().items() for task in tasks}


def only(env):
    ((_, shown, answer),) = contents(env).values()
    return shown, answer


def is_right(env, reply):
    return env.step(env.parse(reply)).success


# Formats


@pytest.mark.parametrize(
    "suffix",
    [".json", ".csv", ".tsv", *(pytest.param(suffix, marks=pytest.mark.benchmark) for suffix in (".parquet", ".xlsx"))],
)
def test_every_format_gives_the_same_tasks(load, suffix):
    found = contents(load(ROWS, suffix))
    assert found == contents(load(ROWS))
    assert found["007"][1:] == ('Say "NA",\nplease.', "NA") and found["8"][2] == "0.10"


def test_the_released_ids_and_splits_stay(load):
    rows = [{"question": f"Which is number {n}?", "choices": PLANETS, "answer": n % 3} for n in range(5)]
    assert load(rows).splits() == {
        "train": ["a9d1c11938ee6916", "539fee70522a10ca", "42b417a461bccb42", "b800db73acc74725"],
        "test": ["23c23622bb85a2a5"],
    }  # as release 0.1.0 gave them


def released_tables():
    """Tables that the first releases read correctly, with their --env_args."""
    sums = [{"question": f"What is  {n} + 1?", "answer": n + 1} for n in range(30)]
    system, reply = {"role": "system", "content": "Be exact. "}, {"role": "assistant", "content": "Yes."}
    users = [{"role": "user", "content": row["question"]} for row in sums]
    parts = [{"role": "user", "content": [{"type": "text", "text": row["question"]}]} for row in sums]
    verl = {"reward_model": {"ground_truth": "2"}, "extra_info": {"split": "train"}}
    return {
        "sums.csv": (sums * 2, {}),
        "ids.tsv": ([row | {"id": f"{n}.10", "split": ["", "Hard"][n % 2]} for n, row in enumerate(sums)], {}),
        "template.json": ([row | {"Body": "Add."} for row in sums], {"question": "{Body} {Question}"}),
        "column.jsonl": ([row | {"context": "Add."} for row in sums], {"question": "question"}),
        "solutions.jsonl": ([{"problem": row["question"], "solution": r"So \boxed{2}."} for row in sums], {}),
        "verl.csv": ([{"prompt": [system, user], **verl} for user in users], {}),
        "beside.jsonl": ([row | {"prompt": [system, user]} for row, user in zip(sums, users, strict=True)], {}),
        "chats.jsonl": ([{"messages": [system, users[0], reply, part, reply]} for part in parts], {}),
        "choices.jsonl": ([{"question": "Which?", "choices": [n, "x", "y"], "answer": "ABC"[n]} for n in range(3)], {}),
    }


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("sums.csv", "9b305e7f13e4"),
        ("ids.tsv", "880df6971a6c"),
        ("template.json", "ba23cd82d017"),
        ("column.jsonl", "9b305e7f13e4"),
        ("solutions.jsonl", "9b305e7f13e4"),
        ("verl.csv", "b9400942c280"),
        ("beside.jsonl", "9b305e7f13e4"),
        ("chats.jsonl", "3c439ef60616"),
        ("choices.jsonl", "ab608276bca8"),
    ],
)
def test_a_stopped_run_finds_its_ids_and_splits(tmp_path, name, digest):
    rows, env_args = released_tables()[name]
    env = make(save(tmp_path / name, rows), env_args)
    assert hashlib.sha256(json.dumps(env.splits()).encode()).hexdigest()[:12] == digest  # recorded with 842742d


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n,,\n" + text + "\n\n,,\n",
        lambda text: text.replace("id,question,answer", "ID, Question , ANSWER,"),
        lambda text: text + text,
        lambda text: text.replace("\n", "\r"),
        lambda text: 'My "quiz",,\nBy: Ann; 2024\n\n' + text,
        lambda text: "sep=,\n" + text,
        lambda text: f"```csv\n{text}```\n",
    ],
)
def test_the_way_a_csv_file_was_saved_does_not_matter(load, tmp_path, change):
    text = Path(save(tmp_path / "clean.csv", ROWS)).read_text("utf-8")
    assert contents(load(change(text).encode(), ".csv")) == contents(load(ROWS))


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize(("suffix", "encoding"), [(".csv", "cp1252"), (".txt", "utf-16"), (".tsv", "utf-8-sig")])
def test_excels_separators_and_encodings(load, separator, suffix, encoding):
    text = f"Answer{separator}Question\r\n6{separator}A crêpe costs 3 €, so what do two cost?\r\n"
    assert only(load(text.encode(encoding), suffix)) == ("A crêpe costs 3 €, so what do two cost?", "6")


def test_a_quote_in_a_plain_tsv_is_text(load):
    text = 'question\tanswer\n"Emma" is by whom?\tAusten\nDitto?\t"\nTwo inches?\t2"\n"Say ""a""."\ta\n'
    found = {shown: answer for _, shown, answer in contents(load(text.encode(), ".tsv")).values()}
    assert found == {'"Emma" is by whom?': "Austen", "Ditto?": '"', "Two inches?": '2"', 'Say "a".': "a"}


def test_decimal_commas(load):
    env = load(b"id;question;answer\na;Half of 7?;3,5\nb;Half of 2501?;1.250,5\nc;Loss?;(3)\nd;More?;2 250,5", ".csv")
    assert [contents(env)[task][2] for task in "abcd"] == ["3.5", "1250.5", "(3)", "2250.5"]
    assert "(3) in line 4 is not read as a negative" in env.notes_for_user()
    env = load(b"id;question;answer\na;Roots?;3,5\nb;Sum?;1,250\nc;Half?;\\frac12", ".csv")
    assert [contents(env)[task][2] for task in "ab"] == ["3,5", "1,250"]


def test_json_in_its_usual_layouts(load):
    as_lines = "\n".join(map(json.dumps, ROWS))
    pandas = {column: {str(n): row[column] for n, row in enumerate(ROWS)} for column in ROWS[0]}
    wrapped = {"version": 2, "authors": [{"name": "Ann"}], "data": ROWS}
    for text in (json.dumps(wrapped), json.dumps(pandas), as_lines):
        assert contents(load(text.encode(), ".json")) == contents(load(ROWS))
    assert contents(load(json.dumps(ROWS, indent=1).encode(), ".jsonl")) == contents(load(ROWS))
    assert contents(load(gzip.compress(as_lines.encode()), ".jsonl.gz")) == contents(load(ROWS))
    by_split = json.dumps({"test": ROWS[:1], "train": ROWS[1:2]}).encode()
    assert load(by_split, ".json").splits() == {"train": ["8"], "test": ["007"]}


@pytest.mark.benchmark
def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes"])
    for name, id, answer in [("Train", 1.0, 0.1 + 0.2), ("Test", 2, datetime.date(1969, 7, 20))]:
        sheet = book.create_sheet(name)
        for cells in [["A quiz"], [None, "id", "Question", "Answer"], [], [None, id, f"{name}?", answer]]:
            sheet.append(cells)
    book.save(tmp_path / "q.xlsx")
    found = contents(make(str(tmp_path / "q.xlsx"), {"instructions": ""}))
    assert found == {"1": ("train", "Train?", "0.3"), "2": ("test", "Test?", "1969-07-20")}


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".csv", b"task,answer\nOne?,1", 'no row names the column "question". It begins with: task,answer'),
        (".csv", b"question;answer\nOne?;0,5\nTwo?;1,250", "line 3: the answer 1,250 has two readings beside 0,5"),
        (".csv", b'question,answer\n"A\nB",1\nOne, or two?,1', "line 4: .*more cells than the header"),
        (".csv", b'question,answer\n"One?,1\nTwo?,2', "line 2: its quotes do not match"),
        (".csv", b"question,answer,Answer\nOne?,1,2", "appears twice"),
        (".csv", "question,answer\nСколько будет дважды два?,4".encode("cp1251"), "unknown encoding"),  # noqa: RUF001
        (".csv", b"messages\n\"[{'role': 'user', 'content': 'Hi'}, {'role': 'assis\"", "neither JSON nor"),
        (".jsonl.gz", b"not gzip", "cannot be read"),
        (".csv", b"question,answer\n", "has no questions"),
        (".json", b'[{"question": "One?"},\n]', "this is not JSON .*line 2"),
        (".json", b'[{"question": "One?", "answer": 1, "answer": 2}]', '"answer" appears twice'),
        (".jsonl", b'{"question": "A?"}\n{"question": "B?", "question": "C?"}', 'line 2: .*"question" appears twice'),
        (".json", b'["One?", "Two?"]', "row 1: this is not an object"),
        (".json", b'[{"question": "One?"}, {"task": "Two?"}]', 'row 2: it needs the field "question"'),
        pytest.param(".parquet", b"not Parquet", "(?i)parquet magic bytes", marks=pytest.mark.benchmark),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(load, suffix, text, cause):
    if suffix == ".parquet":
        pytest.importorskip("pyarrow")
    with pytest.raises(UsageError, match=cause):
        load(text, suffix)


@pytest.mark.benchmark
def test_a_dataset_keeps_its_splits_and_loses_training_rows_that_are_held_out(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "sums").mkdir()
    save(folder / "train.parquet", ROWS[:8])
    save(folder / "test.parquet", ROWS[7:])
    ids = [row["id"] for row in ROWS]
    datasets.load_dataset(str(folder)).save_to_disk(tmp_path / "saved")
    for name in (f"hf:{folder}", str(folder), str(tmp_path / "saved")):
        assert make(name).splits() == {"train": ids[:7], "test": ids[7:]}
        assert "1 rows repeat another's question and are left out, first train row 8" in make(name).notes_for_user()
    tenth = datasets.Dataset.from_list([{"question": "A tenth?", "answer": 0.1}])
    tenth.cast_column("answer", datasets.Value("float32")).save_to_disk(tmp_path / "tenth")
    assert only(make(str(tmp_path / "tenth")))[1] == "0.1"
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="holds neither Parquet files nor a dataset"):
        make(str(tmp_path / "empty"))
    with pytest.raises(UsageError, match=r"(?s)Cannot load hf:.*env_args\.config"):
        make(f"hf:{folder}", {"config": "absent"})


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("q.xlsx", "openpyxl", "xlsx"), ("q.parquet", "pyarrow", "datasets"), ("", "datasets", "datasets")],
)
def test_a_missing_extra_is_named_with_its_command(tmp_path, monkeypatch, name, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / (name or "train.parquet")).touch()
    with pytest.raises(UsageError, match=rf'{package} is not installed.*pip install "\.\[{extra}\]"'):
        make(str(tmp_path / name))


def test_another_split_can_be_the_one_to_train_on(load):
    rows = [row | {"split": split} for row, split in zip(ROWS, ["train_sft", "test_sft"], strict=False)]
    assert load(rows, train_split="train_sft").splits() == {"train": ["007"], "test_sft": ["8"]}
    with pytest.raises(UsageError, match="must be one of train_sft, test_sft"):
        load(rows, train_split="sft").splits()


# Columns


def test_columns_are_named_or_templated(load):
    rows = [{"Body": "A crate holds 12 pears, and 5 are sold.", "Question": "How many {are} left?", "Result": 7.0}]
    env = load(rows, question=r"{body} {Question} Use \boxed{} or {{this}}.", answer="result")
    assert only(env) == (r"A crate holds 12 pears, and 5 are sold. How many {are} left? Use \boxed{} or {this}.", "7.0")
    env = load(rows, question="question", answer="Result", instructions="Be brief.")
    assert only(env)[0] == "How many {are} left?\nBe brief." and env.notes_for_user().endswith("columns: Body")
    for typo in ("bodyy", "body.text"):
        with pytest.raises(UsageError, match=f'needs the field "{typo}"'):
            load(rows, question=f"{{{typo}}} {{Question}}")
    with pytest.raises(UsageError, match=r'"Solution" is missing.*The columns are: Body, Question, Result'):
        load(rows, answer="Solution")


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"Passage": "Ann has a fig.", "question": "Who has?"}, "Ann has a fig.\n\nWho has?"),
        ({"context": ["Ann has.", "Bob has not."], "question": "Who?"}, "Ann has.\nBob has not.\n\nWho?"),
        ({"context": "Ann has one.", "question": "Ann has one. Who has?"}, "Ann has one. Who has?"),
        ({"question": "Add 5 to it.", "input": 5}, "Add 5 to it.\n\n5"),
        ({"instruction": "Reverse it.", "input": "ab", "output": "ba"}, "Reverse it.\n\nab"),
        ({"question": "Add 2, 3 and 4.", "a": 2, "b": 3, "c": 4, "answer": 9}, "Add 2, 3 and 4."),
    ],
)
def test_the_question_is_whole(load, row, shown):
    assert only(load([row]))[0] == shown


@pytest.mark.parametrize("cell", ["['grey', 'gray']", "['grey' 'gray']", '["grey","gray"]'])
def test_a_list_of_answers_in_a_spreadsheet(load, cell):
    only(env := load([{"question": "Ash?", "answer": cell}], ".csv"))
    assert is_right(env, "gray") and not is_right(env, "greygray")
    assert only(load([{"question": "Sort them.", "answer": cell}]))[1] == cell  # JSON could have held a list
    assert only(load([{"question": "Range?", "answer": "[1, 2]"}], ".csv"))[1] == "[1, 2]"


# Chats

SYSTEM, USER = {"role": "system", "content": "Be exact. "}, {"role": "user", "content": "1 + 1?"}
REPLY, AGAIN = {"role": "assistant", "content": "Answer: 2"}, {"role": "user", "content": "Sure?"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
}
RESULT = {"role": "tool", "content": "2"}


def prompt_of(env):
    [task] = env.splits()["train"]
    return [*env.earlier_messages(task), env.reset(task)], env.demonstrated_chat(task)


def share_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("row", "prompt", "replies"),
    [
        ({"prompt": [SYSTEM, USER], "reward_model": {"ground_truth": "2"}}, [SYSTEM, USER], []),
        ({"prompt": [USER], "completion": [REPLY]}, [USER], [REPLY]),
        ({"messages": [SYSTEM, USER, REPLY, AGAIN, REPLY]}, [SYSTEM, USER, REPLY, AGAIN], [REPLY]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "1 + 1?"}]}]}, [USER], []),
        ({"question": "Sure?", "messages": [USER, REPLY, AGAIN]}, [USER, REPLY, AGAIN], []),
        ({"messages": [USER, CALL, RESULT, REPLY], "tools": [TOOL]}, [USER, CALL, RESULT], [REPLY]),
        (
            {
                "system": "Be exact.",
                "conversations": share_gpt(
                    ("human", "1 + 1?"),
                    ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
                    ("observation", "2"),
                    ("gpt", "Answer: 2"),
                ),
                "tools": json.dumps([TOOL]),
            },
            [{"role": "system", "content": "Be exact."}, USER, CALL, RESULT],
            [REPLY],
        ),
    ],
)
def test_a_chat_keeps_its_roles(tmp_path, suffix, row, prompt, replies):
    env = make(save(tmp_path / f"chat{suffix}", [row | {"id": "q"}]))
    assert prompt_of(env) == ([*prompt[:-1], prompt[-1]["content"]], prompt + replies if replies else [])
    assert list(env.task_tools("q")) == ([TOOL] if "tools" in row else [])


def test_the_calls_in_a_reply_are_one_answer(tmp_path):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    rows = [{"id": count, "prompt": [USER], "tools": [TOOL], "answer": call * count} for count in (1, 2)]
    path = save(tmp_path / "calls.jsonl", [*rows, {"id": 0, "question": "None?", "answer": "No"}])
    env = make(path)
    for task, tools in [("1", [TOOL]), ("0", [])]:
        env.reset(task)
        assert list(env.tools) == tools

    (tmp_path / "own.py").write_text("def check(reply, row): return reply.count('add') == row['id']")
    bare = '{"name":"add","arguments":{"a":1}}\n'
    for env_args in ({}, {"checker": f"{tmp_path / 'own.py'}:check"}):
        pool = Pool(path, env_args, 0)
        for task, count, reply in itertools.product((1, 2), (1, 2), (call, bare)):
            pool.call(0, "reset", str(task)).result()
            assert pool.act(0, reply * count).result().success == (task == count)
        pool.close()


def test_a_chat_as_numpy_prints_it_keeps_its_reply_from_the_student(load):
    tricky = {"role": "user", "content": "Is ['a' 'b'] an array(x, dtype=int)? It's \"odd\"."}
    call = CALL | {"tool_calls": numpy.array(CALL["tool_calls"])}
    env = load([{"messages": str(numpy.array([tricky, call, RESULT, REPLY]))}], ".csv")
    assert prompt_of(env) == ([tricky, CALL, "2"], [tricky, CALL, RESULT, REPLY])


def test_a_system_message_can_be_given_or_replaced(load):
    ours = {"role": "system", "content": "Be kind."}
    for row in ({"question": "1 + 1?"}, {"prompt": [SYSTEM, USER]}):
        assert prompt_of(load([row], system="Be kind."))[0] == [ours, "1 + 1?"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": [USER], "images": [{"path": "x.png"}]}, 'the column "images"'),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": "x.png"}]}]}, '"image_url"'),
    ],
)
def test_pictures_are_refused_by_name(load, row, name):
    with pytest.raises(UsageError, match=f"line 1: .*{name}"):
        load([row])


def test_rows_without_answers_serve_distillation_alone(student, teacher, tmp_path):
    rows = [ROWS[0], *({"question": row["question"], "answer": None} for row in ROWS[1:])]
    settings = SMALL | {"student": student, "env": save(tmp_path / "q.jsonl", rows), "out": str(tmp_path / "run")}
    with pytest.raises(UsageError, match=r'(?s)line 2: "answer" is missing.* 10 of 11 rows.*grpo\.py needs a reward'):
        grpo.train(grpo.Config(**settings))
    with pytest.raises(UsageError, match="needs a reward"):
        grpo.train(grpo.Config(**settings | {"env": "mix", "env_args": {"train": {"env": settings["env"]}}}))
    assert not (tmp_path / "run").exists()
    opd.train(opd.Config(**settings | {"updates": 1}, teacher=teacher))
    assert all(line["gradient_norm"] > 0 for line in lines(tmp_path / "run" / "metrics.jsonl"))
    assert check(settings["env"], {}, 3)
    env = make(settings["env"])
    assert "<action>" not in env.reset(next(t for t in env.splits()["train"] if t != "007"))


# Choices


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    "cells",
    [
        {"choices": PLANETS},
        {"Options": ["A)Mars", "B)Venus", "C)Saturn"]},
        {"options": "A) Mars B) Venus C) Saturn"},
        {"choices": {"text": PLANETS, "label": ["A", "B", "C"]}},
        {"options": dict(zip("ABC", PLANETS, strict=True))},
        {"choices": "['Mars' 'Venus'\n 'Saturn']"},
        {"choices": "Mars | Venus | Saturn"},
        {"choices": "Mars; Venus; Saturn"},
        {"A": "Mars", "B": "Venus", "C": "Saturn", "D": "", "n": 7},
        {"Option C": "Saturn", "Option B": "Venus", "Option A": "Mars"},
    ],
)
def test_choices_are_shown_as_letters(load, suffix, cells):
    for answer in [1, "1", 1.0, "B", "b", "(B)", "venus"]:
        env = load([{"question": "The hottest?", **cells, "answer": answer}], suffix)
        assert only(env) == ("The hottest?\nA) Mars\nB) Venus\nC) Saturn", "B")


def test_an_answer_may_be_the_tables_own_label(load):
    for choices in ({"text": PLANETS, "label": ["1", "2", "3"]}, dict(zip("123", PLANETS, strict=True))):
        assert only(load([{"question": "The hottest?", "choices": choices, "answerKey": "2"}]))[1] == "B"


def test_a_reply_picks_one_choice(load):
    only(env := load([{"question": "The hottest?", "choices": PLANETS, "answer": 1}], checker="choice"))
    right = ["B", "(b)", "B) Venus", "B. Venus", r"\boxed{\text{B}}", "**B**", "venus.", "So the answer is (B)."]
    wrong = ["", "A", "Mars", "1", "A) Mars B) Venus", "B) Venus C) Saturn", "But no", "AB"]
    assert [reply for reply in right + wrong if is_right(env, reply)] == right


@pytest.mark.parametrize(
    ("choices", "answers", "letters", "warning"),
    [
        (["2", "1", "5"], ["0", "2"], "AC", ""),  # no choice is 0
        (["2", "1", "5"], ["5", "2"], "CA", ""),  # no index is 5
        (["2", "1", "5"], [2, 1], "CB", "read as an index from 0"),
        (PLANETS, ["B", "Saturn", "Mars"], "BCA", ""),
        (PLANETS, [1, 3], "AC", "read as an index from 1"),
        (PLANETS, ["B", "Pluto"], "BPluto", "name none of their choices"),
    ],
)
def test_the_whole_table_tells_an_index_from_a_text(load, choices, answers, letters, warning):
    rows = [{"id": i, "question": f"Q{i}", "choices": choices, "answer": answer} for i, answer in enumerate(answers)]
    env = load(rows)
    assert "".join(found[2] for _, found in sorted(contents(env).items())) == letters
    assert warning in env.notes_for_user() and ("Warning" in env.notes_for_user()) == bool(warning)


def test_one_question_with_other_choices_is_another_task(load):
    rows = [{"question": "Which is true?", "choices": PLANETS[i:], "answer": i} for i in range(2)]
    assert sorted(answer for *_, answer in contents(load(rows)).values()) == ["A", "B"]
    assert len(contents(load([row | {"answer": 0} for row in rows]))) == 2


def test_shuffled_choices_keep_their_answer(load):
    draw, rows = random.Random(0), []
    for number in range(50):
        choices = [str(value) for value in draw.sample(range(8), draw.randint(2, 6))]
        rows.append({"id": number, "question": f"Q{number}", "choices": choices, "answer": number % len(choices)})
    env = load(rows, ".csv")
    for row in rows:
        env.reset(str(row["id"]))
        assert [is_right(env, text) for text in row["choices"]] == [
            i == row["answer"] for i in range(len(row["choices"]))
        ]


# Checkers


def test_a_users_checker_gets_the_reply_and_the_row_as_stored(load, tmp_path):
    (tmp_path / "scale_beside_a_checker.py").write_text("SCALE = 4")
    (file := tmp_path / "mine.py").write_text(
        "from scale_beside_a_checker import SCALE\n"
        "def length(reply, row): return len(reply) / (SCALE * row['Words'][0])\n"
        "def forgets(reply, row): pass\n"
        "def verl(reply, row): return {'score': 0.5, 'acc': reply == row['answer']['is'], 'pred': reply}\n"
    )
    path = save(tmp_path / "q.jsonl", [{"id": 1, "question": "Write.", "Words": [2.5], "answer": {"is": "x"}}])
    env = make(path, {"checker": f"{file}:length"})
    assert env.reset("1") == "Write." and not env.without_reward
    steps = [env.step(env.parse(reply)) for reply in ("<think>Hm.</think>Answer: 1", "0123456789")]
    assert [(step.reward, step.success, step.done) for step in steps] == [(0.9, False, True), (1.0, True, True)]

    only(env := make(path, {"checker": f"{file}:verl"}))
    step = env.step("x")
    assert (step.reward, step.success, step.info) == (0.5, True, {"acc": 1.0})

    pool = Pool(path, {"checker": f"{file}:forgets"}, 1)
    pool.call(0, "reset", "1")
    with pytest.raises(EnvError, match=r"must return true, false, a number or .*, not None"):
        pool.act(0, "x").result()
    pool.close()
    for checker, cause in [(f"{file}:absent", "has no function absent"), ("maths", "must be exact, math, choice")]:
        with pytest.raises(UsageError, match=cause):
            make(path, {"checker": checker})


@pytest.fixture
def real():
    if not REAL.is_dir():
        pytest.skip("BENCHMARK_DATA has no questions/")
    return lambda name: lines(REAL / f"{name}.jsonl")


@pytest.mark.benchmark
def test_the_default_checker_agrees_with_qwens_grader_on_real_replies(real, load):
    rows, agreements = real("math_replies"), []
    env = load([row | {"id": number} for number, row in enumerate(rows)])
    for number, row in enumerate(rows):
        env.reset(str(number))
        agreements += [is_right(env, r) == verdict for r, verdict in zip(row["replies"], row["correct"], strict=True)]
    assert len(agreements) == 400 and sum(agreements) >= 398


PUBLISHED = {  # what the student needs of each row
    "aime24": lambda row: [row["problem"]],
    "aqua": lambda row: [row["question"], *(option[2:] for option in row["options"])],
    "gsm8k_test": lambda row: [row["question"]],
    "gsm8k_train": lambda row: [row["question"]],
    "math_replies": lambda row: [row["question"]],
    "mmlu_stem": lambda row: [row["question"], *row["choices"]],
    "sat_math": lambda row: [row["question"], *re.split(r"\b[A-D][.)] ?", row["options"])],
    "svamp": lambda row: [row["Body"], row["Question"]],
}


@pytest.mark.benchmark
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_files_have_their_whole_questions_and_answers(real, name):
    env = make(str(REAL / f"{name}.jsonl"))
    for row, task in zip(real(name), env.evaluation_splits()["test"], strict=True):
        shown = env.reset(task)
        assert all(part.strip() in shown for part in PUBLISHED[name](row))
        assert is_right(env, env.reply(env.expert()))
        if name.startswith("gsm8k"):
            demonstrated = env.demonstrated_chat(task)[-1]["content"]
            assert row["answer"] in demonstrated and is_right(env, demonstrated) and is_right(env, row["answer"])


@pytest.mark.benchmark
def test_published_files_train(real, student, tmp_path):
    parts = [{"env": str(REAL / f"{name}.jsonl")} for name in PUBLISHED]
    settings = {"student": student, "env": "mix", "env_args": {"train": parts}, "max_context": 4096, "updates": 1}
    grpo.train(grpo.Config(**SMALL | settings, env_workers=1, out=str(tmp_path)))
    assert lines(tmp_path / "metrics.jsonl")[0]["env_steps"] == 8


def test_a_text_in_env_args_stays_text_though_it_would_parse_as_yaml(tmp_path):
    texts = {"a": "End with Answer: NUMBER", "b": "[x]", "c": "# Task", "d": "- one", "e": "{a: b}", "f": "", "g": "-"}
    given = texts | {"world": "3", "rate": "1e-6", "flag": "true", "nested": {"n": "3"}}
    (file := tmp_path / "c.yaml").write_text(json.dumps({"env_args": given}))
    for flags in ["--env_args", json.dumps(given)], ["--config", str(file)]:
        assert parse(opd.Config, {}, flags).env_args == given | {"world": 3, "rate": 1e-6, "flag": True}
