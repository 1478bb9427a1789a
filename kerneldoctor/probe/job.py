"""This process's place in a job, from the variables that its launcher set: its rank, its GPU and its address."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from kerneldoctor.core.environment import Gpu
from kerneldoctor.core.errors import UsageError, bad_input
from kerneldoctor.core.finding import Finding, error, warning
from kerneldoctor.core.text import shorten

Address = tuple[socket.AddressFamily, tuple[Any, ...]]

MOST_RANKS = 100_000
_SPECIAL_STEPS = 0xFFFFFFF0  # from slurm.h: a batch script and salloc's shell have such step numbers
_PORTS = range(20_000, 30_000)  # below those that Linux hands to outgoing connections
_NAME = r"(?:[^,\[\]\s]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"
_LAUNCH = (  # without the --, torchrun takes --run for its own --run-path
    "Start it as `torchrun --nproc-per-node gpu -m -- kerneldoctor check --cluster` "
    "or `srun kerneldoctor check --cluster`."
)


class Job(NamedTuple):
    """One rank's view of its job."""

    rank: int
    size: int
    local_rank: int
    host: str
    address: str  # of the store
    port: int
    name: str = ""  # keeps two jobs apart in one store
    attempt: str = "0"  # how often torchrun has started the ranks again
    node: int | None = None
    local_size: int = 0  # how many ranks this node has, where the launcher tells
    node_ranks: tuple[int, ...] = ()  # and which
    nodes: tuple[str, ...] = ()  # the hosts, where the launcher tells
    agent_store: bool = False  # torchrun serves the store, so no rank does
    own_gpus: bool = False  # the launcher shows each rank only the GPUs that are its own


def find_job(variables: Mapping[str, str]) -> Job:
    """torchrun's variables win, since it may itself have been started by srun. Raises UsageError."""
    if variables.get("RANK") and variables.get("WORLD_SIZE"):
        return _of_torchrun(variables)
    if variables.get("SLURM_PROCID") and not _is_only_allocation(variables):
        return _of_srun(variables)
    raise bad_input("--cluster is for the ranks of a job, and neither torchrun nor srun started this process", _LAUNCH)


def _is_only_allocation(variables: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, although it is one process."""
    step = _number(variables, "SLURM_STEP_ID", "SLURM_STEPID", below=2**32)
    if step is None:
        return variables.get("ENVIRONMENT") == "BATCH"
    return step >= _SPECIAL_STEPS


def _of_torchrun(variables: Mapping[str, str]) -> Job:
    rank, size = _place(variables, "RANK", "WORLD_SIZE")
    local_rank = _number(variables, "LOCAL_RANK", "SLURM_LOCALID") or 0
    local_size = _number(variables, "LOCAL_WORLD_SIZE") or 0
    node, nodes = _number(variables, "GROUP_RANK"), _number(variables, "GROUP_WORLD_SIZE") or 0
    # A LOCAL_RANK of 0 does not mark a node's first rank: --virtual-local-rank gives it to all.
    if local_rank:
        first = rank - local_rank
    elif local_size == size or node == nodes - 1:
        first = size - local_size
    elif node is not None and (node == 0 or nodes * local_size == size):
        first = node * local_size
    else:
        first = size
    node_ranks = range(max(0, first), min(size, first + local_size))
    return Job(
        rank,
        size,
        local_rank,
        socket.gethostname(),
        *_store(variables),
        name=variables.get("TORCHELASTIC_RUN_ID", ""),
        attempt=variables.get("TORCHELASTIC_RESTART_COUNT") or "0",
        node=node,
        local_size=local_size,
        node_ranks=tuple(node_ranks) if rank in node_ranks else (),
        agent_store=variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _of_srun(variables: Mapping[str, str]) -> Job:
    rank, size = _place(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    node_ranks = tuple(map(int, re.findall(r"[0-9]{1,9}", variables.get("SLURM_GTIDS", ""))))
    return Job(
        rank,
        size,
        _number(variables, "SLURM_LOCALID") or 0,
        variables.get("SLURMD_NODENAME") or socket.gethostname(),
        *_store(variables),
        name=f"{variables.get('SLURM_JOB_ID', '')}.{variables.get('SLURM_STEP_ID', '')}",
        node=_number(variables, "SLURM_NODEID"),
        local_size=len(node_ranks),
        node_ranks=node_ranks,
        nodes=_nodes(variables),
        own_gpus=bool(variables.get("SLURM_GPUS_PER_TASK")),
    )


def _place(variables: Mapping[str, str], rank_name: str, *size_names: str) -> tuple[int, int]:
    size = _number(variables, *size_names, below=MOST_RANKS + 1)
    if not size:
        raise bad_input(f"{rank_name} is set, but {size_names[0]} gives no number of ranks", _LAUNCH)
    return _number(variables, rank_name, below=size) or 0, size


def _number(variables: Mapping[str, str], *names: str, below: int = MOST_RANKS) -> int | None:
    """From the first of these that is set."""
    for name in names:
        text = variables.get(name, "").strip()
        if not text:
            continue
        if not re.fullmatch("[0-9]{1,18}", text) or int(text) >= below:
            raise bad_input(f"{name} must be a number from 0 to {below - 1}, not {shorten(text, 40)!r}")
        return int(text)
    return None


def _store(variables: Mapping[str, str]) -> tuple[str, int]:
    """srun sets neither MASTER_ADDR nor MASTER_PORT, so each rank works out the same ones."""
    address = variables.get("MASTER_ADDR") or next(iter(_nodes(variables)), None)
    port = _number(variables, "MASTER_PORT", below=2**16)
    job = _number(variables, "SLURM_JOB_ID", "SLURM_JOBID", below=2**32)
    if port is None and (job is not None or variables.get("SLURM_PROCID")):
        step = _number(variables, "SLURM_STEP_ID", "SLURM_STEPID", below=2**32)
        port = _PORTS[((job or 0) * 17 + (step or 0)) % len(_PORTS)]
    if not address or not port:
        message = f"{'MASTER_PORT' if address else 'MASTER_ADDR'} does not say where the ranks meet"
        raise bad_input(message, "Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port, on every rank.")
    return address, port


def _nodes(variables: Mapping[str, str]) -> tuple[str, ...]:
    """A step may run on only some of its job's nodes."""
    for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        if variables.get(name):
            return tuple(expand(variables[name].strip()))
    return ()


def expand(text: str) -> list[str]:
    """The names in one of Slurm's node lists, such as "gpu[08-10,15],rack[1-2]n[1-4]". Raises UsageError."""
    patterns = re.findall(_NAME, text)
    if ",".join(patterns) != text:
        raise _bad_list(text)
    found: list[str] = []
    for pattern in patterns:
        names = [""]
        for plain, ranges in re.findall(r"([^\[]+)|\[(.*?)\]", pattern):
            parts = [plain] if plain else _numbers(ranges, text)
            if len(found) + len(names) * len(parts) > MOST_RANKS:
                raise _bad_list(text)
            names = [name + part for name in names for part in parts]
        found += names
    return found


def _numbers(ranges: str, text: str) -> list[str]:
    """Padded with zeros as the start of their range is."""
    found: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers = range(int(first), int(last or first) + 1)
        if not numbers or len(found) + len(numbers) > MOST_RANKS:
            raise _bad_list(text)
        found += (str(number).zfill(len(first)) for number in numbers)
    return found


def _bad_list(text: str) -> UsageError:
    return bad_input(f"{shorten(text, 80)!r} is not a Slurm node list of at most {MOST_RANKS} nodes")


def take_gpu(
    variables: MutableMapping[str, str], gpus: Sequence[Gpu], local_rank: int, local_size: int
) -> Finding | None:
    """Hide all GPUs but the one that the job would call `cuda:<local_rank>`, from this process and its self-tests."""
    if not gpus:
        return None
    variable = "CUDA_VISIBLE_DEVICES"
    if gpus[0].vendor == "amd" and "HIP_VISIBLE_DEVICES" in variables:
        variable = "HIP_VISIBLE_DEVICES"
    devices = [str(index) for index in range(len(gpus))]
    is_chosen = variable in variables
    if is_chosen:
        devices = [word.strip() for word in variables[variable].split(",")]
    if len(devices) == 1:  # as where the launcher gives each rank its own
        if local_size > 1 and not is_chosen and "ROCR_VISIBLE_DEVICES" not in variables:
            return warning("no-gpu", f"{local_size} ranks share the one GPU that is visible on their host")
        return None
    count = len(devices) if devices[0].startswith("MIG-") else len(gpus)  # NVML lists no slices
    if local_rank >= count:
        variables[variable] = ""
        message = f"this rank has no GPU of its own: its host has more ranks than the {count} visible there"
        return error("no-gpu", message, "See whether nvidia-smi or rocm-smi lists them all, or start fewer ranks.")
    variables[variable] = devices[local_rank]
    return None


def listen(job: Job) -> socket.socket | None:
    """The store's socket, on one address. None where the other nodes need torch's default, every interface."""
    places = _addresses(job.address, job.port)
    has_nodes = len(job.nodes) > 1 if job.nodes else max(job.local_size, 1) < job.size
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


def _addresses(address: str, port: int) -> list[Address]:
    """IPv4 first, by which every node is likeliest to know a name."""
    found = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)
    return sorted(((family, place) for family, *_, place in found), key=lambda item: item[0] != socket.AF_INET)


def _can_bind(family: socket.AddressFamily, place: tuple[Any, ...]) -> bool:
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((place[0], 0, *place[2:]))
        return True
    return False
