"""Ranks that start in a moment, as forks of a process that has imported torch. No torchrun looks after them."""

import fcntl
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PROCESSES = multiprocessing.get_context("forkserver")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_main(module, arguments, before, environment, log):
    os.environ.update(environment)
    with shared_log(log) as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("common", "envs", "tools")]:
        del sys.modules[name]  # they were imported before this process had a rank
    sys.argv = [module, *arguments]
    exec(before, {})
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def shared_log(path):
    """Every process that inherits it as its output holds a lock on it for as long as it lives."""
    fcntl.flock(output := open(path, "a"), fcntl.LOCK_SH)  # noqa: SIM115
    return output


def all_have_ended(log):
    with open(log) as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class Job:
    """`python -m module` on some ranks. `before` is code that each runs first."""

    def __init__(self, module, settings, ranks=1, before=""):
        from lab.runner import _IMPORTED_ONCE

        PROCESSES.set_forkserver_preload(_IMPORTED_ONCE)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = [f"--{k}={v if isinstance(v, str | Path) else json.dumps(v)}" for k, v in settings.items()]
        shared = {**os.environ, "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        shared["MASTER_PORT"] = str(free_port())
        self.ranks = [
            PROCESSES.Process(
                target=rank_main, args=(module, arguments, before, shared | {"RANK": str(rank)}, self._log.name)
            )
            for rank in range(ranks)
        ]
        for process in self.ranks:
            process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, *statuses):
        """Until the ranks have ended, with these statuses, and all that they started has too. Returns the output."""
        try:
            wait_until(lambda: not any(process.is_alive() for process in self.ranks))
            wait_until(lambda: all_have_ended(self._log.name), 60)
        finally:
            for process in self.ranks:
                process.kill()
        assert {process.exitcode for process in self.ranks} == set(statuses or [0]), self.output[-4000:]
        return self.output
