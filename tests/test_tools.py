"""Native tool calls, against the models' own chat templates."""

import json
import random

import pytest
from support import ROOT, SMALL, lines, make_model
from test_models import REAL, TEMPLATES, with_think_tokens

from baselines import grpo, sft
from common.chat import Chat
from common.episodes import Turn
from common.run import Run
from envs import UsageError, make
from envs.check import check
from envs.pool import take_step
from envs.tools import Call, calls_in, schemas_of, tool_call

EXAMPLE = str(ROOT / "docs" / "calculator.py")
SCHEMAS = schemas_of(make(EXAMPLE))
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
@pytest.mark.parametrize("name", ["gemma3", "phi3_5", "gptoss", "deepseekv3"])
def test_other_templates_are_refused(name):
    with pytest.raises(UsageError, match="has no calls that we can read"):
        Chat(real_tokenizer(name)).with_tools(SCHEMAS)


def test_a_model_without_tools_is_refused_before_any_training(student, tmp_path):
    with pytest.raises(UsageError, match="has no calls that we can read"):
        grpo.train(grpo.Config(**SMALL | {"env": EXAMPLE}, student=student, out=str(tmp_path / "run")))
    assert not (tmp_path / "run").exists()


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
        (f"<tool_call>{TWO.action()}", []),
        ('<tool_call>{"name": "multiply", "arguments": [1]}</tool_call>', []),
        ('{"name": "Ada"}', []),
        ("[" * 100_000, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_calls_are_parsed(reply, calls):
    assert [call for line in make(EXAMPLE).parse(reply).split("\n") if (call := tool_call(line))] == calls


def test_any_arguments_survive_an_action():
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(['"', "\\", "\n", "\u2028", "}", "é", "</tool_call>", "<tool_call>"], k=6))
        call = Call("multiply", {text: [text]})
        assert calls_in(f"{call.action()}\n{call.action()}", SCHEMAS) == [call, call]


def test_several_calls_are_one_step():
    env = make(EXAMPLE)
    env.reset("1000")
    step = take_step(env, "\n".join(call.action() for call in (TWO, Call("add", {}), SIX)))
    assert step.observation.split("\n\x1e")[::2] == ["2", "6"] and not step.valid and not step.done


def test_an_attribute_of_that_name_that_holds_no_schemas_is_left_alone():
    env = make(EXAMPLE)
    for env.tools in (["hammer"], {"name": len}, None, [{"saw": 1}]):
        assert schemas_of(env) == [] and env.parse(f"<tool_call>{TWO.action()}</tool_call>").startswith("<tool_call>")


def test_the_example_is_short_and_passes_the_check():
    assert check(EXAMPLE, {}, 3)
    assert (ROOT / "docs" / "calculator.py").read_text().count("\n") <= 30
