"""Small texts of each kind, written for these tests."""

SITE = "/opt/venv/lib/python3.12/site-packages"
OLD_ABI = "_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"
NEW_ABI = "_ZN3c104impl8tracingEventERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
NO_STRING = "_ZN2at4_ops10zeros_like4callERKNS_6TensorE"
NO_IMAGE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
NOT_USABLE = (
    "RuntimeError: Sage Attention backend 'sage' is not usable because of missing package or the version is too old. "
    "Please install `sageattention>=2.1.1`."
)


def undefined(symbol, file="flash_attn_2_cuda.cpython-312-x86_64-linux-gnu.so"):
    return f"ImportError: {SITE}/{file}: undefined symbol: {symbol}"


def traceback(file, error, source="run()"):
    return (
        "Traceback (most recent call last):\n"
        '  File "/srv/app/main.py", line 9, in <module>\n    main()\n'
        f'  File "{SITE}/{file}", line 41, in call\n    {source}\n{error}'
    )


def xformers_refuses(reason):
    return (
        "NotImplementedError: No operator found for `memory_efficient_attention_forward` with inputs:\n"
        "`fa2F@2.8.3` is not supported because:\n    dtype=torch.float32 (supported: {torch.float16})\n"
        f"`cutlassF-pt` is not supported because:\n    {reason}"
    )


def xformers_built_for(built, have):
    return (
        "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions. xFormers was built for:\n"
        f"    PyTorch {built} with CUDA 1208 (you have {have})\n    Python  3.10.11 (you have 3.12.3)"
    )


CAUSES = {
    "no-gpu": [
        "RuntimeError: No CUDA GPUs are available",
        "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory",
        xformers_refuses("device=cpu (supported: {'cuda'})"),
    ],
    "wrong-vendor": [
        "RuntimeError: Found no NVIDIA driver on your system.\ngpu: AMD Radeon RX 6600",
        "ImportError: libcudart.so.12: cannot open shared object file\ntorch: 2.9.1+rocm6.4",
        "AssertionError: Torch not compiled with CUDA enabled\nos: macOS 15",
        "ValueError: Unsupported CUDA architecture: sm110\ngpu: Radeon RX 7600",
        "gpu: RX 7900 XTX\ntorch: 2.9.1+cu128",
    ],
    "gpu-unsupported": [
        "RuntimeError: FlashAttention only supports Ampere GPUs or newer.\ngpu: Tesla T4",
        traceback("flash_attn_interface.py", NO_IMAGE) + "\ngpu: NVIDIA B200",
        "AssertionError: SM90 kernel is not available.\ngpu: RTX 3090",
        "RuntimeError: PassManager::run failed\ngpu: V100",
        "RuntimeError: invalid argument for fmha_fwd",
        "ValueError: our FlashAttention path is not supported on Volta cards",
    ],
    "driver-too-old": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12020).",
        "RuntimeError: No CUDA GPUs are available\ngpu: A100\ndriver: 535.104.05\ntorch: 2.9.1+cu130",
    ],
    "runtime-too-old": [
        f"ImportError: libc.so.6: version `GLIBC_2.34' not found (required by {SITE}/sageattention/_fused.so)",
        f"ImportError: libstdc++.so.6: version `GLIBCXX_3.4.32' not found (required by {SITE}/xformers/_C.so)",
        r'OSError: [WinError 1114] Error loading "D:\env\Lib\site-packages\torch\lib\c10.dll" or a dependency',
    ],
    "torch-missing": [traceback("diffusers/utils/torch_utils.py", "ModuleNotFoundError: No module named 'torch'")],
    "torch-cpu-only": [
        "AssertionError: Torch not compiled with CUDA enabled",
        "ImportError: DLL load failed while importing _fused: Modul nicht gefunden.\ntorch: 2.9.1+cpu",
        xformers_built_for("2.9.1+cu128", "2.9.1+cpu"),
    ],
    "torch-lacks-arch": [
        f"{NO_IMAGE}\ngpu: RTX 5080\ntorch: 2.6.0+cu124",
        traceback("sageattention/core.py", NO_IMAGE) + "\ngpu: GTX 1070\ntorch: 2.9.1+cu130",
        "Found GPU0 Quadro P2000 which is of compute capability (CC) 6.1.\n"
        "Your installed torch==2.14.1+cu130 does not include kernels for this GPU.",
    ],
    "torch-too-old": [
        "AttributeError: module 'torch.library' has no attribute 'register_fake'\ntorch==2.2.2",
        "TypeError: scaled_dot_product_attention() got an unexpected keyword argument 'enable_gqa'",
    ],
    "cudnn-mismatch": [
        "cuDNN version incompatibility: PyTorch was compiled  against (9, 10, 2) but found runtime version (9, 1, 0).",
        undefined("_ZN5cudnn3ops4initEv", "nvidia/cudnn/lib/libcudnn_cnn.so.9"),
    ],
    "package-missing": [
        "ModuleNotFoundError: No module named 'flash_attn_interface'",
        NOT_USABLE,
        "RuntimeError: to use this sampler, please install sageattention first",
    ],
    "package-too-old": [
        f"{NOT_USABLE}\nsageattention==1.0.6",
        "ImportError: cannot import name 'sageattn_varlen' from 'sageattention'",
        "AttributeError: 'WanTransformer3DModel' object has no attribute 'set_attention_backend'",
    ],
    "package-damaged": [
        "ModuleNotFoundError: No module named 'flash_attn_2_cuda'",
        f"ImportError: {SITE}/xformers/_C.so: file too short",
    ],
    "package-clash": [
        "ImportError: Requires Flash-Attention version >=2.7.1,<=2.8.2 but got 2.8.3.",
        "ModuleNotFoundError: No module named 'xformers.ops'; 'xformers' is not a package",
        "torch==2.8.0\nxformers==0.0.32.post2\nflash_attn==2.8.3",
    ],
    "dependency-missing": [
        traceback("flash_attn/bert_padding.py", "ModuleNotFoundError: No module named 'einops'"),
        "ImportError: libcusparseLt.so.0: cannot open shared object file: No such file or directory",
        "AttributeError: module 'xformers.ops' has no attribute 'memory_efficient_attention'\nxformers: 0.0.36",
    ],
    "dependency-conflict": [
        "ValueError: A kernel version or revision must be specified.\ndiffusers: 0.36.0",
        undefined("ncclCommResume", "torch/lib/libtorch_cuda.so"),
        "kernels 0.19.3\ntransformers 5.10.4",
    ],
    "import-failed": [
        "AssertionError: SM80 kernel is not available.\ngpu: A100",
        f"{NOT_USABLE}\nsageattention: 2.2.0",
    ],
    "api-drift": [
        traceback("app/layers.py", "ValueError: too many values to unpack (expected 2)", "o, l = flash_attn_func(q)"),
        "AttributeError: Kernel module 'fa' does not define attribute path 'interface._forward'.",
    ],
    "torch-mismatch": [
        undefined(NO_STRING),
        undefined(NEW_ABI) + "\ntorch: 2.9.1",
        undefined("aoti_torch_new_tensor_handle", "sageattention/_fused.abi3.so"),
        "ImportError: DLL load failed while importing flash_attn_2_cuda: The specified procedure could not be found.",
        xformers_built_for("2.8.0+cu128", "2.9.1+cu128"),
        "AssertionError: SM89 kernel is not available.\ntorch: 2.8.0\nsageattention: 2.2.0+cu128torch2.9.0andhigher",
    ],
    "cxx-abi-mismatch": [undefined(OLD_ABI), undefined(NEW_ABI) + "\ntorch: 2.5.1+cu121"],
    "cuda-mismatch": [
        "ImportError: libcudart.so.13: cannot open shared object file\ntorch: 2.9.1+cu128",
        xformers_built_for("2.9.1+cu128", "2.9.1+cu130"),
        "RuntimeError: The detected CUDA version (11.8) mismatches the version that was used to compile PyTorch",
    ],
    "arch-missing": [
        f"{NO_IMAGE}\ngpu: RTX 5080\ntorch: 2.9.1+cu128\nflash-attn: 2.7.4",
        traceback("sageattention/core.py", NO_IMAGE) + "\ngpu: L4",
    ],
    "known-bad-build": [
        "CUDA error: unspecified launch failure\ngpu: L40S\ntorch: 2.6.0+cu124\nsageattention: 2.2.0",
        "With sageattention 2.2.0 every video is noise.\ngpu: H200",
    ],
    "no-wheel": [
        "ERROR: No matching distribution found for flash-attn-3",
        "Because xformers==0.0.30 has no wheels with a matching platform tag, the requirements are unsatisfiable.",
    ],
    "wheel-tag-mismatch": [
        "ERROR: flash_attn-2.8.3-cp310-cp310-linux_x86_64.whl is not a supported wheel on this platform.",
        undefined("_PyUnicode_Ready", "sageattention/_fused.so"),
    ],
    "bad-wheel": ["ERROR: Wheel 'sageattention' located at /tmp/sageattention-2.2.0-cp39-abi3-any.whl is invalid."],
    "source-build": [
        "Getting requirements to build wheel ... error\nflash_attn-2.8.3/setup.py\nNo module named 'torch'",
        "ERROR: Failed building wheel for xformers",
    ],
    "source-unreachable": [
        "Retrying after connection broken by 'ProxyError': /simple/xformers/\n"
        "ERROR: No matching distribution found for xformers"
    ],
    "triton-missing": [traceback("sageattention/core.py", "ModuleNotFoundError: No module named 'triton'")],
    "triton-mismatch": [
        "ImportError: cannot import name 'AttrsDescriptor' from 'triton.compiler.compiler'",
        "RuntimeError: PassManager::run failed\ngpu: RTX 2070\ntriton: 3.4.0",
        "AttributeError: 'CompiledKernel' object has no attribute 'num_ctas'",
    ],
    "triton-toolchain": [
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
        "/tmp/tmp7ab/cuda_utils.c:7:10: fatal error: Python.h: No such file or directory",
    ],
    "hub-untrusted": ["ValueError: Kernel repository 'Example/fast-attn' is not from a trusted publisher."],
    "hub-no-variant": ["FileNotFoundError: Cannot find a build variant for this system in example/fast-attn"],
    "hub-unreachable": [traceback("kernels/utils.py", "httpx.ConnectError: [Errno 111] Connection refused")],
    "hub-tampered": ["RuntimeError: Kernel 'fast-attn': the files do not match the digest in the metadata"],
    "mask-unsupported": [
        "ValueError: `attn_mask` is not supported for sage attention",
        "UserWarning: Flash Attention does not support non-null attn_mask.\n"
        "RuntimeError: No available kernel. Aborting execution.",
    ],
    "dtype-unsupported": [
        "AssertionError: Input tensors must be in dtype of torch.float16 or torch.bfloat16",
        xformers_refuses("bf16 is only supported on A100+ GPUs"),
    ],
    "head-dim-unsupported": ["RuntimeError: FlashAttention forward only supports head dimension at most 256"],
    "wrong-output": ["With sageattention on, I get only black images."],
    "no-effect": [
        traceback(
            "diffusers/models/attention_dispatch.py",
            "TypeError: 'NoneType' object is not callable",
            "out = kernel_fn(q)",
        )
    ],
}
CASES = [(code, text) for code, texts in CAUSES.items() for text in texts]

COLLECT_ENV = """\
Collecting environment information...
PyTorch version: 2.9.1+cu128
CUDA used to build PyTorch: 12.8
ROCM used to build PyTorch: N/A

OS: Ubuntu 24.04.1 LTS (x86_64)
Libc version: glibc-2.39
Python version: 3.12.3 (main, Jan  1 2026, 00:00:00) [GCC 13.3.0] (64-bit runtime)
CUDA runtime version: 11.5.119
GPU models and configuration:
GPU 0: NVIDIA GeForce RTX 4090
GPU 1: NVIDIA GeForce RTX 2060
Nvidia driver version: 570.86.10
HIP runtime version: N/A
Model name:  AMD Ryzen 9 7950X 16-Core Processor

Versions of relevant libraries:
[pip3] torch==2.9.1
[pip3] torchvision==0.24.1
[pip3] triton==3.5.1
[conda] xformers                  0.0.33.post2             pypi_0    pypi
"""
DIFFUSERS_ENV = """\
- \U0001f917 Diffusers version: 0.40.0
- Platform: Linux-6.8.0-x86_64-with-glibc2.35
- Python version: 3.11.9
- PyTorch version (GPU?): 2.10.0+cu130 (True)
- Huggingface_hub version: 1.23.0
- xFormers version: not installed
- Accelerator: NVIDIA A10G, 23028 MiB
"""
XFORMERS_INFO = """\
xFormers 0.0.33.post2
memory_efficient_attention.ckF:                    unavailable
is_triton_available:                               True
pytorch.version:                                   2.9.1+cu128
gpu.compute_capability:                            8.6
gpu.name:                                          NVIDIA RTX A1000 Laptop GPU
build.python_version:                              3.10.19
build.torch_version:                               2.9.0+cu126
"""
NVIDIA_SMI = """\
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 550.54.15              Driver Version: 550.54.15      CUDA Version: 12.4     |
|=========================================+========================+======================|
|   0  NVIDIA H100 80GB HBM3          On  |   00000000:18:00.0 Off |                    0 |
| N/A   31C    P0             70W /  700W |    4090MiB /  81559MiB |      0%      Default |
+-----------------------------------------+------------------------+----------------------+
"""
COMFY_LOG = """\
** Platform: Windows
** Python version: 3.13.6 (tags/v3.13.6) [MSC v.1944 64 bit (AMD64)]
** Python executable: D:\\ComfyUI\\python_embeded\\python.exe
Total VRAM 16303 MB, total RAM 65367 MB
pytorch version: 2.9.1+cu130
Device: cuda:0 NVIDIA GeForce RTX 5070 Ti : cudaMallocAsync
Using sage attention
Starting server
"""
PIP_LIST = """\
Package         Version
--------------- -----------
flash_attn      2.8.3
sageattention   2.2.0
torch           2.9.1+cu128
torchsde        0.2.6
"""
_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
UNRELATED = [
    COLLECT_ENV,
    DIFFUSERS_ENV,
    XFORMERS_INFO,
    NVIDIA_SMI,
    COMFY_LOG,
    PIP_LIST,
    "",
    traceback("flash_attn/flash_attn_interface.py", _OOM),
    traceback("sageattention/core.py", _OOM) + "\ntorch: 2.9.1+cu128\ntorchvision: 0.22.0\nsageattention: 2.2.0",
    "RuntimeError: MPS backend out of memory (MPS allocated: 17.1 GB)",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    r'OSError: [WinError 1455] The paging file is too small. Error loading "C:\e\torch\lib\cudnn64_9.dll"',
    "ValueError: not enough values to unpack (expected 3, got 2)",
    traceback("pandas/io/parsers.py", "ValueError: too many values to unpack (expected 2)") + "\n" + PIP_LIST,
    "ModuleNotFoundError: No module named 'cv2'\n" + PIP_LIST,
    "ModuleNotFoundError: No module named 'tritonclient'",
    "ModuleNotFoundError: No module named 'torchsde'",
    "ModuleNotFoundError: No module named 'kernels.gaussian'",
    "ERROR: No matching distribution found for requests==99.0",
    "ERROR: numpy-2.1.0-cp39-cp39-win32.whl is not a supported wheel on this platform.",
    "fatal error: Python.h: No such file or directory\nERROR: Failed building wheel for psycopg2",
    "ImportError: libGL.so.1: cannot open shared object file: No such file or directory\n" + PIP_LIST,
    "ImportError: DLL load failed while importing _imaging: The specified module could not be found.",
    undefined("PQconninfo", "psycopg2/_psycopg.so"),
    "node: /lib64/libc.so.6: version `GLIBC_2.28' not found (required by node)",
    traceback("huggingface_hub/file_download.py", "requests.exceptions.ConnectionError: Max retries exceeded"),
    traceback("torch/nn/modules/linear.py", "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"),
    traceback("torch/nn/modules/conv.py", "RuntimeError: expected scalar type Half but found Float"),
    traceback("diffusers/pipelines/pipeline_utils.py", "TypeError: call() got an unexpected keyword argument 'size'"),
    traceback("torch/serialization.py", "FileNotFoundError: [Errno 2] No such file: '/data/flash_attn/sm80.ckpt'"),
    traceback("torch/nn/functional.py", "RuntimeError: CUDA error: device-side assert triggered"),
    "RuntimeError: CUDA error: an illegal memory access was encountered",
    'Traceback (most recent call last):\n  File "/opt/flash_attn_env/site-packages/yaml/x.py", line 3\n'
    "AttributeError: 'list' object has no attribute 'items'",
    "TypeError: 'NoneType' object is not callable",
    "AttributeError: module 'torch' has no attribute 'tensr'",
    "error: usage: attention.py [-h] --steps STEPS",
    "W dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0: "
    "cannot open shared object file",
    "Building wheel for flash-attn (setup.py) ... done\nSuccessfully installed flash-attn-2.8.3",
    "100%|##########| 28/28 [00:09<00:00,  3.05it/s]\nUsing xformers attention in VAE\nPrompt executed in 11.2 seconds",
]
