"""The sandbox's walls and limits. Every command here is bounded, so that a limit that fails harms nothing."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import envs
from envs import UsageError
from envs.shell._sandbox import MAX_COMMAND, Limits, Result, Sandbox, require

pytestmark = pytest.mark.benchmark

DRIVER = """
import json, sys
from envs.shell._sandbox import Limits, Sandbox
commands, folders, limits = json.loads(sys.argv[1])
sandbox = Sandbox(Limits(**{"seconds": 60} | limits), folders)
print(json.dumps([vars(sandbox.run(command)) for command in commands]))
"""


@pytest.fixture(scope="module", autouse=True)
def _sandbox_works():
    try:
        require()
    except UsageError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def public():
    """A folder that every user may read, with a copy of the sandbox's code."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(envs.__file__).parent, f"{folder}/envs", ignore=shutil.ignore_patterns("__pycache__"))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield Path(folder)


@pytest.fixture(params=["this user", "nobody"][: 2 if sys.platform == "linux" and os.geteuid() == 0 else 1])
def execute(request, public):
    """Runs commands in one new sandbox. The kernel treats root apart, so root also tries an ordinary user."""
    python, user = sys.executable, {}
    if request.param == "nobody":
        python, user = "/usr/bin/python3", {"user": 65534, "group": 65534, "extra_groups": []}
        if not os.path.exists(python):
            pytest.skip("needs a Python that every user may run: apt install python3")

    def execute(*commands, folders=(), **limits):
        arguments = [python, "-c", DRIVER, json.dumps([commands, list(map(str, folders)), limits])]
        variables = {"PATH": os.environ["PATH"], "API_KEY": "canary"}
        output = subprocess.check_output(arguments, cwd=public, env=variables, timeout=300, **user)
        return [Result(**result) for result in json.loads(output)]

    return execute


def running(word):
    return [process for process in psutil.process_iter(["cmdline"]) if word in (process.info["cmdline"] or [])]


def marker():
    """A number of seconds for `sleep`, about two minutes, by which its process can be found."""
    return f"120.{uuid.uuid4().int % 10**12}"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def assert_only_private_folders_are_writable(mounts):
    writable = [line.split()[1:3] for line in mounts.splitlines() if line.split()[3].startswith("rw")]
    devices = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts")}
    private = {"/", "/etc", "/usr/local", "/usr/src", "/dev/shm"}
    assert {path for path, _ in writable} <= {"/dev/.proc"} | devices | private
    assert {kind for path, kind in writable if path in private} == {"tmpfs"}


def test_it_shows_nothing_of_the_user(execute, public):
    mounts, files, variables, descriptors, processes = execute(
        "cat /proc/mounts",
        f"ls {public}; find /root /home /tmp /opt /mnt /usr/local /usr/src ! -type d",
        "env; cat /proc/1/environ",
        "ls /proc/self/fd",
        "echo /proc/[0-9]*",
    )
    assert_only_private_folders_are_writable(mounts.output)
    assert files.output == f"ls: cannot access '{public}': No such file or directory\n"
    assert "HOME=/root" in variables.output and "canary" not in variables.output
    assert descriptors.output.split() == ["0", "1", "2", "3"]  # 3 is the folder that ls reads
    assert processes.output == "/proc/1 /proc/2\n"


def test_it_cannot_reach_a_listener_outside(execute):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        (inside,) = execute(command)
        assert "Connection refused" in inside.output
        assert subprocess.run(["bash", "-c", command]).returncode == 0


def test_files_last_for_one_sandbox_and_processes_for_one_command(execute):
    seconds = marker()
    written, read = execute(f"echo kept > /note; setsid sleep {seconds} & echo up > /dev/stderr; exit 3", "cat /note")
    assert (written, read) == (Result("up\n", 3), Result("kept\n", 0))
    assert not running(seconds)
    assert execute("test -e /note")[0].status == 1


def test_a_loop_is_stopped_though_it_ignores_signals(execute):
    looped, after = execute("trap '' TERM INT HUP; while ((SECONDS < 40)); do sleep 0.2; done", "echo on", seconds=2)
    assert (looped.exceeded, after.output) == ("time", "on\n")


def test_a_flood_is_cut(execute):
    flooded, fitting = execute("yes | head -c 20M", "yes | head -c 1000", output=1000)
    assert (flooded, fitting) == (Result("y\n" * 500, 137, "output"), Result("y\n" * 500, 0))


def test_all_writable_folders_share_one_small_disk(execute):
    folders = "/ /etc /tmp /usr/local /dev/shm /dev"
    _, size, _, _, count = execute(
        f"for folder in {folders}; do head -c 6M /dev/zero > $folder/big; done",
        f"for folder in {folders}; do cat $folder/big; done 2>&- | wc -c",
        "mkdir /many",
        "touch /many/{1..1000}",
        "ls /many | wc -l",
        disk_mb=8,
        files=300,
    )
    assert 7 * 2**20 < int(size.output) <= 8 * 2**20
    assert 100 < int(count.output) < 300


def test_memory_is_limited_for_each_process_and_for_all_together(execute):
    hold = "dd if=/dev/zero bs=24M count=1 status=none | sleep"  # dd keeps its block until that is read
    one, four, huge = execute(
        f"{hold} 0.3",
        f"for _ in 1 2 3 4; do {hold} 30 & done; wait",
        "dd if=/dev/zero of=/dev/null bs=300M count=1",
        memory_mb=64,
    )
    assert (one.exceeded, four.exceeded) == (None, "memory")
    assert "memory exhausted" in huge.output


def test_processes_are_limited(execute):
    few, many = execute(
        "for _ in {1..8}; do sleep 0.2 & done; wait", "for _ in {1..100}; do sleep 30 & done; wait", processes=16
    )
    assert (few.exceeded, many.exceeded) == (None, "processes")


def test_the_kernel_itself_refuses_to_fork(monkeypatch):
    """Between two looks of the watcher, only this holds. It would not, if the sandbox's root were the machine's."""
    monkeypatch.setattr("envs.shell._sandbox._usage", lambda init: (0, 0))
    with closing(Sandbox(Limits(processes=16))) as sandbox:
        result = sandbox.run("sh -c 'for n in $(seq 100); do sleep 30 & echo $n; done' 2>&-")
    assert 10 < int(result.output.split()[-1]) < 24


def test_the_limits_cannot_be_lifted(execute):
    attempts = ["unshare --user true", "mount -t tmpfs none /mnt", "ipcmk --shmem 4096", "ulimit -u 1000"]
    attempts += ["echo x > /etc/ld.so.preload", "mv /etc /old", "mv /usr /old"]
    statuses = [result.status for result in execute(*attempts, "true")]
    assert all(0 < status < 126 for status in statuses[:-1]) and statuses[-1] == 0, statuses


def test_deleting_everything_costs_one_sandbox(execute, public):
    folder = public / uuid.uuid4().hex
    folder.mkdir()
    (folder / "precious").write_text("here")
    subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)  # so that only the sandbox protects it
    assert_only_private_folders_are_writable(execute("cat /proc/mounts", folders=[folder])[0].output)
    _, after = execute(
        f"rm -rf {folder}; rm -rf --no-preserve-root --one-file-system /",
        f"test -e /etc/passwd || cat {folder}/precious",
        folders=[folder],
    )
    assert after.output == (folder / "precious").read_text() == "here"
    assert execute("id -un")[0].output == "root\n"


def test_a_listing_shows_neither_the_clock_nor_the_machines_processes():
    with closing(Sandbox()) as sandbox:
        first = sandbox.run("touch /new; ls -l /").output
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
            second = sandbox.run("ls -l /").output
    assert ":" not in first and "new" in first
    assert [line.split()[:5] for line in first.splitlines()] == [line.split()[:5] for line in second.splitlines()]


def test_any_text_is_a_command():
    with closing(Sandbox()) as sandbox:
        assert sandbox.run("echo a\0b \ud800 é; printf '\\377'").output == "ab ? é\n\ufffd"
        assert sandbox.run("--version").status == 127
        assert sandbox.run("#" * MAX_COMMAND).status == 0
        assert "at most" in sandbox.run("#" * (MAX_COMMAND + 1)).output
        assert sandbox.run("kill -9 -1 $$").status == 137


def test_a_long_lived_program_talks_through_a_socket_and_ends_with_the_sandbox():
    ours, theirs = socket.socketpair()
    with ours, theirs, closing(Sandbox()) as sandbox:
        script = f"read word; echo $word world; sleep {(seconds := marker())}"
        sandbox.start(["bash", "-c", script], stdin=theirs, stdout=theirs)
        ours.sendall(b"hello\n")
        assert ours.recv(100) == b"hello world\n"
        assert eventually(lambda: running(seconds))
    assert not running(seconds)


def test_nothing_outlives_a_killed_owner(public):
    request = json.dumps([[f"sleep {(seconds := marker())}"], [], {"seconds": 200}])
    with subprocess.Popen([sys.executable, "-c", DRIVER, request], cwd=public) as owner:
        assert eventually(lambda: running(seconds))
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(signal.SIGKILL)

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert eventually(lambda: not any(map(alive, family)))


def test_sandboxes_leave_no_files_threads_or_processes():
    me = psutil.Process()
    before = me.num_fds(), me.num_threads(), me.children()
    for _ in range(3):
        with closing(Sandbox(Limits(output=10))) as sandbox:
            assert sandbox.run("cat", stdin=b"x" * 100).exceeded == "output"
    assert (me.num_fds(), me.num_threads(), me.children()) == before


@pytest.mark.parametrize("broken", [False, True])
def test_without_a_sandbox_nothing_runs(broken, tmp_path, monkeypatch):
    for program in ("prlimit", "nsenter"):
        (tmp_path / program).symlink_to(shutil.which(program))
    if broken:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="no permission.*sysctl" if broken else "apt install bubblewrap"):
        require.__wrapped__()
