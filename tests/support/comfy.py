"""Folders laid out as ComfyUI's kinds of install, around real venvs."""

from tests.support.envs import Venv

FLAGS = ("--use-pytorch-cross-attention", "--use-sage-attention", "--use-flash-attention")
KITCHEN = "--use-ck-attention"
START = r".\python_embeded\python.exe -s ComfyUI\main.py --windows-standalone-build"


def source(folder, *flags, requirements="torch\n"):
    """What kerneldoctor reads of ComfyUI's code."""
    (folder / "comfy").mkdir(parents=True)
    lines = [f'group.add_argument("{flag}", action="store_true")\n' for flag in (*FLAGS, *flags)]
    (folder / "comfy/cli_args.py").write_text("".join(lines))
    (folder / "main.py").touch()
    (folder / "requirements.txt").write_text(requirements)
    return folder


def portable(folder, *layers, flags=(), **options):
    source(folder / "ComfyUI", *flags, **options)
    (folder / "run_nvidia_gpu.bat").write_bytes(f"{START}\r\npause\r\n".encode())
    return Venv(folder / "python_embeded", *layers)


def managed(folder, *layers):
    """An install of today's Desktop app. Without layers it has no Python, as after a migration."""
    (source(folder / "ComfyUI") / "custom_nodes").mkdir()
    (folder / "standalone-env").mkdir()
    return Venv(folder / "ComfyUI/.venv", *layers) if layers else None


def desktop(folder, *layers):
    for name in ("custom_nodes", "models", "user"):
        (folder / name).mkdir(parents=True)
    return Venv(folder / ".venv", *layers)
