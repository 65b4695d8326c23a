"""The sandbox for commands and code that a model wrote.

A `Sandbox` is a file tree in memory: the system's programs read-only, and an invented /etc. It is held by two open
namespaces and by no process, so it cannot outlive its owner. bubblewrap runs each command in that tree, as a root
who is not the machine's, with no network and with processes of its own, which all end when the command does.
"""

import json
import marshal
import os
import platform
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from envs import NotInstalledError, UsageError
from envs.shell import _disk, _seccomp

MAX_COMMAND = 100_000  # bytes; Linux takes no argument over 128 kB
_ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin",  # the writable folders shadow nothing
    "HOME": "/root",
    "SHELL": "/bin/bash",
    "LANG": "C.UTF-8",
    "TIME_STYLE": "+%b %e  %Y",  # ls shows no time of day, so that a replay gives the same listing
}
_STREAMS = ("stdin", "stdout", "stderr")
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETUID", "SETGID", "KILL")  # enough to manage users
# Process 1. If we were killed before bubblewrap could tie its life to ours, the write to READY fails and nothing runs.
_INIT = f"echo 1000 >{_disk.PROC}/self/oom_score_adj; "  # if the machine runs out of memory, this goes first
_INIT += 'echo >&$READY || exit; exec {READY}>&-; unset READY; "$@"; exit'
_FIX = (
    "It needs Linux 5.14 or later, with user namespaces allowed. On Ubuntu 24.04: `sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0`. For Docker: `--security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
)


@dataclass(frozen=True)
class Limits:
    seconds: float = 20  # for each `run`
    output: int = 2**20  # bytes, for each `run`
    memory_mb: int = 512  # resident, of all processes together; each may reserve four times as much
    processes: int = 64  # threads count too
    disk_mb: int = 128
    files: int = 20_000


@dataclass(frozen=True)
class Result:
    output: str  # stdout and stderr together
    status: int
    exceeded: str | None = None  # the limit that stopped it: time, output, memory or processes


class Sandbox:
    """A fresh tree. `folders` of this machine appear read-only at their own paths; under root, only what every
    user may read in them can be read. `system` is the root tree whose programs are used."""

    def __init__(self, limits: Limits | None = None, folders: Sequence[str | Path] = (), system: str = "/") -> None:
        self.limits = limits or Limits()
        self._programs: list[Program] = []
        shown = [os.path.abspath(folder) for folder in folders]
        request = (system, shown, _find("bwrap"), self.limits.disk_mb, self.limits.files)
        pipes: dict[str, Any] = dict.fromkeys(_STREAMS, subprocess.PIPE)
        # Root's groups must not follow it in.
        groups: list[int] | None = [] if os.geteuid() == 0 and os.getgroups() else None
        with subprocess.Popen([sys.executable, "-IS", _disk.__file__], extra_groups=groups, **pipes) as builder:
            assert builder.stdin and builder.stdout and builder.stderr
            if builder.stdout.readline():
                self.many_users = _map_users(builder.pid)  # if not, there is only root, and chown fails
                builder.stdin.write(marshal.dumps(request))
                builder.stdin.flush()
            if not builder.stdout.readline():
                raise RuntimeError(builder.stderr.read().decode(errors="replace").strip().rpartition("\n")[2])
            self._namespaces = [open(f"/proc/{builder.pid}/ns/{kind}", "rb") for kind in ("user", "mnt")]  # noqa: SIM115

    def run(self, script: str, stdin: bytes = b"") -> Result:
        """Run any text with bash, from `/`. Nothing that the script does raises an error here."""
        code = script.replace("\0", "").encode(errors="replace")
        if len(code) > MAX_COMMAND:
            return Result(f"bash: a command may have at most {MAX_COMMAND} bytes\n", 126)
        with ExitStack() as stack:
            ours, theirs = _pipe(stack)
            os.fchmod(theirs.fileno(), 0o666)  # or `> /dev/stderr` would be refused
            source = stack.enter_context(_in_memory(stdin)) if stdin else subprocess.DEVNULL
            try:
                program = self.start(["bash", "-c", "--", code], stdin=source, stdout=theirs, stderr=theirs)
            except RuntimeError as error:
                cause = ours.read(1000).decode(errors="replace") if _readable(ours.fileno(), 0) else ""
                raise RuntimeError(f"{error} {cause}".strip()) from None
            stack.callback(program.stop)
            theirs.close()
            output, deadline = bytearray(), time.monotonic() + self.limits.seconds
            while not program.exceeded:
                if not _readable(ours.fileno(), deadline - time.monotonic()):
                    program.exceeded = "time"
                elif not (chunk := ours.read(65536)):  # process 1 holds the pipe open to the end
                    break
                elif len(output := output + chunk) > self.limits.output:
                    program.exceeded = "output"
        status = 137 if program.exceeded else program.process.returncode
        if status < 0:  # no command can send a signal to bubblewrap itself
            raise RuntimeError(f"bubblewrap was ended by signal {-status}")
        return Result(output[: self.limits.output].decode(errors="replace"), status, program.exceeded)

    def start(self, command: Sequence[str | bytes], pass_fds: Sequence[int] = (), **streams: Any) -> "Program":
        """Start a program that may live long: time and output are the caller's to limit. `streams` are Popen's
        stdin, stdout and stderr, by default /dev/null. The program dies with the calling thread."""
        user, mounts = (f"/proc/{os.getpid()}/fd/{namespace.fileno()}" for namespace in self._namespaces)
        limits, streams = self.limits, dict.fromkeys(_STREAMS, subprocess.DEVNULL) | streams
        with ExitStack() as stack:
            (info, their_info), (ready, their_ready) = _pipe(stack), _pipe(stack)
            calls = stack.enter_context(_in_memory(_seccomp.program(platform.machine())))
            variables = {**_ENVIRONMENT, "READY": str(their_ready.fileno())}
            arguments = [
                *(_find("prlimit"), f"--as={limits.memory_mb * 2**22}", "--nofile=256", "--core=0", "--msgqueue=0"),
                f"--nproc={limits.processes + 8}",  # a little over, so that the watcher finds the limit passed
                *(_find("nsenter"), f"--user={user}", f"--mount={mounts}"),
                *(["--preserve-credentials"] if os.geteuid() else []),
                *("/tmp/bwrap", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup"),
                *("--hostname", "sandbox", "--as-pid-1", "--new-session", "--die-with-parent", "--cap-drop", "ALL"),
                *(word for name in _CAPABILITIES for word in ("--cap-add", f"CAP_{name}")),
                *("--bind", _disk.ROOT, "/", "--chdir", "/", "--dev", "/dev", "--bind", "/tmp/shm", "/dev/shm"),
                *("--proc", _disk.PROC, "--ro-bind", "/tmp/loadavg", f"{_disk.PROC}/loadavg", "--remount-ro", "/dev"),
                *(word for name, value in variables.items() for word in ("--setenv", name, value)),
                *("--seccomp", str(calls.fileno()), "--info-fd", str(their_info.fileno())),
                *("/bin/bash", "--norc", "-c", _INIT, "init", *command),
            ]
            process = subprocess.Popen(
                arguments,
                env={},
                umask=0o022,
                start_new_session=True,  # Ctrl-C is for the trainer
                pass_fds=[*pass_fds, *(file.fileno() for file in (their_info, their_ready, calls))],
                **streams,
            )
            their_info.close()
            their_ready.close()
            if not (_readable(ready.fileno(), 60) and ready.read(1)):
                process.kill()
                raise RuntimeError(f"bubblewrap did not start (status {process.wait()})")
            program = Program(process, json.load(info)["child-pid"], limits)
        self._programs = [*(other for other in self._programs if other.process.returncode is None), program]
        return program

    def close(self) -> None:
        for program in self._programs:
            program.stop()
        for namespace in self._namespaces:
            namespace.close()


class Program:
    """A running program, and the thread that adds up its processes: the kernel's own limits hold for each process
    or user alone, and control groups are not open to everyone."""

    def __init__(self, process: subprocess.Popen[bytes], init: int, limits: Limits) -> None:
        self.process = process
        self.exceeded: str | None = None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=(init, limits), daemon=True)
        self._watcher.start()

    def stop(self) -> None:
        """End it, if it still runs, and wait until all its processes are gone."""
        self._stopping.set()
        self._watcher.join()
        self.process.wait()

    def _watch(self, init: int, limits: Limits) -> None:
        with suppress(ProcessLookupError), open(os.pidfd_open(init), "rb") as handle:
            try:
                while not (self.exceeded or self._stopping.wait(0.03) or _readable(handle.fileno(), 0)):
                    threads, resident = _usage(init)
                    if threads > limits.processes:
                        self.exceeded = "processes"
                    elif resident > limits.memory_mb * 2**20:
                        self.exceeded = "memory"
            except PermissionError:  # also what /proc says of a process that has just gone
                if not _readable(handle.fileno(), 1):
                    raise
            finally:
                signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)  # process 1 takes all the others with it


@cache
def require(system: str = "/") -> bool:
    """Refuse to go on without a working sandbox. Returns whether it can have more users than root."""
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if sys.platform != "linux" or version < (5, 14) or platform.machine() not in _seccomp.MACHINES:
        raise UsageError(f"The sandbox needs Linux 5.14 or later on x86_64 or aarch64, not {platform.platform()}.")
    try:
        with closing(Sandbox(system=system)) as sandbox:
            sandbox.run("true")
            return sandbox.many_users
    except (RuntimeError, OSError) as error:
        raise UsageError(f"The sandbox does not work here: {error}. {_FIX}") from None


def _find(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise NotInstalledError(f"The sandbox needs `{program}`. Run: sudo apt install bubblewrap util-linux")


def _map_users(pid: int) -> bool:
    """Say who the sandbox's users are outside it, and return whether there are many."""
    process = Path(f"/proc/{pid}")
    if os.geteuid() == 0:
        # Never root itself, whom no limit on processes binds. A container may own only the first 65,536 ids.
        for name in ("uid_map", "gid_map"):
            try:
                (process / name).write_text("0 1879048192 65536")
            except PermissionError:
                (process / name).write_text("0 1 65535")
        return True
    own = {"uid": os.geteuid(), "gid": os.getegid()}
    spare = {kind: _spare_ids(kind) for kind in own}
    if all(spare.values()):
        for kind, ids in spare.items():
            mapping = [f"new{kind}map", str(pid), "0", str(own[kind]), "1", "1", *ids]
            if failure := subprocess.run(mapping, capture_output=True, text=True).stderr:
                raise RuntimeError(failure.strip())
        return True
    (process / "setgroups").write_text("deny")
    for kind, number in own.items():
        (process / f"{kind}_map").write_text(f"0 {number} 1")
    return False


def _spare_ids(kind: str) -> list[str]:
    """The first and the number of the ids that the system lends to this user, as for rootless containers."""
    with suppress(OSError, KeyError):
        for line in Path(f"/etc/sub{kind}").read_text().split() if shutil.which(f"new{kind}map") else []:
            owner, *ids = line.split(":")
            if owner in (str(os.geteuid()), Path("/proc/self").owner()):
                return ids
    return []


def _usage(init: int) -> tuple[int, int]:
    """The threads and resident bytes of all processes that share a namespace with `init`."""
    folder, threads, pages = f"/proc/{init}/root{_disk.PROC}", 0, 0
    gone = FileNotFoundError, ProcessLookupError
    with suppress(*gone):
        for pid in filter(str.isdigit, os.listdir(folder)):
            with suppress(*gone), open(f"{folder}/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                threads, pages = threads + int(fields[17]), pages + int(fields[21])
    return threads, pages * os.sysconf("SC_PAGE_SIZE")


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reader, writer = os.pipe()
    return stack.enter_context(open(reader, "rb", 0)), stack.enter_context(open(writer, "wb", 0))


def _in_memory(data: bytes) -> IO[bytes]:
    file = open(os.memfd_create("sandbox"), "w+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def _readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()  # select() fails on the high descriptors of a busy trainer
    poll.register(descriptor, select.POLLIN)
    return seconds >= 0 and bool(poll.poll(seconds * 1000))
