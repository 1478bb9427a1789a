"""`compare()`: the same call with native attention and with a backend."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from kerneldoctor.backend import Backend
from kerneldoctor.core.errors import KernelDoctorError, bad_input
from kerneldoctor.core.finding import errors

if TYPE_CHECKING:
    from kerneldoctor.adapter.report import Report

_MOST_RUNS, _ENOUGH_SECONDS = 5, 1.0  # a short call is timed several times
_SAME_SPEED = 1.03
_CLOSE_DB, _ALIKE_DB = 40, 30
_ROWS, _TILE, _GAP, _CAPTION = 4, (256, 512), 4, 22  # the last three in pixels


@dataclass(frozen=True, repr=False)
class Comparison:
    """What a backend changes in one call."""

    backend: str
    native_seconds: float
    seconds: float
    attention_share: float | None  # of `native_seconds`; None where it cannot be seen, as in compiled code
    psnr: float | None  # in dB; infinite for equal outputs, and None if they hold nothing to compare
    native_psnr: float | None  # between two native runs
    native_output: Any
    output: Any
    report: Report
    _arrays: tuple[list[Any], list[Any]] = field(compare=False)

    @property
    def speedup(self) -> float:
        """Of the whole call; above 1 is faster."""
        return self.native_seconds / self.seconds

    @property
    def verdict(self) -> str:
        """In plain words."""
        if not self.report.kernel_calls:
            causes = errors(self.report.findings) or [f for f in self.report.findings if f.severity == "warning"]
            why = causes[0].message if causes else "native attention was not beaten"
            way = " Try patch_sdpa=True." if causes and causes[0].code == "no-effect" else ""
            return f"No kernel served this call: {why.rstrip('.')}.{way}"
        speed = f"{self.speedup:.2f}x faster" if self.speedup > 1 else f"{1 / self.speedup:.2f}x slower"
        if 1 / _SAME_SPEED < self.speedup < _SAME_SPEED:
            speed = "no faster"
        elif self.attention_share is not None and 1 - 1 / self.speedup > _SAME_SPEED - 1 + 2 * self.attention_share:
            speed = "not clearly faster (attention is too small a part to explain these times)"
        if self.psnr is None:
            change = "but the outputs cannot be compared"
        elif self.native_psnr != math.inf:
            change = "but two native runs differ too, so a change cannot be put down to the kernel"
        elif self.psnr >= _CLOSE_DB:
            change = "and the output is " + ("identical" if self.psnr == math.inf else "nearly the same")
        else:
            change = "and the output differs " + ("a little" if self.psnr >= _ALIKE_DB else "clearly")
        return f"{self.backend} is {speed}, {change}."

    def __repr__(self) -> str:
        share = "" if self.attention_share is None else f", {self.attention_share:.0%} of it in attention"
        calls, width = self.report.kernel_calls, max(len(self.backend), 6)
        served = f"a kernel served {calls / (calls + sum(self.report.native_calls.values()) or 1):.0%} of the calls"
        noise = "" if self.native_psnr in (None, math.inf) else f"; between two native runs, {_db(self.native_psnr)}"
        return (
            f"{'native':{width}}  {self.native_seconds:.3f} s{share}\n"
            f"{self.backend:{width}}  {self.seconds:.3f} s, {self.speedup:.2f}x; {served}\n"
            f"{'PSNR':{width}}  {_db(self.psnr)}{noise}\n{self.verdict}"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write both outputs and their difference side by side; of a video or a batch, a few frames. Needs Pillow."""
        picture = self._picture()
        try:
            picture.save(path)
        except (OSError, ValueError) as exc:
            raise bad_input(f"the picture cannot be written: {exc}") from exc

    def _repr_png_(self) -> bytes | None:
        with contextlib.suppress(KernelDoctorError), io.BytesIO() as file:
            self._picture().save(file, "PNG")
            return file.getvalue()
        return None

    def _picture(self) -> Any:
        import torch

        try:
            from PIL import Image, ImageDraw
        except ImportError as exc:
            raise KernelDoctorError("package-missing", "drawing the picture needs Pillow", "Install pillow.") from exc
        ours, theirs = ([frame for array in arrays for frame in _frames(array)] for arrays in self._arrays)
        if self.psnr is None or not ours:
            raise bad_input("the call returned no image, video or tensor to draw")
        # A video may come with its sound.
        places = [place for place, frame in enumerate(ours) if frame.shape == ours[0].shape]
        places = sorted({places[row * (len(places) - 1) // (_ROWS - 1)] for row in range(_ROWS)})
        low, peak = _range([ours[place] for place in places])
        pairs = [
            [((_real(side[place]) - low) / peak).nan_to_num(0, 1, 0) for side in (ours, theirs)] for place in places
        ]
        largest = max(float((first - second).abs().max()) for first, second in pairs)
        gain = max(1, min(100, int(1 / largest))) if largest else 1
        height, width = ours[0].shape[:2]
        scale = min(max(width, height, _TILE[0]), _TILE[1]) / max(width, height)
        tile = (max(_TILE[0] * 3 // 4, round(width * scale)), max(1, round(height * scale)))
        sheet = Image.new(
            "RGB", (3 * (tile[0] + _GAP) - _GAP, _CAPTION + len(pairs) * (tile[1] + _GAP) - _GAP), "white"
        )
        for row, (first, second) in enumerate(pairs):
            for column, frame in enumerate((first, second, gain * (first - second).abs())):
                pixels = (frame[..., :3].expand(-1, -1, 3).clamp(0, 1) * 255).round().to(torch.uint8)
                image = Image.frombytes("RGB", (width, height), bytes(pixels.flatten().tolist()))
                resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
                image = image.resize((max(1, round(width * scale)), tile[1]), resample)
                sheet.paste(image, (column * (tile[0] + _GAP), _CAPTION + row * (tile[1] + _GAP)))
        captions = (
            f"native, {self.native_seconds:.3f} s",
            f"{self.backend}, {self.seconds:.3f} s",
            f"difference x {gain}, {_db(self.psnr)}",
        )
        for column, caption in enumerate(captions):
            ImageDraw.Draw(sheet).text((column * (tile[0] + _GAP) + _GAP, _GAP), caption, "black")
        return sheet


def _db(psnr: float | None) -> str:
    return "not measured" if psnr is None else "identical" if psnr == math.inf else f"{psnr:.1f} dB"


def compare(
    target: object,
    run: Callable[[], Any],
    backend: str | Backend = "best",
    *,
    components: Iterable[str] | None = None,
    patch_sdpa: bool = False,
    **options: Any,
) -> Comparison:
    """Time `run()` with native attention and with the backend, and compare what it returns.

    `target` is the pipeline or model that `run` calls, and the options are those of `Backend.apply`. Each side has a
    warm-up, and every run starts from the same random state. The target and that state are left as they were.
    """
    from kerneldoctor.adapter import apply, targets
    from kerneldoctor.ensure import ensure_backend

    if not callable(run) or run is target:
        raise TypeError("run is a function with no arguments, such as lambda: pipe(prompt)")
    components = components if components is None or isinstance(components, str) else list(components)
    models, native = targets.models(target, components), Backend("native")
    apply.Options(**options).config(native)  # refuses a bad option before the first run
    chosen = backend if isinstance(backend, Backend) else ensure_backend(backend)
    with contextlib.ExitStack() as stack:
        rewind = _random_state(run, target)
        stack.callback(rewind)
        stack.enter_context(native.patch_sdpa())
        with native.apply(target, components=components), _attention_timer(list(models.values())) as stop_timer:
            warm_up = _once(run, rewind).arrays
            in_attention = stop_timer()
            before = _timed(run, rewind)
        native_psnr = _psnr(before.arrays, warm_up)
        del warm_up
        with (chosen.patch_sdpa if patch_sdpa else chosen.apply)(target, components=components, **options) as report:
            _once(run, rewind)
            after = _timed(run, rewind)
    return Comparison(
        backend=" + ".join(name for name, calls in report.calls_by_backend.items() if calls) or chosen.name,
        native_seconds=before.seconds,
        seconds=after.seconds,
        attention_share=min(1.0, in_attention / before.seconds) or None,
        psnr=_psnr(before.arrays, after.arrays),
        native_psnr=native_psnr,
        native_output=before.output,
        output=after.output,
        report=report,
        _arrays=(before.arrays, after.arrays),
    )


# Running.


class _Result(NamedTuple):
    seconds: float
    output: Any
    arrays: list[Any]  # a copy, since the next run may write into the same memory


def _devices() -> list[Any]:
    """The modules of the accelerators that are in use. None is woken."""
    import torch

    found = [kind for kind in (torch.cuda, torch.xpu) if kind.is_initialized()]
    return found + [torch.mps] * torch.backends.mps.is_available()


def _now() -> float:
    for kind in _devices():
        kind.synchronize()
    return time.perf_counter()


def _once(run: Callable[[], Any], rewind: Callable[[], None]) -> _Result:
    rewind()
    began = _now()
    output = run()
    return _Result(_now() - began, output, list(_arrays(output)))


def _timed(run: Callable[[], Any], rewind: Callable[[], None]) -> _Result:
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        result = _once(run, rewind)
        times.append(result.seconds)
    return result._replace(seconds=statistics.median(times))


@contextlib.contextmanager
def _attention_timer(models: list[Any]) -> Iterator[Callable[[], float]]:
    """Times these models' SDPA calls, until the function that it yields is called for their sum.

    It stays in place after that, or compiled code would be compiled again.
    """
    import torch

    from kerneldoctor.attention import clock, context

    functional, inside = torch.nn.functional, {id(module) for model in models for module in model.modules()}
    original = functional.scaled_dot_product_attention
    samples: dict[object, list[float]] = {}

    def timed(query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        layer = None if torch.compiler.is_compiling() or not inside else context.calling_layer("")
        if layer is None or id(layer()) not in inside or context.capturing():
            return original(query, key, *args, **kwargs)
        out: list[Any] = []
        took = clock.seconds(lambda: out.append(original(query, key, *args, **kwargs)), query.device)
        samples.setdefault((query.shape, key.shape), []).append(took)
        return out[0]

    def stop() -> float:
        inside.clear()
        return sum(len(times) * statistics.median_low(times) for times in samples.values())  # a first call is slow

    functional.scaled_dot_product_attention = timed
    try:
        yield stop
    finally:
        functional.scaled_dot_product_attention = original


def _random_state(*roots: object) -> Callable[[], None]:
    """A function that brings back the global random states, and those of the generators that these refer to."""
    import torch

    back: list[Callable[[], object]] = [functools.partial(random.setstate, random.getstate())]
    back += [functools.partial(kind.set_rng_state, kind.get_rng_state()) for kind in (torch, *_devices())]
    numpy: Any = sys.modules.get("numpy")
    found = {id(item): item for root in roots for item in _reachable(root, 5, set())}
    for item in [*found.values(), *torch.cuda.default_generators, numpy and numpy.random.mtrand._rand]:
        if isinstance(item, (torch.Generator, numpy.random.RandomState) if numpy else torch.Generator):
            back.append(functools.partial(item.set_state, item.get_state()))
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            back.append(functools.partial(item.setstate, item.getstate()))
        elif numpy and isinstance(item, numpy.random.Generator):
            back.append(functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state))

    def rewind() -> None:
        for step in back:
            step()

    return rewind


def _reachable(item: Any, depth: int, seen: set[tuple[int, int]]) -> Iterator[Any]:
    """It, and what it refers to: the variables that a function uses, a container's items, an object's attributes."""
    import gc
    import inspect

    yield item
    if not depth or (id(item), depth) in seen or inspect.ismodule(item) or isinstance(item, type):
        return
    seen.add((id(item), depth))
    if inspect.isfunction(item):
        codes = [item.__code__, *filter(inspect.iscode, item.__code__.co_consts)]
        parts = [item.__globals__.get(name) for code in codes for name in code.co_names]
        parts += [*gc.get_referents(*item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
    else:
        parts = list(item.values()) if isinstance(item, dict) else gc.get_referents(item)
    for part in parts[:1000]:  # more than that is data
        yield from _reachable(part, depth - 1, seen)


# Outputs.


def _arrays(output: Any) -> Iterator[Any]:
    """Each image, array and tensor in it, as a tensor on the CPU."""
    import torch

    if isinstance(output, torch.Tensor):
        if output.numel():
            yield (torch.view_as_real(output) if output.is_complex() else output).detach().to("cpu", copy=True)
    elif hasattr(output, "getbands"):  # Pillow's
        pixels = torch.frombuffer(bytearray(output.convert("RGB").tobytes()), dtype=torch.uint8)
        yield pixels.view(output.height, output.width, 3)
    elif hasattr(output, "__array_interface__"):
        if output.ndim and output.dtype.kind in "fiuc":
            yield from _arrays(torch.from_numpy(output.copy()))
    elif isinstance(output, (list, tuple)):
        for item in output:
            yield from _arrays(item)
    elif isinstance(output, Mapping):
        # A modular pipeline's state also holds its inputs, and all that lies between.
        results = [output[name] for name in ("images", "frames", "videos", "audios", "audio") if name in output]
        yield from list(_arrays(results)) or _arrays(list(output.values()))
    elif hasattr(output, "__dataclass_fields__") or type(output).__name__ == "SimpleNamespace":
        yield from _arrays(
            {name: getattr(output, name) for name in getattr(output, "__dataclass_fields__", None) or vars(output)}
        )


def _real(array: Any) -> Any:
    return array.float() / 255 if str(array.dtype) == "torch.uint8" else array.float()


def _range(arrays: list[Any]) -> tuple[float, float]:
    """The lowest value and the peak above it: 0 and 1 for images, else those of the values."""
    ends = [float(end) for array in arrays for end in _real(array).nan_to_num(0, 0, 0).aminmax()]
    low, high = min(ends), max(ends)
    return (0.0, 1.0) if low >= 0 and high <= 1 else (low, high - low or 1.0)


def _psnr(native: list[Any], other: list[Any]) -> float | None:
    if not native or [array.shape for array in native] != [array.shape for array in other]:
        return None
    squares = 0.0
    for first, second in zip(map(_real, native), map(_real, other), strict=True):
        same = (first == second) | (first.isnan() & second.isnan())
        squares += float((first - second).masked_fill_(same, 0).square_().sum())
    if not squares or not math.isfinite(squares):
        return -math.inf if squares else math.inf
    return 10 * math.log10(_range(native)[1] ** 2 * sum(array.numel() for array in native) / squares)


def _frames(array: Any) -> list[Any]:
    """As (height, width, channels). What is no image, as latents are not, is shown in grey."""
    shape = array.shape
    if array.ndim >= 3 and shape[-1] in (1, 3, 4) and shape[-3] != 3:
        array = array[..., :3]
    elif array.ndim >= 3 and shape[-3] in (1, 3):
        array = array.movedim(-3, -1)
    elif array.ndim == 5 and shape[1] == 3:
        array = array.movedim(1, -1)
    else:
        array = array[(None,) * max(0, 2 - array.ndim)][..., None]
    return list(array.reshape(-1, *array.shape[-3:]))
