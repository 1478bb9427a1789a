"""Leads a model's dispatcher calls to its guard.

A processor passes its `_attention_backend` to every call. kerneldoctor puts a marked copy of the enum member there:
of the same type, equal to it and with the same hash, but carrying a guard. Calls with any other backend are untouched.
A backend that diffusers has no name for goes as a copy of `native`.
"""

from __future__ import annotations

import inspect
import threading
import types
from typing import Any

from torch.compiler import is_compiling

from kerneldoctor import catalogue
from kerneldoctor.adapter import dispatcher
from kerneldoctor.adapter.binding import drift
from kerneldoctor.adapter.dispatcher import ParallelRanks
from kerneldoctor.attention import compiled, marks
from kerneldoctor.attention.call import Call
from kerneldoctor.attention.candidate import Refusal
from kerneldoctor.attention.context import local, training
from kerneldoctor.attention.counters import Setup
from kerneldoctor.attention.guard import Guard, outline
from kerneldoctor.core.errors import KernelDoctorError

_FIRST = ["query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "attention_kwargs"]
_UNKNOWN_ARGUMENT = Refusal("arguments", "the model passes an argument that kerneldoctor does not know")
_make_call = tuple.__new__  # as Call._make does; Call() itself takes twice as long
_lock = threading.Lock()
# Set once, by install().
_original: Any = None
_names: Any = None
_later: dict[str, object] = {}  # parameters that a later diffusers added, with their defaults


def marked(setup: Setup) -> Any:
    """The backend's enum member, with a new guard. A copy or a pickle of it gets a guard of its own."""
    guard = Guard(setup, dispatcher.ready_kernels, dispatcher.Native(), ParallelRanks)
    member = dispatcher.member("native" if catalogue.is_ours(setup.name) else setup.name)
    install()
    mark = str.__new__(type(member), member.value)
    vars(mark).update(
        vars(member),
        _kerneldoctor=guard,
        __reduce_ex__=lambda protocol: (_revive, tuple(setup)),
        __deepcopy__=lambda memo: _revive(*setup),
    )
    return mark


def _revive(*fields: Any) -> Any:
    """Pickles name this function."""
    try:
        return marked(Setup(*fields))
    except KernelDoctorError as exc:
        marks.log_loss(fields[0], exc)
        return dispatcher.member("native")


def native() -> Any:
    """The mark of native attention: diffusers' own member, which has no guard."""
    install()
    return dispatcher.member("native")


def install() -> None:
    """Make `dispatch_attention_fn` call `_route`.

    Every model file, and any wrapper around it, holds its own reference to that function, and one that was missed
    would reach the kernel unguarded. So the function stays and its body is replaced.
    """
    global _original, _names
    with _lock:
        dispatch = dispatcher.module()
        function = inspect.unwrap(getattr(dispatch, "dispatch_attention_fn", len))
        if not isinstance(function, types.FunctionType) or function.__globals__ is not vars(dispatch):
            raise drift("its dispatch_attention_fn is missing, or another library has replaced it")
        if "_kerneldoctor_route" in function.__code__.co_names:
            return
        code = function.__code__
        positional = list(code.co_varnames[: code.co_argcount])
        keywords = list(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
        parameters = inspect.signature(function).parameters
        if positional[:9] != _FIRST or "backend" not in parameters or [*parameters] != positional + keywords:
            raise drift(f"its dispatch_attention_fn takes {', '.join(parameters)}")
        if code.co_freevars:
            raise drift("its dispatch_attention_fn is a closure")
        rest = [name for name in parameters if name not in (*_FIRST, "backend")]
        declared = ", ".join(positional + ["*"] * bool(keywords) + keywords)
        parallel = "parallel_config" if "parallel_config" in rest else "None"
        others = "{" + ", ".join(f"{name!r}: {name}" for name in rest) + "}"
        passed = ", ".join([*_FIRST, "backend", parallel, others])
        body = compile(f"def {code.co_name}({declared}): return _kerneldoctor_route({passed})", __file__, "exec")

        _original = types.FunctionType(code, vars(dispatch), code.co_name, function.__defaults__)
        _original.__kwdefaults__ = function.__kwdefaults__
        _later.update({name: parameters[name].default for name in rest if name != "parallel_config"})
        dispatch.AttentionBackendName._kerneldoctor = None
        _names, dispatch._kerneldoctor_route = dispatch.AttentionBackendName, _route
        function.__code__ = next(item for item in body.co_consts if isinstance(item, types.CodeType))


def _route(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    extras: dict[str, Any] | None,
    backend: Any,
    parallel: Any,
    rest: dict[str, Any],  # `parallel` again, where diffusers has it, and later parameters; ** would be slower
) -> Any:
    state = local.state
    if backend is None and state.dispatch is not None:
        state.drop_interrupted()
    if backend is None and state.dispatch is not None:
        backend = state.dispatch
        guard = backend._kerneldoctor
        if guard is not None and training(query, key, value):
            guard.refuse_gradients(query)
            backend, guard = _names.NATIVE, None
    else:
        guard = backend._kerneldoctor if isinstance(backend, _names) else None
    if guard is not None and _later and any(rest[name] is not default for name, default in _later.items()):
        if not is_compiling():
            guard.memory.counters.refused(guard.setup.name, _UNKNOWN_ARGUMENT, query)
        backend, guard = _names.NATIVE, None
    if guard is None:
        return _original(query, key, value, mask, dropout, causal, scale, gqa, extras, backend=backend, **rest)

    if is_compiling():
        call = Call(query, key, value, mask, dropout, causal, scale, gqa, extras, parallel)
        out = compiled.attend(guard, call)
        return _native(guard, call) if out is None else out
    call = _make_call(Call, (query, key, value, mask, dropout, causal, scale, gqa, extras, parallel))
    outlined = outline(query, key, mask, causal, False) if guard.tuned and parallel is None else None
    busy, state.busy = state.busy, True
    try:
        out = None if outlined and guard.native_has_won(outlined) else guard.attend(call, outlined)
        return _native(guard, call) if out is None else out
    finally:
        state.busy = busy


def _native(guard: Guard, call: Call) -> Any:
    if call.mask is not None and type(call.mask).__name__ == "BlockMask":  # only flex attention can read one
        return _original(*call[:9], backend=_names.FLEX)
    return guard.native.run(call)
