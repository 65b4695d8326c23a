"""What each method hands to report.html."""

import json

import pytest
import torch
from pytest import approx
from roles import EVOLVES, meaningful_replies
from support import HINTS, RESCUES, SMALL, lines, make_tokenizer, naive_logprobs, plain_model

import gats
import opd_evolver
import ovcsd
import pi_selection
from common.chat import Chat
from common.run import Run


@pytest.mark.parametrize("method", [gats, ovcsd, pi_selection, opd_evolver], ids=lambda method: method.__name__)
@pytest.mark.draws
def test_the_log_ratio_is_the_teachers_log_probability_less_the_students(
    method, student, teacher, speller, tmp_path, monkeypatch
):
    settings, title = {
        gats: (SMALL | {"student": student, "teacher": teacher, "teacher_score": 1.0}, "The schedule"),
        ovcsd: (RESCUES | {"student": speller}, "The first tree"),
        pi_selection: (HINTS | {"student": student}, "Scores of hints"),
        opd_evolver: (EVOLVES | {"student": student}, "The memory"),
    }[method]
    calls, show = [], Run.show

    def spy(run, episode, teacher, hinted=None, hint="", label=""):
        calls.append((episode, hinted or run._player.retell(episode, hint)))
        show(run, episode, teacher, hinted, hint, label)

    monkeypatch.setattr(Run, "show", spy)
    with meaningful_replies():
        method.train(method.Config(**settings | {"updates": 1, "out": str(tmp_path)}))

    shown = [line for line in lines(tmp_path / "episodes.jsonl") if "privileged" in line]
    student_model = plain_model(settings["student"])
    teacher_model = plain_model(settings.get("teacher", settings["student"]))
    decode, temperature = make_tokenizer().decode, settings["temperature"]
    assert len(shown) == len(calls) >= (3 if method is opd_evolver else 1)
    for line, (episode, hinted) in zip(shown, calls, strict=True):
        for text, turn, with_hint in zip(line["turns"], episode.turns, hinted.turns, strict=True):
            with torch.no_grad():  # the models as they were before the update
                teacher_logprobs = naive_logprobs(teacher_model, with_hint, temperature)
                log_ratio = teacher_logprobs - naive_logprobs(student_model, turn, temperature)
            assert text["pull"] == approx(log_ratio.tolist(), abs=2e-3) and log_ratio.abs().max() > 0
            assert len(text["tokens"]) == len(turn.reply) and line["privileged"] in decode(with_hint.prompt)
            assert (method is gats) == (line["privileged"] in decode(turn.prompt))  # GATS has none
    assert [part["title"] for part in json.loads((tmp_path / "picture.json").read_text())["sections"]] == [title]
    assert title in (tmp_path / "report.html").read_text()


def test_a_character_of_several_tokens_stays_whole():
    chat = Chat(make_tokenizer())
    assert chat.spell([*chat.encode("he é!"), chat.end_of_reply]) == ["he", " ", "", "é", "!", "<|im_end|>"]


def test_the_report_is_there_while_training(settings, monkeypatch):
    seen, log = [], Run.log
    monkeypatch.setattr("common.run._logs._REFRESH", -1)
    monkeypatch.setattr(
        Run, "log", lambda run, *a, **k: seen.append((run.folder / "report.html").exists()) or log(run, *a, **k)
    )
    gats.train(gats.Config(**settings | {"save_every": 0}))
    assert seen == [False, True]
