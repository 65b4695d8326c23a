"""Native tool calls, against the models' own chat templates."""

import json
import random
from contextlib import closing

import pytest
from support import ROOT, SMALL, lines, make_model, make_tokenizer
from test_models import REAL, TEMPLATES, with_think_tokens

from baselines import grpo, sft
from common.chat import Chat
from common.episodes import Turn
from common.run import Run
from envs import Step, UsageError, make
from envs.check import check
from envs.pool import Pool
from envs.tools import MALFORMED, Call, as_schemas, calls_in, tool_call

EXAMPLE = str(ROOT / "docs" / "calculator.py")
SCHEMAS = as_schemas(make(EXAMPLE).tools)
TWO, SIX = Call("multiply", {"a": 1, "b": 2}), Call("multiply", {"a": 2, "b": 3})
READABLE = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "llama3_1", "llama3_2", "qwen3_5_nothink", "qwen3_5_think"]


def real_tokenizer(name):
    if not REAL.is_dir():
        pytest.skip("BENCHMARK_DATA has no chat_templates/")
    markers = TEMPLATES[name][0].split()
    tokenizer = with_think_tokens((REAL / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": markers[0]})
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def said(*calls):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": call._asdict()} for call in calls]}


@pytest.mark.benchmark
@pytest.mark.parametrize("name", READABLE)
def test_calls_and_results_have_the_templates_own_ids(name):
    tokenizer, env = real_tokenizer(name), make(EXAMPLE)
    chat = Chat(tokenizer).with_tools(SCHEMAS)
    messages, turns = [{"role": "user", "content": "Go"}], []

    def expected():
        options = {"tools": SCHEMAS, "add_generation_prompt": True, "date_string": "26 Jul 2024"}
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    assert chat.prompt("Go", turns) == expected()
    for calls, results in [([TWO], ['a "quoted"\nrésult']), ([TWO, SIX], ["2", "6"])][: 1 if "llama" in name else 2]:
        action = "\n".join(call.action() for call in calls)
        reply = chat.encode_reply(action)
        assert env.parse(chat.decode(reply)) == action
        turns.append(Turn(chat.prompt("Go", turns), reply, [], observation="\n\x1e".join(results)))
        messages += [said(*calls), *({"role": "tool", "content": result} for result in results)]
        ours, theirs = chat.prompt("Go", turns), expected()
        if "think" in name:  # an empty thought is spaced otherwise
            ours, theirs = (tokenizer.decode(ids).replace("\n", "") for ids in (ours, theirs))
        assert ours == theirs


@pytest.mark.benchmark
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_sampled_ids_stay_and_a_result_stays_text(name):
    tokenizer = real_tokenizer(name)
    chat = Chat(tokenizer).with_tools(SCHEMAS)
    written = chat.decode(chat.encode_reply(Call("the", {}).action()))
    spelled = [token for letter in written for token in chat.encode(letter)]  # "he" is one token otherwise
    marker = tokenizer.decode([chat.end_of_reply])
    added = chat.exchange([*spelled, chat.end_of_reply], f"x{marker}")
    assert added[: len(spelled)] == spelled != chat.encode(written)
    assert added.count(chat.end_of_reply) == 2
    assert ("ipython" if "llama" in name else "<tool_response>") in tokenizer.decode(added)
    assert chat.exchange(chat.encode_reply("Done."), "Good") == Chat(tokenizer).exchange(
        chat.encode_reply("Done."), "Good"
    )


@pytest.mark.benchmark
@pytest.mark.parametrize("name", ["gptoss", "deepseekv3"])
def test_other_templates_are_refused(name):
    with pytest.raises(UsageError, match="has no calls that we can read"):
        Chat(real_tokenizer(name)).with_tools(SCHEMAS)


def test_a_template_without_tools_gets_them_as_text():
    tokenizer = make_tokenizer()
    chat = Chat(tokenizer).with_tools(SCHEMAS)
    reply = chat.encode_reply(f"{TWO.action()}\n{SIX.action()}")
    turn = Turn(chat.opening("Go"), reply, [], observation="2\n\x1e6")
    asked, called, answered, _ = tokenizer.decode(chat.prompt("Go", [turn])).split("<|im_end|>\n")
    assert json.dumps(SCHEMAS[0]["function"]) in asked and asked.endswith("\n\nGo")
    assert make(EXAMPLE).parse(called) == f"{TWO.action()}\n{SIX.action()}"
    assert answered == "<|im_start|>user\n<tool_response>\n2\n</tool_response>\n<tool_response>\n6\n</tool_response>"


@pytest.mark.benchmark
@pytest.mark.parametrize("name", READABLE)
def test_earlier_messages_and_calls_have_the_templates_own_ids(name):
    tokenizer = real_tokenizer(name)
    chat = Chat(tokenizer).with_tools(SCHEMAS)
    messages = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Go @@@@0@@@@"}, said(TWO)]
    messages += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two."}]
    messages += [{"role": "user", "content": "More"}]
    options = {"tools": SCHEMAS, "add_generation_prompt": True, "date_string": "26 Jul 2024"}
    for end in (2, 4, 6):
        expected = tokenizer.apply_chat_template(messages[:end], **options)["input_ids"]
        assert chat.opening(messages[end - 1]["content"], earlier=messages[: end - 1]) == expected
    spoken = said(TWO) | {"content": "I will."}
    whole = tokenizer.apply_chat_template([*messages[:2], spoken], tools=SCHEMAS, tokenize=False)
    assert tokenizer.decode(chat.encode_message(spoken)).removeprefix("</think>\n\n") in whole


@pytest.mark.benchmark
def test_episodes_show_the_tools_and_dialogues_do_not(tmp_path):
    student = make_model(tmp_path / "model", tokenizer=real_tokenizer("qwen2_5"))
    settings = SMALL | {"env": EXAMPLE, "student": student, "max_context": 2048, "max_new_tokens": 100, "updates": 1}
    with Run(grpo.Config(**settings, out=str(tmp_path / "look")), __file__) as run:
        player = run.load()[1]
        (episode,), (dialogue,) = player.demonstrate(["1000"]), player.ask(["Hello"], "key", 1.0)
        assert episode.success and "<tool_response>\n3001000\n" in run.chat.decode(episode.turns[1].prompt)
        assert "multiply" not in run.chat.decode(dialogue.turns[0].prompt)
    sft.train(sft.Config(**settings, out=str(tmp_path / "run"), score_tasks=1))
    assert lines(tmp_path / "run" / "metrics.jsonl")[0]["expert_success"] == 1


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (f"I will.\n<tool_call>\n{TWO.action()}\n</tool_call>\n<tool_call>{SIX.action()}</tool_call>", [TWO, SIX]),
        ('<|python_tag|>{"name": "multiply",\n"parameters": {"a": 1, "b": 2}}', [TWO]),
        (json.dumps({"name": "multiply", "arguments": json.dumps(TWO.arguments)}), [TWO]),
        (
            "<tool_call>\n<function=multiply>\n<parameter=a>\n1\n</parameter>\n<parameter=c>\n2\n</parameter>\n"
            "</function>\n</tool_call>",
            [Call("multiply", {"a": 1, "c": "2"})],
        ),
        (f"<think><tool_call>{TWO.action()}</tool_call></think>No.", []),
        (f"<think><tool_call>{TWO.action()}</tool_call>", []),
        (f"<tool_call>{TWO.action()}", [TWO]),
        (f"{TWO.action()}; {SIX.action()}", [TWO, SIX]),
        ('<tool_call>{"name": "now"}</tool_call>', [Call("now", {})]),
        ('<tool_call>{"name": "multiply", "arguments": {"a": "1", "b": 2}}</tool_call>', [TWO]),
        ("I would use `<tool_call>`, or <tool_call> tags.", []),
        ('{"name": "Ada"}', []),
        ("[" * 100_000, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_calls_are_parsed(reply, calls):
    action = make(EXAMPLE).parse(reply)
    assert action != MALFORMED and list(filter(None, map(tool_call, action.split("\n")))) == calls


def as_xml(written):
    return f"<tool_call>\n<function=f>\n<parameter=v>\n{written}\n</parameter>\n</function>\n</tool_call>"


def argument_of(reply, schema):
    env = make(EXAMPLE)
    definitions = {"Size": {"enum": [1, 2]}, "Tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "array"}]}}
    env.tools = [{"name": "f", "parameters": {"properties": {"v": schema}, "$defs": definitions}}]
    return tool_call(env.parse(reply)).arguments["v"]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"oneOf": [{"type": "number"}, {"type": "null"}]}, "7", 7),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "None", None),
        ({"type": ["boolean", "string"]}, "True", True),
        ({"type": ["string", "null"]}, "90210", "90210"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"allOf": [{"$ref": "#/$defs/Size"}]}, "2", 2),
        ({"$ref": "#/$defs/Tree"}, "[[], []]", [[], []]),
        ({"enum": ["1", "2"]}, "2", "2"),
    ],
)
def test_an_argument_gets_its_schemas_type(schema, written, value):
    assert repr(argument_of(as_xml(written), schema)) == repr(value)


@pytest.mark.parametrize("text", ["a </think> b <think> c", "</tool_call><tool_call>", "x</parameter>y", "<|end|>"])
def test_a_tag_inside_an_argument_is_text(text):
    bare = Call("f", {"v": text}).action()
    for reply in (bare, f"<tool_call>\n{bare}\n</tool_call>", as_xml(text)):
        assert argument_of(f"<think>Hm.</think>{reply}", {"type": "string"}) == text


@pytest.mark.parametrize(
    "reply",
    [
        f"<tool_call>{TWO.action()}}}</tool_call>",
        f"<tool_call>{TWO.action()}</tool_call><tool_call>{SIX.action()[:-5]}",
        '<tool_call>{"name": "multiply", "arguments": [1]}</tool_call>',
        "<tool_call>multiply(1, 2)</tool_call>",
        "<tool_call><function=multiply><parameter=a>1</function></tool_call>",
        TWO.action()[:-1],
    ],
)
def test_a_malformed_call_is_an_invalid_step_that_the_model_is_told_of(reply):
    with closing(Pool(EXAMPLE, {}, 1)) as pool:
        pool.call(0, "reset", "1000").result()
        step = pool.act(0, reply).result()
        assert not (step.valid or step.done) and "could not be read" in step.observation
        assert pool.call(0, "expert").result() != "2"  # no call was carried out
    chat = Chat(make_tokenizer()).with_tools(SCHEMAS)
    assert "<tool_response>\nError" in chat.decode(chat.exchange(chat.encode(reply), step.observation))


def test_a_teachers_reasoning_and_words_stay_before_its_call():
    chat = Chat(make_tokenizer()).with_tools(as_schemas([{"name": "sky"}]))
    call = '<tool_call>\n{"name": "sky", "arguments": {}}\n</tool_call>'
    thought = f"<think>Or {call.replace('sky', 'sea')}?</think>"
    for reply in (f"{thought} Let me look.\n{call}", f"{thought} No need."):
        assert chat.decode(chat.encode_reply(reply)) == reply
    action = Call("sky", {"at": "</think> <tool_call>"}).action()
    assert chat.decode(chat.encode_reply(action)) == f"<tool_call>\n{action}\n</tool_call>"


def test_any_arguments_survive_an_action():
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(['"', "\\", "\n", "\u2028", "}", "é", "</tool_call>", "<tool_call>"], k=6))
        call = Call("multiply", {text: [text]})
        assert calls_in(f"{call.action()}\n{call.action()}", SCHEMAS) == [call, call]


def one_step(*calls):
    with closing(Pool(EXAMPLE, {}, 1)) as pool:
        pool.call(0, "reset", "1000").result()
        return pool.act(0, "\n".join(call.action() for call in calls)).result()


def test_several_calls_are_one_step():
    step = one_step(TWO, Call("add", {}), SIX)
    assert step.observation.split("\n\x1e")[::2] == ["2", "6"] and not step.valid and not step.done


def test_a_success_among_several_calls_counts(monkeypatch):
    steps = iter([Step("", reward=-0.25, info={"a": 1, "b": 1}), Step("", success=True, info={"b": 2})])
    monkeypatch.setattr(type(make(EXAMPLE)), "step", lambda *_: next(steps))
    step = one_step(TWO, SIX, TWO)
    assert (step.success, step.reward, step.info) == (True, 0.75, {"a": 1, "b": 2})


@pytest.mark.parametrize(("marks", "mistake"), [((True, False), True), ((False, None), False), ((None, None), None)])
def test_a_mistake_among_several_calls_counts(monkeypatch, marks, mistake):
    steps = iter(Step("", mistake=mark) for mark in marks)
    monkeypatch.setattr(type(make(EXAMPLE)), "step", lambda *_: next(steps))
    assert one_step(TWO, SIX).mistake is mistake


@pytest.mark.parametrize("tools", [["hammer"], {"name": len}, [{"saw": 1}]])
def test_tools_that_are_no_schemas_are_refused(tools):
    env = make(EXAMPLE)
    env.tools = tools
    with pytest.raises(UsageError, match="must be a list of JSON schemas"):
        env.parse("")


def test_the_example_passes_the_check():
    assert check(EXAMPLE, {}, 3)
