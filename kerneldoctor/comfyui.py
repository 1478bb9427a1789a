"""The ComfyUI node. It imports nothing of ComfyUI, and torch only when a workflow runs."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from kerneldoctor import catalogue
from kerneldoctor.attention.call import Call
from kerneldoctor.backend import Backend
from kerneldoctor.ensure import ensure_backend

log = logging.getLogger("kerneldoctor")
_TITLE = catalogue.comfy_layout().node_title
_HOOK = catalogue.comfy_layout().hook
# Any other option may change the result in a way that only ComfyUI knows.
_UNDERSTOOD = ("transformer_options", "low_precision_attention", "scale", "enable_gqa", "preferred_attention")
_KERNELS = ("sage", "flash", "kitchen", "xformers")  # in the names of ComfyUI's functions


class KernelDoctorAttention:
    """From MODEL to MODEL. Clones share one torch module, so only the clone's options change."""

    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs attention on the fastest kernel that is installed, and checks its output."
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """The same on every machine, so that a shared workflow loads."""
        names = [name for name, spec in catalogue.backends().items() if spec.caller]
        modes = list(dict.fromkeys(["best", "exact", "sparse", *names]))
        tip = "best: the fastest kernel. exact: none that rounds to 8 bits. sparse: for video; it changes the picture."
        return {"required": {"model": ("MODEL",), "mode": (modes, {"default": "best", "tooltip": tip})}}

    def patch(self, model: Any, mode: str = "best") -> tuple[Any]:
        """Installs nothing. Without a kernel that works, the console says why and the model runs as before."""
        exact = mode == "exact"
        backend = ensure_backend("best" if exact else mode, exact=exact, app="comfyui", install=False)
        clone, override = model.clone(), _Override(backend)
        clone.model_options.setdefault("transformer_options", {})[_HOOK] = override
        if hasattr(clone, "add_wrapper_with_key"):
            clone.remove_wrappers_with_key("outer_sample", "kerneldoctor")  # that of an earlier such node
            clone.add_wrapper_with_key("outer_sample", "kerneldoctor", override.sample)
        return (clone,)


class _Override:
    """What ComfyUI calls in place of its attention function, which it passes along."""

    def __init__(self, backend: Backend) -> None:
        from kerneldoctor.adapter.apply import Attention, Options

        # For the layers that forbid low precision: the exact ones among the same kernels.
        exact = Backend(backend.name if _is_exact(backend.name) else "native", gpu=backend.gpu, best=True)
        exact.find_rivals = functools.partial(tuple, [name for name in backend.rivals if _is_exact(name)])
        self._any = self._exact = Attention(backend, Options())
        if not all(map(_is_exact, (backend.name, *backend.rivals))):
            self._exact = Attention(exact, Options())
        self._is_sparse, self._is_reached = backend.name == "sparse", False
        self._weights = self._sigmas = self._step = None

    def __deepcopy__(self, memo: object) -> _Override:
        """Each clone of a model copies its options."""
        return self

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Around one run of a sampler. ComfyUI keeps a node's output, so many runs share this object."""
        weights = getattr(getattr(executor.class_obj, "model_patcher", None), "patches_uuid", None)  # LoRAs change it
        both = dict.fromkeys([self._any, self._exact])
        for attention in both:
            attention.next_run(same_weights=weights == self._weights)
        self._weights, self._sigmas, self._step, self._is_reached = weights, None, None, False
        result = executor(*args, **kwargs)
        if not self._is_reached:
            why = "a later node sets the attention, or this model or this ComfyUI lets no node set it"
            log.warning("%s had no effect: %s", _TITLE, why)
            return result
        for attention in both:
            report = attention.report
            if report.kernel_calls or report.native_calls:
                log.info("%s%s:\n%s", _TITLE, "" if attention is self._any else ", at full precision", report)
            elif attention is self._any:
                log.info("%s: no kernel served this run", _TITLE)
        return result

    def __call__(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_reached = True
        out = self._by_kernel(*args, **kwargs)
        if out is not None:
            return out
        # A flag may have given ComfyUI the very kernel that has just gone wrong, and it would run unchecked.
        if any(word in getattr(own, "__name__", "") for word in _KERNELS):
            own = getattr(sys.modules.get(own.__module__), "attention_pytorch", own)
        return own(*args, **kwargs)

    def _by_kernel(
        self,
        q: Any,
        k: Any,
        v: Any,
        heads: int,
        mask: Any = None,
        attn_precision: Any = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **options: Any,
    ) -> Any:
        """Tensors are (batch, tokens, heads x head size), or with `skip_reshape` as SDPA has them."""
        unknown = [options[name] for name in options if name not in _UNDERSTOOD and not name.startswith("_")]
        if attn_precision not in (None, q.dtype) or any(item is not None and item is not False for item in unknown):
            return None
        if not q.ndim == k.ndim == v.ndim == (4 if skip_reshape else 3):
            return None
        if not skip_reshape:
            size = q.shape[2] // heads
            if not size or any(x.shape[2] % size for x in (q, k, v)):
                return None
            q, k, v = (x.unflatten(2, (-1, size)).transpose(1, 2) for x in (q, k, v))
        grouped = bool(options.get("enable_gqa"))
        if not (k.shape[:2] == v.shape[:2] and q.shape[0] == k.shape[0] and (grouped or q.shape[1] == k.shape[1])):
            return None
        if mask is not None and mask.ndim == 3:  # SDPA would take its batch for heads
            mask = mask.unsqueeze(1)
        if self._is_sparse:
            self._follow(options.get("transformer_options") or {})
        attention = self._exact if options.get("low_precision_attention") is False else self._any
        out = attention.by_kernel(Call(q, k, v, mask, scale=options.get("scale"), gqa=grouped))
        return out if out is None or skip_output_reshape else out.transpose(1, 2).flatten(2)

    def _follow(self, options: Mapping[str, Any]) -> None:
        """A sampler may call the model several times in a step, also between two of its sigmas."""
        sigmas, schedule = options.get("sigmas"), options.get("sample_sigmas")
        if sigmas is None or schedule is None or sigmas is self._sigmas:  # reading one waits for the GPU
            return
        self._sigmas, steps = sigmas, len(schedule) - 1
        step: Any = max(0, int((schedule[:steps] >= float(sigmas.max()) * 0.9999).sum()) - 1)
        if step != self._step:
            self._step = step
            self._any.at_step(step, steps)


def _is_exact(name: str) -> bool:
    return getattr(catalogue.backends().get(name), "exact", False)


NODE_CLASS_MAPPINGS = {"KernelDoctorAttention": KernelDoctorAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"KernelDoctorAttention": _TITLE}
