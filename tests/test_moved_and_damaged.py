"""Run folders as people move, share and damage them."""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from forks import Job
from support import HINTS, PARITY, SMALL, lines, make_model

import gats
import pi_selection
from baselines import grpo, opd
from common.privileged import memory
from common.run import folder, parse, report
from common.settings import Settings
from envs import UsageError


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, student, teacher):
    """The working folder, with models and an environment in it."""
    for name, model in ("student", student), ("teacher", teacher):
        shutil.copytree(model, tmp_path / "project" / name)
    shutil.copy(PARITY, tmp_path / "project" / "parity.py")
    monkeypatch.chdir(tmp_path / "project")


def train(method, **changes):
    settings = SMALL | {"env": "parity.py", "student": "student", "out": "runs/run"}
    settings |= {"teacher": "teacher"} if method in (gats, opd) else {}
    settings |= {"teacher_score": 1.0} if method is gats else {}
    return method.train(method.Config(**settings | changes))


def weights(run):
    return Path(run, "model", "model.safetensors").read_bytes()


def move(how):
    os.chdir(how(os.getcwd(), Path.cwd().parent / "elsewhere" / "renamed"))


@pytest.mark.parametrize(("how", "is_released"), [(shutil.move, False), (shutil.move, True), (shutil.copytree, False)])
@pytest.mark.parametrize("method", [gats, opd])
def test_a_moved_project_resumes(method, how, is_released):
    train(method, lora_rank=2, out="runs/straight")
    train(method, lora_rank=2, updates=1)
    if is_released:
        os.remove("runs/run/origin.json")
    move(how)
    train(method, lora_rank=2)
    assert weights("runs/run") == weights("runs/straight")


def test_a_moved_run_resumes_from_its_own_config_and_keeps_its_caches():
    train(pi_selection, **HINTS | {"updates": 0, "env": "parity.py"})
    move(shutil.move)
    flags = ["--config=runs/run/config.yaml", "--out=runs/run", "--updates=1"]
    pi_selection.train(parse(pi_selection.Config, {}, flags))
    assert not list(Path("runs/run").glob("*outdated*"))


def test_a_path_may_change_if_the_old_one_is_gone_or_holds_the_same(tmp_path):
    for name, text in {"a/x.py": "1", "b/x.py": "1", "c/x.py": "2"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    old = {"checker": f"{tmp_path}/a/x.py:f"}
    assert folder.is_same(old, {"checker": f"{tmp_path}/b/x.py:f"})
    assert not folder.is_same(old, {"checker": f"{tmp_path}/b/x.py:g"})
    assert not folder.is_same(old, {"checker": f"{tmp_path}/c/x.py:f"})
    assert not folder.is_same(make_model(tmp_path / "a/Qwen"), make_model(tmp_path / "b/Qwen", seed=1))
    assert folder.is_same("/gone/model", str(tmp_path / "b/Qwen")) and not folder.is_same("/think", "/no_think")


def test_a_renamed_teacher_is_known_by_its_weights():
    train(opd, updates=1, teacher=os.path.abspath("teacher"))
    os.rename("teacher", "renamed")
    with pytest.raises(UsageError, match=r"The teacher .* has changed"):
        train(opd, teacher=make_model("other", seed=7))
    assert train(opd, teacher="renamed")["updates"] == 2


@pytest.mark.parametrize(("method", "role"), [(gats, "teacher"), (opd, "teacher"), (grpo, "student")])
def test_changed_weights_stop_a_resume(method, role):
    train(method, lora_rank=2, updates=1)
    make_model(role, seed=9)
    with pytest.raises(UsageError, match=f"The {role} .* has changed"):
        train(method, lora_rank=2)


@pytest.mark.slow
def test_a_teacher_is_reused_after_a_move_but_not_after_its_questions_changed(monkeypatch):
    trained = []

    def train_here(module, cfg, settings, out):
        trained.append(out)
        grpo.train(grpo.Config(**settings | {"out": str(out)}))

    def run(number, *rows, **changes):
        Path("q.jsonl").write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in rows))
        changes |= {"teacher_score": None, "teacher_updates": 1, "schedule": "fixed", "updates": 1}
        train(gats, env="q.jsonl", out=f"{number}", **changes)
        return len(set(trained))

    monkeypatch.setattr("common.run.stage._train", train_here)
    assert run(1, "au", "bv") == 1
    assert run(2, "au", "cw") == 2 and run(3, "au", "bv") == 2 and run(4, "au", "bw") == 3
    move(shutil.move)
    assert run(5, "au", "bw") == 3
    Path("y.jsonl").write_text('{"question": "y", "answer": "u"}')
    for count, question in (4, "x"), (5, "a"):  # the teacher of the first was trained on the second's question
        Path("x.jsonl").write_text(json.dumps({"question": question, "answer": "u"}))
        assert run(count + 2, "au", "bw", "cz", eval_env="x.jsonl,y.jsonl", eval_tasks=1) == count


@pytest.mark.slow
def test_two_runs_that_need_one_teacher_take_turns():
    settings = SMALL | {"student": "student", "teacher": "teacher", "teacher_updates": 2, "schedule": "fixed"}
    jobs = [Job("gats", settings | {"out": name}, before=f"import os; os.chdir({os.getcwd()!r})") for name in "ab"]
    output = "".join(job.wait() for job in jobs)
    assert [output.count(text) for text in ("An extra stage", "Waiting for it", "Reusing")] == [1, 1, 1]


def test_a_fork_with_a_tuple_and_a_path_resumes():
    @dataclass
    class Config(grpo.Config):
        betas: tuple[float, float] = (0.9, 0.99)
        notes: Path = Path("notes.txt")

    flags = [f"--{name}={value}" for name, value in SMALL.items()] + ["--student=student", "--out=run"]
    for more in ["--updates=1"], ["--config=run/config.yaml"]:
        grpo.train(parse(Config, {}, flags + more))
    with pytest.raises(UsageError, match=r"--betas was \[0.9, 0.99\]"):
        grpo.train(parse(Config, {}, [*flags, "--betas=[0.5,0.5]"]))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def zero_without_checksums(path):
    path.write_bytes(bytes(path.stat().st_size))
    path.with_name("checksums.json").unlink()


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("checkpoint/update-1/__0_0.distcp", halve, "distcp is missing or damaged"),
        ("checkpoint/update-1/__0_0.distcp", os.remove, "distcp is missing or damaged"),
        ("checkpoint/update-1/__0_0.distcp", flip_a_bit, "distcp is missing or damaged"),
        ("checkpoint/update-1/__0_0.distcp", zero_without_checksums, "update-1 is damaged"),
        ("checkpoint/update-1/.metadata", os.remove, "metadata is missing or damaged"),
        ("checkpoint/update-1/.metadata", halve, "metadata is missing or damaged"),
        ("checkpoint/state.json", lambda path: path.write_text(""), "state.json is missing, empty or damaged"),
        ("checkpoint/state.json", lambda path: path.write_text("{}"), "state.json is damaged"),
        ("evaluations.jsonl", lambda path: path.write_text("{\n" + path.read_text()), "line 1, is damaged"),
        ("metrics.jsonl", os.remove, "--max_env_steps is counted from it"),
    ],
)
def test_damage_is_named_before_any_training(file, damage, message):
    train(grpo, updates=1, max_env_steps=999)
    damage(Path("runs/run", file))
    with pytest.raises(UsageError, match=message):
        train(grpo, max_env_steps=999)
    assert Path("runs/run/result.json").is_file()


@pytest.mark.parametrize("log", ["metrics.jsonl", "evaluations.jsonl", "episodes.jsonl"])
def test_a_lost_log_is_named_and_the_run_goes_on(log, capsys):
    train(grpo, updates=1, eval_tasks=1)
    os.remove(f"runs/run/{log}")
    assert train(grpo, eval_tasks=1)["updates"] == 2 and f"has lost {log}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "status", "saved"), [("SIG_DFL", 128 + signal.SIGHUP, 2), ("SIG_IGN", 0, 3)])
def test_a_hangup_saves_unless_nohup_ignores_it(student, tmp_path, handler, status, saved):
    before = f"""
import os, signal
from common.run import Run
signal.signal(signal.SIGHUP, signal.{handler})
log = Run.log
Run.log = lambda run, episodes: log(run, episodes) or run._update < 2 or os.kill(os.getpid(), signal.SIGHUP)
"""
    Job("baselines.grpo", SMALL | {"updates": 3, "student": student, "out": tmp_path / "run"}, 1, before).wait(status)
    assert json.loads((tmp_path / "run/checkpoint/state.json").read_text())["update"] == saved


def test_a_config_in_another_encoding():
    Path("c.yaml").write_text("# café\nlr: 1e-4\n", "utf-16")
    assert parse(Settings, {}, ["--config=c.yaml"]).lr == 1e-4
    Path("c.yaml").write_text("# café\nlr: 1e-4\n", "cp1252")
    with pytest.raises(UsageError, match=r"c\.yaml cannot be read as UTF-8"):
        parse(Settings, {}, ["--config=c.yaml"])


@pytest.mark.slow
def test_an_ascii_locale():
    from support import flags, launch

    Path("c.yaml").write_text("# café\nenv_args: {instructions: Réponds.}\n", "utf-8")
    Path("q.jsonl").write_text(
        "".join(json.dumps({"question": q, "answer": 1, "split": s}) + "\n" for q, s in [("a", "train"), ("b", "été")])
    )
    settings = flags(**SMALL | {"env": "q.jsonl", "eval_tasks": 1, "student": "student", "config": "c.yaml"})
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"\xe9t\xe9: success" in launch(["-m", "baselines.grpo", *settings], cwd=".", env=locale)


def test_memories_and_hints_take_other_keys_and_numbers():
    Path("m.jsonl").write_text('{"tier": "tip", "key": "k", "id": "7", "source_task": 12, "author": {"name": "x"}}')
    assert memory.read(Path("m.jsonl"), ["tip"]) == [memory.Record("tip", "k", id=7, source_task="12")]
    Path("q.jsonl").write_text('{"id": 5, "question": "a", "answer": 1}')
    Path("h.jsonl").write_text('{"task": 5, "hint": "one", "made_by": "me"}')
    train(pi_selection, **HINTS | {"env": "q.jsonl", "hints": "h.jsonl", "pi": "", "updates": 1})
    assert [(line["task"], line["hint"]) for line in lines("runs/run/selection.jsonl")] == [("5", "one")]


SECRETS = [
    {"token": "abc"},
    {"hf_token": "abc"},
    {"wandb_key": "0123456789abcdef01234567"},
    {"accessToken": "abc"},
    {"headers": {"Authorization": "abc"}},
    {"headers": [["X-Api-Key", "abc"]]},
    {"headers": ["Authorization: Bearer abc"]},
    {"url": "https://example.org/?a=1&key=abc"},
    {"url": "https://example.org/?access_token=abc"},
    {"url": "mysql://me:abc@example.org"},
    {"password": 83920174},
    {"db": {"credentials": {"me": "abc"}}},
    {"dsn": "host=localhost password=abc"},
    {"key": "0123456789abcdef01234567"},
    {"note": "use sk-0123456789abcdef01234567"},
]
HARMLESS = [
    {"url": "https://example.org/?sort_key=name&page_token=2"},
    {"stop_token": "<eos>", "max_tokens": 5, "answer_key": "label", "key": "id", "token": None},
    {"instructions": "Basic arithmetic. The password is in the room."},
]


@pytest.mark.parametrize("env_args", SECRETS)
def test_a_secret_is_refused(env_args):
    with pytest.raises(UsageError, match="holds a key or a password"):
        folder.check(Path("run"), Settings(env_args=env_args), True)


@pytest.mark.parametrize("env_args", HARMLESS)
def test_what_only_looks_like_one_is_stored(env_args):
    folder.check(Path("run"), cfg := Settings(env_args=env_args), True)
    Path("run").mkdir()
    folder.begin(Path("run"), cfg, Path("parity.py"), 0)
    assert folder.read_config(Path("run"))["env_args"] == env_args


def test_a_run_that_has_stored_a_secret_still_resumes_and_its_report_hides_it(capsys):
    (run := Path("run")).mkdir()
    folder.begin(run, cfg := Settings(env_args={"token": "canary"}), Path("parity.py"), 0)
    folder.check(run, cfg, True)
    report.write(run)
    assert "Do not share it" in capsys.readouterr().out and "canary" not in (run / "report.html").read_text()
