import subprocess
import sys
import textwrap
import tomllib

import psutil
import pytest
from support import ROOT

from envs import UsageError, make
from envs.check import check
from envs.pool import Pool, ReplyError

EXAMPLE = (ROOT / "docs" / "guess.py").read_text()


def edited_example(tmp_path, *replacements):
    source = EXAMPLE
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    (tmp_path / "mine.py").write_text(source)
    return str(tmp_path / "mine.py")


@pytest.mark.parametrize("name", ["Chores", str(ROOT / "docs" / "guess.py")])
def test_the_check_passes_sound_environments(name, capsys):
    assert check(name, {}, 100)
    assert "steps a second" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        ("numbers[::5]", "numbers[:5]", "tasks listed more than once"),
        ("(self.low + self.high) // 2", "self.low", "the expert solves"),
        ("valid=False", "success=True", "doing nothing solves"),
        ("if not action.isdecimal() or len(action) > 3", "if False", "it raised on the task"),
        ('"Guess."', 'str(__import__("os").getpid())', "replays that differ"),
    ],
)
def test_the_check_finds_each_defect(tmp_path, capsys, old, new, failure):
    assert not check(edited_example(tmp_path, (old, new)), {}, 10)
    assert f"FAIL {failure}" in capsys.readouterr().out


def test_a_file_that_is_no_environment_is_refused(tmp_path):
    with pytest.raises(UsageError, match="must define step"):
        make(edited_example(tmp_path, ("def step", "def stop")))
    with pytest.raises(UsageError, match="exactly one subclass"):
        make(str(ROOT / "tests" / "test_logits.py"))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("textarena", "few_puzzles", "no"), ("reasoning_gym", "reasoning", "no"), ("questions.csv", "system", 5)],
)
def test_an_argument_of_another_type_is_refused(name, key, value):
    """The text "no" would count as true."""
    with pytest.raises(UsageError, match=f"--env_args: {key} must be .*, not {value!r}"):
        make(name, {key: value})


def test_a_users_annotations_are_not_enforced(tmp_path):
    constructor = "def __init__(self, hard: bool = False):\n        self.hard = hard\n\n    def splits"
    assert make(edited_example(tmp_path, ("def splits", constructor)), {"hard": 1}).hard == 1


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        (" go north\n", "go north"),
        ("<think>try <action>a</action></think>\n<ACTION> b </ACTION>", "b"),
        ("<think>use <action> tags</think><action>b</action>", "b"),
        ("<think>x</think> b", "b"),
    ],
)
def test_parsing_a_reply(reply, action):
    assert make("chores").parse(reply) == action


def test_workers_keep_episodes_apart_survive_errors_and_do_not_grow(tmp_path):
    name = edited_example(tmp_path, ("if not action.isdecimal()", "if 1 / len(action) and not action.isdecimal()"))
    pools = [Pool(name, {}, 2, isolated=isolated) for isolated in (True, False)]
    others, sizes = set(psutil.Process().children()), []
    for turn in range(5):
        answers = []
        for pool in pools:
            futures = [pool.call(slot, "reset", str(slot + turn + 1)) for slot in range(8)]
            futures += [pool.call(slot, "step", str(turn + 4)) for slot in range(8)]
            answers.append([future.result() for future in futures])
        assert answers[0] == answers[1] and sum(step.success for step in answers[0][8:]) == 1
        with pytest.raises(ReplyError, match="ZeroDivisionError"):
            pools[0].call(0, "step", "").result()
        workers = set(psutil.Process().children()) - others
        sizes.append((len(workers), sum(process.num_fds() for process in [*workers, psutil.Process()])))
    assert sizes[-1] == sizes[1] and sizes[-1][0] == 2
    for pool in pools:
        pool.close()
    assert not any(worker.is_running() for worker in workers)


def test_a_worker_does_not_outlive_a_killed_trainer():
    trainer = """
        import os, signal
        from envs.pool import Pool
        pool = Pool("chores", {}, 1, isolated=True)
        print(pool.call(0, "reset", "cup").result(), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    # The worker shares the trainer's output, so reading it to the end returns only once both are gone.
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(trainer)], cwd=ROOT, capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == ("Chore: put the cup away.\n", "")


def test_no_extra_is_a_url_since_pypi_refuses_those():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert not [package for packages in extras.values() for package in packages if "://" in package]
