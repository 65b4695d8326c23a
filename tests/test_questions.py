"""A user's own questions, from a file."""

import json
import unicodedata
from pathlib import Path

import pytest

from envs import UsageError, _jsonl, make
from envs.check import check
from envs.pool import Pool

EXAMPLE = Path(__file__).parent.parent / "docs" / "envs" / "questions.jsonl"
GOOD = '{"question": "One?", "answer": 1}'


@pytest.fixture
def load(tmp_path):
    """An environment from rows, or from a file's bytes."""

    def load(rows, **env_args):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_bytes(rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows)).encode())
        return make(str(path), env_args)

    return load


def sums(numbers, **fields):
    return [{"question": f"What is {n} + 1?", "answer": n + 1, **fields} for n in numbers]


def contents(env):
    return {
        task: (split, env.reset(task), env.expert(), env.skills(task), env.task_type(task))
        for split, tasks in env.splits().items()
        for task in tasks
    }


@pytest.mark.parametrize("reasoning", [True, False])
def test_the_example_passes_the_check(reasoning):
    assert check(str(EXAMPLE), {"reasoning": reasoning}, 20)


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("Paris", "  paris. ", True),
        ("Paris", "Paris, or Rome", False),
        ("Paris", "<think>Paris</think>Rome", False),
        ("Paris", "<think>Rome?</think>\n<action>Paris</action>", True),
        ("Paris", "<action>Paris</action> No: <action>Rome</action>", False),
        ("Paris", "I think so. <answer>Paris</answer>", True),
        ("Paris", "It is on the Seine.\n**Final answer:** Paris\nI hope this helps.", True),
        ("Paris", "The answer is: **Paris**.", True),
        ("New York", "new\n york", True),
        ("café", unicodedata.normalize("NFD", "CAFÉ"), True),
        ("x²", "x2", False),
        (["grey", "gray"], "Gray", True),
        (["grey", "gray"], "grey gray", False),
        (True, "True", True),
        (0, "0", True),
        (0, "", False),
        (".", "", False),
        (1200, "1,200.00", True),
        (1200, "1.2e3", True),
        (12, "1,2", False),
        (500, "0,500", False),
        (0.5, ".50", True),
        (0.5, "1/2", False),
        (-3, "\N{MINUS SIGN}3", True),
        (-3, "3", False),
        (10**30, str(10**30 + 1), False),
        (5, "1e99999999999999999999", False),
        (r"\frac{1}{2}", r"So it is $\boxed{\frac{1}{2}}$.", True),
        (r"\{1", r"\boxed{\{1}", True),
        (5, r"\boxed{5} or rather \boxed{6}", False),
        (5, r"\boxed{5", False),
        (5, "Answer: $5$", True),
        ("Two and three make five.\n#### 5", "5", True),
        (r"Adding them gives \boxed{5}.", "5.0", True),
        (18, "So the answer is:\n\\[\n\\boxed{18}\n\\]", True),
        (18, "The answer is:\n$$\n18\n$$", True),
        ("The answer is:\n\\[\n\\boxed{18}\n\\]", "The answer is:\n\\[\n\\boxed{19}\n\\]", False),
        (18, "For the answer: add both.\nThat is \\boxed{18}.", True),
        (18, "A guess is \\boxed{17}.\nFinal answer: 18", True),
        (18, "**Final Answer: 18**", True),
        (18, "**Final Answer**: \\(18\\)", True),
        (18, "Nine and nine. #### 18", True),
        (23, "2**3", False),
        ("(3,4)", "(3, 4)", True),
        (12, "1 2", False),
        (1200, "1, 200", False),
        (r"\dfrac{2}{7}", r"\boxed{\frac{2}{7}}", True),
        (r"4,\!100", r"\boxed{4{,}100}", True),
        (r"35^\circ", "35", True),
        (64000, "$64,000", True),
        ("B", r"\boxed{\text{B}}", True),
        ("B", "(B)", True),
        ("B", "B) Venus", True),
        ("B", "B) Venus or C) Mars", False),
        ("B", "Because", False),
        ("Paris", "\ud800\x00" + "<answer>\\boxed{answer: " * 5000, False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_matching(load, answer, reply, right):
    env = load([{"id": "q", "question": "What?", "answer": answer}])
    env.reset("q")
    step = env.step(action := env.parse(reply))
    assert (step.done, step.success, step.valid) == (True, right, bool(reply))
    assert action in reply
    assert env.parse(env.reply(env.expert())) == env.expert()


def test_the_student_sees_neither_hint_nor_answer(load):
    env = load([{"id": 7, "question": "Which bird?", "answer": "wren", "hint": "tiny", "type": "Birds"}])
    initial = env.reset("7")
    seen = env.instructions + initial + env.step("owl").observation
    assert "Which bird?" in seen and "wren" not in seen and "tiny" not in seen
    assert (env.goal("7", initial), env.skills("7"), env.task_type("7")) == ("Which bird?", "tiny", "birds")


def test_an_answer_replaces_a_missing_hint_with_one_warning(load, capsys):
    rows = [*sums([1], id="a", hint="Count on."), *sums([2], id="b", hint=float("nan")), *sums([3], id="c")]
    assert [*map(load(rows, answer_as_hint=False).skills, "abc")] == ["Count on.", "", ""]
    assert not capsys.readouterr().err
    assert [*map(load(rows).skills, "abc")] == ["Count on.", "The answer is: 3", "The answer is: 4"]
    assert capsys.readouterr().err.count("2 of 3 questions have no hint") == 1


def test_ids_and_splits_stay_when_lines_are_added_moved_or_corrected(load):
    few, many = contents(load(sums(range(100)))), contents(load(sums(range(2000))[::-1]))
    assert few.items() < many.items()
    assert sum(split == "test" for split, *_ in many.values()) == pytest.approx(400, abs=54)  # 3 deviations
    assert load(sums(range(100), answer=0, hint="New.")).splits() == load(sums(range(100))).splits()


def test_an_editors_spaces_change_no_id(load):
    retyped = [row | {"question": row["question"].replace(" ", "\xa0 ")} for row in sums(range(20))]
    assert load(retyped).splits() == load(sums(range(20))).splits()


def test_two_questions_fill_both_splits(load):
    for start in range(40):
        assert [*map(len, load(sums([start, start + 1])).splits().values())] == [1, 1]
    assert [*load(sums([0])).splits()] == ["train"]


def test_named_splits_leave_the_rest_for_training(load):
    rows = [*sums([0], id="a", split="Hard "), *sums([1], id="b", split="TRAIN"), *sums(range(2, 40))]
    splits = load(rows).splits()
    assert ([*splits], splits["hard"], len(splits["train"])) == (["train", "hard"], ["a"], 39)


def test_a_repeated_question_never_straddles_the_splits(load):
    assert contents(load(sums(range(30)) * 2)) == contents(load(sums(range(30))))
    twins = [row | {"id": f"{n}{twin}"} for n, row in enumerate(sums(range(30))) for twin in "ab"]
    held_out = load(twins).splits()["test"]
    assert len(held_out) == 2 * len({task[:-1] for task in held_out})


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff\n" + text,
        lambda text: text.replace("\n", "\r\n \r\n"),
        lambda text: text.replace('"question"', '"Question"').replace('"hint"', '" HINT"'),
        lambda text: text.replace('"answer": 42', '"answer": " 42", "source": {"page": [1]}'),
    ],
)
def test_the_way_a_file_was_saved_does_not_matter(load, change):
    assert contents(load(change(EXAMPLE.read_text("utf-8")).encode())) == contents(make(str(EXAMPLE)))


def test_text_stays_as_typed(load):
    env = load('{"id": 1.10, "question": "A\u2028B \\ud800", "answer": 0.10}'.encode())
    assert env.reset("1.10").startswith("A\u2028B ?\n") and env.expert() == "0.10"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "Two?", "answer": 2', "not JSON"),
        ("{'question': 'Two?', 'answer': 2}", "not JSON"),
        (f"[{GOOD}]", "not a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"question": "Caf\xe9?", "answer": 2}', "not UTF-8"),
        ('{"task": "Two?", "answer": 2}', 'needs the field "question". It has: task, answer'),
        ('{"question": " ", "answer": 2}', '"question" is missing or empty'),
        ('{"question": "Two?", "answer": "<answer></answer>"}', '"answer" is missing or empty'),
        ('{"question": "Two?", "answer": {"text": 2}}', '"answer" must be a text'),
        ('{"question": "Two?", "answer": 2, "hint": ["a"]}', '"hint" must be a text'),
        ('{"question": "Two?", "answer": 2, "Answer": 3}', '"Answer" appears twice'),
        ('{"question": "One?", "answer": 2}', "line 1 has the same question"),
        ('{"question": "Two?", "answer": 2, "id": "x"}', "line 2 has the same id"),
        ('{"question": "One?", "answer": 1, "id": "y", "split": "test"}', "line 1 has the same question in another"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_refused_with_its_number(load, line, cause):
    with pytest.raises(UsageError, match=f"jsonl, line 4: .*{cause}"):
        load(f'{GOOD}\n{{"question": "Nil?", "answer": 0, "id": "x"}}\n\n{line}\n'.encode("latin-1"))


def test_other_bad_input(load, tmp_path):
    with pytest.raises(UsageError, match="There is no file"):
        make(str(tmp_path / "absent.jsonl"))
    with pytest.raises(UsageError, match="has no questions"):
        load(b"\n\n")
    with pytest.raises(UsageError, match="line 1: this is not UTF-8"):
        load(GOOD.encode("utf-16"))
    with pytest.raises(UsageError, match="reasoning must be true or false"):
        load(sums([1]), reasoning="no")
    with pytest.raises(UsageError, match="Its arguments are: reasoning, answer_as_hint"):
        load(sums([1]), path="other.jsonl")
    with pytest.raises(UsageError, match="no question with the id 'b'"):
        load(sums([1], id="a")).reset("b")


def test_a_file_is_read_once_for_all_slots_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, read = [], _jsonl.read
    monkeypatch.setattr(_jsonl, "read", lambda *given, **options: reads.append(1) or read(*given, **options))
    (path := tmp_path / "own.JSONL").write_text("\n".join(json.dumps(sums([n], id=n)[0]) for n in range(64)))
    pool = Pool(str(path), {}, 1)
    for slot in range(64):
        pool.call(slot, "reset", str(slot))
    assert all(pool.call(slot, "step", str(slot + 1)).result().success for slot in range(64))
    assert len(reads) == 1
    pool.close()
    path.write_text(GOOD)
    assert len(contents(make(str(path)))) == 1
