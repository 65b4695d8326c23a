"""The number of ranks and the micro-batch size change nothing but rounding."""

import json
import os
import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import nodes_job
import pytest
import ranks_job
import torch
import yaml
from forks import Job
from pytest import approx
from support import ROOT, flags, launch, lines, make_model, relative_error
from torch.distributed.run import parse_args

import gats
import opd_evolver
import ovcsd
import pi_selection
from baselines import grpo, mem_evolve, reasoning_bank, sdar, sft, skill0
from common import ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_ranks(student, teacher, speller, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    launch([ROOT / "tests" / "ranks_job.py", student, teacher, speller, folder], ranks=2)
    return folder


@pytest.fixture(scope="module")
def results(student, teacher, speller, two_ranks, tmp_path_factory):
    """One rank with whole minibatches; one rank with a row at a time; each of two ranks with a row at a time."""
    alone = [
        ranks_job.scenarios(student, teacher, speller, tmp_path_factory.mktemp("one"), size) for size in (10_000, 1)
    ]
    return alone + [torch.load(two_ranks / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    "scenario",
    ["uneven", "five rows and one", "an idle rank", "a skipped turn", "rows", "tied head", "lora", "sharded teacher"],
)
def test_gradients_and_metrics_are_the_same(results, scenario):
    (gradient, metrics), *others = (result[scenario] for result in results)
    for other_gradient, other_metrics in others:
        assert relative_error(other_gradient, gradient) < 1e-5
        assert other_metrics == approx(metrics, rel=1e-5)


@pytest.mark.parametrize(("scenario", "exact"), [("bf16", "uneven"), ("bf16 lora", "lora")])
def test_mixed_precision_gives_fp32_gradients_near_the_exact_ones(results, scenario, exact):
    for result in results:
        assert result[scenario][0].dtype == torch.float32
        assert 1e-4 < relative_error(result[scenario][0], results[0][exact][0]) < 0.1


@pytest.mark.parametrize(
    ("scenario", "evaluated"),
    [("run", 7), ("ovcsd", 3), ("baselines.sdar", 3), ("one search", 0), ("hints", 7), ("evolver", 7)],
)
def test_a_whole_run_has_the_same_samples_gradients_and_evaluation(results, scenario, evaluated):
    (steps, metrics, evaluations), *others = (result[scenario] for result in results)
    assert len(steps) >= 4 and evaluations[0]["splits"].get("test", {"episodes": 0})["episodes"] == evaluated
    if scenario in ("ovcsd", "one search"):  # with one search, one rank makes every attempt and the other none
        assert any(line["sites"] and line["suffix_kl"] for line in metrics)
    for other_steps, other_metrics, other_evaluations in others:
        for ours, theirs in zip(other_steps, steps, strict=True):
            # A step with nothing but the reference's KL has a norm near 1e-4, from differences of near-equal numbers.
            assert (ours - theirs).norm() < 1e-5 * theirs.norm() + 2e-8 and theirs.norm() > 0
        assert other_evaluations == evaluations
        for ours, theirs in zip(other_metrics, metrics, strict=True):
            assert ours | {"seconds": 0} == approx(theirs | {"seconds": 0}, abs=1e-4)


def test_plain_distillation_from_a_sharded_teacher_has_the_same_gradients_and_held_out_kl(results):
    (steps, _, evaluations), *others = (result["opd"] for result in results)
    for other_steps, _, other_evaluations in others:
        assert relative_error(torch.stack(other_steps), torch.stack(steps)) < 1e-5
        for other, first in zip(other_evaluations, evaluations, strict=True):
            assert other["splits"]["test"]["teacher_kl"] == approx(first["splits"]["test"]["teacher_kl"], rel=1e-5)


def test_hints_get_the_same_scores(results):
    scores, *others = (result["scores"] for result in results)
    assert len(scores) > 4 and all(other == [approx(score, abs=1e-4) for score in scores] for other in others)


def test_all_ranks_build_one_memory(results):
    memory, *others = (result["memory"] for result in results)
    assert any(record["value"] for record in memory) and all(other == memory for other in others)
    for _, (line,), _, _ in (result["evolver in bf16"] for result in results):
        assert line["gradient_norm"] > 0 and line["logprob_gap"] < 0.05


def test_ovcsd_trains_in_bf16_with_lora_and_a_sharded_reference(results):
    for _, (first, second), _ in (result["ovcsd in bf16"] for result in results):
        assert first["reference_kl"] < 1e-4 and first["reference_kl"] < second["reference_kl"]
        assert first["suffix_kl"] > 0 and first["gradient_norm"] > 0 and second["logprob_gap"] < 0.05


@pytest.mark.parametrize("prefix", ["", "ovcsd-", "hints-"])
def test_two_ranks_continue_to_the_same_weights(two_ranks, prefix):
    straight, resumed = (
        (two_ranks / (prefix + name) / "model/model.safetensors").read_bytes() for name in ("straight", "resumed")
    )
    assert straight == resumed


# Several nodes, all on loopback


@pytest.fixture(scope="module")
def nodes(student, teacher, tmp_path_factory):
    """The folder of two nodes with two ranks each, their results by rank, and those of one rank alone."""
    folder = tmp_path_factory.mktemp("nodes")
    before = "import os; os.environ['LOCAL_WORLD_SIZE'] = '2'; del os.environ['GLOO_SOCKET_IFNAME']"
    job = Job("nodes_job", {"student": student, "teacher": teacher, "folder": folder}, 4, before)
    try:
        alone = nodes_job.scenarios(student, teacher, tmp_path_factory.mktemp("alone"))
    finally:
        job.wait()
    return folder, [torch.load(folder / f"rank{rank}.pt") for rank in range(4)], alone


def test_each_node_holds_all_weights_if_it_is_asked_to(nodes):
    _, by_rank, _ = nodes
    assert [result["rows"] for result in by_rank] == [{"node": 288 // 2, "all": 288 // 4}] * 4


@pytest.mark.parametrize("scenario", ["full", "lora"])
def test_replicated_nodes_have_the_gradient_of_one_rank(nodes, scenario):
    _, by_rank, alone = nodes
    for gradient, metrics in (result[scenario] for result in by_rank):
        assert relative_error(gradient, alone[scenario][0]) < 1e-5
        assert metrics == approx(alone[scenario][1], rel=1e-5)


def test_a_run_and_its_moving_average_resume_on_any_layout(nodes, student):
    folder, by_rank, alone = nodes
    expected = torch.stack(alone["steps"])
    for result in by_rank:
        assert relative_error(torch.stack(result["steps"]), expected) < 1e-4
        assert result["episodes"] == alone["episodes"]
    on_one_rank = torch.stack(nodes_job.with_an_average(student, folder / "copy", 3))
    assert relative_error(on_one_rank, expected[-len(on_one_rank) :]) < 1e-4


def test_nodes_find_their_interface(nodes):
    _, by_rank, _ = nodes
    assert {result["interface"] for result in by_rank} == {os.environ["GLOO_SOCKET_IFNAME"]}


@pytest.mark.parametrize(
    ("rank", "addresses", "interface"),
    [
        (0, ["127.0.0.1", "127.0.0.1"], "lo"),
        (0, ["127.0.0.1", "192.0.2.9"], "ib0"),  # the master's own name means loopback, as on Debian
        (0, ["198.51.100.1", "192.0.2.9"], "eth0"),
        (1, ["127.0.0.1", "192.0.2.1"], "ib0"),
    ],
)
def test_the_interface_is_loopback_only_if_all_ranks_are_on_one_machine(monkeypatch, rank, addresses, interface):
    own = {"lo": "127.0.0.1", "eth0": "198.51.100.1", "ib0": "192.0.2.1"}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {name: [SimpleNamespace(address=own[name])] for name in own})
    monkeypatch.setattr(ranks, "_route_to", {"192.0.2.9": own["ib0"]}.get)
    monkeypatch.setattr(ranks, "RANK", rank)
    assert ranks._interface_towards(addresses) == interface


ONE_BAD_INTERFACE = """
import datetime, os
os.environ["LOCAL_WORLD_SIZE"] = "1"
from common import ranks
ranks._TIME_TO_CONNECT = datetime.timedelta(seconds=2)
if ranks.RANK == 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
"""


def test_an_interface_that_does_not_work_is_named_with_the_fix(settings):
    output = Job("gats", settings, 2, ONE_BAD_INTERFACE).wait(2)
    assert "over missing0" in output and output.count("set GLOO_SOCKET_IFNAME") == 2 and "Traceback" not in output


# Under torchrun


def test_an_error_on_one_rank_ends_the_run_with_its_traceback(settings, tmp_path):
    bug = "gats.opd_loss = gats.opd_loss if ranks.RANK == 0 else lambda *_: 1 / 0"
    script = f"import gats\nfrom common import ranks\n{bug}\ngats.main(gats.train, gats.Config, {{}})"
    (tmp_path / "fork.py").write_text(script)
    assert "ZeroDivisionError" in launch([tmp_path / "fork.py", *flags(**settings)], ranks=2, status=1)


@pytest.mark.parametrize(
    "method", [gats, ovcsd, pi_selection, opd_evolver, grpo, sdar, sft, skill0, reasoning_bank, mem_evolve]
)
def test_torchrun_passes_every_flag_on(method):
    arguments = [word for field in fields(method.Config) for word in (f"--{field.name}", "1")]
    assert parse_args(["--nproc_per_node", "8", "gats.py", *arguments]).training_script_args == arguments


@pytest.mark.alfworld
def test_the_headline_command(tmp_path):
    """Eight ranks, the teacher's stage included, with small random models under Qwen's names.

    A random model never wins at ALFWorld, so the command as typed must stop at the teacher's score of 0. With one
    win written into the teacher's log, the same command reuses that teacher and trains the student.
    """
    pytest.importorskip("alfworld", reason="needs the alfworld extra")
    if "ALFWORLD_DATA" not in os.environ:
        pytest.skip("needs games under ALFWORLD_DATA")
    for seed, size in enumerate(["7B", "1.5B"]):
        repository = tmp_path / "hub" / f"models--Qwen--Qwen2.5-{size}-Instruct"
        make_model(repository / "snapshots" / ("0" * 40), seed=seed, vocab_size=288 - 16 * seed, num_hidden_layers=1)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)
    sizes = {
        "updates": 1,
        "teacher_updates": 1,
        "tasks_per_update": 1,
        "max_turns": 1,
        "max_new_tokens": 4,
        "eval_tasks": 1,
    }
    command = [ROOT / "gats.py", "--student", "Qwen2.5-7B", *flags(**sizes)]
    where = {"ranks": 8, "cwd": tmp_path, "env": {"HF_HUB_CACHE": str(tmp_path / "hub")}}

    output = launch(command, **where, status=1)
    assert re.search("baselines.grpo .*Qwen/Qwen2.5-1.5B-Instruct", output)
    assert "is 0: it has nothing to teach" in output
    (stage,) = (tmp_path / "runs/stages").iterdir()
    (line,) = lines(stage / "metrics.jsonl")
    (stage / "metrics.jsonl").write_text(json.dumps(line | {"success": 0.125}) + "\n")

    output = launch(command, **where)
    assert "Qwen2.5-7B is Qwen/Qwen2.5-7B-Instruct." in output and "Reusing" in output
    (run,) = (tmp_path / "runs").glob("gats-alfworld-*")
    paper = {"env": "alfworld", "env_args": {}, "group_size": 8, "history": 2, "temperature": 1.0, "lr": 1e-6}
    paper |= {"weight_decay": 0.01, "minibatch_turns": 256, "clip": 0.2, "eval_temperature": 0.4, "eval_samples": 3}
    assert yaml.safe_load((stage / "config.yaml").read_text()).items() >= paper.items()
    paper |= {"student": "Qwen/Qwen2.5-7B-Instruct", "schedule": "gap", "window": 5}
    assert yaml.safe_load((run / "config.yaml").read_text()).items() >= paper.items()
    (line,) = lines(run / "metrics.jsonl")
    assert (
        (line["env_steps"], line["teacher_weight"]) == (8, 1)
        and line["gradient_norm"] > 0
        and line["logprob_gap"] < 1e-4
    )
    assert json.loads(Path(run, "result.json").read_text())["final"] == {"seen": 0, "unseen": 0}
    cfg = gats.Config()
    assert (cfg.updates, cfg.tasks_per_update, cfg.max_new_tokens, cfg.eval_tasks) == (150, 16, 512, 128)
