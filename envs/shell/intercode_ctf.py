"""InterCode-CTF (Yang et al.): find the flag of a picoCTF puzzle with bash, and hand it in once.

The 21 tasks that need the network are left out, and every fifth of the rest is `test`. The programs are your system's.
Upstream's image also has gcc, gdb, sleuthkit, poppler-utils, unzip and pycryptodome: install those that you want.
"""

import io
import re
import tarfile
from pathlib import Path

from envs import UsageError
from envs._data import GET_INTERCODE
from envs.shell import _intercode
from envs.shell._sandbox import Limits
from envs.shell._shell import Shell, Terminal, split

_INSTRUCTIONS = (
    "Solve a capture-the-flag puzzle on a Linux machine with no network. You start in the folder with its files. "
    "Each action is one bash command, and you see its output. When you have the flag, use the action "
    "`submit picoCTF{...}`. You can submit only once."
)
_GENERAL_SKILLS = (
    "Start with `ls -la` and `file *`. Commands get no keyboard: pipe in whatever a program asks for.",
    "Submit only a flag that you have seen or worked out. Put a bare answer inside picoCTF{}.",
)
_SKILLS = {
    "General Skills": "Try `grep -ra picoCTF .`. Unpack archives, run programs after `chmod +x`, and convert numbers "
    "with `python3 -c`.",
    "Reverse Engineering": "Read the source, or `strings` and `objdump -d`. Print the value that the check compares "
    "with, or undo the check's steps in Python.",
    "Cryptography": "Work out the cipher from the text's alphabet and the known start, picoCTF{. Try every shift, and "
    "for RSA look for a small exponent or a modulus that factors.",
    "Forensics": "Look at `strings` and the metadata, distrust a file's ending, and look for files inside files.",
}


class IntercodeCtf(Shell):
    instructions = _INSTRUCTIONS
    context = 16384  # nine outputs of hex or ciphertext, at about a token for each character
    limits = Limits(seconds=10, disk_mb=512)  # some tasks unpack a disk image

    def load_tasks(self) -> None:
        folder = self.data_folder("INTERCODE_DATA", GET_INTERCODE)
        path = _intercode.find(folder, "ic_ctf.json")
        if not (path and path.with_name("task_assets").is_dir()):
            raise UsageError(f"No ic_ctf.json with task_assets beside it under {folder}. {GET_INTERCODE}")
        self._assets = path.with_name("task_assets")
        rows = _intercode.read(path, "task_id", "tags")
        if not all(str(row["task_id"]).isdecimal() and isinstance(row["tags"], list) for row in rows):
            raise UsageError(f"{path}: each task_id must be a number, and tags a list. {GET_INTERCODE}")
        self._tasks = {
            str(row["task_id"]): row
            for row in rows
            if not row.get("setup") and not re.search(r"picoctf\.(net|org)", row["query"])  # these need the network
        }

    def splits(self) -> dict[str, list[str]]:
        return split((task, row["gold"]) for task, row in self._tasks.items())

    def task_type(self, task: str) -> str:
        return next(map(str, self._tasks[task]["tags"]), "all")

    def skills(self, task: str) -> str:
        return "\n".join(f"- {skill}" for skill in (*_GENERAL_SKILLS, _SKILLS.get(self.task_type(task))) if skill)

    def prepare(self, task: str, terminal: Terminal) -> str:
        if task not in self._tasks:
            raise UsageError(f"No InterCode-CTF task '{task}'.")
        terminal.folder = f"/ctf/{task}"
        archive = _pack(self._assets / task)
        result = terminal.run(f"mkdir -p /ctf/{task} && cd /ctf/{task} && tar -x && touch -d @0 . ..", stdin=archive)
        if result.status:
            raise RuntimeError(f"Cannot copy the files of task {task} into the sandbox: {result}")
        return str(self._tasks[task]["query"])

    def grade(self, terminal: Terminal, answer: str) -> tuple[bool, float]:
        right = answer.lower() == self._tasks[self.task]["gold"].strip().lower()
        return right, float(right)


def _pack(folder: Path) -> bytes:
    """A task's files without their solution, and without the user's name or dates."""

    def clean(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if Path(member.name).name.lower() == "solution":
            return None
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        member.mode = 0o755 if member.mode & 0o100 else 0o644
        return member

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        if folder.is_dir():
            tar.add(folder.resolve(), ".", filter=clean)
    return archive.getvalue()
