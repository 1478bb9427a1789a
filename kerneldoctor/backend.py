"""What `ensure_backend()` returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from kerneldoctor.core.environment import Gpu
from kerneldoctor.core.finding import Finding

if TYPE_CHECKING:
    from kerneldoctor.adapter.apply import Attention
    from kerneldoctor.adapter.report import Report

_BLOCK = object()  # not None: patch_sdpa(pipe.unet) with no UNet loaded must not patch the whole thread


class Backend:
    """An attention backend that is ready to apply."""

    def __init__(
        self,
        name: str,
        ok: bool = True,
        findings: Iterable[Finding] = (),
        *,
        gpu: Gpu | None = None,
        strict: bool = False,
        best: bool = False,
        dispatched: bool = True,
        attn_implementation: str = "sdpa",
    ) -> None:
        self.name = name  # the dispatcher's name, or "kitchen"; "native" after a fallback
        self.ok = ok  # False after a fallback
        self.findings = tuple(findings)
        self.gpu = gpu  # the GPU that it was judged for
        self.strict = strict  # raise KernelDoctorError instead of falling back
        self.best = best  # chosen as "best", so it is tuned, and serves models outside the dispatcher
        self.dispatched = dispatched  # it was judged for diffusers, whose dispatcher then accepts it
        self.attn_implementation = attn_implementation  # for transformers; "sdpa" where that cannot call it
        self.find_rivals: Callable[[], tuple[str, ...]] = tuple

    @property
    def rivals(self) -> tuple[str, ...]:
        """For `best` and `sparse`, the ready dense kernels that compete. They are looked for on first use."""
        found = self.find_rivals()
        self.find_rivals = functools.partial(tuple, found)
        return found

    def apply(
        self,
        target: object,
        *,
        components: Iterable[str] | None = None,
        tune: bool | None = None,
        verify: bool = True,
        max_error: float = 0.1,
        dense_steps: float = 0.2,
        plan: str | os.PathLike[str] | None = None,
    ) -> Report:
        """Switch a model, or every denoiser of a pipeline, to this backend.

        `components` names the pipeline's models to switch instead, such as ["transformer", "vae"].
        `tune` keeps a kernel only for the calls on which it is faster than native attention; it is on by default for
        "best" and "sparse". `plan` is a file from `report.save()`, to follow in place of timing.
        `verify` keeps a kernel only in the layers where its output is right. For "sparse", `max_error` is a layer's
        relative error, and `dense_steps` the first steps that stay dense, as a share or a count.
        The report can be undone, and works as a context manager.
        """
        from kerneldoctor.adapter import apply

        options = apply.Options(tune, verify, max_error, dense_steps, plan)
        return apply.to_models(self, target, components, options, patch_sdpa=False)

    def patch_sdpa(
        self,
        target: object = _BLOCK,
        *,
        components: Iterable[str] | None = None,
        tune: bool | None = None,
        verify: bool = True,
        max_error: float = 0.1,
        dense_steps: float = 0.2,
        plan: str | os.PathLike[str] | None = None,
    ) -> Report:
        """Like `apply`, and also serve the target's own calls of torch's scaled_dot_product_attention.

        Without a target, serve all such calls on this thread until the report is undone.
        """
        from kerneldoctor.adapter import apply

        options = apply.Options(tune, verify, max_error, dense_steps, plan)
        if target is _BLOCK and components is None:
            return apply.to_block(self, options)
        return apply.to_models(self, target, components, options, patch_sdpa=True)

    @functools.cached_property
    def attention(self) -> Attention:
        """A function with SDPA's signature: one guarded, checked and, for "best", tuned call. It patches nothing."""
        from kerneldoctor.adapter import apply

        return apply.Attention(self, apply.Options())

    @property
    def report(self) -> Report:
        """That of the calls of `attention`."""
        return self.attention.report

    def schedule(
        self,
        pipeline: object,
        *,
        middle: Backend,
        first: int = 1,
        last: int = 1,
        components: Iterable[str] | None = None,
        patch_sdpa: bool = False,
    ) -> Report:
        """Use this backend for the `first` and `last` steps of every run, and `middle` for those between."""
        from kerneldoctor.adapter import apply

        if not isinstance(middle, Backend):
            raise TypeError(f"middle must come from ensure_backend(), and cannot be a {type(middle).__name__}")
        return apply.by_step(self, middle, pipeline, first, last, components, patch_sdpa)

    def _asdict(self) -> dict[str, object]:
        """For `document()`."""
        from kerneldoctor.rules import steps

        step = None if self.ok else next(filter(None, map(steps.unattended, self.findings)), None)
        names = ("ok", "findings", "name", "gpu", "attn_implementation")
        return {**{name: getattr(self, name) for name in names}, "next": steps.words(step)}

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, ok={self.ok}, findings={[finding.code for finding in self.findings]})"
