"""What the docs say stays true: the core's API, every command and every link."""

import argparse
import ast
import importlib
import inspect
import io
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import jsonargparse
import pytest
import torch
from support import ROOT
from torch.distributed.run import get_args_parser

import envs
from common.run import command_line
from envs.flags import split_env_args
from envs.questions import Questions
from tools import course

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = ("baselines", "bench", "common", "docs", "envs", "lab", "tools")
MODULES = sorted([*ROOT.glob("*.py"), *(file for folder in FOLDERS for file in ROOT.glob(f"{folder}/**/*.py"))])
NOT_OURS = {"compileall", "pip", "pytest", "venv"}  # modules after `python -m`
HOMEWORK = {f"homework.{name}": assignment.module for name, assignment in course._ASSIGNMENTS.items()}
# A how-to has its reader write files under mine/. test_how_to.py writes them too, and runs the commands that name them.
READERS_FILE = re.compile(r"mine[./]")
COMMAND = re.compile(r"(?<![\w./-])(?:python3?|torchrun) +(?!-m$)\S")
FENCE = re.compile(r"^ *```(\w*).*?^ *```$", re.MULTILINE | re.DOTALL)
TORCHRUN = get_args_parser()
# Bash itself expands a page's loops and variables. It finds no program, and `set -r` forbids paths and writing files.
# This is one line, so that the page's lines keep their numbers.
SHELL = (
    r"""exec 3>&1 >/dev/null; note() { printf '%s\0' "${BASH_LINENO[1]}" "$@" >&3; printf '\1' >&3; }; """
    r"""python() { note python "$@"; }; python3() { note python "$@"; }; torchrun() { note torchrun "$@"; }; """
    r"""srun() { while [[ $1 == -* ]]; do shift; done; note "$@"; }; """
    r"""command_not_found_handle() { :; }; cd() { :; }; source() { :; }; enable -n kill; set -ru; """
)
VARIABLES = {"PATH": "/nowhere", "HOME": "/nowhere", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "node0"}


def names_taken_from_common(file):
    """What a file imports from `common`, and the attributes that it reads of those modules and of the main objects."""
    tree = ast.parse(file.read_text())
    names, owners = set(), {"run", "player", "student", "teacher", "reference", "batch", "writer"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("common"):
            for alias in node.names:
                is_module = (ROOT / node.module.replace(".", "/") / f"{alias.name}.py").is_file()
                (owners if is_module else names).add(alias.asname or alias.name if is_module else alias.name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in owners:
            names.add(node.attr)
    return names - set(dir(torch.Tensor)) - set(dir(str))  # `teacher` may be a tensor or a name too


@pytest.mark.parametrize(
    "file", [*sorted(ROOT.glob("*.py")), *sorted(ROOT.glob("baselines/[a-z]*.py"))], ids=lambda f: f.name
)
def test_every_name_that_a_method_takes_from_common_is_documented(file):
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", (ROOT / "docs" / "common.md").read_text()))))
    names = names_taken_from_common(file)
    assert "Run" in names and names - documented == set()


def blank(text):
    return "\n" * text.count("\n")


def as_script(text):
    """Only the shell code of a page or a docstring, with each command on the line where it starts."""
    text = re.sub(r"(?:.*\\\n)+.*", lambda lines: lines[0].replace("\\\n", "") + blank(lines[0]), text)
    lines, language = [], None
    for line in re.sub(r"[\w$./]+/bin/python\b", "python", text).split("\n"):
        if fence := re.fullmatch(r" *```(\w*)", line):
            line, language = "", fence[1] if language is None else None
        elif language is None and "`" in line:
            line = "; ".join(code for code in line.split("`")[1::2] if COMMAND.search(code))
        elif language not in ("bash", "sh"):
            found = COMMAND.search(line)
            is_command = found and (line[: found.start()].strip() in ("", "$") or re.search(r" -|\.py\b", line))
            line = line[found.start() :] if is_command else ""
        lines.append(line)
    return lines


def commands_in(text, folder):
    """The line and the words of each command, as the shell would start it."""
    lines = as_script(text)
    wanted = {number for number, line in enumerate(lines, 1) if COMMAND.search(re.sub(r"(^| )#.*", "", line))}
    if not wanted:
        return []
    (folder / "page.sh").write_text(SHELL + "\n".join(lines))
    bash = [shutil.which("bash"), "page.sh"]
    done = subprocess.run(bash, cwd=folder, env=VARIABLES, input="", capture_output=True, text=True, timeout=60)
    notes = [note.split("\0")[:-1] for note in done.stdout.split("\1")[:-1]]
    missed = wanted - {int(number) for number, *_ in notes}
    assert not missed, f"The shell did not reach the commands on lines {sorted(missed)}:\n{done.stderr}"
    assert not re.search("unbound variable|syntax error|bad substitution", done.stderr), done.stderr
    return [(int(number), words) for number, *words in notes]


class Stopped(BaseException):
    """Ends a program before its work, with a value."""


def stop(value):
    raise Stopped(value)


def stopped_by(function, *arguments):
    with pytest.raises(Stopped) as stopped:
        function(*arguments)
    return stopped.value.args[0]


@cache
def entry_of(name):
    """A module's source, and a function that runs its `if __name__ == "__main__"` block."""
    file = ROOT / f"{name.replace('.', '/')}.py"
    assert file.is_file(), f"{name} is not in the project, so this test does not know how to check it."
    source = file.read_text()
    blocks = [node for node in ast.parse(source).body if isinstance(node, ast.If) and "__main__" in ast.dump(node.test)]
    assert blocks, f"{name} cannot be run."
    code = compile(ast.Module(blocks[0].body, []), file, "exec")
    return source, lambda **replaced: exec(code, vars(importlib.import_module(name)) | replaced)


def parse(name, arguments):
    """What a module's own parser makes of the arguments. The module's work does not start."""
    source, run = entry_of(name)
    if re.search(r"^    main\(\w+, Config\b", source, re.MULTILINE):
        kind, laptop = stopped_by(partial(run, main=lambda _, *config: stop(config)))
        return vars(command_line.parse(kind, laptop, arguments))
    if name == "tools.evaluate":  # a model, and then the flags of a script
        flags = [word for word in arguments[1:] if word != "--memory"]
        return vars(command_line.parse(importlib.import_module(name).Config, {}, flags))
    if name.startswith("tests."):  # importing one of these may replace parts of torch
        return {}
    if not re.search(r"\b(parse_args|parse_with_env_args|auto_cli)\(", source):
        assert not arguments, f"{name} has no parser that this test knows."
        return {}
    parser = jsonargparse.ArgumentParser if "auto_cli(" in source else argparse.ArgumentParser
    if "parse_with_env_args(" in source:
        arguments, _ = split_env_args(arguments)
    real, check_choice = parser.parse_args, parser._check_value
    names = [word for word in arguments if word.isupper()]  # placeholders, such as NAME, stand for any choice
    importlib.import_module(name)  # an import may parse arguments of its own
    streams = {stream: io.TextIOWrapper(io.BytesIO()) for stream in ("stdin", "stdout")}  # a tool may reconfigure them
    with (
        patch.multiple(sys, **streams),
        patch.object(envs, "_find", side_effect=AssertionError("Its --help would need an environment's extra.")),
        patch.object(parser, "_check_value", lambda *given: str(given[-1]).upper() in names or check_choice(*given)),
        patch.object(parser, "parse_args", lambda self, *_, **__: stop(real(self, arguments))),
    ):
        return vars(stopped_by(run))


def check_env(name, env_args):
    if envs.is_table(name):
        assert name.startswith("hf:") or Path(name).is_file(), f"There is no {name}."
    kind = partial(Questions, name) if envs.is_table(name) else envs._find(name)
    inspect.signature(kind).bind(**env_args)
    if name == "passcode" and "env" in env_args:
        check_env(env_args["env"], env_args.get("env_args", {}))
    for parts in env_args.values() if name == "mix" else []:
        for part in parts if isinstance(parts, list) else [parts]:
            assert sys.modules["envs.mix"]._is_part(part), f"{part} is no part of a mix."
            check_env(part["env"], part.get("env_args", {}))


def check_command(program, *words):
    if program == "torchrun":
        launch = TORCHRUN.parse_args(words)
        words = ["-m"] * launch.module + [launch.training_script, *launch.training_script_args]
    if words[0] == "-m":
        name, arguments = words[1], words[2:]
    else:
        assert words[0].endswith(".py"), "This test does not know how to check it."
        name, arguments = words[0].removesuffix(".py").replace("/", "."), words[1:]
    if name in NOT_OURS:
        return
    given = parse(HOMEWORK.get(name, name), [word for word in arguments if word != "--help"])
    subject = given.get("env") or given.get("name")
    if not subject or subject.upper() in arguments:  # a placeholder
        return
    if "env_args" in given:
        check_env(subject, given["env_args"])
    elif name == "lab.reproduce":
        assert subject in sys.modules[name]._NAMES or subject.endswith(".yaml"), f"No experiment {subject}."


def faults_in(text, folder, is_exempt=lambda words: False):
    faults = {}
    for number, words in commands_in(text, folder):
        if any(map(READERS_FILE.match, words)) or is_exempt(words):
            continue
        try:
            check_command(*words)
        except (Exception, SystemExit) as error:  # argparse prints its reason, and exits
            faults.setdefault(number, f"line {number}: {shlex.join(words)}\n    {error!r}")
    return list(faults.values())


def name_of(file):
    return str(file.relative_to(ROOT))


@pytest.fixture
def in_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_commands_parse(page, tmp_path, in_root):
    faults = faults_in(page.read_text(), tmp_path)
    assert not faults, "\n".join(faults)


def test_the_docstrings_commands_parse(tmp_path, in_root):
    docstrings = {name_of(file): ast.get_docstring(ast.parse(file.read_text())) or "" for file in MODULES}
    faults = [f"{name}, {fault}" for name, text in docstrings.items() for fault in faults_in(text, tmp_path)]
    assert not faults, "\n".join(faults)
    assert len(commands_in(docstrings["gats.py"], tmp_path)) == 2


def test_commands_are_found_and_expanded(tmp_path):
    page = """Under `torchrun`, or with `python -m`, try `python a.py` or `python b.py --x 'y z'`.
```bash
pip install . && python c.py \\
    --long  # python not.py
for n in 1 2; do flags=(--n $n); .venv/bin/python d.py "${flags[@]}"; done
srun --label torchrun e.py
```
    python f.py
Try it: python -m g
"""
    expected = [(1, "python a.py"), (1, "python b.py --x 'y z'"), (3, "python c.py --long"), (5, "python d.py --n 1")]
    expected += [(5, "python d.py --n 2"), (6, "torchrun e.py"), (8, "python f.py"), (9, "python -m g")]
    assert [(number, shlex.join(words)) for number, words in commands_in(page, tmp_path)] == expected


@pytest.mark.parametrize("line", ["timeout 9 python gats.py", "python gats.py $unset", "python gats.py > log"])
def test_a_command_that_the_shell_does_not_reach_fails(line, tmp_path):
    with pytest.raises(AssertionError, match="did not reach"):
        commands_in(f"```bash\n{line}\n```", tmp_path)
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("command", "right", "wrong"),
    [
        ("python gats.py --schedule @", "sod", "sad"),
        ("python gats.py --student Qwen2.5-7B --env chores --max_new_tokens @", "4095", "4096"),
        ("python gats.py --config docs/configs/@.yaml", "alfworld_cpu", "absent"),
        ("srun torchrun --nnodes 2 --@ 8 gats.py", "nproc_per_node", "gpus"),
        ("torchrun --nnodes 2 -m baselines.grpo --@ 1", "clip", "window"),
        ("python -m homework.gats --@ 1", "window", "attempts"),
        ("python gats.py --env @", "webshop", "shop"),
        ("""python gats.py --env webshop --env_args '{"@": true}'""", "full", "all"),
        ("""python gats.py --env docs/envs/questions.jsonl --env_args '{"@": true}'""", "reasoning", "path"),
        ("""python gats.py --env passcode --env_args '{"env": "chores", "env_args": {"@": 1}}'""", "world", "seed"),
        ("""python gats.py --env mix --env_args '{"train": [{"env": "@"}]}'""", "chores", "chore"),
        ("""python -m envs.check chores --env_args '{"@": 1}'""", "world", "seed"),
        ("python -m tools.compare a b --by @", "seconds", "hours"),
        ("python -m lab.reproduce @", "gats", "cats"),
        ("python -m tools.rehearse --@ 1 gats.py", "peak_tflops", "watts"),
        ("python -m tools.@ run", "report", "absent"),
        ("python @", "gats.py", "-c pass"),
    ],
)
def test_a_wrong_command_fails(command, right, wrong, tmp_path, in_root):
    page = "```bash\n" + "\n".join(command.replace("@", word) for word in (right, wrong)) + "\n```"
    assert [fault.partition(":")[0] for fault in faults_in(page, tmp_path)] == ["line 3"]


def anchors_of(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    names = [re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_exist(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# Reading `logprob_gap`, twice\n## Same\n## Same\n```bash\n# comment\n```\n")
    right = ["b.md", "b.md#reading-logprob_gap-twice", "b.md#same-1", "#top", "https://example.org/c.md"]
    wrong = ["c.md", "b.md#top", "b.md#comment", "b.md#same-2", "#same"]
    (tmp_path / "a.md").write_text("# Top\n`x[0](y)` " + " ".join(f"[`a`]({link})" for link in right + wrong))
    assert broken_links(tmp_path / "a.md") == wrong
