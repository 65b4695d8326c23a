"""A blank copy fails, right answers pass, and the grader names each usual mistake."""

import ast
import re
import shlex
import subprocess
import sys
from functools import cache
from inspect import signature
from pathlib import Path
from textwrap import indent
from unittest.mock import patch

import pytest
from pages import blocks, python_m
from solutions import RIGHT, WRONG
from support import SMALL, recorded_gradients, relative_error

from baselines import opd
from common.logits import kl_terms
from tools.course import _ASSIGNMENTS, _compiled, _grade, _homework, _imported, _verdict

ROOT = Path(__file__).parent.parent
COURSE = ROOT / "docs" / "course"


def course(cwd, *arguments, status=0):
    """In a new process, for all that ends before torch is imported."""
    command = [sys.executable, ROOT / "tools" / "course.py", *arguments]
    done = subprocess.run(command, cwd=cwd, env={"PYTHONPATH": str(ROOT)}, text=True, capture_output=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def answered(name, **bodies):
    """A student's copy, with these bodies for its functions."""
    source = _homework(_ASSIGNMENTS[name])
    for function, body in bodies.items():
        blank = re.search(rf"(?s)def {function}\(.*?(    raise NotImplementedError[^\n]*)", source)
        source = source[: blank.start(1)] + indent(body, "    ") + source[blank.end(1) :]
    return source


@cache
def blank_copy(name):
    return vars(_imported(compile(answered(name), "copy.py", "exec")))


def verdict(key, body):
    name, function = key.split()
    names = blank_copy(name) | {"kl_terms": kl_terms}
    parameters = ", ".join(signature(names[function]).parameters)
    exec(compile(f"def {function}({parameters}):\n{indent(body, '    ')}", "copy.py", "exec"), names)
    return _verdict(_ASSIGNMENTS[name], function, names[function], "copy.py")


@pytest.fixture
def grade(tmp_path, capsys):
    def grade(name, source, passes):
        (tmp_path / "copy.py").write_bytes(source.encode())
        assert _grade(_ASSIGNMENTS[name], tmp_path / "copy.py") == passes
        return capsys.readouterr().out

    return grade


@pytest.mark.parametrize("name", _ASSIGNMENTS)
def test_a_copy_lacks_the_answers_and_each_is_missed(name, grade):
    assignment = _ASSIGNMENTS[name]
    assert grade(name, answered(name), False).splitlines() == [f"{f}: not written yet" for f in assignment.functions]
    header = ast.get_docstring(ast.parse(answered(name)))
    assert ("yours to derive" in header) == bool(assignment.derived)


@pytest.mark.parametrize("name", ["grpo", "gats", "pi_selection", "ovcsd"])  # the others leave their KL to common/
def test_the_real_file_passes_also_as_windows_saves_it(name, grade):
    grade(name, "\ufeff" + _ASSIGNMENTS[name].source.read_text().replace("\n", "\r\n"), True)


@pytest.mark.parametrize("key", [f"{name} {f}" for name in _ASSIGNMENTS for f in _ASSIGNMENTS[name].functions])
def test_right_answers_pass_and_each_mistake_is_named(key):
    for body in RIGHT[key]:
        assert verdict(key, body) == "passed", body
    for old, new, words in WRONG[key]:
        assert old in RIGHT[key][0]
        said = verdict(key, RIGHT[key][0].replace(old, new))
        assert said.startswith("FAILED") and re.search(words, " ".join(said.split())), (new, said)


def test_the_students_own_divergences_train_as_the_real_ones_do(student, teacher, tmp_path):
    def gradient(method, kl, out):
        changes = {"updates": 1, "minibatch_turns": 100, "kl": kl, "student": student, "teacher": teacher}
        with recorded_gradients() as steps, patch("common.run._logs.Logs.draw"):
            method.train(method.Config(**SMALL | changes, out=str(tmp_path / f"{out}-{kl}")))
        return steps[0]

    bodies = {f: RIGHT[f"opd {f}"][0].replace("return ", "return 2 * ") for f in _ASSIGNMENTS["opd"].functions}
    (tmp_path / "copy.py").write_text(answered("opd", **bodies))
    doubled = _imported(_compiled(tmp_path / "copy.py"))
    for kl in ("reverse", "forward", "sampled"):
        assert relative_error(gradient(doubled, kl, "own"), 2 * gradient(opd, kl, "real")) < 1e-4


def test_the_command_shows_an_error_with_its_line_and_what_was_printed(tmp_path):
    course(tmp_path, "start", "gats")
    copy = tmp_path / "homework" / "gats.py"
    assert copy.read_text() == answered("gats")
    copy.write_text(answered("gats", opd_loss="print('HERE')\nreturn ratio[9]"))
    output = python_m("tools.course", "grade", "gats", cwd=tmp_path, status=1)
    assert re.search(r"(?s)^opd_loss: FAILED.*return ratio\[9\].*IndexError.*It printed:\n    HERE", output)
    assert "_cases.py" not in output and output.endswith("\nteacher_weight: not written yet\n")


def test_a_copy_that_cannot_be_imported_or_lacks_a_function_is_told_so(tmp_path, grade):
    assert "opd_loss: missing from" in grade("gats", "", False)
    (tmp_path / "copy.py").write_text("\nimport no_such_package\n")
    output = course(tmp_path, "grade", "gats", "copy.py", status=2)
    assert 'copy.py", line 2' in output and "no_such_package" in output and "course.py" not in output


def test_ctrl_c_shows_the_line_that_was_running(tmp_path):
    (tmp_path / "copy.py").write_text("raise KeyboardInterrupt  # here\n")
    assert "# here" in course(tmp_path, "grade", "gats", "copy.py", status=130)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xef\xbb\xbfx = 1\r\ndef f(:\r\n", "line 2\n    def f(:"),
        (b"def f():\n    x = 1\n\treturn x\n", "line 3"),
        ("x = 1\n".encode("utf-16"), "in UTF-8"),
        ("x = 'é'\n".encode("cp1252"), "in UTF-8"),
        (None, "python -m tools.course start"),
    ],
)
def test_a_copy_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "copy.py").write_bytes(content)
    assert message in course(tmp_path, "grade", "gats", "copy.py", status=2)


def test_work_is_never_overwritten(tmp_path):
    (work := tmp_path / "work.py").write_text("mine")
    assert "left as it is" in course(tmp_path, "start", "GATS", work, status=2)
    assert "Cannot write" in course(tmp_path, "start", "gats", work / "gats.py", status=2)
    assert work.read_text() == "mine"


@pytest.mark.parametrize("page", sorted(COURSE.glob("[0-9]-*.md")), ids=lambda page: page.stem)
def test_an_assignment_compares_the_runs_that_it_makes(page):
    """test_docs.py checks that the commands parse. Here the shell expands their loops."""
    script = "\n".join(text for language, text in blocks(page) if language == "bash")
    echo = 'python() { printf "%q " "$@"; echo; }; grep() { :; }\n'
    commands = [*map(shlex.split, subprocess.check_output(["bash", "-fec", echo + script], text=True).splitlines())]
    runs = [Path(c[c.index("--out") + 1]) for c in commands if c[1].startswith(("homework.", "baselines."))]
    compared = [word for command in commands if command[1] == "tools.compare" for word in command if "*" in word]
    assert len(set(runs)) == len(runs) > 2
    assert compared and all(any(run.match(pattern) for run in runs) for pattern in compared)
