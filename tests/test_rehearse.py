"""What a run logs of its costs, and the rehearsal. Times themselves are not tested."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from forks import Job
from roles import EVOLVES, meaningful_replies
from support import RESCUES, ROOT, SMALL, flags, make_model, make_tokenizer
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import gats
from baselines import grpo
from common import costs
from common.episodes import Turn, turns_of
from common.policy import Policy, Student
from common.run import budget, files
from common.sampling import TransformersSampler
from common.settings import Settings
from tools import rehearse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*found in sys.modules")]


def found_in(output):
    (line,) = [line for line in output.splitlines() if line.startswith('{"')]
    return json.loads(line)


def test_each_part_of_an_update_counts_towards_its_phase(settings, played, monkeypatch):
    """The clock moves only in these functions."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(costs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    spent = dict.fromkeys(costs.PHASES, 0)

    def takes_a_second(owner, name, phase_of):
        real = getattr(owner, name)

        def slow(*arguments, **options):
            clock.now += 1
            spent[phase_of(*arguments)] += 1
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

    takes_a_second(TransformersSampler, "wake", lambda *_: "weights")
    takes_a_second(TransformersSampler, "step", lambda *_: "rollouts")
    takes_a_second(Policy, "batches", lambda *_: "scoring")
    takes_a_second(gats, "grpo_loss", lambda *_: "training")
    takes_a_second(torch.nn.utils, "clip_grad_norm_", lambda *_: "optimizer")
    takes_a_second(gats, "group_advantages", lambda *_: "other")
    monkeypatch.setattr("common.teachers.agreement", lambda *_: {})
    gats.train(gats.Config(**settings | {"packing": "rows", "history": 0, "micro_batch_tokens": 1}))

    log = files.read_lines(Path(settings["out"], "metrics.jsonl"))
    assert {phase: sum(line[f"perf/{phase}_seconds"] for line in log) for phase in spent} == spent
    assert all(spent.values()) and sum(line["seconds"] for line in log) == clock.now
    for line, episodes in zip(log, played, strict=True):
        sampled = sum(len(turn.reply) for turn in turns_of(episodes))
        assert line["perf/sampled_tokens_per_second"] == round(sampled / line["perf/rollouts_seconds"], 1)
        trained = sum(len(turn.prompt) + len(turn.reply) - 1 for turn in turns_of(episodes))
        assert line["perf/trained_tokens_per_second"] == round(trained / line["perf/training_seconds"], 1)


def test_flops_agree_with_torchs_count_and_a_shared_prefix_counts_once(student):
    model = AutoModelForCausalLM.from_pretrained(student, attn_implementation="eager")
    length = 40
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, length, dtype=torch.long)).logits.sum().backward()
    masked = 12 * 2 * 64 * length * (length - 1) // 2  # eager attention computes these too, in 2 layers of width 64
    cfg = Settings(student=student)
    whole = rehearse.needed_flops(cfg, [Turn([1], [1] * length, [])])
    assert whole == pytest.approx(counter.get_total_flops() - masked, rel=1e-3)
    assert rehearse.needed_flops(cfg, [Turn([1], [1] * 10, []), Turn([1] * 11, [1] * 30, [])]) == whole


@pytest.mark.parametrize(
    ("changes", "lengths"),
    [
        ({"history": 1, "max_turns": 4}, "-+++"),  # the environment itself would end after at most three
        ({"history": "all", "max_turns": 3}, "--+"),
        ({"history": "all", "max_turns": 1}, "+"),
        ({"history": "all", "max_turns": 50, "max_context": 200}, "---+"),
    ],
)
def test_episodes_are_as_long_as_the_settings_allow(speller, tmp_path, played, monkeypatch, changes, lengths):
    """In `lengths`, a turn that fills the context is a plus. This student stops after a few tokens if it may."""
    had_moments = []
    backward = Student.backward

    def noted_backward(student, *arguments, **options):
        had_moments.append(bool(student.optimizer.state))
        backward(student, *arguments, **options)

    monkeypatch.setattr(Student, "backward", noted_backward)
    cfg = grpo.Config(**SMALL | {"max_new_tokens": 8, "group_size": 2} | changes, student=speller)
    cfg.out = str(tmp_path / "run")
    found = rehearse.rehearse(grpo.train, cfg)

    (episodes,) = played
    for episode in episodes:
        assert [len(turn.reply) for turn in episode.turns] == [8] * len(lengths)
        assert "".join("+" if len(turn.prompt) + 8 == cfg.max_context else "-" for turn in episode.turns) == lengths
    assert [episode.reward for episode in episodes] == [1, 0, 1, 0]
    assert (found["turns"], found["longest_turn"]) == (4 * len(lengths), cfg.max_context)
    assert found["logprob_gap"] < 1e-4 and found["gradient_norm"] > 0 and all(had_moments)
    assert list(tmp_path.iterdir()) == []


def test_a_window_is_filled_only_as_far_as_the_plan_expects(speller, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "longest_turn", lambda cfg: 300)
    cfg = grpo.Config(**SMALL | {"history": 1, "tasks_per_update": 1}, student=speller, out=str(tmp_path / "run"))
    assert rehearse.rehearse(grpo.train, cfg)["longest_turn"] == 300


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ("ovcsd.py", RESCUES | {"tasks_per_update": 1, "max_turns": 2}),
        ("pi_selection.py", SMALL),
        ("opd_evolver.py", EVOLVES | {"stream_tasks": 7000, "rounds": 2, "max_context": 2048, "maintain_every": 4}),
        ("baselines.opd", SMALL | {"kl": "sampled"}),
        ("fork.py", SMALL),
        ("baselines.sft", {name: value for name, value in SMALL.items() if name != "group_size"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_method_can_be_rehearsed(speller, tmp_path, capsys, script, settings):
    if script == "baselines.opd":
        settings = settings | {"teacher": make_model(tmp_path / "teacher", tokenizer=make_tokenizer(swap=True))}
    if script == "fork.py":  # all that it starts is another file's
        script = str(tmp_path / script)
        Path(script).write_text(
            "from baselines import opsd\nfrom common.run import main\nmain(opsd.train, opsd.Config, {})"
        )
    with meaningful_replies():
        rehearse.main([script, *flags(**settings, student=speller, out=tmp_path / "run")])
    found = found_in(capsys.readouterr().out)
    short_by = 1 if script == "baselines.sft" else 0  # the expert's reply has four tokens, and not five
    assert found["longest_turn"] == settings["max_context"] - short_by and found["optimizer_steps"] > 0


def test_two_ranks_rehearse_without_training_the_teacher_or_touching_the_folder(settings, tmp_path):
    settings = {name: value for name, value in settings.items() if name != "teacher_score"}
    run = tmp_path / "runs" / "job"
    run.mkdir(parents=True)
    (run / "notes.txt").write_text("mine")
    first = ["--peak_tflops=0.001", str(ROOT / "gats.py")]
    before = f"import os, sys; os.chdir({str(tmp_path)!r}); sys.argv[1:1] = {first}"
    output = Job("tools.rehearse", settings | {"out": run}, ranks=2, before=before).wait()

    found = found_in(output)
    assert (found["turns"], found["longest_turn"], found["teacher_weight"]) == (2 * 4 * 3, 512, 1)
    assert found["sampled_tokens_per_second"] * found["rollouts_seconds"] == pytest.approx(24 * 5, rel=0.05)
    assert found["share_of_peak"] == pytest.approx(found["flops"] / found["training_seconds"] / 2e9)
    assert found["logprob_gap"] < 1e-4 and found["save_seconds"] > 0 and found["load_seconds"] > 0
    assert sorted(tmp_path.rglob("*")) == [run.parent, run, run / "notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "neither a file nor a module"),
        (["tools.compare"], "nothing to plan or rehearse"),
        (["tools.evaluate", "tiny", "--env=chores"], "does not start with `main"),
        (["gats.py", "--updates", "0"], "trains nothing"),
        (["--peak_tflops", "0", "gats.py"], "must be above 0"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        rehearse.main(arguments)
    assert message in capsys.readouterr().err
