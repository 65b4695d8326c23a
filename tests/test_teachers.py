"""common/teachers.py, against prompts that transformers renders whole, and one ordinary forward pass a turn."""

import json
import os
import random
from contextlib import contextmanager
from itertools import accumulate, pairwise

import pytest
import torch
from pytest import approx
from support import (
    CHATML,
    END,
    SMALL,
    VOCABULARY,
    launch,
    lines,
    make_model,
    make_tokenizer,
    plain_model,
    recorded_gradients,
    relative_error,
)
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import gats
from baselines import opd
from common import teachers
from common._interrupts import RunError
from common.episodes import Episode, Turn, flatten, turns_of
from common.run import Run
from common.settings import Settings
from envs import UsageError

OTHER = (  # its replies end with another of the student's tokens
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
OTHER_END = END - 2
OPENS = CHATML + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
INSTRUCTIONS = "Say anything at all, as long as it is not nothing."


def sentencepiece():
    """As Llama 2's: it writes a space before a text, falls back to bytes, and has a BOS."""
    merges = [("a", "b"), ("b", "a"), ("ab", "a"), ("-", "-"), ("▁", "a"), ("t", "h"), ("th", "e"), ("▁", "the")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab-theé", *map("".join, merges)]
    core = Tokenizer(BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    template = "{{ bos_token }}" + OTHER.replace("<|endoftext|>", "</s>")
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    tokenizer = make_tokenizer(OTHER, eos="<|endoftext|>")
    return make_model(tmp_path_factory.mktemp("other"), "llama", 2, tokenizer, eos_token_id=OTHER_END)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    tokenizer = sentencepiece()
    return make_model(tmp_path_factory.mktemp("foreign"), "llama", 3, tokenizer, eos_token_id=tokenizer.eos_token_id)


@contextmanager
def loaded(folder, student, teacher, **changes):
    with Run(Settings(**SMALL | changes, student=student, out=str(folder / "run")), __file__) as run:
        model, player = run.load()
        yield model, player, run.load_teacher(teacher)


def rendered(tokenizer, episode, number, hint=""):
    """The prompt of a turn, from the whole chat."""
    first = [hint, INSTRUCTIONS if episode.task else "", episode.opening]
    messages = [{"role": "user", "content": "\n\n".join(filter(None, first))}]
    for turn in episode.turns[:number]:
        messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": turn.observation}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def logits_of(model, prompt, reply):
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / SMALL["temperature"]


def distributions(name, episodes, hint=""):
    """(reply tokens, the student's vocabulary) log-probabilities, of a model with the student's ids."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = plain_model(name)
    parts = []
    for episode in episodes:
        for number, turn in enumerate(episode.turns):
            parts.append(logits_of(model, rendered(tokenizer, episode, number, hint), turn.reply)[:, :VOCABULARY])
    logprobs = torch.cat(parts).detach().log_softmax(1)
    if tokenizer.eos_token_id == OTHER_END:
        logprobs[:, [END, OTHER_END]] = logprobs[:, [OTHER_END, END]]
    return logprobs


def of_student(model, episodes):
    logits = [logits_of(model, turn.prompt, turn.reply)[:, :VOCABULARY] for turn in turns_of(episodes)]
    return torch.cat(logits).log_softmax(1)


def sampled(logprobs, episodes):
    tokens = [token for turn in turns_of(episodes) for token in turn.reply]
    return logprobs[range(len(tokens)), tokens]


def gradient(model, loss):
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def one_update(folder, **changes):
    settings = SMALL | {"updates": 1, "minibatch_turns": 100, "micro_batch_tokens": 300, "out": str(folder / "run")}
    with recorded_gradients() as steps:
        opd.train(opd.Config(**settings | changes))
    return steps[0], lines(folder / "run" / "metrics.jsonl")[0]


# Its own template


@pytest.mark.parametrize("kl", ["reverse", "sampled"])
def test_each_type_of_task_is_taught_by_its_teacher_in_its_own_template(speller, teacher, other, tmp_path, played, kl):
    settings = {"student": speller, "teacher": teacher, "teachers": {"odd": other}, "tasks_per_update": 6}
    step, line = one_update(tmp_path, **settings, kl=kl, group_size=2)

    (episodes,) = played
    names = [other if int(episode.task[-1]) % 2 else teacher for episode in episodes]
    assert set(names) == {teacher, other} and {turn.cut_off for turn in turns_of(episodes)} == {False, True}
    log_q = torch.cat([distributions(name, [episode]) for name, episode in zip(names, episodes, strict=True)])
    model = plain_model(speller)
    log_p = of_student(model, episodes)
    value = loss = (log_p.exp() * (log_p - log_q)).sum(1)
    if kl == "sampled":
        value = sampled(log_p - log_q, episodes)
        loss = sampled(log_p, episodes) * value.detach()
    assert relative_error(step, gradient(model, loss.mean())) < 1e-4
    assert line["loss"] == approx(value.mean().item(), rel=1e-4)


def test_hints_and_dialogues_are_in_the_teachers_template(speller, other, tmp_path):
    with loaded(tmp_path, speller, other) as (student, player, teacher):
        dialogues = player.ask(["Who?", "Why?"], "key", 0.6)
        episodes = [*flatten(player.play(["train 1"], 3, 0)), *dialogues]
        for hint in (None, "Psst"):
            scores = teacher.score(episodes, hint and [hint] * len(episodes))
            expected = sampled(distributions(other, episodes, hint), episodes)
            assert list(scores) == turns_of(episodes)
            torch.testing.assert_close(torch.cat(list(scores.values())), expected, atol=1e-4, rtol=0)

        hinted = flatten(player.play(["train 1"], 1, 0, hint=["Psst"]))
        with pytest.raises(TypeError, match="any hints as `hints`"):
            teacher.score(hinted)
        with pytest.raises(TypeError, match="needs whole episodes"):
            teacher.predict(student.batches(turns_of(hinted))[0])
        with pytest.raises(RunError, match=r"a turn has \d+ tokens, but it has 4096 positions"):
            teacher.score(hinted, ["x" * 4096])


def test_held_out_episodes_of_another_environment_are_read_with_its_instructions(speller, other, tmp_path, played):
    (tmp_path / "quiz.py").write_text(
        "from envs import Env, Step\n"
        "class Quiz(Env):\n"
        "    instructions = 'Answer.'\n"
        "    def splits(self): return {'test': ['one', 'two']}\n"
        "    def reset(self, task): return task\n"
        "    def step(self, action): return Step('', done=True)\n"
    )
    one_update(tmp_path, student=speller, teacher=other, eval_env=str(tmp_path / "quiz.py"), eval_tasks=1)
    episodes = played[1]
    log_p = of_student(plain_model(speller), episodes)
    log_q = distributions(other, [Episode("", episode.opening, episode.turns) for episode in episodes], "Answer.")
    reported = lines(tmp_path / "run" / "evaluations.jsonl")[0]["splits"]["quiz"]["teacher_kl"]
    assert reported == approx((log_p.exp() * (log_p - log_q)).sum(1).mean().item(), rel=1e-4)


def test_tools_and_written_chats_are_in_the_teachers_template(speller, other, tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
    chat = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "It is 2."},
    ]
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    with loaded(tmp_path, speller, other) as (_, player, teacher):
        player.pool.env.task_tools = lambda task: tools
        player.pool.env.demonstrated_chat = lambda task: chat
        (written,) = player.demonstrate(["train 0"])
        as_played = Episode("train 0", "Add.", written.turns)
        for episode in (written, player.retell(as_played)):
            last = teacher.view([episode])[episode.turns[-1]]
            text = make_tokenizer().decode(last.prompt + last.reply)
            assert text.startswith("[user]") and "Adds." in text and "<|im_" not in text
            assert text.endswith(
                "</tool_call><|endoftext|>[user]<tool_response>\n2\n</tool_response><|endoftext|>"
                "[assistant]It is 2.<|endoftext|>"
            )


@pytest.mark.parametrize("same_ids", [True, False])
@pytest.mark.parametrize(
    ("of_student", "of_teacher", "reply", "read"),
    [
        (OPENS, CHATML, "so</think>a", "<think>\nso</think>a"),
        (CHATML, OPENS, "<think>\nso</think>a", "<think>\nso</think>a"),
        (CHATML, OPENS, "a", "<think>\n</think>\n\na"),
    ],
    ids=["the student's opens", "the teacher's opens", "the student does not think"],
)
def test_a_thought_is_opened_exactly_once(tmp_path, of_student, of_teacher, reply, read, same_ids):
    student = make_model(tmp_path / "student", tokenizer=make_tokenizer(of_student))
    tokenizer = make_tokenizer(of_teacher, swap=not same_ids)
    with loaded(tmp_path, student, make_model(tmp_path / "teacher", tokenizer=tokenizer)) as (_, player, teacher):
        ids = [*player.chat.encode(reply), END]
        turns = [Turn([], ids, [], observation="Again?") for _ in range(2)]
        episode = player.retell(Episode("", "Well?", turns))
        last = teacher.view([episode])[episode.turns[-1]]
    exchange = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n" + read + "<|im_end|>"
    assert tokenizer.decode(last.prompt + last.reply) == exchange.format("Well?") + "\n" + exchange.format("Again?")
    assert last.reply == ids or not same_ids


def test_a_teacher_without_a_template_or_with_the_students_reads_the_students_turns(student, teacher, tmp_path):
    for name in (teacher, make_model(tmp_path / "base", tokenizer=make_tokenizer(None))):
        with loaded(tmp_path, student, name) as (_, player, policy):
            episodes = flatten(player.play(["train 0"], 2, 0))
            assert list(policy.view(episodes).values()) == turns_of(episodes)


def test_an_end_of_reply_that_the_student_lacks_stands_for_its_own(speller, tmp_path):
    tokenizer = make_tokenizer(CHATML.replace("<|im_end|>", "<|stop|>"))
    tokenizer.add_tokens(["<|stop|>"], special_tokens=True)
    name = make_model(tmp_path / "teacher", tokenizer=tokenizer)
    with loaded(tmp_path, speller, name) as (_, player, teacher):
        episode = player.retell(Episode("", "Well?", [Turn([], [7, END], [])]))
        (scores,) = teacher.score([episode]).values()
    logits = logits_of(plain_model(name), rendered(tokenizer, episode, 0), [7, END])
    assert scores.tolist() == approx(logits[:, [*range(END), END + 1]].log_softmax(1)[[0, 1], [7, END]].tolist(), 1e-4)


def test_what_cannot_teach_is_refused_before_a_run_begins(student, teacher, foreign, tmp_path):
    short = make_model(tmp_path / "short", max_position_embeddings=80)
    for changes, message in [
        ({"teacher": short}, "has 80 positions"),
        ({"teacher": teacher, "teachers": {"odd": short}}, "has 80 positions"),
        ({"teacher": teacher, "teachers": {"prime": teacher}}, "no task has the type 'prime'. There are: even, odd"),
        ({"teacher": foreign, "kl": "jsd"}, "another tokenizer.* --kl jsd"),
        ({"teacher": foreign, "top_k": 3}, "another tokenizer.* --top_k 3"),
    ]:
        with pytest.raises(UsageError, match=message):
            one_update(tmp_path, student=student, **changes)
        assert not (tmp_path / "run" / "config.yaml").exists()


def test_no_teacher_is_loaded_for_the_rest_if_there_is_none(student, teacher, other, tmp_path):
    one_update(tmp_path, student=student, teacher=str(tmp_path / "missing"), teachers={"odd": other, "even": teacher})
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert (result["teacher of odd"], result["teacher of even"]) == (other, teacher)


@pytest.mark.slow
def test_several_teachers_give_the_same_weights_on_two_ranks(speller, teacher, other, foreign, tmp_path):
    """One task an update leaves a teacher, and at times a rank, with nothing to do. The teachers are sharded."""
    settings = SMALL | {"student": speller, "teacher": teacher, "tasks_per_update": 1, "updates": 4}
    cases = [settings | {"teachers": {"odd": name}, "eval_tasks": 2} for name in (other, foreign)]
    (tmp_path / "job.py").write_text(
        "from baselines import opd\n"
        "from common import placement, ranks\n"
        "placement.REPLICATE_UP_TO = 0\n"
        "ranks.stop = lambda: None\n"
        f"for number, case in enumerate({cases}):\n"
        f"    opd.train(opd.Config(**case, out=f'{tmp_path}/two-{{number}}'))\n"
    )
    launch([tmp_path / "job.py"], ranks=2)
    for number, case in enumerate(cases):
        opd.train(opd.Config(**case, out=f"{tmp_path}/one-{number}"))
        one, two = (lines(tmp_path / f"{count}-{number}" / "metrics.jsonl") for count in ("one", "two"))
        for name in ("loss", "gradient_norm", "entropy_gap", "top_k_overlap"):
            assert [line.get(name, 0) for line in two] == approx([line.get(name, 0) for line in one], rel=1e-3)


# Another tokenizer


def chunk_log_ratios(name, episodes):
    """For each of the student's tokens, which are one letter each, the log-ratio of the teacher's token around it."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = plain_model(name)
    log_ratios = []
    for episode in episodes:
        for number, turn in enumerate(episode.turns):
            prompt = rendered(tokenizer, episode, number)
            reply = tokenizer.encode("]" + turn.text, add_special_tokens=False)[2:]  # without the space and the ]
            sizes = [len(piece) for piece in tokenizer.convert_ids_to_tokens(reply)]
            if not turn.cut_off:
                reply.append(tokenizer.eos_token_id)
                sizes.append(1)
            log_q = logits_of(model, prompt, reply)[:, : len(tokenizer)].log_softmax(1)[range(len(reply)), reply]
            for size, of_teacher, of_student in zip(
                sizes, log_q, torch.tensor(turn.logprobs).split(sizes), strict=True
            ):
                log_ratios += [(of_teacher - of_student.sum()).item()] * size
    return torch.tensor(log_ratios)


def test_each_token_gets_the_clipped_log_ratio_of_its_chunk(speller, foreign, tmp_path, played, capsys):
    step, line = one_update(tmp_path, student=speller, teacher=foreign)
    assert "has another tokenizer, so the reverse KL is estimated from the sampled tokens" in capsys.readouterr().out

    (episodes,) = played
    log_ratios = chunk_log_ratios(foreign, episodes)
    assert (log_ratios < -3).any() and (log_ratios.abs() < 3).any() and (log_ratios.diff() == 0).any()
    model = plain_model(speller)
    loss = -sampled(of_student(model, episodes), episodes) * log_ratios.clamp(-3, 3)
    assert relative_error(step, gradient(model, loss.mean())) < 1e-4
    assert line["loss"] == approx(-log_ratios.clamp(-3, 3).mean().item(), rel=1e-4) and "entropy_gap" not in line
    shown = next(line for line in lines(tmp_path / "run" / "episodes.jsonl") if "privileged" in line)
    first = shown["turns"][0]["pull"]
    assert first == approx(log_ratios[: len(first)].clamp(-3, 3).tolist(), abs=2e-3)


def test_gats_takes_a_teacher_with_another_tokenizer(speller, foreign, settings, tmp_path, played):
    gats.train(gats.Config(**settings | {"student": speller, "teacher": foreign, "updates": 1}))
    expected = -chunk_log_ratios(foreign, played[0]).clamp(-3, 3).mean().item()
    assert lines(tmp_path / "run" / "metrics.jsonl")[0]["teacher_kl"] == approx(expected, rel=1e-4)


def test_worked_chunks():
    cuts = teachers.chunk_cuts([b"ta", b"ke", b" it"], [b"\n", b"take", b" ", b"i", b"t"], stopped=True)
    assert cuts == [(0, 1), (2, 2), (3, 5), (4, 6)]
    student = torch.tensor([-1.0, -0.5, -0.25, -9.0])
    teacher = torch.tensor([-99.0, -1.0, -2.0, -2.0, -2.0, -1.0])
    assert (teachers.by_chunks(cuts, student, teacher) - student).tolist() == [0.5, 0.5, -3, 3]


def check_alignment(student, teacher, lossless=True):
    """Random texts, also cut off at any token. The student may split a text in a way that its tokenizer would not."""
    words = [
        "the",
        " the",
        "ab",
        " a",
        "--",
        " ",
        "  ",
        "\n",
        "é",
        "漢字",
        "🙂",
        "ﬁ",
        "<think>",
        "</think>",
        "12",
        "'s",
    ]
    draw = random.Random(0)
    for _ in range(300):
        parts = ["".join(draw.choices(words, k=draw.randint(1, 4))) for _ in range(draw.randint(1, 4))]
        ids = [token for part in parts for token in student.encode(part, add_special_tokens=False)]
        stopped = draw.random() < 0.5
        ids = ids if stopped else ids[: draw.randint(1, len(ids) or 1)]
        if not ids:
            continue
        text = student.decode(ids)
        others = teacher.encode(text, add_special_tokens=False)
        ours, theirs = teachers.spelled(student, ids), teachers.spelled(teacher, others)
        cuts = teachers.chunk_cuts(ours, theirs, stopped)

        assert cuts[0][0] == 0 and cuts[-1][0] == len(ids) + stopped
        assert all(a < c and b < d for (a, b), (c, d) in pairwise(cuts))
        assert cuts[-1][1] == len(others) + stopped or (len(cuts) == 2 and cuts[0][1] == len(others))
        if not (lossless and text) or "\ufffd" in text or text != text.lstrip():
            continue
        assert b"".join(ours).lstrip() == b"".join(theirs).lstrip() == text.encode()
        # Counted from the end, since one of them may write a space first.
        left = [[*accumulate(map(len, reversed(pieces)), initial=0)][::-1] for pieces in (ours, theirs)]
        inside = {(left[0].index(size), left[1].index(size)) for size in {*left[0]} & {*left[1]}}
        inside = {cut for cut in inside if left[0][cut[0]] < len(text.encode())}
        assert cuts[1:] == sorted(inside) + [(len(ids) + 1, len(others) + 1)] * stopped


def test_a_reply_is_cut_wherever_both_tokenizers_split_and_nowhere_else():
    check_alignment(make_tokenizer(), sentencepiece())
    check_alignment(sentencepiece(), make_tokenizer())


@pytest.mark.hub
def test_so_it_is_with_real_tokenizers(tmp_path):
    if not os.environ.get("CI"):
        pytest.skip("downloads three tokenizers; set CI=true to run it")
    names = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
    script = (
        "from transformers import AutoTokenizer\n"
        f"for number, name in enumerate({names}):\n"
        f"    AutoTokenizer.from_pretrained(name).save_pretrained(f'{tmp_path}/{{number}}')"
    )
    launch(["-c", script], env={"HF_HUB_OFFLINE": "0"})
    gpt2, smol, t5 = (AutoTokenizer.from_pretrained(tmp_path / str(number)) for number in range(3))
    for student, teacher in [(gpt2, smol), (smol, gpt2), (smol, sentencepiece()), (sentencepiece(), gpt2)]:
        check_alignment(student, teacher)
    for student, teacher in [(smol, t5), (t5, gpt2)]:  # it has unknown tokens, joins spaces, and writes ﬁ as fi
        check_alignment(student, teacher, lossless=False)

    text = "the ﬁrst  漢 word is here"
    pieces = [teachers.spelled(own, own.encode(text, add_special_tokens=False)) for own in (gpt2, t5)]
    cuts = teachers.chunk_cuts(*pieces, stopped=False)
    assert [b"".join(pieces[0][a:b]) for (a, _), (b, _) in pairwise(cuts)][-3:] == [b" word", b" is", b" here"]


# Why a run fails


def test_the_overlap_and_the_entropy_gap_are_those_of_every_eighth_episode(speller, other, tmp_path):
    with loaded(tmp_path, speller, other, micro_batch_tokens=200) as (student, player, teacher):
        episodes = flatten(player.play(["train 1", "train 2"], 5, 0))
        metrics = teachers.agreement(student, teacher, episodes, ["Psst"] * 10)
        assert teachers.agreement(student, student, episodes) == approx(
            {"top_k_overlap": 1, "entropy_gap": 0}, abs=1e-5
        )

    log_p = of_student(plain_model(speller), episodes[::8])
    log_q = distributions(other, episodes[::8], "Psst")
    shared = [
        len({*p.topk(16).indices.tolist()} & {*q.topk(16).indices.tolist()}) for p, q in zip(log_p, log_q, strict=True)
    ]
    gap = (log_p.exp() * log_p).sum(1) - (log_q.exp() * log_q).sum(1)
    assert metrics == approx({"top_k_overlap": sum(shared) / 16 / len(shared), "entropy_gap": gap.mean().item()}, 1e-3)
