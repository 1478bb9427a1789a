"""`check --cluster` under the real torchrun, and under srun's variables."""

import json
import os
import signal
import sys
import zipfile

import pytest

from tests.support import drivers, wheels
from tests.support.envs import ROOT, run
from tests.support.nodes import Launch, free_port, groups_of, two_nodes

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
LOOPBACK = [[]]
FAULTS = """
import ctypes, os, time
def sageattn(*args, _kernel=sageattn, **options):
    fault = os.getenv("FAULT") if os.environ["CUDA_VISIBLE_DEVICES"] == os.getenv("FAULTY_GPU") else None
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(9999)
    return _kernel(*args, **options) * (2 if fault == "wrong" else 1)
"""


@pytest.fixture
def nodes():
    with two_nodes() as made:
        yield made


def driver(folder, *cards, **options):
    folder.mkdir()
    return drivers.nvidia(folder, *cards, **options)


def kernel(folder, **options):
    """The variable under which a rank has this sageattention."""
    with zipfile.ZipFile(wheels.sage(folder, **options)) as archive:
        archive.extractall(folder)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def first_finding(group):
    return group["findings"][0]["code"], group["findings"][0]["message"]


def test_one_report_names_the_old_driver_and_the_wrong_kernel(nodes, tmp_path):
    def built_for(arch):
        return kernel(tmp_path / arch, files={"sageattention/_qattn_sm80.so": wheels.extension(code=(arch,))})

    with Launch(tmp_path, "sage", "--app", "torch") as job:
        job.give(range(8), **built_for("sm_86"), KERNELDOCTOR_CLUSTER_TIMEOUT=200)
        job.give([2], **built_for("sm_90a"))
        job.give(range(4), **driver(tmp_path / "new", *["3090"] * 4))
        old = driver(tmp_path / "old", "3090", "3090", "3090", "4090", driver="550.54.15", cuda=12040)
        job.give(range(4, 8), **old, CUDA_DEVICE_ORDER="PCI_BUS_ID")
        job.give(range(4, 8), CUDA_VISIBLE_DEVICES="0,3,1,2")
        job.torchrun(nodes, 4)
        printed, statuses = job.wait()
    assert (list(printed), statuses) == ([0], dict.fromkeys(range(8), 1)), job.log
    groups = groups_of(printed[0])
    assert [(ranks, group["hosts"], group["ok"], list(group["differs"])) for ranks, group in groups.items()] == [
        ((2,), ["node-a"], False, ["sageattention"]),
        ((5,), ["node-b"], False, ["GPU", "driver"]),
        ((4, 6, 7), ["node-b"], False, ["driver"]),
        ((0, 1, 3), ["node-a"], True, []),
    ]
    assert [first_finding(groups[ranks])[0] for ranks in [(2,), (4, 6, 7)]] == ["arch-missing", "driver-too-old"]
    assert groups[5,]["differs"] == {"GPU": "NVIDIA GeForce RTX 4090 (sm_89)", "driver": "550.54.15"}


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_a_crash_a_hang_wrong_values_an_old_driver_and_absent_ranks_are_all_named(nodes, tmp_path, launcher):
    with Launch(tmp_path, "sage", "--run", "--gpu", "8.6", "--app", "torch") as job:
        job.give(range(8), **kernel(tmp_path / "site", then=FAULTS), KERNELDOCTOR_CLUSTER_TIMEOUT=60)
        job.give(range(4), **driver(tmp_path / "new", *["3090"] * 4), FAULT="wrong", FAULTY_GPU=2)
        job.give(range(4, 8), **driver(tmp_path / "old", *["3090"] * 4, driver="550.54.15", cuda=12040))
        job.give([5], FAULT="crash", FAULTY_GPU=1)
        job.give([6], FAULT="hang", FAULTY_GPU=2, KERNELDOCTOR_CHILD_TIMEOUT=60)
        job.give([3, 7], "exec sleep 999")
        if launcher == "srun":
            job.srun(nodes, 4, without=[3, 7])
        else:
            job.torchrun(nodes, 4)
        printed, statuses = job.wait()
    assert (list(printed), statuses) == ([0], dict.fromkeys([0, 1, 2, 4, 5, 6], 1)), job.log
    groups = groups_of(printed[0])
    assert list(groups) == [(2,), (5,), (6,), (3, 7), (4,), (0, 1)]
    for ranks, hosts, code, says in [
        ((2,), ["node-a"], "wrong-output", "wrong values"),
        ((5,), ["node-b"], "wrong-output", "Segmentation fault"),
        ((6,), ["node-b"], "wrong-output", "did not finish"),
        ((3, 7), ["node-a", "node-b"], "rank-missing", "did not join"),
    ]:
        found, message = first_finding(groups[ranks])
        assert (groups[ranks]["hosts"], found, says in message) == (hosts, code, True), message
    assert (groups[4,]["hosts"], groups[4,]["differs"]) == (["node-b"], {"driver": "550.54.15"})
    assert (groups[0, 1]["ok"], groups[0, 1]["ran"]) == (True, ["sage"])


@pytest.mark.essential
def test_on_torchruns_sigterm_a_survivor_prints_what_is_known(tmp_path):
    with Launch(tmp_path) as job:
        job.give(range(3), KERNELDOCTOR_CLUSTER_TIMEOUT=9999, KERNELDOCTOR_DRIVER_TIMEOUT=999)
        job.give([0], "until test -f began.1 -a -f began.2; do sleep 0.1; done; kill -9 $$")
        job.give([1], **driver(tmp_path / "1", "3090", init='fclose(fopen("began.1", "w")); return 0'))
        job.give([2], **driver(tmp_path / "2", "3090", init='fclose(fopen("began.2", "w")); sleep(999); return 0'))
        job.torchrun(LOOPBACK, 3)
        printed, statuses = job.wait()
    assert (len(printed), statuses) == (1, {1: 1, 2: 1}), job.log
    groups = groups_of(*printed.values())
    assert [group["ok"] for _, group in sorted(groups.items())] == [False, True, False]
    assert "had not joined, or had died" in first_finding(groups[0,])[1]
    assert "stopped before this rank had finished" in first_finding(groups[2,])[1]
    assert "3 ranks share the one GPU" in groups[1,]["findings"][-1]["message"]


def wait_for_rank(port, rank):
    """Until it has joined the check that `Launch.srun` started."""
    from torch.distributed import TCPStore

    TCPStore("127.0.0.1", port, wait_for_workers=False).wait([f"kerneldoctor/4711.0/0/rank/{rank}"])


def test_a_crashed_driver_a_hung_driver_and_a_killed_rank_are_named(tmp_path):
    with Launch(tmp_path) as job:
        stuck = driver(tmp_path / "stuck", "3090", init="sleep(999); return 0")
        job.give(range(3), **stuck, KERNELDOCTOR_DRIVER_TIMEOUT=999, KERNELDOCTOR_CLUSTER_TIMEOUT=20)
        job.give([0], "ulimit -c 0", **driver(tmp_path / "faulty", "3090", init="return *(volatile int *)0"))
        job.give([2], KERNELDOCTOR_CHILD_TIMEOUT=20)
        wait_for_rank(job.srun(LOOPBACK, 3)["MASTER_PORT"], 1)
        os.killpg(job.processes[1].pid, signal.SIGKILL)
        printed, statuses = job.wait()
    assert (list(printed), statuses, job.log) == ([0], {0: 1, 2: 1}, "")
    found = {ranks: first_finding(group) for ranks, group in groups_of(printed[0]).items()}
    for rank, code, says in [
        (0, "no-gpu", "Segmentation fault"),
        (1, "rank-missing", "it joined, and then died"),
        (2, "rank-failed", "did not finish"),
    ]:
        assert (found[rank,][0], says in found[rank,][1]) == (code, True), found


@pytest.mark.parametrize("rank_0", ["dies", "never starts"])
def test_without_the_stores_host_each_survivor_says_so(tmp_path, rank_0):
    with Launch(tmp_path) as job:
        if rank_0 == "dies":
            job.give([0], **driver(tmp_path / "stuck", "3090", init="sleep(999); return 0"))
            job.give([0], KERNELDOCTOR_DRIVER_TIMEOUT=999)
            port = job.srun(LOOPBACK, 3)["MASTER_PORT"]
            wait_for_rank(port, 1)
            wait_for_rank(port, 2)
            os.killpg(job.processes[0].pid, signal.SIGKILL)
        else:
            job.give([1, 2], KERNELDOCTOR_CLUSTER_TIMEOUT=1)
            port = job.srun(LOOPBACK, 3, without=[0])["MASTER_PORT"]
        printed, statuses = job.wait()
    assert (printed, statuses) == ({}, {1: 1, 2: 1}), job.log
    assert [f"rank 0's host, 127.0.0.1:{port}" in line for line in job.log.splitlines()] == [True, True], job.log


@pytest.mark.essential
def test_a_restart_is_checked_afresh_and_the_function_leaves_the_store_to_the_job(tmp_path):
    (tmp_path / "job.py").write_text(
        "import json, os, sys, kerneldoctor\n"
        "first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        "show = lambda report: print(json.dumps([os.environ['RANK'], report.ok, len(report.groups)]), flush=True)\n"
        "name = 'sage' if first and os.environ['RANK'] == '1' else 'native'\n"
        "if not kerneldoctor.check(name, cluster=True, on_report=show).ok: sys.exit(1)\n"
        "try: kerneldoctor.check('misspelt', cluster=True)\n"
        "except kerneldoctor.UsageError: pass\n"
        "else: sys.exit(1)\n"
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()\n"
    )
    options = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    env = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}
    result = run(sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "job.py", env=env)
    said = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('["')]
    assert (result.returncode, said) == (0, [["0", False, 2], ["0", True, 1]]), result.stderr
