"""Many episodes of one environment at once: in this process or, if it is `isolated`, in worker processes."""

import os
import signal
import subprocess
import sys
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from envs import Env, UsageError, make


class Pool:
    """Numbered slots, each with an instance of the environment that is made on first use and then reused."""

    def __init__(self, name: str, env_args: dict[str, Any], workers: int, isolated: bool = False) -> None:
        self.env = make(name, env_args)  # for all that needs no episode: splits, instructions, parsing
        self._isolated, self._worker_count = isolated or self.env.isolated, workers
        self._instances: dict[int, Env] = defaultdict(lambda: make(name, env_args))
        self._workers: dict[int, _Worker] = defaultdict(lambda: _Worker(name, env_args))

    def call(self, slot: int, method: str, *arguments: str) -> Future[Any]:
        if self._isolated:
            return self._workers[slot % self._worker_count].call(slot, method, arguments)
        future: Future[Any] = Future()
        future.set_result(getattr(self._instances[slot], method)(*arguments))
        return future

    def wait(self, seconds: float) -> None:
        """Until every call is answered, but no longer than this."""
        wait([worker.newest for worker in self._workers.values()], seconds)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        for env in (*self._instances.values(), self.env):
            env.close()


class _Worker:
    """A new interpreter: a fork is unsafe once CUDA runs, and multiprocessing's spawn would import torch again."""

    def __init__(self, name: str, env_args: dict[str, Any]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", "envs.pool", str(theirs.fileno())]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment)
        self._connection.send((name, env_args))
        self._thread = ThreadPoolExecutor(1)  # waits for the answers, so that sampling goes on meanwhile

    def call(self, *request: object) -> Future[Any]:
        self.newest = self._thread.submit(self._ask, request)  # calls are answered in order
        return self.newest

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._thread.shutdown(cancel_futures=True)
        self._connection.close()

    def _ask(self, request: object) -> Any:
        try:
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"An environment worker died with status {self._process.wait()}.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the trainer ends its workers
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    name, env_args = connection.recv()
    instances: dict[int, Env] = defaultdict(lambda: make(name, env_args))
    try:
        while True:
            slot, method, arguments = connection.recv()
            try:
                answer = getattr(instances[slot], method)(*arguments)
            except UsageError as error:
                answer = error
            except Exception:
                answer = RuntimeError(f"The environment failed in its worker:\n{traceback.format_exc()}")
            connection.send(answer)
    except (EOFError, ConnectionError):
        pass  # the trainer is gone, perhaps killed: do not outlive it
    finally:
        for env in instances.values():
            env.close()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
