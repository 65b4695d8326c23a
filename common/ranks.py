"""The processes of a run. Under plain Python there is one, and every function here still works."""

import os
import socket
import sys
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NoReturn, TypeVar

import psutil
import torch
import torch.distributed as dist

from envs import UsageError
from envs.redaction import printable

_T = TypeVar("_T")

RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
_LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", _LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")
PATIENCE = timedelta(hours=6)  # of a collective: ranks roll out at their own pace
_TIME_TO_CONNECT = timedelta(seconds=60)


def start() -> None:
    """Join the other ranks. This takes no GPU memory: NCCL starts with its first collective."""
    if SIZE == 1 or dist.is_initialized():
        return
    store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    if SIZE > LOCAL_SIZE:
        _connect_nodes(dist.PrefixStore("nodes", store))
    backend = "cpu:gloo,cuda:nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=RANK, world_size=SIZE, timeout=PATIENCE)


def _connect_nodes(store: dist.Store) -> None:
    """Choose the network interface for gloo, unless the user has, and try it with little patience.

    By itself gloo takes the address of the host's own name, which is often loopback. Then no other node can reach it.
    """
    store.set(str(RANK), _route_to(os.environ["MASTER_ADDR"]))
    addresses = [store.get(str(rank)).decode() for rank in range(SIZE)]  # so all ranks are here
    interface = _interface_towards(addresses)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        trial = dist.ProcessGroupGloo(store, RANK, SIZE, _TIME_TO_CONNECT)  # connects to every other rank
        store.set(f"{RANK} is connected", "")
        store.wait([f"{rank} is connected" for rank in range(SIZE)], _TIME_TO_CONNECT)
        del trial  # only now, or a slower rank would find it closed
    except RuntimeError as error:
        raise UsageError(
            f"Rank {RANK} cannot reach the other nodes over {os.environ.get('GLOO_SOCKET_IFNAME', 'its network')}: "
            f"{str(error).splitlines()[0]}\nOn each node, set GLOO_SOCKET_IFNAME to the interface that links the "
            f"nodes. This one has {', '.join(psutil.net_if_addrs())}."
        ) from None


def _interface_towards(addresses: list[str]) -> str | None:
    """`addresses` are those from which the ranks reach the master. On the master's node that may be loopback."""
    real = [address for address in addresses if not ip_address(address).is_loopback]
    own = addresses[RANK]
    if real and own not in real:
        own = _route_to(real[0])
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None


def _route_to(host: str) -> str:
    """The address from which this machine reaches `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def abort(status: int) -> NoReturn:
    """Exit now. An orderly shutdown would wait for the other ranks, which may be waiting for this one."""
    if SIZE == 1:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def gather(value: _T, group: dist.ProcessGroup | None = None) -> list[_T]:
    """Every rank's value, in rank order, on every rank. All ranks must call it, or all of the `group`."""
    size = group.size() if group else SIZE
    if size == 1:
        return [value]
    values: list[Any] = [None] * size
    dist.all_gather_object(values, value, group)
    return values


def broadcast(value: _T) -> _T:
    """Rank 0's value, on every rank. All ranks must call it."""
    return gather(value if RANK == 0 else None)[0]  # type: ignore[return-value]


def barrier() -> None:
    gather(None)


def share(items: list[_T]) -> list[_T]:
    """This rank's part of a list. Parts are contiguous, so that a task's rollouts mostly share one prefix cache."""
    return items[len(items) * RANK // SIZE : len(items) * (RANK + 1) // SIZE]


def say(message: str) -> None:
    """Print once for the whole run."""
    if RANK == 0:
        print(printable(message), flush=True)
