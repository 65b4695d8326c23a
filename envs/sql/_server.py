"""The MySQL server of a run: a private one, or one that the user names.

The first `Server` of a run makes a folder and starts a *keeper*, which is this file run as a program. Workers inherit
the folder's name through a variable. The keeper starts mysqld when an episode first wants it. When the pipe from its
owner closes, as it does even after `kill -9`, it removes all that the run has made.
"""

import ctypes
import fcntl
import os
import re
import resource
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from envs import NotInstalledError, UsageError
from envs.redaction import printable

PREFIX = "cleanopd"  # of every database and account that we make
_FILE_BYTES = 256 << 20  # the most that a private server may write to one file, such as that of a huge sort
_START_SECONDS = 300
_INSTALL = "Install MySQL 8 or later (conda install -c conda-forge mysql-server) and put its mysqld on PATH"
_FLAGS = (
    "--skip-networking --loose-mysqlx=OFF --secure-file-priv=NULL --lower-case-table-names=1 --max-allowed-packet=1M "
    # The data is small and is thrown away, so little memory is needed, and nothing has to reach the disk.
    "--performance-schema=OFF --innodb-buffer-pool-size=64M --innodb-log-buffer-size=4M --temptable-max-ram=256M "
    "--skip-log-bin --innodb-doublewrite=OFF --innodb-flush-method=nosync --innodb-flush-log-at-trx-commit=2 "
    "--innodb-redo-log-capacity=16M --innodb-use-native-aio=OFF --innodb-log-writer-threads=OFF"
)
_KEEPERS: dict[str, subprocess.Popen[bytes]] = {}  # those that this process owns, by variable
_USERS: Counter[str] = Counter()


class Server:
    """A share in the run's server. `address` is USER@HOST[:PORT] or USER@/SOCKET, or None for a private server."""

    def __init__(self, address: str | None):
        self._address, self._open = address, True
        self._variable = f"_CLEANOPD_MYSQL_{zlib.crc32(repr(address).encode())}"
        if not os.path.isdir(os.environ.get(self._variable, "")):
            _check(address)
            folder = os.environ[self._variable] = tempfile.mkdtemp(prefix="cleanopd-mysql-")
            Path(folder, "made").mkdir()
            _KEEPERS[self._variable] = subprocess.Popen(
                [sys.executable, "-m", __name__, folder, address or ""],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # a signal to the run's process group must not end it before it has cleaned up
            )
        self._folder = Path(os.environ[self._variable])
        _USERS[self._variable] += 1

    def connect(self, **login: Any) -> Any:
        """A new connection: the administrator's, unless `login` names another."""
        import pymysql

        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                return _connect(self._address or f"root@{self._folder}/socket", private=not self._address, **login)
            except pymysql.OperationalError as error:
                if self._address or error.args[0] < 2000 or time.monotonic() > deadline:  # below 2000, it answered
                    raise
            if (self._folder / "failed").exists():
                log = "\n".join((self._folder / "log").read_text(errors="replace").splitlines()[-6:])
                raise UsageError(f"mysqld did not start. {_INSTALL}, and use a short TMPDIR with room. Its log:\n{log}")
            (self._folder / "wanted").touch()
            time.sleep(0.2)

    @contextmanager
    def admin(self, database: str | None = None) -> Iterator[Any]:
        with self.connect(database=database) as connection, connection.cursor() as cursor:
            yield cursor

    def claim(self) -> str:
        """A new name for a database or an account. The keeper drops it if this process ends without doing so."""
        name = PREFIX + secrets.token_hex(8)
        (self._folder / "made" / f"{name}.{os.getpid()}").touch()
        return name

    def drop(self, name: str) -> None:
        with self.admin() as cursor:
            _drop(cursor, self._folder / "made" / f"{name}.{os.getpid()}")

    def load(self, statements: Sequence[str]) -> str:
        """Make a database with these statements, and return its name."""
        name = self.claim()
        with self.admin() as cursor:
            cursor.execute(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
            cursor.execute(f"USE {name}")
            for statement in statements:
                cursor.execute(statement)
        return name

    def shared(self, statements: Sequence[str]) -> str:
        """As `load`, but once for all processes of the run."""
        made, key = self._folder / "made", f"shared{zlib.crc32(''.join(statements).encode())}"
        with open(self._folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for record in made.glob(f"*.{key}"):
                return record.stem
            name = self.load(statements)
            (made / f"{name}.{os.getpid()}").rename(made / f"{name}.{key}")
        return name

    def close(self) -> None:
        _USERS[self._variable] -= self._open
        if self._open and not _USERS[self._variable] and (keeper := _KEEPERS.pop(self._variable, None)):
            keeper.communicate()  # closes its pipe, and waits
            os.environ.pop(self._variable, None)
        self._open = False


def _check(address: object) -> None:
    import pymysql

    if address is None:
        if not shutil.which("mysqld"):
            raise NotInstalledError(
                f'No mysqld. {_INSTALL}, or name a server: --env_args \'{{"server": "USER@HOST"}}\'.'
            )
        return
    if not (isinstance(address, str) and re.fullmatch(r"[^:@]+@(/.+|[\w.-]+(:\d{1,5})?)", address)):
        # The value is not repeated here, since it may hold a password.
        raise UsageError("--env_args: server must be USER@HOST[:PORT] or USER@/SOCKET. Put the password in MYSQL_PWD.")
    try:
        _connect(address).close()
    except (pymysql.Error, RuntimeError) as error:  # RuntimeError: a login without TLS needs another package
        raise UsageError(f"Cannot log in as {address}: {error}. Check the server, and MYSQL_PWD.") from None


def _connect(address: str, private: bool = False, **login: Any) -> Any:
    import pymysql

    user, _, place = address.partition("@")
    options: dict[str, Any] = {"user": user, "password": b"" if private else os.environb.get(b"MYSQL_PWD", b"")}
    if place.startswith("/"):
        options |= {"unix_socket": place, "ssl_disabled": True}
    else:
        host, _, port = place.partition(":")
        options |= {"host": host, "port": int(port or 3306)}
    return pymysql.connect(**options | {"autocommit": True, "read_timeout": _START_SECONDS} | login)


def _drop(cursor: Any, record: Path) -> None:
    """Drop the account and the database of a recorded name, and end what the account is running."""
    import pymysql

    cursor.execute(f"DROP USER IF EXISTS {record.stem}")
    cursor.execute("SELECT id FROM information_schema.processlist WHERE user = %s", [record.stem])
    for (connection,) in cursor.fetchall():
        with suppress(pymysql.OperationalError):  # it has just ended
            cursor.execute(f"KILL {connection}")
    cursor.execute(f"DROP DATABASE IF EXISTS {record.stem}")
    record.unlink(missing_ok=True)


def _keep(folder: Path, address: str) -> None:
    import pymysql

    def drop(records: list[Path]) -> None:
        for record in records:
            with _connect(address or f"root@{folder}/socket", private=not address) as connection:
                _drop(connection.cursor(), record)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    mysqld = None
    try:
        while not select.select([sys.stdin], [], [], 0.2)[0]:
            wanted = (folder / "wanted").exists() and not (folder / "failed").exists()
            if wanted and (mysqld is None or mysqld.poll() is not None):  # a server that has crashed is started again
                mysqld = _start(folder)
            with suppress(pymysql.Error):  # tried again in a moment
                drop([record for record in (folder / "made").iterdir() if _orphaned(record)])
    finally:
        if mysqld:
            mysqld.kill()
            mysqld.wait()
        try:
            drop(list((folder / "made").iterdir()) if address else [])
        except pymysql.Error as error:
            left = ", ".join(record.stem for record in (folder / "made").iterdir())
            message = f"Could not drop the databases or accounts {left} at {address}: {error}"
            print(printable(message), file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)


def _orphaned(record: Path) -> bool:
    """Whether the process that claimed a name is gone."""
    try:
        if record.suffix[1:].isdigit():
            os.kill(int(record.suffix[1:]), 0)
    except OSError:
        return True
    return False


def _start(folder: Path) -> subprocess.Popen[bytes] | None:
    program = os.path.realpath(shutil.which("mysqld") or "mysqld")  # it looks for its own files beside the real one
    command = [program, "--no-defaults", *_FLAGS.split(), *(["--user=root"] if os.geteuid() == 0 else [])]
    command += [f"--datadir={folder}/data", f"--tmpdir={folder}", f"--socket={folder}/socket"]
    for stale in folder.glob("socket*"):
        stale.unlink()
    with open(folder / "log", "w") as log:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "preexec_fn": _confine}
        if (folder / "data").exists() or subprocess.call([*command, "--initialize-insecure"], **options) == 0:
            mysqld = subprocess.Popen(command, **options)
            while mysqld.poll() is None:
                if (folder / "socket").exists() or select.select([sys.stdin], [], [], 0.1)[0]:
                    return mysqld
    (folder / "failed").touch()
    return None


def _confine() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (_FILE_BYTES, _FILE_BYTES))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # so that the statement fails, and the server lives
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: die with the keeper, if that is killed too


if __name__ == "__main__":
    _keep(Path(sys.argv[1]), sys.argv[2])
