"""An application's own errors and healthy logs name no cause, even with kernels among the facts or the frames."""

import pytest

from kerneldoctor.api.explaining import explain
from tests.explain.samples import traceback

TEXTS = [
    "ValueError: query parameter 'key' must not be empty",
    "FileNotFoundError: [Errno 2] No such file or directory: 'configs/flash_attn.yaml'",
    "ValueError: The attention mask should be of size (1, 1, 77, 77), but is (2, 1, 77, 77)",
    "RuntimeError: Kernel died before replying to kernel_info",
    "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "Segmentation fault (core dumped)",
    "RuntimeError: The size of tensor a (77) must match the size of tensor b (154) at non-singleton dimension 1",
    "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!",
    "RuntimeError: Input type (torch.cuda.FloatTensor) and weight type (torch.cuda.HalfTensor) should be the same",
    "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16",
    "RuntimeError: shape '[2, 4096, 24, 128]' is invalid for input of size 1000",
    "RuntimeError: Given groups=1, weight of size [320, 4, 3, 3], expected input[2, 9, 64, 64] to have 4 "
    "channels, but got 9 channels instead",
    "RuntimeError: Calculated padded input size per channel: (2 x 2). Kernel size: (3 x 3). Kernel size can't "
    "be greater than actual input size",
    "OSError: Error no file named diffusion_pytorch_model.safetensors found in directory /models/flux.",
    "FileNotFoundError: [Errno 2] No such file or directory: '/workspace/sageattention-demo/input.png'",
    "huggingface_hub.errors.GatedRepoError: 401 Client Error. Cannot access gated repo for url "
    "https://hub.example/acme/model/resolve/main/model_index.json.",
    "OSError: We couldn't connect to the Hub to load this file, couldn't find it in the cached files, and it "
    "looks like acme/model is not a directory.",
    "ValueError: Target modules {'attn.to_q', 'attn.to_k'} not found in the base model. Please check the "
    "target modules and try again.",
    "lora key not loaded: diffusion_model.blocks.0.self_attn.q.lora_A.weight",
    "KeyError: 'transformer_blocks.0.attn.to_q.lora_A.weight'",
    "RuntimeError: Error(s) in loading state_dict for UNet: size mismatch for "
    "mid_block.attentions.0.proj_in.weight: copying a param with shape torch.Size([1280, 1280])",
    "RuntimeError: Error(s) in loading state_dict for Model: Missing key(s) in state_dict: "
    '"blocks.0.attn.mask", "blocks.0.attn.bias".',
    "safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge",
    "_pickle.UnpicklingError: Weights only load failed. In PyTorch 2.6, we changed the default value of the "
    "`weights_only` argument",
    "ValueError: `height` and `width` have to be divisible by 8 but are 513 and 513.",
    "ValueError: `mask_image` input cannot be undefined.",
    "ValueError: Must provide `prompt_attention_mask` when specifying `prompt_embeds`.",
    "The attention mask is not set and cannot be inferred from input because pad token is same as eos token.",
    "TypeError: Block.forward() got an unexpected keyword argument 'attention_mask'",
    "AttributeError: 'NoneType' object has no attribute 'shape'",
    "ImportError: cannot import name 'cached_download' from 'huggingface_hub'",
    "ValueError: The checkpoint you are trying to load has model type `foo` but Transformers does not "
    "recognize this architecture.",
    "ImportError: Using `low_cpu_mem_usage=True` requires Accelerate: `pip install accelerate`",
    "error: Microsoft Visual C++ 14.0 or greater is required.\nERROR: Failed building wheel for insightface",
    "error: can't find Rust compiler\nERROR: Failed building wheel for tokenizers",
    "src/module.c:4:10: fatal error: portaudio.h: No such file or directory\nerror: command '/usr/bin/gcc' "
    "failed with exit code 1",
    "ERROR: Cannot install gradio==3.0 and pydantic==2.9 because these package versions have conflicting dependencies.",
    "ERROR: Could not find a version that satisfies the requirement mediapipe (from versions: none)",
    "RuntimeError: DataLoader worker (pid 123) is killed by signal: Bus error.",
    "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
    "use the 'spawn' start method",
    "torch.distributed.DistBackendError: NCCL error: Watchdog caught collective operation timeout",
    "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn",
    "NotImplementedError: Cannot copy out of meta tensor; no data!",
    "TypeError: Got unsupported ScalarType BFloat16",
    "OSError: [Errno 28] No space left on device",
    "Collecting pandas\nERROR: Could not install packages due to an OSError: [Errno 28] No space left on device",
    "$ pip install requests\nerror: externally-managed-environment",
    "The procedure entry point could not be located in the dynamic link library C:/Qt/bin/Qt5Core.dll",
    "fatal: unable to access 'https://git.example/x/website.git/': Could not resolve host",
    "cuda/Indexing.cu:1289: indexSelect: block: [7,0,0], thread: [32,0,0] Assertion `srcIndex < size` failed.",
    "Launching\nNo module 'xformers'. Proceeding without it.\nModel loaded in 3.2s",
    "WARNING FlashInfer is not available. Falling back to native sampling; please install it.\nThe server is up.",
    "Potential NSFW content was detected in one or more images. A black image will be returned instead.",
    "Using sage attention\nNegative prompt: blurry, noisy image, watermark",
    "With sageattention the output is nanoseconds away",
    "sentence-transformers 2.2.2 requires nltk>=3.8, but you have nltk 3.6 which is incompatible.",
    "ValueError: The model's max seq len (131072) is larger than the number of tokens that fit into the cache.\n"
    "INFO Using Flash Attention backend.",
    "Requirement already satisfied: triton==3.4.0 in ./venv/lib/python3.12/site-packages (from torch) (3.4.0)\n"
    "pycocotools/_mask.c:6:10: fatal error: Python.h: No such file\nERROR: Failed building wheel for pycocotools",
    "OSError: [Errno 98] Address already in use",
    "jupyter_client.kernelspec.NoSuchKernel: No such kernel named python3",
    "Error running sage attention: CUDA out of memory. Tried to allocate 1.2 GiB, using pytorch attention instead.",
    "torch.OutOfMemoryError: Allocation on device",
    "AssertionError: embed_dim must be divisible by num_heads",
    "Using sage attention\nPatching comfy attention to use sageattn\nRestoring initial comfy attention\nPrompt "
    "executed in 80.1 seconds",
    "Flash Attention 2 is available\nxformers version: 0.0.33.post2\nTriton is installed\n0 errors, 0 warnings",
    "Xformers is not installed!\nFlash Attn is not installed!\nSage Attn is installed!\nRunning on local URL: "
    "http://127.0.0.1:7860",
    "Requirement already satisfied: torch>=2.4 in ./site-packages (from xformers) (2.9.1)\nSuccessfully "
    "installed xformers-0.0.33.post2",
    "Attention backends are an experimental feature and the API may be subject to change.",
    "/v/site-packages/xformers/ops/fmha/flash.py:211: FutureWarning: `torch.library.impl_abstract` was renamed"
    " to `torch.library.register_fake`. Please use that instead; we will remove it in a future version of "
    "PyTorch.",
    "tests/test_flash_attn.py::test_mask_is_not_supported PASSED\n12 passed in 3.1s",
    "sageattn vs sdpa, head_dim 128, fp16: max error: 0.0031, mean error: 0.0002",
    "FlashAttention 2 requires Ampere or newer; found sm_89, enabling it.",
    "Found comfy_kitchen backend triton: {'available': True, 'disabled': True, 'unavailable_reason': None}",
    "Using xformers attention\ngot prompt\nValueError: Invalid image file: cat.png",
    "Using sage attention\nPrompt outputs failed validation: Value not in list: ckpt_name: 'x.safetensors' not in []",
]
SETTINGS = {
    "bare": lambda text: text,
    "with sage": lambda text: (
        f"{text}\nos: Linux\ngpu: RTX 4090\ntorch: 2.9.1+cu128\nsageattention: 2.2.0\ntriton: 3.5.1"
    ),
    "with flash": lambda text: f"backend: flash\ngpu: A100\ntorch: 2.9.1+cu128\nflash-attn: 2.8.3\n{text}",
    "after a start-up log": lambda text: f"xformers version: 0.0.33.post2\nUsing sage attention\n{text}",
    "raised in diffusers": lambda text: traceback("diffusers/models/attention.py", text),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_cause_is_named(setting):
    reports = {text: explain(SETTINGS[setting](text)) for text in TEXTS}
    assert {text: report.findings[0].code for text, report in reports.items() if report.ok} == {}
