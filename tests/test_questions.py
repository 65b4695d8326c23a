"""A user's own questions, from a file."""

import asyncio
import json
import pickle
import random
import time
import unicodedata
from pathlib import Path

import pytest

from envs import UsageError, _answers, _tables, make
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


def test_the_example_passes_the_check():
    assert check(str(EXAMPLE), {}, 20)


def test_without_reasoning_the_bare_answer_is_asked_for_and_demonstrated(load):
    env = load(sums([4], id="q", solution="Count on from 4."), reasoning=False)
    assert env.reset("q") == "What is 4 + 1?\nReply with the answer alone."
    assert (env.demonstrated_chat("q"), env.reply(env.expert())) == ([], "5")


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
        (0.5, "1/2", True),
        (-3, "\N{MINUS SIGN}3", True),
        (-3, "3", False),
        (10**30, str(10**30 + 1), False),
        (5, "1e99999999999999999999", False),
        (r"\frac{1}{2}", r"So it is $\boxed{\frac{1}{2}}$.", True),
        (r"\{1", r"\boxed{\{1}", True),
        (5, r"\boxed{5} or rather \boxed{6}", False),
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
        (18, "**$18$**.", True),
        (18, "<action>**18**</action>", True),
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
        ("B", "So the answer is B. Mars is colder.", True),
        ("B", "The answer is B or C.", False),
        ("Paris", "The answer is Paris. It lies on the Seine.", True),
        ("St. Louis", "Answer: St. Louis", True),
        ("listen", "silent", False),
        ("H2O", "OH2", False),
        ("2021-03-04", "2021-04-03", False),
        ("12:30", "2:5", False),
        # Numbers and formulas
        (24, "24 crayons", True),
        (24, "24 km/h", True),
        (24, "24 million", False),
        (24, "n = 24", True),
        ("\uff12\uff14", "24.0", True),
        (24, "It is 24", True),
        (24, "Each box holds 8, so three hold **24** crayons. I hope this helps!", True),
        (24, "Each box costs $8, so three cost $24.", True),
        (24, "<think>It is 24.</think>I make it 25.", False),
        (24, "20 + 4", False),
        (24, "20 + 4 = 24", True),
        (3, "1 2", False),
        ("007", "7", True),
        (1.5, "1 1/2", True),
        (8, "2**3", True),
        (r"\frac{\pi}{2}", "pi/2", True),
        (r"\frac{\sqrt{2}}{2}", r"<action>\frac{1}{\sqrt2}</action>", True),
        (r"2\sqrt{3}", "√12", True),
        (r"\frac{3}{8}", r"That leaves \(1 - \frac{5}{8} = \frac{3}{8}\) of the cake.", True),
        ("(x+1)^2", r"So \boxed{x^2 + 2x + 1}.", True),
        ("(3,4)", "(4, 3)", False),
        ("12.5%", "12.50", True),
        (0.25, "25%", True),
        ("4.5e33", r"4.5 \times 10^{33}", True),
        ("4.5e33", "45" + "0" * 32, True),
        ("3e5", "5e3", False),
        ("1.6e-19", "1.60e-19", True),
        ("1.6e-19", "3.2e-19", False),
        # A reply that has no answer, or goes on after it
        (24, "Three boxes make 24, and from those we take", False),
        (24, "We then take 24 from the", False),
        (24, "23 or 24", False),
        (24, "The answer is 24 crayons, since each box has 8.", True),
        (24, "Answer: **24** (3 boxes of 8)", True),
        (24, "24 crayons per box", True),
        (24, "That must be 23 or 24.", False),
        (24, r"\boxed{23} or \boxed{24}", False),
        (24, "So it cannot be more than 24.", False),
        ("3, 4", r"The roots are $\boxed{4}$ and $\boxed{3}$.", True),
        (r"We get \boxed{3} and \boxed{4}.", "4", False),
        (24, "8 * 3\n#### 24\nAsk me 2 more.", True),
        (24, "Answer: 24. That is 3 times 8.", True),
        (24, "So \\boxed{24}.\nTo test this answer: a third of it is 8.", True),
        ("Paris", "\ud800\x00" + "<answer>\\boxed{x}answer: " * 5000 + "x", False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_matching(load, answer, reply, right):
    env = load([{"id": "q", "question": "What?", "answer": answer}])
    env.reset("q")
    step = env.step(env.parse(reply))
    assert (step.done, step.success, step.valid) == (True, right, bool(reply))
    assert env.step(env.parse(env.reply(env.expert()))).success


SENTENCES = [  # a question, its answer, right replies and wrong ones
    (
        "What is the capital of Cuba?",
        "Havana",
        'The capital is Havana.|Havana is the capital of Cuba.|It\u2019s **Havana**!|Cuba\'s capital is "Havana".',
        "Havana or Lima|not Havana|The capital is not Havana.|Havana is not the capital.|It is Lima or Havana."
        "|Lima is Havana.|Havana, Lima|It is Havana. Or Lima.|It is Havana?|Maybe it is Havana.|It is Old Havana."
        "|It is Havanas.|Cuba is the capital of Havana.|The capital is Lima.|The capital is",
    ),
    ("Lima is in Peru. Havana is in Cuba. Which city is Cuban?", "Havana", "The city is Havana.", "Lima is Havana."),
    ("Is it Havana or Lima?", "Havana", "It is Havana.", "Lima is Havana.|Havana is Lima.|It is Havana or Lima."),
    ("Which city isn't dry, if not Lima?", "Havana", "It is Havana.", "Havana isn't the city.|Havana is not the city."),
    ("Who beat Nadal?", "Federer", "Federer beat Nadal.|Nadal was beat by Federer.", "Federer was beat by Nadal."),
    ("Which state has the city of Wichita?", "Kansas", "Wichita is in Kansas.", "Kansas City|It is Kansas City."),
    ("Name the river of Cairo.", "Nile", "The Nile|The river of Cairo is called the Nile.", "It is the Blue Nile."),
    ("Which note is it?", "F#", "It is F#.", "It is F."),
]


@pytest.mark.parametrize(("question", "answer", "right", "wrong"), SENTENCES, ids=lambda text: text[:12])
def test_a_sentence_that_states_the_answer_is_right_and_a_hedge_is_not(load, question, answer, right, wrong):
    def accepted(choices=None, **env_args):
        env = load([{"id": "q", "question": question, "answer": answer, "choices": choices}], **env_args)
        env.reset("q")
        return [reply for reply in f"{right}|{wrong}".split("|") if env.step(env.parse(reply)).success]

    assert accepted() == right.split("|")
    assert accepted(checker="exact") == []
    if question.endswith("?"):  # otherwise the choices count as a part of what is asked
        assert accepted(choices=["Quito", answer]) == right.split("|")


@pytest.mark.parametrize("question", ["Which city is it?", "Is it Lima, or which city?", "Is it Havana or Lima?"])
def test_no_sentence_is_right_for_two_answers(question):
    draw, right = random.Random(0), 0
    for _ in range(600):
        reply = " ".join(draw.choices(["Havana", "Lima", "is", "is", "it", "or", "not", "city"], k=draw.randint(2, 5)))
        fits = sum(_answers.is_stated(reply, answer, question) for answer in ("Havana", "Lima"))
        assert fits <= 1 and not (fits and {"or", "not"} & set(reply.split())), reply
        right += fits
    assert right > 10


@pytest.mark.parametrize("reply", [r"\boxed{5", r"It is \boxed{5}. No, wait: \boxed{"])
def test_a_reply_that_ends_inside_a_box_is_invalid(load, reply):
    env = load(sums([4], id="q"))
    env.reset("q")
    step = env.step(env.parse(reply))
    assert not step.success and not step.valid


def test_the_exact_checker_takes_only_the_same_number(load):
    env = load([{"id": "q", "question": "What?", "answer": 1200}], checker="exact")
    env.reset("q")
    replies = ["$1,200.0", "1.2e3", "1200%", "2400/2", "It is 1200"]
    assert [env.step(reply).success for reply in replies] == [True, True, True, False, False]


def test_the_time_limit_counts_computing_and_not_waiting(monkeypatch):
    import math_verify

    assert _answers.same_math("1/2", "0.5")  # which also imports all that it needs
    monkeypatch.setattr(_answers, "_SECONDS", 0.3)
    assert not _answers.same_math("9^{9^{9^{9}}}", "18")
    verify = math_verify.verify
    monkeypatch.setattr(math_verify, "verify", lambda *given, **named: time.sleep(0.4) or verify(*given, **named))
    assert _answers.same_math("1/2", "0.5")


def test_the_student_sees_neither_hint_nor_answer(load):
    env = load([{"id": 7, "question": "Which bird?", "answer": "wren", "hint": "tiny", "type": "Birds"}])
    initial = env.reset("7")
    seen = env.instructions + initial + env.step("owl").observation
    assert "Which bird?" in seen and "wren" not in seen and "tiny" not in seen
    assert (env.goal("7", initial), env.skills("7"), env.task_type("7")) == ("Which bird?", "tiny", "birds")


def test_a_missing_hint_is_the_solution_or_else_the_answer(load):
    rows = [
        *sums([1], id="a", hint="Count on.", solution="One more than 1 is 2."),
        *sums([2], id="b", hint=float("nan"), solution="One more than 2 is 3."),
        *sums([3], id="c", Tip="Use a finger."),
    ]
    assert [*map(load(rows).skills, "abc")] == ["Count on.", "One more than 2 is 3.", "The answer is: 4"]
    assert [*map(load(rows, answer_as_hint=False).skills, "abc")] == ["Count on.", "", ""]
    assert load(rows, hint="tip").skills("c") == "Use a finger."
    with pytest.raises(UsageError, match='no row has a hint in "tips"'):
        load(rows, hint="tips")


@pytest.mark.parametrize(
    ("cells", "written", "answer"),
    [
        ({"answer": "Two and 3 make 5.\n#### 5"}, "Two and 3 make 5.\n#### 5", "5"),
        ({"answer": 5, "solution": "Count on from 3."}, "Count on from 3.", "5"),
        ({"solution": r"They make $\boxed{5}$."}, r"They make $\boxed{5}$.", "5"),
        ({"response": "Five, I think."}, "Five, I think.", None),
        ({"answer": 5, "response": "Six, I think."}, None, "5"),
        ({"answer": "Answer: 5"}, None, "5"),
    ],
)
def test_a_solution_is_demonstrated_as_written_and_never_shown(load, cells, written, answer):
    env = load([{"id": "q", "question": "2 + 3?", **cells}], instructions="")
    assert (env.reset("q"), env.expert()) == ("2 + 3?", answer)
    chat = [{"role": "user", "content": "2 + 3?"}, {"role": "assistant", "content": written}]
    assert env.demonstrated_chat("q") == (chat if written else [])


@pytest.mark.parametrize(
    ("cells", "reply"),
    [
        ({"answer": "2 and 3 make 5.\n#### 5"}, "<think>2 and 3 make 5.\n#### 5</think>\n<action>5</action>"),
        ({"answer": 1, "choices": [4, 5], "rationale": "Add."}, "<think>Add.</think>\n<action>B</action>"),
        ({"answer": 5, "solution": "<think>Add.</think>Five."}, "<think>Add.</think>Five.\n<action>5</action>"),
        ({"answer": 5, "solution": "Add. <action>5</action>"}, "Add. <action>5</action>"),
    ],
)
def test_a_demonstration_has_the_tags_that_its_prompt_asks_for(load, cells, reply):
    env = load([{"id": "q", "question": "2 + 3?", **cells}])
    prompt, demonstrated = [message["content"] for message in env.demonstrated_chat("q")]
    assert prompt == env.reset("q") and "<action>" in prompt
    assert demonstrated == reply and env.step(env.parse(reply)).success


def test_a_few_rows_without_an_answer_are_left_out_and_move_no_other(load):
    rows = sums(range(40))
    whole, env = load(rows), load([row | {"answer": ""} for row in rows[:2]] + rows[2:])
    assert len(contents(env)) == 38 and contents(env).items() < contents(whole).items()
    assert not env.without_reward and "2 rows have no answer" in env.notes_for_user()


def test_a_description_has_the_prompt_and_the_unused_columns_without_escape_codes(load, capsys):
    env = load([{"question": "Red\x1b[31m?", "answer": "yes", "Source": "a book"}], system="Be brief.")
    text = env.notes_for_user()
    assert "Be brief." in text and "Red" in text and "Source" in text and "\x1b" not in text
    assert capsys.readouterr() == ("", "")


def test_a_file_that_names_no_held_out_split_is_evaluated_whole(load):
    for fields in ({}, {"split": "train"}, {"split": "test"}, {"extra_info": {"split": "test"}}):
        assert {split: len(ids) for split, ids in load(sums(range(30), **fields)).evaluation_splits().items()} == {
            "test": 30
        }
    assert load([*sums([0], id="a", split="hard"), *sums([1, 2])]).evaluation_splits() == {"hard": ["a"]}
    assert [*load(sums(range(30), extra_info={"split": "test"})).splits()] == ["test"]


def test_one_question_has_one_key_in_any_file(load):
    chat = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "Ann has 2 figs. How many?"}]
    rows = [
        {"problem": "Ann has 2  figs.\nhow many?"},
        {"body": "Ann has 2 figs.", "question": "How many?"},
        {"prompt": chat},
        {"body": "Bob has 3 figs.", "question": "How many?"},
    ]
    keys = [load([row | {"id": n}], instructions=f"Rule {n}").content_key(str(n)) for n, row in enumerate(rows)]
    assert keys[0] == keys[1] == keys[2] != keys[3]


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
    env = load([*sums([0], id="a"), *sums([1], id="b"), *sums([0], id="c", split="test")])
    assert env.splits() == {"train": ["b"], "test": ["c"]} and "left out, first line 1" in env.notes_for_user()


def test_two_questions_with_one_id_are_both_kept(load):
    env = load([*sums([1], id=0, split="train"), *sums([2], id=0, split="test")])
    assert sorted((split, answer) for split, _, answer, *_ in contents(env).values()) == [("test", "3"), ("train", "2")]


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
        (f"[{GOOD}]", "not an object"),
        ("[" * 100_000, "not JSON"),
        ('{"task": "Two?", "answer": 2}', 'needs the field "question". It has: task, answer'),
        ('{"question": " ", "answer": 2}', '"question" is missing or empty'),
        ('{"question": {"stem": "Two?", "key": 2}}', '"question" is an object'),
        ('{"question": "Two?", "answer": {"text": 2}}', '"answer" must be a text'),
        ('{"question": "Two?", "answer": 2, "hint": ["a"]}', '"hint" must be a text'),
        ('{"question": "Two?", "answer": 2, "Answer": 3}', '"Answer" appears twice'),
        ('{"question": "One?", "answer": 2}', "line 1 has the same question"),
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
    with pytest.raises(UsageError, match="reasoning must be true or false"):
        load(sums([1]), reasoning="no")
    with pytest.raises(UsageError, match="Its arguments are: reasoning, answer_as_hint"):
        load(sums([1]), path="other.jsonl")
    with pytest.raises(UsageError, match="no question with the id 'b'"):
        load(sums([1], id="a")).reset("b")


def test_a_file_is_read_once_for_all_slots_and_workers_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, read = [], _tables.read
    monkeypatch.setattr(_tables, "read", lambda *given: reads.append(1) or read(*given))
    (path := tmp_path / "own.JSONL").write_text("\n".join(json.dumps(sums([n], id=n)[0]) for n in range(64)))
    pool = Pool(str(path), {}, 1)
    path.write_text(GOOD)  # a worker that read it now would find none of the tasks
    for slot in range(64):
        pool.call(slot, "reset", str(slot))
    assert all(pool.call(slot, "step", str(slot + 1)).result().success for slot in range(64))
    assert len(reads) == 1
    pool.close()
    assert len(contents(make(str(path)))) == 1


def test_an_async_checker_is_awaited_side_by_side(load, tmp_path):
    (file := tmp_path / "waits.py").write_text(
        "import asyncio\n"
        "under_way = []\n"
        "async def check(reply, row):\n"
        "    under_way.append(row)\n"
        "    await asyncio.sleep(0)\n"
        "    return {'score': reply == str(row['answer']), 'under_way': len(under_way)}\n"
    )
    env = load([sums([n], id=n)[0] for n in range(3)], checker=f"{file}:check")
    copies = [pickle.loads(pickle.dumps(env.for_worker(str(n)))) for n in range(3)]
    for n, copy in enumerate(copies):
        copy.reset(str(n))

    async def together():
        return await asyncio.gather(*(copy.step("2") for copy in copies))

    assert [(step.success, step.info["under_way"]) for step in asyncio.run(together())] == [
        (False, 3),
        (True, 3),
        (False, 3),
    ]
