"""Gathers simulated ranks through torch's real store, on loopback: 1,000 against 100, and the bytes for each."""

import os
import resource
import socket
import statistics
import sys
import time

from measuring import Goals, medians

from kerneldoctor import cluster
from kerneldoctor.core.environment import Package
from kerneldoctor.probe.job import Job
from kerneldoctor.rules import groups
from kerneldoctor.rules.diagnosis import diagnose
from tests.support.facts import environment

PER_NODE = 8


def summaries(*backends):
    """Of a healthy rank, and of one with an old driver."""
    healthy = environment("H100", Package("sageattention", "2.2.0", build="0123456789abcdef"))
    old = healthy._replace(hardware=healthy.hardware._replace(driver="470.82.01", driver_cuda="11.4"))
    return [groups.summary(diagnose(env, backends), named=bool(backends)) for env in (healthy, old)]


def record(rank, summary):
    node = rank // PER_NODE
    return cluster.RankRecord(
        f"node-{node:04}", node, tuple(range(node * PER_NODE, (node + 1) * PER_NODE)), summary, True
    )


def gather(size, healthy, old):
    """Each rank connects, joins and posts; rank 0 reads and groups them, and each fetches the report."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        job = Job(0, size, 0, "node-0000", "127.0.0.1", held.getsockname()[1])
    began = time.perf_counter()
    stores = []
    for rank in range(size):
        own = job._replace(rank=rank)
        stores.append(cluster.join(cluster.connect(own, 30), own, record(rank, None)._replace(final=False)))
        cluster.post(stores[-1], rank, record(rank, old if rank // PER_NODE == 3 else healthy))
    cluster.publish(stores[0], job, None)
    for store in stores:
        printed = store.get("report")
    took = time.perf_counter() - began
    assert [len(group.ranks) for group in cluster.unpack_report(printed).groups] == [PER_NODE, size - PER_NODE]
    return took, len(printed)


def main():
    if sys.argv[1:] != ["inside"]:
        # torch asks DNS about each connection. With no network, the name server is neither flooded nor timed.
        script = 'ip link set lo up && exec "$@"'
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "sh", sys.executable, __file__, "inside"])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # both ends of each connection are in this process
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # else the time is that of waking another core
    cluster.import_torch()
    kinds = summaries()

    def small():
        """The mean of ten, so that both sides take long enough to meet the same noise."""
        runs = [gather(100, *kinds) for _ in range(10)]
        return statistics.mean(took for took, _ in runs), runs[0][1]

    found = medians(5, small=small, large=lambda: gather(1000, *kinds))
    goals = Goals()
    goals.ratio("gathering 1,000 ranks, against 100", found["large"][0], found["small"][0], 12)
    for label, (healthy, old) in {"check": kinds, "check sage": summaries("sage")}.items():
        sizes = [len(cluster.pack(record(999, summary))) for summary in (healthy, old)]
        print(f"{label}: a healthy rank posts {sizes[0]} bytes, and one with an old driver {sizes[1]}")
    print(f"each fetches a report of {found['small'][1]} bytes among 100, and {found['large'][1]} among 1,000")
    return goals.missed


if __name__ == "__main__":
    sys.exit(main())
