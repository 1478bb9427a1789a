"""`kerneldoctor run`, in environments that hold neither kerneldoctor nor what it needs."""

import json
import shutil
import signal
import subprocess
import textwrap
import urllib.request

import pytest

from tests.support import wheels
from tests.support.envs import ON_WINDOWS, ROOT, TEST_SITE, Venv, cli, link, run, shell
from tests.support.wheels import STANDINS

OURS = ("click", "packaging", "pip", "platformdirs", "requests", "urllib3", "certifi", "charset_normalizer", "idna")
TORCH = """
import sys, torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
torch.manual_seed(0)
q = torch.randn(1, 2, 16, 64, dtype=torch.bfloat16)
def served():
    calls = getattr(sys.modules.get("sageattention"), "CALLS", [])
    count, calls[:] = len(calls), []
    return count
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")


@pytest.fixture
def tool(tmp_path):
    """Runs this checkout with no PYTHONPATH, which the program would inherit."""
    venv = Venv(tmp_path / "tool", ROOT, TEST_SITE)
    (venv.path / "pipx_metadata.json").touch()
    return venv.python, "-m", "kerneldoctor", "run"


@pytest.fixture
def bare(tmp_path):
    return Venv(tmp_path / "bare")


def target(folder, monkeypatch, without=(), sage=True):
    """The test environment's packages, without kerneldoctor, on an assumed GPU."""
    venv = Venv(folder)
    for entry in TEST_SITE.iterdir():
        if "kerneldoctor" not in entry.name and entry.suffix != ".pth" and not entry.name.startswith(without):
            link(venv.site / entry.name, entry)
    if sage:
        shutil.unpack_archive(wheels.sage(folder / "wheels"), venv.site, "zip")
    monkeypatch.setenv("KERNELDOCTOR_GPU", "sm_86")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return venv


@pytest.fixture
def plain(tmp_path, monkeypatch):
    return target(tmp_path / "plain", monkeypatch, (*OURS, "diffusers"))


def write(code, name="app.py"):
    with open(name, "w", encoding="utf-8") as file:
        file.write(code if code.startswith(TORCH) else textwrap.dedent(code))


def seen(result):
    """All that the user sees, but for our report."""
    return result.returncode, result.stdout, result.stderr.partition("kerneldoctor: ")[0]


@pytest.mark.smoke
@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_the_program_cannot_tell(tool, bare, tmp_path, monkeypatch, program):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "extra"))
    write("MINE = 2", "json.py")
    write("""
        import atexit, importlib.util, json, os, sys, sitecustomize
        atexit.register(print, "at exit")
        print(sys.argv, sys.orig_argv[1:], sys.path, __name__, __file__, sorted(globals()), sys.stdin.read())
        print(sitecustomize.MINE, json.MINE, sorted(os.environ.items()))
        print([importlib.util.find_spec(name) for name in ("kerneldoctor", "click", "packaging")])
        1 / 0
    """)
    arguments = [*program, "--backend", "x y", "-m", "--", "--help", "*.py", "~", "", 'a"b']
    expected = run(bare.python, *arguments, input="typed")
    result = run(*tool, "--python", bare.path, *arguments, input="typed")
    assert seen(result) == seen(expected) and expected.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert result.stderr.endswith("kerneldoctor: nothing was served, since the program did not import torch\n")


@pytest.mark.smoke
def test_the_exit_status_and_a_failure_of_ours(tool, light):
    """This torch is only files, so our own import fails."""
    write("import sys, torch; print(type(torch.__loader__).__name__, 'sitecustomize' in sys.modules); sys.exit(7)")
    result = run(*tool, "--python", light.python, "app.py")
    assert seen(result) == seen(run(light.python, "app.py")) and result.returncode == 7
    assert "nothing was served, since kerneldoctor failed" in result.stderr


@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no such signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals(tool, bare, number):
    def stopped(*argv):
        with subprocess.Popen([*argv, "app.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            process.stdout.readline()
            process.send_signal(number)
            out, err = process.communicate(timeout=30)
        return process.returncode, out, err.count("File "), "KeyboardInterrupt" in err

    write("import atexit, time; atexit.register(print, 'at exit'); print(flush=True); time.sleep(30)")
    assert stopped(*tool, "--python", bare.python) == stopped(bare.python)


@pytest.mark.windows
@pytest.mark.skipif(not ON_WINDOWS, reason="needs Windows; .ci/windows provides one")
def test_ctrl_c_in_a_console(tool, bare):
    write("""
        import ctypes, os, sys, time
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        try:
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
            time.sleep(20)
        finally:
            time.sleep(0.5)
            print("tidied up")
    """)
    console = {"creationflags": subprocess.CREATE_NO_WINDOW}
    expected, result = (run(*argv, "app.py", **console) for argv in ([bare.python], [*tool, "--python", bare.path]))
    assert seen(result)[:2] == seen(expected)[:2] and "KeyboardInterrupt" in result.stderr


@pytest.mark.windows
@pytest.mark.skipif(not ON_WINDOWS, reason="needs Windows; .ci/windows provides one")
def test_an_embedded_python(tool, tmp_path):
    from tests.windows.portable import Portable

    python = Portable(tmp_path, 160, "ö").python
    write("import sys; print(__name__, sys.argv, sys.path); sys.exit(3)")
    result = run(*tool, "--python", python, "app.py", "-x")
    assert seen(result) == seen(run(python, "-s", "app.py", "-x")) and "kerneldoctor: nothing was" in result.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--plan", "plan.json", "app.py"], "is damaged"),
        (["--plan", "absent.json", "app.py"], "cannot be read"),
        (["--save-plan", "absent/plan.json", "app.py"], "cannot be written"),
        (["--backend", "saje", "app.py"], "unknown backend 'saje'"),
        (["--gpu", "abacus", "app.py"], "abacus"),
        (["--python", "app.py", "app.py"], "is not a Python"),
        (["absent.py"], "there is no script"),
        ([], "name the program"),
    ],
)
def test_bad_input_is_refused_before_the_program_starts(options, said):
    write("print('started')")
    write('{"format": 1, "kern', "plan.json")
    result = cli("run", *options)
    assert (result.returncode, result.stdout) == (2, "") and said in " ".join(result.stderr.split())


def test_use_offers_run_where_kerneldoctor_is_absent(light, house):
    wheels.light_sage(house)
    line = light.cli("install", "sage", "--yes").stdout.splitlines()[-1]
    assert " run --backend=sage --python " in line
    write("import sys; print(sys.prefix, sys.argv)")
    result = shell(line.removeprefix("Use: "), env={"PYTHONPATH": ROOT})
    assert result.stdout == f"{light.path} ['app.py']\n"


@pytest.mark.smoke
def test_the_lent_copy_installs_with_nothing_of_the_programs(tool, light, house):
    wheels.light_sage(house)
    write("""
        import importlib, os, sys
        lent = importlib.import_module("_kerneldoctor.kerneldoctor.ensure")
        http = importlib.import_module("_kerneldoctor.kerneldoctor.core.http")
        print(lent.ensure_backend("sage", strict=True).name, os.path.exists(http.requests.certs.where()))
        print({"kerneldoctor", "packaging", "requests", "filelock", "platformdirs"} & set(sys.modules))
    """)
    result = run(*tool, "--python", light.python, "app.py")
    assert result.stdout == "sage True\nset()\n", result.stderr


@pytest.mark.torch
def test_a_torch_script_with_threads_and_workers_and_an_install(tool, tmp_path, monkeypatch, server):
    plain = target(tmp_path / "plain", monkeypatch, (*OURS, "diffusers"), sage=False)
    wheel = wheels.sage(tmp_path / "house")
    server.routes[f"/{wheel.name}"] = wheel.read_bytes()
    server.routes["/"] = f'<a href="{wheel.name}#sha256={wheels.sha256(wheel)}">{wheel.name}</a>'.encode()
    write(TORCH + textwrap.dedent("""
        import concurrent.futures as futures, multiprocessing, os
        from torch.nn.attention.bias import causal_lower_right
        os.environ["KERNELDOCTOR_GPU"] = "sm_86"  # as late as CUDA_VISIBLE_DEVICES may be
        def work():
            return sdpa(q, q, q).sum().item(), served()
        def attend(x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)
        if __name__ == "__main__":
            answers = [futures.ThreadPoolExecutor().submit(work).result(), work()]
            with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                answers.append(pool.submit(work).result())
            sums, counts = zip(*answers)
            print(sums, torch.jit.script(attend)(q).sum(), torch.fx.symbolic_trace(attend)(q).sum(), torch.rand(1))
            print(sdpa(q[:, :, :4], q, q, causal_lower_right(4, 16)).sum())
            print(sorted({"kerneldoctor", "packaging", "requests", "pip"} & set(sys.modules)))
            print(counts, file=open("counts", "w"))
    """))  # fmt: skip
    expected = run(plain.python, "app.py")
    options = ["--python", plain.python, "--backend", "sage", "--no-index", "--find-links", f"{server.url}/"]
    result = run(*tool, *options, "app.py", env={"KERNELDOCTOR_GPU": "sm_60"})
    assert (result.returncode, result.stdout) == (0, expected.stdout), result.stderr
    assert "Attention calls: 1 by sage" in result.stderr and "Attention calls: 2 by sage" in result.stderr
    with open("counts") as counts:
        assert counts.read() == "(1, 1, 1)\n"


@pytest.mark.torch
def test_a_fallback_names_a_command_that_works(tool, plain):
    write(TORCH + "print(sdpa(q, q, q).shape)")
    result = run(*tool, "--python", plain.python, "--backend", "flash", "app.py", env={"KERNELDOCTOR_INSTALL": 0})
    assert result.returncode == 0 and result.stderr.startswith("kerneldoctor: Using native attention instead of flash")
    command = result.stderr.splitlines()[0].partition("Run: ")[2]
    assert command.startswith(f"{tool[0]} -m kerneldoctor ") and f"--python {plain.python}" in command


@pytest.mark.torch
@pytest.mark.skipif(ON_WINDOWS, reason="sends a signal")
def test_a_threaded_server(tool, plain):
    write(TORCH + textwrap.dedent("""
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{torch.equal(sdpa(q, q, q), exact)} {served()}".encode())
        exact = torch._C._nn.scaled_dot_product_attention(q, q, q)
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        print(server.server_port, flush=True)
        server.serve_forever()
    """))  # fmt: skip
    argv = [*tool, "--python", plain.python, "--backend", "sage", "app.py"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, direct = f"http://127.0.0.1:{int(process.stdout.readline())}", urllib.request.ProxyHandler({})
            answers = [urllib.request.build_opener(direct).open(url, timeout=60).read() for _ in range(2)]
        finally:
            process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=60)[1]
    assert (answers, process.returncode) == ([b"True 1"] * 2, -signal.SIGINT)
    assert "KeyboardInterrupt\nkerneldoctor: sage\nAttention calls: 2 by sage" in err and str(ROOT) not in err


PIPELINES = """
import diffusers, json, traceback
from diffusers.models.attention_dispatch import attention_backend
from diffusers.modular_pipelines import ModularPipelineBlocks, ComponentSpec
import models

class Pipe(diffusers.DiffusionPipeline):
    def __init__(self, transformer, vae):
        super().__init__()
        self.register_modules(transformer=transformer, vae=vae)
    def __call__(self, inputs):
        sdpa(q, q, q), self.vae and models.forward(self.vae, inputs)
        return models.forward(self.transformer, inputs)

class Sub(Pipe):
    def __call__(self, inputs):
        return super().__call__(inputs)

class Blocks(ModularPipelineBlocks):
    expected_components = [ComponentSpec("transformer", diffusers.FluxTransformer2DModel)]
    def __call__(self, components, state):
        models.forward(components.transformer, inputs)
        return components, state

counts = {}
def count(name, pipe, *given):
    out = pipe(*given)
    counts[name] = served()
    return out
flux, inputs = models.tiny_flux()
"""


@pytest.mark.torch
def test_pipelines_get_it_unless_the_program_chooses(tool, tmp_path, monkeypatch):
    venv = target(tmp_path / "full", monkeypatch)
    shutil.copy(STANDINS.parent / "models.py", ".")
    write(TORCH + PIPELINES + textwrap.dedent("""
        pipe = Pipe(flux, models.tiny_flux()[0])
        print(count("denoiser only", pipe, inputs).sum())
        parts = {"transformer": models.tiny_flux()[0], "vae": pipe.vae}
        count("from_pipe", Sub.from_pipe(pipe, **parts, dtype=torch.bfloat16), inputs)
        unet, unet_inputs = models.tiny_unet()
        count("unet", Pipe(unet, None), unet_inputs)
        modular = Blocks().init_pipeline()
        modular.update_components(transformer=models.tiny_flux()[0])
        count("modular", modular)
        with attention_backend("native"):
            count("in a block", pipe, inputs)
        count("after it", pipe, inputs)
        flux.set_attention_backend("native")
        count("set", pipe, inputs)
        flux.reset_attention_backend()
        count("reset", pipe, inputs)
        pipe.transformer = models.tiny_flux()[0]
        count("replaced", pipe, inputs)
        json.dump(counts, open("counts", "w"))
        pipe()
    """))  # fmt: skip
    expected = run(venv.python, "app.py")
    result = run(*tool, "--python", venv.python, "--backend", "sage", "app.py")
    assert seen(result) == seen(expected) and "TypeError" in expected.stderr
    with open("counts") as file:
        counts = json.load(file)
    assert counts.pop("unet") > 0 and (counts.pop("in a block"), counts.pop("set")) == (0, 0)
    assert counts == dict.fromkeys(["denoiser only", "from_pipe", "modular", "after it", "reset", "replaced"], 2)
    assert result.stderr.count("Attention calls:") == 1


@pytest.mark.torch
@pytest.mark.parametrize(
    "choice",
    [
        "import os; os.environ['DIFFUSERS_ATTN_BACKEND'] = 'native'\n{}",
        "{}import kerneldoctor; kerneldoctor.ensure_backend('native').apply(flux)",
    ],
    ids=["variable", "kerneldoctor"],
)
def test_other_choices_of_the_program(tool, tmp_path, monkeypatch, choice):
    venv = target(tmp_path / "full", monkeypatch)
    (venv.site / "own.pth").write_text(str(ROOT))
    shutil.copy(STANDINS.parent / "models.py", ".")
    calls = "\ncount(0, models.forward, flux, inputs), count(1, Pipe(flux, None), inputs), print(counts)"
    write(TORCH + choice.format(PIPELINES) + calls)
    result = run(*tool, "--python", venv.python, "--backend", "sage", "app.py")
    assert result.stdout == "{0: 0, 1: 0}\n" and "the program chose its own" in result.stderr, result.stderr


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.essential
def test_a_first_call_in_compiled_code(tool, plain):
    write(
        TORCH + "print(torch.compile(lambda x: sdpa(x, x, x) + 1, backend='eager', fullgraph=True)(q).shape, served())"
    )
    result = run(*tool, "--python", plain.python, "--backend", "sage", "app.py")
    assert result.stdout == "torch.Size([1, 2, 16, 64]) 1\n", result.stderr


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.essential
def test_six_cold_starts_with_one_plan_give_one_image(tool, plain, tmp_path):
    """Native attention takes 20 ms. The kernel takes 2 or 60, and its output differs a little."""
    paced = """
import os, time
def sageattn(*given, kernel=sageattn, **options):
    time.sleep(float(os.environ["KERNEL_MS"]) / 1000)
    return kernel(*given, **options) * 1.01
"""
    shutil.unpack_archive(wheels.sage(tmp_path / "paced", then=paced), plain.site, "zip")
    write("""
        import hashlib, time, torch
        class Slow(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, given=(), options=None):
                if function is torch._C._nn.scaled_dot_product_attention and not in_kernel():
                    time.sleep(0.02)
                return function(*given, **options or {})
        def in_kernel():
            import traceback
            return any("sageattention" in frame.filename for frame in traceback.extract_stack())
        torch.manual_seed(0)
        image = torch.randn(1, 2, 16, 64, dtype=torch.bfloat16)
        with Slow():
            for step in range(3):
                image = image + torch.nn.functional.scaled_dot_product_attention(image, image, image)
        print(hashlib.sha256(repr(image.tolist()).encode()).hexdigest())
    """)

    def image(ms, *options):
        for stored in tmp_path.glob("kd-*/speeds.json"):
            stored.unlink()
        env = {"KERNEL_MS": ms, "KERNELDOCTOR_INSTALL": 0}
        result = run(*tool, "--python", plain.python, *options, "app.py", env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    planned = image(2, "--save-plan", "plan.json")
    assert image(60) != planned
    assert {image(ms, "--plan", "plan.json") for ms in [60, 2, 20] * 2} == {planned}


@pytest.mark.torch
@pytest.mark.skipif(ON_WINDOWS, reason="there is no such signal")
def test_a_plan_is_saved_before_sigterm_and_keeps_the_kinds_that_it_followed(tool, plain):
    write('{"format": 1, "kernels": {"another kind": ["sage"]}}', "plan.json")
    write("""
        import os, signal, torch
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 16, 64).bfloat16())
        os.kill(os.getpid(), signal.SIGTERM)
    """)
    result = run(*tool, "--python", plain.python, "--plan", "plan.json", "--save-plan", "plan.json", "app.py")
    with open("plan.json") as file:
        kernels = json.load(file)["kernels"]
    assert (result.returncode, kernels) == (-15, {"1 x 16 x 16, 2 heads of 64, bfloat16": [], "another kind": ["sage"]})
