"""Reaching torch.distributed's store, and never waiting on it for ever."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from kerneldoctor.cluster.job import Job

T = TypeVar("T")
Place = tuple[socket.AddressFamily, tuple[Any, ...]]
_LOG_LEVEL = "TORCH_CPP_LOG_LEVEL"
# init_process_group() shares a store that rank 0 already serves. Closed, it would drop the ranks that got there first.
_served: list[Any] = []


def bounded(work: Callable[[], T], has_run_out: Callable[[], bool]) -> T:
    """Work in a thread, and raise TimeoutError once time `has_run_out`.

    A call to a host that has vanished blocks inside torch, where no signal's handler runs either.
    """
    results: list[T] = []
    failures: list[Exception] = []

    def attempt() -> None:
        try:
            results.append(work())
        except Exception as exc:  # raised again in the caller's thread
            failures.append(exc)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(0.1)
    while thread.is_alive():
        if has_run_out():
            raise TimeoutError("it did not answer in time")
        thread.join(0.1)
    if failures:
        raise failures[0]
    return results[0]


def load() -> None:
    """Import torch, and keep it from printing a C++ stack on every rank for each refused connection."""
    is_chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "FATAL")
    try:
        from torch.distributed import TCPStore  # noqa: F401
    finally:
        if not is_chosen:
            del os.environ[_LOG_LEVEL]


def connect(job: Job, *, serve: bool, seconds: float) -> Any:
    """The store of torch's `env://` rendezvous, without its wait for every rank. Raises RuntimeError."""
    from torch.distributed import PrefixStore, TCPStore

    store, timeout = None, timedelta(seconds=seconds)
    if serve:
        options: dict[str, int] = {"is_master": True, "multi_tenant": True}
        if os.name == "nt" or os.environ.get("USE_LIBUV") == "0":  # as the rendezvous does
            options["use_libuv"] = False
        with contextlib.suppress(OSError, UnicodeError, RuntimeError):  # most likely, another rank took the port first
            listener = _listener(job)
            if listener:
                options["master_listen_fd"] = listener.detach()
            store = TCPStore(job.address, job.port, timeout=timeout, wait_for_workers=False, **options)
    if store is None:
        store = TCPStore(job.address, job.port, timeout=timeout, wait_for_workers=False)
    elif job.rank == 0:
        _served.append(store)
    store.set_timeout(timedelta(days=1))  # `bounded` decides how long a busy store may take
    return PrefixStore(f"kerneldoctor/{job.name}", store)


def _listener(job: Job) -> socket.socket | None:
    """On one address, where torch would take every interface. None where only that reaches the other nodes."""
    places = _places(job.address, job.port)
    has_nodes = len(job.nodes) > 1 if job.nodes else len(job.neighbours or [job.rank]) < job.size
    hosts = [place[0] for _, place in places]
    is_name = job.address.lower() not in (*hosts, "localhost")
    # Debian gives a host's own name a loopback address, while the other nodes know it by a real one.
    if has_nodes and is_name and any(ipaddress.ip_address(host).is_loopback for host in hosts):
        return None
    family, place = next((item for item in places if _can_bind(*item)), places[0])
    if not _can_bind(family, place):  # it may be forwarded here, as into a container
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(place)  # sends nothing
            host, _, *scope = route.getsockname()
        place = (host, job.port, *scope)
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)


def _places(address: str, port: int) -> list[Place]:
    """IPv4 first, by which every node is likeliest to know a name."""
    found = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)
    return sorted(((family, place) for family, *_, place in found), key=lambda item: item[0] != socket.AF_INET)


def _can_bind(family: socket.AddressFamily, place: tuple[Any, ...]) -> bool:
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((place[0], 0, *place[2:]))
        return True
    return False


def is_here(address: str) -> bool:
    """Is this one of this host's own addresses? Only such a one can be bound."""
    try:
        return any(_can_bind(*item) for item in _places(address, 0))
    except (OSError, UnicodeError):
        return False
