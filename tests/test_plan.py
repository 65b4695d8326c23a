"""tools.plan and the same check in a real run: worked sizes, flags that do fit, and every full-scale command."""

import ast
import json
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import shapes
import test_docs
import yaml
from support import PARITY, ROOT, SMALL, make_model, make_tokenizer
from transformers import AutoConfig

import gats
from baselines import grpo, opd, opsd
from common import models
from common.run import Run, _machine, budget, files, folder, main, parse
from common.run.budget import GIB, Machine
from envs import UsageError
from tools import evaluate, plan

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # the tests have imported the scripts
NODE = Machine(8, 79.2 * GIB)
MOE = "Qwen3-30B-A3B-Instruct-2507"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """The published configs, and nothing else of those models. Each test works in an empty folder."""
    load = models.load_config
    monkeypatch.setattr(models, "load_config", lambda name: published(name) if name in shapes.PUBLISHED else load(name))
    monkeypatch.chdir(tmp_path)


published = cache(shapes.config)


@pytest.fixture
def planned(capsys):
    """The status, the last line and all that was printed."""

    def run(command, gpus=8):
        status = plan.main(["--gpus", str(gpus), "--gpu_memory", "80", *command.split()])
        out, err = capsys.readouterr()
        return status, json.loads(out.splitlines()[-1]), out + err

    return run


def gib(cfg, phase="train", machine=NODE):
    return budget.estimate(cfg, machine).needs[phase].needed / GIB


# Sizes


@pytest.mark.parametrize("name", shapes.PUBLISHED)
def test_a_shape_has_the_published_number_of_parameters(name):
    assert budget.shape_of(name).parameters / 1e9 == pytest.approx(float(shapes.PUBLISHED[name][2]), rel=0.01)


@pytest.mark.parametrize("kind", ["gemma4_text", "mamba", "gpt2", "gpt_oss"])
def test_other_architectures_have_a_plan(kind):
    config = AutoConfig.for_model(kind, num_hidden_layers=6)
    config.save_pretrained(kind)
    shape = budget.shape_of(kind)
    assert shape.layers == 6 and shape.head <= shape.root < shape.parameters <= shape.root + 6 * shape.layer
    assert gib(grpo.Config(kind, max_context=1024)) > 16 * shape.parameters / 8 / GIB


def test_worked_sizes():
    dense, experts, hybrid = map(budget.shape_of, ["Qwen2.5-7B", MOE, "Qwen3.5-9B"])
    assert dense.kv_cache == 2 * 28 * 4 * 128 and hybrid.kv_cache == 2 * 8 * 4 * 256
    assert 16 * dense.lora == 40_370_176  # as PEFT counts an adapter of rank 16
    assert (experts.active + experts.root) / 1e9 == pytest.approx(3.3, abs=0.06)  # "A3B"
    assert dense.flops(10, 1, 0) / 1e9 == pytest.approx(2 * (10 * 6.525 + 0.545), rel=0.001)


@pytest.mark.parametrize(
    ("cfg", "peak", "held"),
    [
        (gats.Config("Qwen2.5-7B", max_context=32768), 25.3, 13.5),
        (gats.Config("Qwen2.5-14B", max_context=32768), 42.0, 23.5),
        (opd.Config("Qwen2.5-7B", teacher="Qwen2.5-32B", max_new_tokens=16384, max_context=16584), 37.5, 18.3),
    ],
)
def test_the_tensors_are_those_of_full_size_runs_on_fake_tensors(cfg, peak, held):
    estimate = budget.estimate(replace(cfg, micro_batch_tokens=8192), NODE)
    assert estimate.training_tensors / GIB == pytest.approx(peak, rel=budget.ERROR)
    assert estimate.held_tensors / GIB == pytest.approx(held, rel=0.01)


def test_linear_attention_takes_what_it_took_on_fake_tensors(monkeypatch):
    shapes.config("Qwen/Qwen3.5-9B", num_hidden_layers=2).save_pretrained("short")
    monkeypatch.setattr("common.logits.CHUNK_TOKENS", 256)  # so that the peak is in a layer
    estimate = budget.estimate(grpo.Config("short", lora_rank=8, micro_batch_tokens=4096), NODE)
    assert estimate.training_tensors / GIB == pytest.approx(8.97, rel=budget.ERROR)


@pytest.mark.parametrize(
    ("phase", "less", "more"),
    [
        ("train", {"lora_rank": 32}, {}),
        ("train", {"lora_rank": 8}, {"lora_rank": 256}),
        ("train", {}, {"micro_batch_tokens": 32768}),
        ("train", {}, {"max_context": 32768}),
        ("train", {}, {"gradient_checkpointing": False}),
        ("train", {}, {"precision": "fp32"}),
        ("train", {"updates": 0}, {}),
        ("train", {"teacher_url": "http://localhost:8000"}, {}),
        ("train", {}, {"teachers": {"a": "Qwen2.5-32B"}}),
        ("rollout", {"vllm_memory": 0.4}, {}),
        ("rollout", {"engine": "transformers", "parallel_episodes": 4}, {"engine": "transformers"}),
        ("vllm", {"tensor_parallel": 2}, {}),
        ("host", {}, {"lora_rank": 32}),
    ],
)
def test_each_flag_counts(phase, less, more):
    cfg = opd.Config("Qwen2.5-7B", micro_batch_tokens=8192)
    assert gib(replace(cfg, **less), phase) + 0.5 < gib(replace(cfg, **more), phase)


def test_a_window_on_the_history_bounds_a_turn_only_where_the_environment_states_its_lengths():
    def longest(env, history):
        return budget.longest_turn(gats.Config(env=env, history=history, max_context=32768))

    assert longest("alfworld", 2) == 4096 + 3 * (32768 // 50 + 512)
    assert longest("alfworld", "all") == longest("appworld", 2) == longest(PARITY, 2) == 32768


def test_a_reference_is_bf16_and_an_average_is_fp32_on_the_gpus_and_on_disk():
    live, frozen, ema = (opsd.Config("Qwen2.5-7B", teacher_weights=kind) for kind in ("live", "frozen", "ema"))
    held = [budget.estimate(cfg, NODE).held_tensors / 7.6156e9 for cfg in (live, frozen, ema)]
    assert held == pytest.approx([12 / 8, 14 / 8, 16 / 8], rel=1e-3)
    live.other_models = lambda: [(live.student, "state")] * 2
    assert budget.estimate(live, NODE).held_tensors / 7.6156e9 == pytest.approx(20 / 8, rel=1e-3)
    assert budget.disk_bytes(live)[0] / budget.disk_bytes(frozen)[0] == pytest.approx(20 / 12)
    assert budget.disk_bytes(ema)[0] / budget.disk_bytes(frozen)[0] == pytest.approx(16 / 12)


@pytest.mark.parametrize(
    ("method", "changes"), [(grpo, {}), (opsd, {"teacher_weights": "ema", "context": "feedback"})], ids=["grpo", "ema"]
)
def test_the_disk_estimate_is_what_a_run_writes(student, tmp_path, method, changes):
    method.train(cfg := method.Config(**SMALL | {"updates": 1} | changes, student=student, out=str(tmp_path)))
    written = sum(file.stat().st_size for file in [*tmp_path.glob("checkpoint/*/*"), *tmp_path.glob("model/*.safe*")])
    assert budget.disk_bytes(cfg)[1] == pytest.approx(written, rel=0.15)


# Choices


def test_what_is_left_open_is_the_largest_that_fits():
    def chosen(student, gpus=8, gpu_gib=79.2, **changes):
        estimate = budget.estimate(gats.Config(student, **changes), Machine(gpus, gpu_gib * GIB))
        assert not estimate.shortfalls()
        return SimpleNamespace(**estimate.chosen)

    assert chosen("Qwen2.5-7B").micro_batch_tokens == 32768 > chosen("Qwen2.5-7B", gpu_gib=39.6).micro_batch_tokens
    assert chosen("Qwen2.5-7B", micro_batch_tokens=100).micro_batch_tokens == 100
    assert chosen(MOE, tensor_parallel=4).vllm_memory < chosen("Qwen2.5-7B").vllm_memory == 0.55
    assert chosen(MOE, lora_rank=32).vllm_memory > 0.75  # its weights take 57 GiB
    assert chosen("Qwen2.5-14B", 16).sharding == "node"
    assert chosen("Qwen3-32B", 16, tensor_parallel=2).sharding == "all"


@pytest.mark.parametrize(
    ("flags", "gpus", "first"),
    [
        (f"--student {MOE}", 8, "--tensor_parallel 4"),
        ("--student Qwen3-32B", 16, "--tensor_parallel 2"),
        ("--student Qwen2.5-14B --vllm_memory 0.9", 8, "--vllm_memory 0.55"),
        ("--student Qwen2.5-14B --gradient_checkpointing false", 8, "--gradient_checkpointing true"),
        ("--student Qwen2.5-7B", 1, "--lora_rank 32"),
    ],
)
def test_every_way_that_is_named_does_fit(planned, flags, gpus, first):
    command = f"{ROOT}/gats.py --env {PARITY} {flags}"
    status, summary, _ = planned(command, gpus)
    fixes = [line.strip() for line in summary["error"].splitlines() if line.startswith("  ")]
    assert status == 2 and fixes[0] == first
    for fix in fixes:
        status, summary, _ = planned(command, fix.split()[0]) if "GPUs" in fix else planned(f"{command} {fix}", gpus)
        assert status == 0 and max(summary["train_gib"], summary["rollout_gib"]) <= 79.2


def test_a_teacher_that_is_first_trained_must_fit_as_a_student(planned):
    command = f"gats --env {PARITY} --student Qwen2.5-7B --teacher Qwen2.5-32B"
    status, summary, _ = planned(command)
    assert status == 2 and "trained first" in summary["error"]
    assert planned(f"{command} --teacher_score 0.5")[0] == 0


def test_a_teacher_that_fills_the_gpus_is_named_and_a_close_fit_is_called_close(planned):
    command = f"baselines.opd --env {PARITY} --student Qwen2.5-1.5B --teacher Qwen2.5-72B"
    status, summary, _ = planned(command, gpus=2)
    assert status == 2 and "68 GiB of Qwen2.5-72B" in summary["error"]  # 72.7e9 weights of 2 bytes, halved
    assert "--teacher_url" in summary["error"]
    assert "barely" not in planned(command)[2]
    assert "barely" in planned(f"gats --env {PARITY} --student {MOE} --tensor_parallel 4")[2]


# The command


def test_a_config_is_enough_and_nothing_is_written(planned, tmp_path):
    shapes.config("Qwen/Qwen2.5-7B-Instruct").save_pretrained("7B")
    shutil.copy(ROOT / "gats.py", "fork.py")
    before = set(tmp_path.rglob("*"))
    status, summary, printed = planned(f"fork.py --student 7B --env {PARITY} --engine vllm --out runs/a")
    assert status == 0 and "7B has no tokenizer" in printed and set(tmp_path.rglob("*")) == before
    assert summary["disk_gib"] * GIB / 1e9 == pytest.approx(2 * 12 * 7.616 + 14 * 1.544, abs=0.2)
    assert 14.2 < summary["host_gib"] < 64 and summary["update_seconds"] > 0
    assert planned(f"--host_memory 16 fork.py --student 7B --env {PARITY}")[0] == 2


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """Two models with different tokenizers."""
    root = tmp_path_factory.mktemp("weightless")
    for name in "ab":
        Path(make_model(root / name, tokenizer=make_tokenizer(swap=name == "b")), "model.safetensors").unlink()
    return root


@pytest.mark.parametrize(
    ("command", "right", "wrong", "cause"),
    [
        ("baselines.@", "grpo", "nothing", "neither a file nor a module"),
        ("@", "baselines.grpo", "tools.compare", "nothing to plan"),
        ("-m baselines.grpo --lr @", "1", "0", "--lr must be above 0"),
        ("baselines.grpo --env @", "chores", "chore", "No environment 'chore'"),
        ("baselines.grpo --env_args.@ 1", "world", "word", "--env_args does not fit"),
        ("baselines.grpo --keep_models best --best_split @", "test", "best", "needs a held-out split"),
        ("baselines.grpo --student Qwen2.5-7B --max_context @", "32768", "32769", "32768 positions"),
        ("baselines.grpo --student Qwen2.5-7B --tensor_parallel @", "4", "8", "--tensor_parallel"),
        ("baselines.opd --teacher MODELS/b --kl @", "sampled", "forward", "has another tokenizer"),
        ("baselines.opd --teacher MODELS/@", "a", "c", "Cannot load the model"),
        ("baselines.sft --env @", "chores", "mute.py", "has no expert"),
    ],
)
def test_what_a_run_would_refuse_is_refused(planned, weightless, tmp_path, command, right, wrong, cause):
    Path("mute.py").write_text(Path(PARITY).read_text().replace("def expert", "def other"))
    command = command.replace("MODELS", str(weightless)).split(" ", 1 + command.startswith("-m"))
    script = command[: 1 + (command[0] == "-m")]
    command = " ".join([*script, f"--student {weightless}/a --env chores", *command[len(script) :]])
    assert planned(command.replace("@", right))[0] == 0
    status, summary, _ = planned(command.replace("@", wrong))
    assert status == 2 and cause in summary["error"] and not (tmp_path / "runs").exists()


def test_a_benchmark_need_not_be_on_the_laptop(planned, monkeypatch):
    monkeypatch.setenv("WEBSHOP_DATA", "nowhere")
    status, _, printed = planned("baselines.grpo --student Qwen2.5-7B --env webshop")
    assert status == 0 and "were left out" in printed.splitlines()[-2]  # in the verdict


@pytest.mark.parametrize(
    ("flags", "status"), [("", 0), ("--student Qwen/Absent", 0), ("--env chore", 2), ("--max_context 99999", 2)]
)
def test_print_config_makes_the_checks_too(flags, status, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["gats.py", "--print_config", "--env", "chores", *flags.split()])
    monkeypatch.setattr("common.run.stopping.end_with_launcher", lambda: None)
    with pytest.raises(SystemExit) as stopped:
        main(gats.train, gats.Config, gats.LAPTOP)
    printed = yaml.safe_load(capsys.readouterr().out)
    assert stopped.value.code == status and not list(tmp_path.iterdir())
    assert printed is None if status else printed["env"] == "chores"


# A real run


def test_a_run_takes_the_plans_sizes_and_chooses_again_when_it_resumes(student, planned, monkeypatch):
    monkeypatch.setattr(_machine, "here", lambda: NODE)
    cfg = grpo.Config(**SMALL, student=student, out="run")
    with Run(cfg, __file__) as run:
        _, player = run.load()
        run.create()
    assert player.cfg.micro_batch_tokens == 32768 and files.read_config(Path("run"))["micro_batch_tokens"] is None
    assert planned("baselines.grpo --out run")[0] == 0
    assert "--seed was 0" in planned("baselines.grpo --out run --seed 1")[1]["error"]


def test_a_run_is_refused_before_its_teacher_trains_and_only_beyond_the_error(student, monkeypatch, capsys):
    class TeacherTrainsError(Exception):
        pass

    def train_stage(*_, **__):
        raise TeacherTrainsError

    shutil.copytree(student, "14B")
    shapes.config("Qwen/Qwen2.5-14B-Instruct").save_pretrained("14B")
    monkeypatch.setattr(_machine, "here", lambda: NODE)
    monkeypatch.setattr(_machine, "require_packages", lambda *_: None)
    monkeypatch.setattr(_machine, "check_disk", lambda *_: None)
    monkeypatch.setattr(gats, "train_stage", train_stage)
    cfg = gats.Config("14B", PARITY, teacher=student, engine="vllm", precision="bf16")
    with pytest.raises(UsageError, match=r"--vllm_memory 0\.55"):
        gats.train(replace(cfg, vllm_memory=0.8))  # 63.4 GiB, beside 20.6 of weights and moments
    with pytest.raises(TeacherTrainsError):
        gats.train(replace(cfg, vllm_memory=0.7))  # 55.4 GiB: too much only with all of the reserve
    with pytest.raises(TeacherTrainsError):  # turns may stay far shorter than they could be
        gats.train(replace(cfg, gradient_checkpointing=False, micro_batch_tokens=1024, max_context=32768))
    assert capsys.readouterr().out.count("Warning: this estimate") == 2


# The docs


def full_scale_commands(text, tmp_path):
    """Each torchrun command's line, machine, script and flags."""
    for number, words in test_docs.commands_in(text, tmp_path) if "torchrun" in text else []:
        if words[0] == "torchrun":
            launch = test_docs.TORCHRUN.parse_args(words[1:])
            per_node = int(launch.nproc_per_node)
            machine = Machine(int(launch.nnodes.partition(":")[0]) * per_node, NODE.gpu_bytes, per_node)
            yield number, machine, launch.training_script, launch.training_script_args


def finish(cfg):
    """Leave what a later command reads of a finished run."""
    run = Path(cfg.out)
    budget.shape_of(cfg.student).config.save_pretrained(run / "model")
    (run / "config.yaml").write_text(yaml.safe_dump(folder.settings_of(cfg)))
    (run / "script.py").touch()
    (run / "result.json").write_text("{}")


def test_every_full_scale_command_in_the_docs_fits(tmp_path, monkeypatch):
    texts = {file: file.read_text() for file in test_docs.PAGES}
    texts |= {file: ast.get_docstring(ast.parse(file.read_text())) or "" for file in test_docs.MODULES}
    faults, students = [], set()
    for index, (file, text) in enumerate(texts.items()):
        commands = list(full_scale_commands(text, tmp_path))
        if commands:
            (tmp_path / str(index)).mkdir()
            monkeypatch.chdir(tmp_path / str(index))
        for position, (number, machine, script, flags) in enumerate(commands):
            if script == "tools.rehearse":
                script, *flags = flags[flags[0] == "-m" :]
            if script == "tools.evaluate":
                cfg = evaluate.configure(flags[0], flags[1:])
            else:  # quicker than running the script, since its parser is made once
                module = __import__(script.removesuffix(".py").replace("/", "."), fromlist=["Config"])
                cfg = parse(module.Config, module.LAPTOP, flags)
            cfg = replace(cfg, engine="vllm")
            students.add(cfg.student)
            plan.check_models(cfg, machine)
            error = plan.report(cfg, machine)["error"]
            if error:
                faults.append(f"{file.relative_to(ROOT)}, line {number}: {script} {' '.join(flags)}\n{error}")
            if any(cfg.out in later for *_, later in commands[position + 1 :]):
                finish(cfg)
    assert not faults, "\n".join(faults)
    assert {"Qwen2.5-7B", "Qwen3.5-9B", "runs/sft"} <= students
