"""One attention call, and what it takes to serve one."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol


class Call(NamedTuple):
    """Tensors are (batch, tokens, heads, head size)."""

    query: Any
    key: Any
    value: Any
    mask: Any = None
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None
    gqa: bool = False
    extras: dict[str, Any] | None = None  # further keyword arguments that the model has for the kernel
    parallel: Any = None  # the configuration of context parallelism


class Runner(Protocol):
    """Anything that computes attention."""

    def run(self, call: Call) -> Any:
        """The output, laid out like the query."""


class Ranks(Protocol):
    """The processes that share a call under context parallelism. All must call `gather` and `largest` together."""

    @property
    def even(self) -> bool:
        """Do all hold as many tokens?"""

    def share(self, call: Call) -> Call:
        """A call of the size that this rank's kernel gets, which involves no other rank."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""

    def largest(self, figures: Any) -> Any:
        """The largest of every rank's tensors, element by element."""


class Kernel(Runner, Protocol):
    """A way to reach one backend's kernel. The catalogue says what the kernel itself computes correctly."""

    @property
    def takes(self) -> tuple[str, ...]:
        """The options of torch's SDPA that get through to the kernel."""

    @property
    def extras(self) -> tuple[str, ...]:
        """The names in `Call.extras` that do."""

    @property
    def parallel(self) -> bool:
        """Does it work under context parallelism?"""
