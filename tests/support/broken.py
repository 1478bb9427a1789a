"""Ways to break an environment for real: each installs wheels with pip, and may put others in the wheelhouse."""

import shutil
from pathlib import Path
from typing import NamedTuple

from tests.support import killing, kitchen, wheels
from tests.support.envs import Venv
from tests.support.facts import paper_package

XFORMERS = {"xformers/__init__.py": "", "xformers/ops.py": "memory_efficient_attention = print"}
FLASH = {
    "flash_attn/__init__.py": "flash_attn_func = flash_attn_varlen_func = print",
    "flash_attn/flash_attn_interface.py": "_wrapped_flash_attn_forward = _wrapped_flash_attn_backward = print",
}


class Place(NamedTuple):
    venv: Venv
    house: Path  # the only source
    old: Path  # for wheels that are installed, and no longer on offer
    down: str = ""  # the address of a source that does not answer

    def sage(self, version="2.1.1", **extension):
        """Installs a Sage whose binary is for another torch, unless `extension` says what else is wrong with it."""
        self.venv.add(wheels.light_sage(self.old, version, files=binary("sageattention/_fused", **extension)))

    def xformers(self):
        paper_package(self.venv.site, "diffusers", "0.43.0")
        self.venv.add(wheels.wheel(self.old, "xformers", "0.0.32", XFORMERS | binary("xformers/_C_flashattention")))

    def flash(self):
        self.venv.add(wheels.wheel(self.old, "flash-attn", "2.7.4", FLASH | binary("flash_attn_2_cuda")))

    def good_sage(self, **options):
        self.venv.add(wheels.light_sage(self.old, **options))


def binary(stem, **extension):
    return {
        stem + wheels.MODULE: wheels.extension(**{"links": (), **(extension or {"symbols": (wheels.GONE_SYMBOL,)})})
    }


def stale_sage_with_a_wheel(place):
    place.sage()
    wheels.light_sage(place.house)


def stale_sage_with_no_wheel(place):
    place.sage()


def stale_sage_with_only_kitchen(place):
    place.sage()
    kitchen.light(place.house)


def stale_sage_whose_replacement_is_stale_too(place):
    place.sage()
    wheels.light_sage(place.house, files=binary("sageattention/_fused"))


def stale_sage_whose_replacement_crashes(place):
    place.sage()
    wheels.light_sage(place.house, then=wheels.CRASH)


def stale_sage_whose_replacement_is_cut_short(place):
    place.sage()
    path = wheels.light_sage(place.house)
    path.write_bytes(path.read_bytes()[:200])


def sage_for_another_gpu(place):
    place.sage(code=("sm_90a",))
    wheels.light_sage(place.house)


def sage_for_another_cuda(place):
    place.sage(links=("libcudart.so.10.2",))
    wheels.light_sage(place.house)


def sage_1_under_diffusers(place):
    place.good_sage(version="1.0.6")
    wheels.light_sage(place.house)


def sage_1_under_diffusers_with_no_later_wheel(place):
    place.good_sage(version="1.0.6")
    wheels.light_sage(place.house, "1.0.6")


def sage_that_lost_a_file(place):
    place.venv.add(wheels.light_sage(place.house, files={"sageattention/core.py": "x = 1"}))
    (place.venv.site / "sageattention/core.py").unlink()


def sage_whose_folder_is_gone(place):
    place.good_sage()
    shutil.rmtree(place.venv.site / "sageattention")


def sage_without_its_dependency(place):
    place.good_sage(requires=["einops"])
    wheels.wheel(place.house, "einops", "0.8.1", {"einops.py": ""})


def sage_whose_dependency_has_no_wheel(place):
    place.good_sage(requires=["einops"])


def sage_whose_dependency_is_too_old(place):
    paper_package(place.venv.site, "einops", "0.3")
    place.good_sage(requires=["einops>=0.8"])


def sage_pinned_to_another_torch(place):
    place.good_sage(version="2.1.1", requires=["torch==2.8.0"])
    wheels.light_sage(place.house)


def sage_hidden_by_a_file(place):
    place.good_sage()
    (place.old / "first").mkdir()
    (place.old / "first/sageattention.py").touch()
    (place.venv.site / "first.pth").write_text(f"import sys; sys.path.insert(0, {str(place.old / 'first')!a})\n")


def stale_sage_from_conda(place):
    place.sage()
    next(place.venv.site.glob("sageattention-*/INSTALLER")).write_text("conda\n")
    wheels.light_sage(place.house)


def stale_xformers_with_a_wheel(place):
    place.xformers()
    wheels.wheel(place.house, "xformers", "0.0.35", XFORMERS)


def stale_xformers_with_no_wheel(place):
    place.xformers()


def stale_xformers_and_a_better_kernel(place):
    place.xformers()
    wheels.light_sage(place.house)


def stale_flash_with_a_wheel(place):
    place.flash()
    wheels.wheel(place.house, "flash-attn", "2.8.3", FLASH)


def stale_flash_with_no_wheel(place):
    place.flash()


def three_stale_kernels_and_one_wheel(place):
    place.xformers()
    place.flash()
    place.sage()
    wheels.light_sage(place.house)


def kernels_too_new_for_transformers(place):
    paper_package(place.venv.site, "transformers", "4.57.0")
    place.venv.add(wheels.wheel(place.old, "kernels", "0.14.1", {"kernels/__init__.py": ""}))


def an_install_that_was_killed(place):
    place.venv.add(killing.versioned_wheel(place.old, "1.0.6"))
    killing.versioned_wheel(place.house, "2.2.0")
    assert killing.killed(place.venv, "install", "sage", "--yes", before_rename=3)


def a_misspelt_variable(place):
    return {"DIFFUSERS_ATTN_BACKEND": "SAGE"}


def a_misspelt_variable_and_a_stale_sage(place):
    stale_sage_with_a_wheel(place)
    return a_misspelt_variable(place)


def a_gpu_that_torch_has_no_code_for(place):
    stale_sage_with_a_wheel(place)
    return {"KERNELDOCTOR_GPU": "sm_61"}


def stale_xformers_and_a_source_that_is_down(place):
    place.xformers()
    return {"KERNELDOCTOR_FIND_LINKS": place.down}


def stale_sage_and_a_source_that_is_down(place):
    place.sage()
    return {"KERNELDOCTOR_FIND_LINKS": place.down}
