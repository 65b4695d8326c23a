"""The system calls that a sandbox refuses, as the small BPF program that `bwrap --seccomp` takes."""

import socket
import struct

MACHINES = ("x86_64", "aarch64")  # each pair below has a number for each
_ARCHITECTURE, _SOCKET = (0xC000003E, 0xC00000B7), (41, 198)
_REFUSED = {
    # These hold memory that belongs to no process and no file, so no limit would count it.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The user's keyring is inherited across namespaces.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # No task needs these, and io_uring could open a socket unseen.
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # 16 is netlink. Others may ignore namespaces
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x50000 | 38)  # with ENOSYS, so that programs fall back


def program(machine: str) -> bytes:
    """Each instruction is (operation, how many to skip if true, how many if false, value)."""
    column = MACHINES.index(machine)
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE[column]), _REFUSE]  # 32-bit calls have other numbers
    code += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, 0x40000000), _REFUSE]  # and so have x32's
    for numbers in _REFUSED.values():
        code += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    code += [(_IF_EQUAL, 1, 0, _SOCKET[column]), _ALLOW, (_LOAD, 0, 0, 16)]
    for family in _FAMILIES:
        code += [(_IF_EQUAL, 0, 1, family), _ALLOW]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*code, _REFUSE))
