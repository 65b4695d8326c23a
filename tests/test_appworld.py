"""AppWorld, in the real sandbox, on a stand-in for the upstream package that has its routes, fields and folders."""

import json
import os
import subprocess
import sys
import time
import venv
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from envs import EndpointError, NotInstalledError, UsageError, make
from envs.check import check
from envs.shell import _appworld_server, _sandbox

pytestmark = pytest.mark.benchmark
ROOT = Path(__file__).parent.parent
SERVER = """
import contextlib, http.server, io, json, pathlib, shutil, signal, socket, sys, types

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        output = {"/initialize": initialize, "/execute": execute, "/task_completed": completed}[self.path](**body)
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps({"output": output}).encode())

def initialize(task_id, experiment_name, timeout_seconds, load_ground_truth=True):
    global state, seconds, names
    task, seconds = pathlib.Path("data/tasks", task_id), timeout_seconds
    assert not load_ground_truth and (task / "specs.json").exists() and pathlib.Path("data/base_dbs/notes.db").exists()
    state = shutil.copytree(task / "dbs", pathlib.Path("experiments/outputs", experiment_name, "tasks", task_id, "dbs"))
    complete_task = lambda answer=None: (state / "answer.json").write_text(json.dumps(answer))
    supervisor = types.SimpleNamespace(complete_task=complete_task)
    names = {"apis": types.SimpleNamespace(supervisor=supervisor), "state": state}

def execute(task_id, code):
    signal.signal(signal.SIGALRM, lambda *_: exec("raise TimeoutError"))
    signal.alarm(seconds)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, names)
        return output.getvalue() or "Execution successful."
    except Exception as error:
        return f"Execution failed. Traceback:\\n{error!r}"
    finally:
        signal.alarm(0)

def completed(task_id):
    return (state / "answer.json").exists()

assert sys.argv[1:3] == ["appworld.serve.environment:app", "--fd"]
listener = socket.socket(fileno=int(sys.argv[3]))
while True:
    with listener.accept()[0] as connection:
        Handler(connection, ("", 0), None)
"""
EVALUATOR = """
import json, pathlib, types

def evaluate_task(task_id, experiment_name, suppress_errors, save_report):
    state = pathlib.Path("experiments/outputs", experiment_name, "tasks", task_id, "dbs")
    truth = json.loads(pathlib.Path("data/tasks", task_id, "ground_truth/answer.json").read_text())
    answer = json.loads((state / "answer.json").read_text()) if (state / "answer.json").exists() else "none"
    passes = [answer == truth, json.loads((state / "notes.jsonl").read_text()) == "kept"]
    return types.SimpleNamespace(success=all(passes), pass_count=sum(passes), num_tests=2)
"""
SPLITS = {"train": ["a_1", "a_2"], "dev": ["b_1"], "test_normal": ["c_1"], "test_challenge": ["d_1"]}
SOLUTION = "apis.supervisor.complete_task(answer='a hidden word')"


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    try:
        _sandbox.require()
    except UsageError as error:
        pytest.skip(str(error))
    folder = tmp_path / "it's $mine"
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    put(packages / "uvicorn.py", SERVER)
    put(packages / "appworld/evaluator.py", EVALUATOR)
    for name in ("__init__.py", "apps/supervisor/apis.py"):
        put(packages / "appworld" / name)
    put(folder / "data/base_dbs/notes.db"), put(folder / "data/api_docs/notes.json")
    who = {"first_name": "Ada", "last_name": "Vale", "email": "ada@example.com", "phone_number": "555"}
    for split, tasks in SPLITS.items():
        put(folder / f"data/datasets/{split}.txt", "\ufeff" + ":tag\r\n\r\n".join(tasks))
        for task in tasks:
            files = {"specs.json": {"instruction": f"Find the word of {task}.", "supervisor": who}}
            files |= {"ground_truth/metadata.json": {"difficulty": 2}, "ground_truth/answer.json": "a hidden word"}
            for name, value in (files | {"dbs/notes.jsonl": "kept"}).items():
                put(folder / "data/tasks" / task / name, json.dumps(value))
    monkeypatch.setenv("APPWORLD_VENV", str(folder / "venv"))
    monkeypatch.setenv("APPWORLD_ROOT", str(folder))
    return folder


@pytest.fixture
def env():
    with closing(make("appworld", {"memory_mb": 100, "characters": 300})) as env:
        env.reset("a_1")
        yield env


def held():
    me = psutil.Process()
    return set(me.children(recursive=True)), me.num_fds()


def test_the_check_passes():
    assert check("appworld", {}, 1)


def test_tasks_are_read_without_a_server(env):
    before, initial = held(), env.reset("b_1")
    assert initial.startswith("Your supervisor: Ada Vale, ada@example.com, phone 555\nTask: Find the word of b_1.\n")
    assert (env.goal("b_1", initial), env.task_type("b_1")) == ("Find the word of b_1.", "difficulty 2")
    assert env.splits() == SPLITS and not env.step(" \0").valid and not env.step("1" * 100_000).valid
    assert held() == before


@pytest.mark.parametrize(
    ("code", "success", "score"),
    [
        (SOLUTION, True, 1),
        ("apis.supervisor.complete_task()", False, 0.5),
        (f"(state / 'notes.jsonl').write_text('0'); {SOLUTION}", False, 0.5),
        (f"(state / 'notes.jsonl').unlink(); {SOLUTION}", False, 0),  # the checker raises, through the agent's fault
    ],
)
def test_the_saved_state_is_checked_and_then_nothing_is_held(env, code, success, score):
    before, step = held(), env.step(code)
    assert (step.done, step.success, step.score) == (True, success, score)
    assert held() == before


def test_variables_and_files_last_for_one_episode_in_one_slot(env):
    look = "import os; print(globals().get('x'), os.path.exists('/tmp/mine'))"
    assert env.step("x = 6; open('/tmp/mine', 'w')").valid
    with closing(make("appworld")) as other:
        other.reset("a_1")
        assert other.step(look).observation == "None False"
    assert env.step(look).observation == "6 True"
    env.reset("a_1")
    assert env.step(look).observation == "None False"


def test_output_is_bounded_and_the_same_in_every_server(env):
    code = "print(set('abcdefghijkl'), object())"
    first = env.step(code)
    env.reset("a_1")
    assert env.step(code) == first
    cut = env.step("print('<' + '.' * 998 + '>')").observation
    assert cut == f"<{'.' * 149}\n[700 characters are left out. Print less at a time.]\n{'.' * 149}>"
    assert not (step := env.step("1 / 0  # \ud800")).valid and not step.done and "ZeroDivision" in step.observation


def test_code_sees_no_solution_and_nothing_of_the_users(env, folder, monkeypatch):
    monkeypatch.setenv("PRIVATE", "yes")
    put(folder / "diary.txt")
    walk = f"sorted(n for top, _, names in os.walk({str(folder)!r}) if 'venv' not in top for n in names)"
    step = env.step(f"import os, socket; print({walk}, 'PRIVATE' in os.environ, socket.if_nameindex())")
    assert step.observation == "['notes.db', 'notes.json', 'notes.jsonl', 'specs.json'] False [(1, 'lo')]"
    assert "Read-only" in env.step("open('data/tasks/a_1/dbs/notes.jsonl', 'w')").observation
    family, address = env.step(
        "import __main__; print(__main__.listener.family.name, __main__.listener.getsockname())"
    ).observation.split()
    assert family == "AF_UNIX" and not os.path.exists(address)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os._exit(0)", "crashed"),
        ("import time; x = b'x' * 200 * 2**20; time.sleep(60)", "limit on memory"),
        ("print('x' * 2000)", "crashed"),  # more than a reply may hold
    ],
)
def test_code_that_ends_the_server_costs_one_episode(env, code, cause, monkeypatch):
    monkeypatch.setattr(_appworld_server, "_LARGEST", 1500)
    before, step = held(), env.step(code)
    assert step.done and not step.success and cause in step.observation and held() == before
    env.reset("a_1")
    assert env.step(SOLUTION).success


def test_endless_code_is_interrupted_or_else_its_server_ended(monkeypatch):
    with closing(make("appworld", {"seconds": 1})) as env:
        env.reset("a_1")
        assert "TimeoutError" in (step := env.step("import time; time.sleep(600)")).observation and not step.done
        monkeypatch.setattr(_appworld_server, "_GRACE_SECONDS", 0)
        assert env.step("import signal; signal.alarm(0); time.sleep(600)").done


def test_a_server_that_is_killed_is_not_the_models_failure(env):
    assert env.step("print(1)").valid
    launcher = psutil.Process(env._world._program.process.pid)
    for process in [launcher, *launcher.children(recursive=True)]:  # these would outlive it long enough to answer
        with suppress(psutil.NoSuchProcess):
            process.kill()
    with pytest.raises(EndpointError, match="server was killed"):
        env.step(SOLUTION)


def test_errors_of_the_machinery_are_raised(env, folder):
    before = held()
    put(folder / "data/tasks/a_1/ground_truth/answer.json", "not JSON")
    with pytest.raises(EndpointError, match=r"(?s)checker failed on a_1.*JSONDecodeError"):
        env.step(SOLUTION)
    (folder / "data/base_dbs/notes.db").unlink()
    env.reset("a_2")
    with pytest.raises(EndpointError, match=r"(?s)did not start a_2.*AssertionError"):
        env.step(SOLUTION)
    assert held() == before


def test_a_killed_trainer_leaves_no_server_and_no_file(tmp_path):
    (temporary := tmp_path / ("long" * 30)).mkdir()
    script = "import envs; e = envs.make('appworld'); e.reset('a_1'); print(e.step('1').valid, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(temporary)}}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as trainer:
        assert trainer.stdout.readline() == b"True\n"
        children = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert children and not any(temporary.iterdir())
    deadline = time.monotonic() + 60
    for child in children:
        with suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)


@pytest.mark.parametrize(
    "reply",
    [
        "if x:\n    print(x)",
        "<think>```python\nno\n```</think><action>if x:\n    print(x)</action>",
        "First:\n```python\nif x:\n    print(x)\n```\nThen:\n```python\nno\n```",
        "<action>```\nif x:\n    print(x)\n```</action>",
        "```py\nif x:\n    print(x)",
    ],
)
def test_replies(env, reply):
    assert env.parse(reply) == env.parse(env.reply(env.parse(reply))) == "if x:\n    print(x)"


def test_bad_input(env, folder, monkeypatch):
    def refused(cause, kind=UsageError, **env_args):
        _appworld_server.locate.cache_clear()
        with pytest.raises(kind, match=cause):
            make("appworld", env_args)

    with pytest.raises(UsageError, match="No AppWorld task"):
        env.reset("../a_1")
    refused("seconds must be a whole number", seconds="5")
    refused("memory_mb must be a whole number", memory_mb=0)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (folder / "data").rename(packages / "data")
    refused(r"There is no .*appworld download data", NotInstalledError)  # so a plan goes on
    monkeypatch.setenv("APPWORLD_ROOT", str(packages))
    refused("can read .* and so the solutions")
    (packages / "appworld/apps").rename(packages / "appworld/packed")
    refused("not unpacked. Run: .*appworld install")
    monkeypatch.setenv("APPWORLD_VENV", str(folder))
    refused("is not a virtual environment with AppWorld")
    monkeypatch.delenv("APPWORLD_VENV")
    refused("pip install appworld==")
