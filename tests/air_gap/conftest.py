import json

import pytest

from kerneldoctor import download
from kerneldoctor.core.serial import to_json
from tests.support import wheels
from tests.support.facts import environment


@pytest.fixture
def shelf(tmp_path):
    """The only source of wheels, with a `kernels` that is only a name."""
    folder = tmp_path / "shelf"
    wheels.wheel(folder, "kernels", "0.19.3", {"kernels/__init__.py": ""})
    return folder


@pytest.fixture
def save(tmp_path, shelf, monkeypatch):
    """Downloads for a machine that is only data, into `out`."""

    def saving(*backends, env=None, encoding="utf-8", **options):
        path = tmp_path / "saved.json"
        report = {"schema": 1, "environment": to_json(env or environment("9.0", installed={}))}
        path.write_text(json.dumps(report, indent=1), encoding=encoding, newline="\r\n")
        with monkeypatch.context() as patch:
            if "sources" not in options:
                options.setdefault("find_links", shelf)
                patch.setenv("PIP_NO_INDEX", "1")
            return download(*backends, dest=tmp_path / "out", replay=path, **options)

    return saving
