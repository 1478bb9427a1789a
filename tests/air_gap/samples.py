"""The kernels and the machine that these tests download."""

from kerneldoctor.core.environment import HubRef
from tests.support.facts import LINUX

FLASH3, SAGE, HELPER = "kernels-community/flash-attn3", "SageAttention/sage-attention", "kernels-community/helper"
REF = HubRef(FLASH3, "v1")
ARM = LINUX._replace(
    version="3.14.1", abi="cp314", machine="aarch64", glibc="2.28", platforms=("manylinux_2_28_aarch64",)
)
CODE = {"__init__.py": "flash_attn_func = print\n", "inner/ops.py": "ANSWER = 42\n"}
