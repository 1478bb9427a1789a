"""Many machines in one report: saved reports, the launchers' variables, and what ranks tell each other."""

import json
import os
import textwrap
import zlib
from pathlib import Path

import click
import pytest

import kerneldoctor
from kerneldoctor import cluster
from kerneldoctor.api import replaying
from kerneldoctor.cli.check import show_groups
from kerneldoctor.core.environment import Extension, Gpu, Package
from kerneldoctor.core.finding import error
from kerneldoctor.probe import job
from kerneldoctor.rules import groups
from kerneldoctor.rules.diagnosis import diagnose
from tests.support.envs import cli
from tests.support.facts import environment
from tests.support.windows import posix_only

SAGE = Package("sageattention", "2.2.0", build="aaaaaaaa")
SRUN = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"}


def machine(gpu="A100", package=SAGE, driver="580.95.05", cuda="13.0", **fields):
    env = environment(gpu, package, **fields)
    return env._replace(hardware=env.hardware._replace(driver=driver, driver_cuda=cuda))


def save(path, env):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(kerneldoctor.document(diagnose(env))), encoding="utf-8")
    return str(path)


@pytest.fixture
def fleet(tmp_path):
    machines = {
        "a": machine(),
        "b": machine(),
        "c": machine(package=SAGE._replace(build="bbbbbbbb")),
        "d/tmp/check": machine(driver="470.82.01", cuda="11.4"),
    }
    return [save(tmp_path / "fleet" / f"{name}.json", env) for name, env in machines.items()]


def test_a_report_is_read_whichever_key_comes_first(tmp_path):
    path = tmp_path / "report.json"
    expected = replaying.read_saved(save(path, machine()))
    document = json.loads(path.read_text(encoding="utf-8"))
    for key in document:
        path.write_text(json.dumps({key: None} | document, indent=4), encoding="utf-8")
        assert replaying.read_saved(str(path)) == expected, key


@pytest.mark.parametrize("prefix", ["0: ", " 12: ", "[default0]:", "render-1  | ", "[pod/render-7c/app] ", "10:02:03 "])
def test_a_report_whose_lines_have_a_prefix(tmp_path, prefix):
    path = tmp_path / "report.json"
    expected = replaying.read_saved(save(path, machine()))
    text = json.dumps(json.loads(path.read_text(encoding="utf-8")), indent=2)
    path.write_text(textwrap.indent(text, prefix), encoding="utf-8")
    assert replaying.read_saved(str(path)) == expected
    assert kerneldoctor.explain(textwrap.indent(text, prefix)) == kerneldoctor.explain(text)


def test_a_file_must_hold_one_whole_report(tmp_path):
    path = tmp_path / "report.json"
    save(path, machine())
    text = path.read_text(encoding="utf-8")
    for content, says in [("\n", "is empty"), (text[:300], "only its start"), (text * 2, "more than one report")]:
        path.write_text(content, encoding="utf-8")
        with pytest.raises(kerneldoctor.UsageError, match=says):
            kerneldoctor.check(replay=path)


def test_a_machine_that_lost_its_gpu_fails_among_others(fleet, tmp_path):
    report = kerneldoctor.check(replay=[fleet[0], save(tmp_path / "blind.json", machine(None))])
    assert (report.ok, [finding.code for finding in report.findings]) == (False, ["no-gpu"])


def test_an_assumed_gpu_is_called_so_and_hides_no_driver(fleet):
    report = kerneldoctor.check("sage", replay=[*fleet[:2], fleet[3]], gpu="H100")
    assert (report.groups[0].differs, report.groups[0].facts["GPU"]) == (
        {"driver": "470.82.01"},
        "H100 (sm_90), assumed",
    )


def seen(*archs, python="python"):
    env = machine(package=SAGE._replace(extensions=(Extension("sageattention/_fused.so", gpu_code=("sm_80",)),)))
    hardware = env.hardware._replace(gpus=tuple(Gpu("card", arch) for arch in archs))
    return env._replace(hardware=hardware, python=env.python._replace(executable=python))


def test_a_command_names_the_gpus_of_all_that_may_share_the_environment(tmp_path):
    machines = [seen("sm_90"), seen("sm_86"), seen("sm_86"), seen("sm_70"), seen("sm_120", python="/other/python")]
    files = [save(tmp_path / f"{number}.json", env) for number, env in enumerate(machines)]
    groups = {group.ranks: group for group in kerneldoctor.check("sage", replay=files).groups}
    assert groups[0,].next == ("kerneldoctor", "fix", "--gpu", "sm_70,sm_86,sm_90")
    # To name a backend fails for a GPU that cannot run it.
    assert groups[0,].findings[0].command == ("kerneldoctor", "install", "sage", "--gpu", "sm_86,sm_90")
    assert groups[4,].next == ("kerneldoctor", "fix")


def test_a_kernel_that_is_broken_on_a_machines_second_gpu_is_a_warning(tmp_path):
    files = [save(tmp_path / "a.json", seen("sm_86", "sm_90")), save(tmp_path / "b.json", seen("sm_86"))]
    (finding,) = kerneldoctor.check("sage", replay=files).findings
    assert (finding.code, finding.severity, finding.command[-2:]) == (
        "arch-missing",
        "warning",
        ("--gpu", "sm_86,sm_90"),
    )


@pytest.mark.smoke
def test_a_folder_and_its_files_give_one_report_with_the_odd_ones_first(fleet, tmp_path):
    result = cli("check", "sage", "--replay", tmp_path / "fleet", "--json")
    assert result.returncode == 1
    assert [(group["hosts"], group["ok"], group["differs"]) for group in result.doc["groups"]] == [
        ([fleet[3]], False, {"driver": "470.82.01"}),
        ([fleet[2]], True, {"sageattention": "2.2.0 (build bbbbbbbb)"}),
        (fleet[:2], True, {}),
    ]
    assert result.codes[0] == "driver-too-old"
    assert cli("check", "--replay", fleet[0], "--replay", *fleet[1:], "sage", "--json").doc == result.doc
    text = cli("check", "--replay", *fleet).stdout
    assert text[2:].startswith(f"FAILED  {fleet[3]}\n  driver: 470.82.01, against 580.95.05\n")
    assert "3 of 4 reports ok, in 3 groups (read from files; no kernel was run)." in text


def test_one_file_is_judged_as_ever_and_machines_that_only_differ_pass(fleet):
    assert kerneldoctor.check(replay=[fleet[0]]) == kerneldoctor.check(replay=fleet[0])
    assert kerneldoctor.check(replay=fleet[0]).environment.hardware.driver == "580.95.05"
    report = kerneldoctor.check(replay=[*fleet[:3], fleet[0]])
    assert (report.ok, [group.ranks for group in report.groups]) == (True, [(2,), (0, 1)])
    assert not kerneldoctor.check("sage", replay=fleet[:3], gpu="T4").ok


def test_a_file_that_is_no_report_is_named_and_hides_no_other(fleet, tmp_path):
    (tmp_path / "cut.json").touch()
    report = kerneldoctor.check(replay=[fleet[0], tmp_path / "cut.json"])
    assert (report.ok, report.findings[0].code) == (False, "bad-input")
    assert [(group.hosts, group.ok) for group in report.groups] == [
        ((str(tmp_path / "cut.json"),), False),
        ((fleet[0],), True),
    ]


@pytest.mark.parametrize("name", ["node3.txt", "node3", "node3.json.1", "node3/root/.cache/check.json"])
@pytest.mark.parametrize("content", [None, b"", b"sh: kerneldoctor: not found\n", b"\x1f\x8b\x08"])
def test_no_file_of_a_folder_is_skipped_for_its_name(tmp_path, name, content):
    good = save(tmp_path / "fleet/node1.json", machine())
    for clutter in ("README.md", ".DS_Store", "._node1.json", "Thumbs.db"):
        (tmp_path / "fleet" / clutter).write_bytes(b"no report")
    bad = save(tmp_path / "fleet" / name, machine(driver="470.82.01", cuda="11.4"))
    if content is not None:
        (tmp_path / "fleet" / name).write_bytes(content)
    report = kerneldoctor.check(replay=tmp_path / "fleet")
    assert (report.ok, report.findings[0].code) == (False, "driver-too-old" if content is None else "bad-input")
    assert [(tuple(map(Path, group.hosts)), group.ok) for group in report.groups] == [
        ((Path(bad),), False),
        ((Path(good),), True),
    ]


@posix_only("needs symlinks and pipes")
def test_links_are_followed_once_and_a_dead_one_fails(tmp_path):
    folder = tmp_path / "fleet"
    save(folder / "..data/a.json", machine())
    save(tmp_path / "rack/b.json", machine(driver="470.82.01", cuda="11.4"))
    links = {"a.json": "..data/a.json", "rack": "../rack", "self": ".", "up": "..", "gone.json": "absent"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    report = kerneldoctor.check(replay=folder)
    judged = {os.path.relpath(host, folder): group.ok for group in report.groups for host in group.hosts}
    assert judged == {"a.json": True, "rack/b.json": False, "gone.json": False}
    os.mkfifo(folder / "pipe.json")
    with pytest.raises(kerneldoctor.UsageError, match="no regular file"):
        kerneldoctor.check(replay=folder)


def test_a_report_may_be_as_large_as_any_input(tmp_path):
    path = tmp_path / "report.json"
    expected = kerneldoctor.check(replay=save(path, machine()))
    document = json.loads(path.read_text(encoding="utf-8"))
    path.write_text(json.dumps(document | {"why": "long " * 2**19}, indent=2), encoding="utf-8")
    assert kerneldoctor.check(replay=path) == expected


def test_what_cannot_be_compared_is_refused(fleet, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    for backends, options, says in [
        ([], {"replay": tmp_path / "empty"}, "holds no report"),
        ([], {"replay": [fleet[0], tmp_path / "absent.json"]}, "there is no file"),
        ([], {"replay": []}, "names no saved report"),
        ([], {"replay": fleet, "cluster": True}, "cannot be combined"),
        ([], {"replay": fleet, "gpu": "no such card"}, "no such card"),
        (["misspelt"], {"replay": fleet}, "misspelt"),
    ]:
        with pytest.raises(kerneldoctor.UsageError, match=says):
            kerneldoctor.check(*backends, **options)
    monkeypatch.setattr(replaying, "MOST_FILES", 3)
    with pytest.raises(kerneldoctor.UsageError, match="more than 3"):
        kerneldoctor.check(replay=tmp_path / "fleet")
    assert cli("check", "--replay", *fleet, "--markdown").returncode == 2


def test_no_fix_or_line_of_a_saved_report_is_repeated(fleet, tmp_path, capsys):
    env = machine(driver="580\nNext: forged\x1b[2J")
    failure = error("wrong-output", "it failed", "echo forged-fix")
    odd = save(tmp_path / "odd.json", env._replace(failed_trials={env.result_key("sage", SAGE): failure}))
    report = kerneldoctor.check("sage", replay=[odd, *fleet[:2]])
    with click.Context(click.Command("check")) as context:
        context.meta["verbose"] = True
        show_groups(report, of_ranks=False)
    text = capsys.readouterr().out
    assert "[wrong-output] it failed" in text and "580 Next: forged, against" in text
    assert "forged-fix" not in text + json.dumps(kerneldoctor.document(report)) and "\x1b" not in text


def test_cluster_outside_a_job_is_bad_usage():
    result = cli("check", "--cluster", "--json", env={"RANK": None, "SLURM_PROCID": None})
    assert (result.returncode, result.codes, "torchrun" in result.doc["findings"][0]["fix"]) == (2, ["bad-input"], True)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu7", "gpu7"),
        ("gpu[08-10,15],login", "gpu08 gpu09 gpu10 gpu15 login"),
        ("a,b-[9-10]-ib", "a b-9-ib b-10-ib"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
    ],
)
def test_slurms_node_lists(text, names):
    assert job.expand(text) == names.split()


def test_under_srun_the_ranks_work_out_where_they_meet():
    variables = {**SRUN, "SLURM_JOB_NODELIST": "gpu[01-09]", "SLURM_STEP_NODELIST": "gpu[03-04]"}
    found = job.find_job(variables)
    assert (found.rank, found.size, found.local_rank, found.address) == (5, 8, 1, "gpu03")
    assert job.find_job({**variables, "SLURM_PROCID": "0"}).port == found.port
    assert job.find_job({**variables, "SLURM_STEP_ID": "1"}).port != found.port
    assert job.find_job({**variables, "SLURM_STEP_NUM_TASKS": "6"}).size == 6
    inner = job.find_job({**variables, **TORCHRUN, "LOCAL_RANK": "0"})
    assert (inner.rank, inner.size, inner.local_rank, inner.address, inner.port) == (2, 4, 0, "127.0.0.1", 9)


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, "neither torchrun nor srun"),
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, "neither torchrun nor srun"),
        (SRUN, "MASTER_ADDR"),
        ({**SRUN, "SLURM_NODELIST": "gpu[1-"}, "node list"),
        ({**SRUN, "SLURM_NODELIST": "gpu[1-999999999]"}, "node list"),
        ({**TORCHRUN, "RANK": "4"}, "RANK must be a number from 0 to 3"),
        ({**TORCHRUN, "WORLD_SIZE": "many"}, "WORLD_SIZE must be"),
        ({**TORCHRUN, "MASTER_PORT": ""}, "MASTER_PORT"),
    ],
)
def test_variables_that_make_no_job_are_refused(variables, says):
    with pytest.raises(kerneldoctor.UsageError, match=says):
        job.find_job(variables)


@pytest.mark.parametrize(
    ("arch", "count", "before", "after", "severity"),
    [
        ("sm_90", 4, {}, {"CUDA_VISIBLE_DEVICES": "2"}, None),
        ("sm_90", 3, {"CUDA_VISIBLE_DEVICES": "4, 5, 7"}, {"CUDA_VISIBLE_DEVICES": "7"}, None),
        ("sm_90", 1, {"CUDA_VISIBLE_DEVICES": "GPU-5"}, {"CUDA_VISIBLE_DEVICES": "GPU-5"}, None),
        ("sm_90", 1, {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b,MIG-c"}, {"CUDA_VISIBLE_DEVICES": "MIG-c"}, None),
        ("gfx942", 3, {"HIP_VISIBLE_DEVICES": "1,2,3"}, {"HIP_VISIBLE_DEVICES": "3"}, None),
        ("sm_90", 1, {}, {}, "warning"),
        ("sm_90", 2, {}, {"CUDA_VISIBLE_DEVICES": ""}, "error"),
    ],
)
def test_local_rank_2_takes_its_own_gpu(arch, count, before, after, severity):
    variables = dict(before)
    remark = job.take_gpu(variables, [Gpu("card", arch)] * count, 2, 3)
    assert (variables, remark and remark.severity) == (after, severity)


def test_what_another_rank_says_stays_text():
    finding = {"code": "new-code", "severity": "error", "message": "a\nok  b", "fix": "x; y", "command": ["x", "; y"]}
    said = {"host": "n1\x1b[2J\nNext: x", "summary": {"ok": False, "findings": [finding]}, "final": True}
    record = cluster._read_record(zlib.compress(json.dumps(said).encode()))
    (found,) = record.summary.findings
    assert (record.host, found.code, found.message) == ("n1 Next: x", "unknown", "a ok  b")
    assert found.command == ("x", "; y") and found.fix in ("x '; y'", 'x "; y"')
    for damaged in (b"", b"junk", zlib.compress(b"[]"), zlib.compress(b"[" * 100_000)):
        assert cluster._read_record(damaged).summary.findings[0].code == "rank-failed"


@pytest.mark.torch
def test_the_report_names_each_rank_that_gave_no_verdict_and_its_host(capsys):
    from torch.distributed import HashStore

    store = HashStore()
    healthy, blind = (groups.summary(diagnose(env)) for env in (machine(), machine(None)))
    records = {
        0: (cluster.RankRecord("n0", 0, (0, 1, 2), healthy, True)),
        1: (cluster.RankRecord("n0", 0, (0, 1, 2), healthy, True)),
        2: (cluster.RankRecord("n0", 0, (0, 1, 2), blind, True)),
        3: (cluster.RankRecord("n1", 1, (3, 4), healthy, False)),
    }
    first = job.Job(0, 7, 0, "n0", "n0", 9, nodes=("n0", "n1", "n2"))
    for rank, record in records.items():
        keys = cluster.join(store, first._replace(rank=rank), record)

    def why(has_joined):
        return error("rank-missing", f"joined: {has_joined}")

    assert cluster.publish(keys, first, why) and not cluster.publish(keys, first._replace(rank=1), why)
    show_groups(cluster.unpack_report(keys.get("report")), of_ranks=True)
    lines = [line.strip()[2:] for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith(("FAILED", "ok", "["))] == [
        "FAILED  rank 2 on n0",
        "[no-gpu] this rank sees no GPU, and other ranks do",
        "FAILED  rank 3 on n1",
        "[rank-missing] joined: True",
        "FAILED  ranks 4-6 on n1, n2",
        "[rank-missing] joined: False",
        "ok      ranks 0-1 on n0",
    ]

    def finds_the_report(rank, attempt):
        return cluster.join(store, first._replace(rank=rank, attempt=attempt), records[3]).check(["report"])

    late, again, restarted = finds_the_report(4, "0"), finds_the_report(0, "0"), finds_the_report(5, "1")
    assert (late, again, restarted) == (True, False, False)


@pytest.mark.parametrize("sizes", [(4,), (2, 2), (3, 3, 3), (1, 4), (4, 1, 2), (2, 3, 2)])
@pytest.mark.parametrize("virtual", [False, True])
def test_a_rank_claims_only_its_own_nodes_ranks(sizes, virtual):
    for node, count in enumerate(sizes):
        ranks = tuple(range(sum(sizes[:node]), sum(sizes[: node + 1])))
        for local, rank in enumerate(ranks):
            place = {"RANK": rank, "WORLD_SIZE": sum(sizes), "LOCAL_RANK": 0 if virtual else local}
            place.update(LOCAL_WORLD_SIZE=count, GROUP_RANK=node, GROUP_WORLD_SIZE=len(sizes))
            found = job.find_job({**TORCHRUN, **{name: str(value) for name, value in place.items()}})
            can_tell = place["LOCAL_RANK"] or node in (0, len(sizes) - 1) or len(set(sizes)) == 1
            assert (found.local_size, found.node_ranks) == (count, ranks if can_tell else ())
