"""kerneldoctor's own speed against what it stands beside. Run it in the test environment, on Linux, as root."""

import compileall
import functools
import shutil
import sys
import tempfile
from pathlib import Path

from measuring import Goals, inside, medians, whole

from tests.support import drivers, wheels
from tests.support.envs import ROOT, TEST_SITE, Venv, layer, link, registry_wheel
from tests.support.facts import paper_package

DISPATCHER = "import diffusers.models.attention_dispatch"
# With that of children, such as the one that asks the driver.
CPU_SECONDS = "time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])"


def doctors(folder, env, goals):
    peer = layer("env-doctor==0.3.5", deps=True)
    venv = Venv.over_tests(folder / "doctors")
    venv.add(wheels.sage(folder, files={"sageattention/_fused.so": wheels.extension()}))

    def ours():
        shutil.rmtree(env["KERNELDOCTOR_CACHE"], ignore_errors=True)
        return whole("unshare", "-n", venv.python, "-m", "kerneldoctor", "check", env=env)

    def theirs():
        peer_env = {**env, "PYTHONPATH": peer, "HOME": folder}
        return whole("unshare", "-n", venv.python, peer / "bin/env-doctor", "check", env=peer_env, check=False)

    got = medians(7, ours=ours, theirs=theirs)
    goals.ratio("check / env-doctor check, time", got["ours"][0], got["theirs"][0], 0.1)
    goals.ratio("check / env-doctor check, memory", got["ours"][1], got["theirs"][1], 0.1, "MiB")

    for name in ("sage", "best"):
        # `rivals` is all that `.apply()` asks of the environment.
        ensure = f"import kerneldoctor; found = kerneldoctor.ensure_backend({name!r}); found.rivals; assert found.ok"
        for clock, timer in (("wall", "time.perf_counter()"), ("CPU", CPU_SECONDS)):
            got = medians(
                5,
                ours=functools.partial(inside, venv.python, ensure, timer=timer, env=env),
                torch=functools.partial(inside, venv.python, "import torch", timer=timer, env=env),
            )
            goals.ratio(f"ensure_backend({name!r}) / import torch, {clock}", got["ours"][0], got["torch"][0], 0.1)


def running(folder, env, goals):
    """From another environment, up to the end of a first attention call."""
    venv, script = Venv(folder / "running"), folder / "app.py"
    for entry in TEST_SITE.iterdir():
        if "kerneldoctor" not in entry.name and entry.suffix != ".pth":
            link(venv.site / entry.name, entry)
    venv.add(wheels.sage(folder, files={"sageattention/_fused.so": wheels.extension()}))
    call = "torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 64, dtype=torch.bfloat16))"
    script.write_text(f"import torch; {call}")
    env = {**env, "PYTHONPATH": None, "KERNELDOCTOR_INSTALL": 0}
    tool = Venv(folder / "tool", ROOT, TEST_SITE).python
    got = medians(
        21,  # a small difference of large times
        ours=lambda: whole(tool, "-m", "kerneldoctor", "run", "--python", venv.python, script, env=env),
        plain=lambda: whole(venv.python, script, env=env),
        torch=lambda: inside(venv.python, "import torch", env=env),
    )
    goals.ratio("what run adds / import torch", got["ours"][0] - got["plain"][0], got["torch"][0], 0.2)


def installing(folder, env, goals, backend, wheel, base):
    def fresh():
        return Venv(tempfile.mkdtemp(dir=folder), base)

    def ours():
        venv, options = fresh(), ("--yes", "--no-index", "--find-links", wheel.parent, "--gpu", "8.6")
        taken = whole(venv.python, "-m", "kerneldoctor", "install", backend, *options, env=env)
        shutil.rmtree(venv.path)
        return taken

    def plain():
        venv = fresh()
        pip, _ = whole(venv.python, "-m", "pip", "install", "--no-index", "--no-deps", wheel, env=env)
        diffusers, _ = whole(venv.python, "-c", DISPATCHER, env=env)
        shutil.rmtree(venv.path)
        return pip + diffusers, 0

    got = medians(5, ours=ours, plain=plain)
    label = f"install {backend} ({wheel.stat().st_size / 1e6:.2f} MB) / pip and one import"
    goals.ratio(label, got["ours"][0], got["plain"][0], 1.25)


def crowds(folder, env, goals):
    def check_with(count):
        venv = Venv.over_tests(folder / f"crowd{count}")
        present = sum(1 for _ in Path(sys.prefix).glob("lib/*/site-packages/*.dist-info"))
        for number in range(count - present):
            paper_package(venv.site, f"package-{number}", "1.0", "numpy")
            (venv.site / f"package_{number}").mkdir()
        return lambda: whole(venv.python, "-m", "kerneldoctor", "check", env=env)

    got = medians(9, many=check_with(2000), few=check_with(200))
    goals.ratio("check with 2,000 / 200 distributions", got["many"][0], got["few"][0], 2)


def main():
    goals = Goals()
    compileall.compile_dir(ROOT / "kerneldoctor", quiet=1)  # as an installed copy is
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        state = {"KERNELDOCTOR_HOME": folder / "home", "KERNELDOCTOR_CACHE": folder / "cache", "PYTHONPATH": ROOT}
        env = {**drivers.nvidia(folder, "3090"), **state}
        doctors(folder, env, goals)
        running(folder, env, goals)
        crowds(folder, env, goals)
        site = next(Path(sys.prefix).glob("lib/*/site-packages"))
        installing(folder, env, goals, "sage", wheels.sage(folder / "house"), site)
        old_torch = f"{layer('torch==2.9.1', 'diffusers', deps=True)}\n{site}"
        installing(folder, env, goals, "xformers", registry_wheel("xformers==0.0.33.post2"), old_torch)
    return bool(goals.missed)


if __name__ == "__main__":
    sys.exit(main())
