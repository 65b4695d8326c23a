"""InterCode-Bash (Yang et al.): do with bash what a sentence asks. A reference command, run apart, is the judge.

The upstream reward is 0.01 and 0.33 each for: the same paths in `git status`, the same bytes in new files, and a like
last output. It is the score here. Doing nothing often earns 0.67 of it and sometimes all, so success asks for more.

Unlike upstream, the programs are your system's, commands keep their double quotes, and the four tasks that use the
network are left out. Upstream has no splits, so every fifth task is `test`.
"""

import math
import re
import shlex
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from envs import UsageError
from envs._data import GET_INTERCODE
from envs.shell import _intercode
from envs.shell._shell import Shell, Terminal, split

_INSTRUCTIONS = (
    "Carry out a request on a Linux machine, where you are root and start in /. Each action is one bash command, and "
    "you see its output. The action `submit` ends the task: then your changes to files and the output of your last "
    "command are judged, so that command must print the answer and nothing else."
)
_SKILLS = (
    "- Write one pipeline that does the whole request, with absolute paths. If it works, `submit` at once.\n"
    "- Only the last output is judged: do not check your work with another command, and add no words of your own.\n"
    "- Make no files that the request does not ask for."
)
_PACKAGES = {"cal": "ncal", "cpio": "cpio", "jq": "jq", "pstree": "psmisc", "tree": "tree", "w": "procps"}
_NETWORK = re.compile(r"\b(curl|dig|ping|wget)\b")
# The upstream .gitignore. Git applies these names at any depth.
_IGNORED = {"bin", "boot", "dev", "etc", "home", "lib", "media", "opt", "proc", "root", "run", "sbin", "srv", "sys"}
_IGNORED |= {"usr", "var"}
# All that a command can change. The system's folders are other file systems, which -xdev leaves out.
_FIND = "find / -xdev -mindepth 1"
_LIST = (
    f"{_FIND} -printf '%p\\0%y\\0%m\\0%U:%G\\0%l\\0'; printf '\\0\\0\\0\\0\\0'; {_FIND} -type f -exec md5sum -z {{}} +"
)
# New files get one fixed date, just after the upstream "recent" ones, so that listings and archives repeat.
_DATE = "2023-06-01"
_SETUP = (
    f"TAR_OPTIONS='--mtime={_DATE} --clamp-mtime' bash -c \"$(cat)\"; "
    f"find / -xdev -newermt {_DATE} -exec touch -h -d {_DATE} {{}} +"
)


class _Entry(NamedTuple):
    kind: str  # as `find` prints it: d, f, l
    mode: str
    owner: str
    content: str  # a file's hash or a link's target


_Tree = dict[str, _Entry]


@dataclass(frozen=True)
class _Task:
    query: str
    gold: str
    setup: bytes


class IntercodeBash(Shell):
    instructions = _INSTRUCTIONS

    def load_tasks(self) -> None:
        folder = self.data_folder("INTERCODE_DATA", GET_INTERCODE)
        self._tasks: dict[str, _Task] = {}
        self._absent = []
        for number in (1, 2, 3, 4):
            path = _intercode.find(folder, f"nl2bash_fs_{number}.json")
            script = _intercode.find(folder, f"setup_nl2b_fs_{number}.sh")
            if not path or not (script or number == 4):  # set 4 needs no files
                self._absent.append(str(number))
                continue
            setup = script.read_text("utf-8-sig").encode() if script else b""
            for index, row in enumerate(_intercode.read(path)):
                if not _NETWORK.search(row["gold"]):
                    self._tasks[f"fs{number}-{index}"] = _Task(row["query"], row["gold"].strip(), setup)
        if not self._tasks:
            raise UsageError(f"No InterCode-Bash tasks under {folder}. {GET_INTERCODE}")
        used = {program for task in self._tasks.values() for program in _programs(task.gold)}
        self.require_programs({name: package for name, package in _PACKAGES.items() if name in used})

    def notes_for_user(self) -> str:
        note = f"InterCode-Bash leaves out set {', '.join(self._absent)}: the tasks or setup scripts are missing."
        return f"{note} {GET_INTERCODE}" if self._absent else ""

    def splits(self) -> dict[str, list[str]]:
        # Set by set, so that a task's split does not depend on which other sets are there.
        parts = [
            split((name, task.gold) for name, task in self._tasks.items() if self.task_type(name) == f"fs{number}")
            for number in (1, 2, 3, 4)
        ]
        return {name: [task for part in parts for task in part[name]] for name in ("train", "test")}

    def task_type(self, task: str) -> str:
        return task.partition("-")[0]

    def expert(self) -> str:
        gold = self._tasks[self.task].gold
        return "submit" if self.last_command and self.last_command[0] == gold else gold

    def skills(self, task: str) -> str:
        programs = ", ".join(dict.fromkeys(_programs(self._tasks[task].gold)))
        return _SKILLS + (f"\n- Programs that suit this request: {programs}." if programs else "")

    def prepare(self, task: str, terminal: Terminal) -> str:
        if task not in self._tasks:
            raise UsageError(f"No InterCode-Bash task '{task}'.")
        # The status is not checked: the upstream scripts have lines that fail.
        if limit := terminal.run(_SETUP, stdin=self._tasks[task].setup).exceeded:
            raise RuntimeError(f"Setting up {task} passed the limit on {limit}.")
        return self._tasks[task].query

    def grade(self, terminal: Terminal, answer: str) -> tuple[bool, float]:
        task = self._tasks[self.task]
        # The reference has a sandbox of its own, made only now: the agent can neither see it nor change its result.
        with closing(self.new_terminal()) as other:
            self.prepare(self.task, other)
            before = _tree(other)
            reference = other.enter(task.gold)
            target = _tree(other)
        if reference.exceeded == "time" or not (before and target):  # on a busy machine: there is nothing to compare
            raise RuntimeError(f"The reference of {self.task} did not finish.")
        wanted = reference.output
        # With no command, upstream compares the request itself.
        command, output = (self.last_command[0], self.last_command[1].output) if self.last_command else ("", task.query)
        reached = _tree(terminal)
        score = _reward(before, reached, target, output, wanted)

        # The reward misses permissions, empty folders, what an edit wrote, and `cd`.
        effects = [path for path in before.keys() | target.keys() if before.get(path) != target.get(path)]
        same = all(reached.get(path) == target.get(path) for path in effects) and other.folder in ("/", terminal.folder)
        if not (effects or wanted.strip() or other.folder != "/"):  # the reference leaves no trace to compare
            same = _words(command) == _words(task.gold)
        return score == 1 and same and bool(command), score


def _reward(before: _Tree, reached: _Tree, target: _Tree, output: str, wanted: str) -> float:
    ours, theirs = _status(before, reached), _status(before, target)
    paths = 1 - math.erf(len(ours ^ theirs))
    new = [path for change, path in ours & theirs if change == "??"]
    # Upstream hashes only files with a dot in their path. Its command for the rest fails alike on both sides.
    equal = ["." not in path or path[-1] == "/" or reached[path].content == target[path].content for path in new]
    contents = sum(equal) / len(equal) if equal else 1
    return round(0.01 + sum(round(0.33 * part, 2) for part in (paths, contents, _similarity(output, wanted))), 2)


def _status(before: _Tree, after: _Tree) -> set[tuple[str, str]]:
    """What `git status --short` would list, had `before` been committed."""
    old, new = (
        {
            path: (entry.kind, entry.content, entry.kind == "f" and int(entry.mode, 8) & 0o100)
            for path, entry in tree.items()
            if entry.kind in "fl" and _IGNORED.isdisjoint(path.split("/"))
        }
        for tree in (before, after)
    )
    changes = {("D", path) for path in old.keys() - new.keys()}
    changes |= {("M" if old[p][0] == new[p][0] else "T", p) for p in old.keys() & new.keys() if old[p] != new[p]}
    known = {PurePosixPath("/")} | {folder for path in old for folder in PurePosixPath(path).parents}
    for path in new.keys() - old.keys():  # a folder with nothing committed is listed once, in place of its files
        unknown = [f"{folder}/" for folder in PurePosixPath(path).parents if folder not in known]
        changes.add(("??", unknown[-1] if unknown else path))
    return changes


def _similarity(first: str, second: str) -> float:
    """The cosine of two texts under scikit-learn's default TF-IDF, fitted on these two alone."""
    a, b = (Counter(re.findall(r"\w\w+", text.lower())) for text in (first, second))
    if not (a and b):
        return float(first == second)
    rare = 1 + math.log(3 / 2)  # the weight of a word that only one text has; a shared word weighs 1
    lengths = [math.hypot(*(n if word in a and word in b else n * rare for word, n in c.items())) for c in (a, b)]
    return sum(n * b[word] for word, n in a.items()) / math.prod(lengths)


def _tree(terminal: Terminal) -> _Tree:
    """Empty if the agent left more than can be listed, which then counts as having deleted everything."""
    result = terminal.run(f"({_LIST}) 2>&-")
    fields = result.output.split("\0")
    end = next((i for i in range(0, len(fields), 5) if not fields[i]), None)
    if result.exceeded or end is None:
        return {}
    hashes = {line[34:]: line[:32] for line in fields[end + 5 :]}
    rows = (fields[i : i + 5] for i in range(0, end, 5))
    return {path: _Entry(kind, mode, owner, hashes.get(path, link)) for path, kind, mode, owner, link in rows}


def _programs(command: str) -> list[str]:
    """The words that appear where a program's name does, roughly."""
    unquoted = re.sub(r"'[^']*'", "''", command)
    return re.findall(r"(?:^|[|;&`]|[$<>]\(|-exec |xargs (?:-\S+ )*)\s*(?=([a-z][\w-]*)(?:$|[\s|;)`]))", unquoted)


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:  # an open quote
        return [command]
