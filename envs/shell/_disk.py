"""Builds a sandbox's file tree in new user and mount namespaces. `_sandbox.py` runs this file as a script.

bubblewrap alone cannot keep a tree from one command to the next, limit its number of files, or leave real root.
"""

import ctypes
import marshal
import os
import sys

ROOT = "/tmp/root"  # in the new namespace only, like everything under /tmp here
# /proc is a link to this. Its own link count is the number of the machine's processes, which `ls -l /` would show.
PROC = "/dev/.proc"
# Of the system's /etc only these are shown: programs need them, and they say nothing about the user.
_SHOWN = ["usr", "bin", "sbin", "lib", "lib64", "etc/alternatives", "etc/terminfo", "etc/ld.so.cache"]
_FOLDERS = "dev etc/default etc/pam.d etc/skel home media mnt opt root run srv tmp var/log var/mail var/tmp"
_USERS = {"root": 0, "daemon": 1, "www-data": 33, "nobody": 65534}
_GROUPS = {"root": 0, "daemon": 1, "adm": 4, "mail": 8, "sudo": 27, "www-data": 33, "users": 100, "nogroup": 65534}
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\n"
    + "".join(f"{name}:x:{n}:{n}:{name}:/nonexistent:/usr/sbin/nologin\n" for name, n in _USERS.items() if n),
    "etc/shadow": "".join(f"{name}:*:19000:0:99999:7:::\n" for name in _USERS),
    "etc/group": "".join(f"{name}:x:{n}:\n" for name, n in _GROUPS.items()),
    "etc/gshadow": "".join(f"{name}:*::\n" for name in _GROUPS),
    "etc/login.defs": "USERGROUPS_ENAB yes\nUMASK 022\nHOME_MODE 0750\nENCRYPT_METHOD SHA512\nMAIL_DIR /var/mail\n",
    "etc/default/useradd": "SHELL=/bin/sh\n",
    "etc/pam.d/other": "auth sufficient pam_rootok.so\n"
    + "".join(f"{part} required pam_unix.so\n" for part in ("auth", "account", "password", "session")),
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
    "etc/shells": "/bin/sh\n/bin/bash\n",
    "etc/hostname": "sandbox\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n",
    "etc/networks": "loopback 127.0.0.0\nlink-local 169.254.0.0\n",
    "etc/skel/.bashrc": "",
    "etc/skel/.profile": "",
    "../loadavg": "0.00 0.00 0.00 1/1 1\n",
    "../empty": "",
}
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, doing: str) -> None:
    if result:
        sys.exit(f"cannot {doing}: {os.strerror(ctypes.get_errno())}")


def _bind(source: str, target: str, read_only: bool = True) -> None:
    os.makedirs(target if os.path.isdir(source) else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        os.mknod(target, 0o644)
    _check(_libc.mount(source.encode(), target.encode(), None, 0x5000, None), f"mount {target}")  # MS_BIND | MS_REC
    if read_only:  # mount_setattr(AT_FDCWD, target, AT_RECURSIVE, MOUNT_ATTR_RDONLY) reaches the mounts beneath too
        attributes = (ctypes.c_uint64 * 4)(1)
        _check(_libc.syscall(442, -100, target.encode(), 0x8000, attributes, ctypes.c_size_t(32)), f"protect {target}")


def _build(system: str, folders: list[str], bwrap: str, megabytes: int, files: int) -> None:
    sources = {f"{ROOT}/{name}": f"{system}/{name}" for name in _SHOWN if os.path.exists(f"{system}/{name}")}
    sources |= {ROOT + folder: folder for folder in folders} | {"/tmp/bwrap": bwrap}
    # Opened before we become the sandbox's root, who may not be allowed along these paths.
    sources = {target: f"/proc/self/fd/{os.open(source, os.O_PATH)}" for target, source in sources.items()}
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    os.umask(0o022)
    _check(_libc.mount(None, b"/", None, 0x44000, None), "make mounts private")  # MS_PRIVATE | MS_REC
    options = f"size={megabytes}m,nr_inodes={files},mode=755".encode()
    # MS_NOSUID | MS_NODEV | MS_NOATIME: a checker that reads a file must not change it.
    _check(_libc.mount(b"tmpfs", b"/tmp", b"tmpfs", 0x406, options), "mount a tmpfs")

    for folder in (*_FOLDERS.split(), "../shm", "../src", "../local/bin", "../local/sbin", "../local/share"):
        os.makedirs(os.path.normpath(f"{ROOT}/{folder}"))
    for name, text in _FILES.items():
        with open(f"{ROOT}/{name}", "w") as file:
            file.write(text)
    for name, mode in {"tmp": 0o1777, "var/tmp": 0o1777, "../shm": 0o1777, "root": 0o700, "etc/shadow": 0o600}.items():
        os.chmod(f"{ROOT}/{name}", mode)
    for name, target in {"proc": PROC, "etc/mtab": "/proc/mounts", "etc/os-release": "/usr/lib/os-release"}.items():
        os.symlink(target, f"{ROOT}/{name}")

    # A mount point cannot be removed or renamed. So whatever a command does, the next still starts the real bash.
    _bind(f"{ROOT}/etc", f"{ROOT}/etc", read_only=False)
    _bind("/tmp/empty", f"{ROOT}/etc/ld.so.preload")
    _bind(sources.pop(f"{ROOT}/etc/ld.so.cache", "/tmp/empty"), f"{ROOT}/etc/ld.so.cache")
    _bind(sources.pop(f"{ROOT}/usr"), f"{ROOT}/usr")
    for name in ("local", "src"):  # where people keep their own things
        if system == "/" and os.path.isdir(f"/usr/{name}"):
            _bind(f"/tmp/{name}", f"{ROOT}/usr/{name}", read_only=False)
    for target, source in sorted(sources.items()):
        _bind(source, target)
    with open("/proc/sys/user/max_user_namespaces", "w") as file:
        file.write("0")  # in a namespace of its own, a command could mount a disk without a limit


if __name__ == "__main__":
    _check(_libc.unshare(0x10020000), "make a user namespace")  # CLONE_NEWUSER | CLONE_NEWNS
    print("unshared", flush=True)
    _build(*marshal.load(sys.stdin.buffer))  # sent once the parent has mapped our users
    _libc.prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, which a change of user clears: the parent opens our namespaces
    print("built", flush=True)
    sys.stdin.read()
