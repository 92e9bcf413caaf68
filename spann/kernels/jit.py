"""Decorators that compile functions. Numba is imported only when the first kernel is called.

All of them disable Numba's reference counting, so passing an array has no overhead and no kernel
can allocate.
"""

import threading
from collections.abc import Callable
from functools import update_wrapper, wraps
from importlib import import_module
from typing import Any, cast

import numpy as np

to_int64 = cast(Callable[[Any], int], np.int64)
"""Cast to int64 in a kernel, where `int()` would leave a narrower type unchanged."""

_OPTIONS = {"_nrt": False, "error_model": "numpy"}

_registration_lock = threading.RLock()
_pending: list[Callable[[], object]] | None = []


class _LazyModule:
    """A module that is imported on first attribute access, for code that runs at compile time."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


types: Any = _LazyModule("numba.core.types")
cgutils: Any = _LazyModule("numba.core.cgutils")
_extending: Any = _LazyModule("numba.extending")
_compiler: Any = _LazyModule(f"{__package__}.compiler")


def _defer_registration(register: Callable[[], object]) -> None:
    with _registration_lock:
        register() if _pending is None else _pending.append(register)


def initialize_numba() -> None:
    """Import Numba and run the pending registrations."""
    global _pending
    with _registration_lock:
        for register in _pending or ():
            register()
        _pending = None


class Deferred:
    """A lazy proxy for the Numba object that `factory` returns. Python and kernels can call it."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.target: Any = None
        _defer_registration(lambda: setattr(self, "target", factory()))

    def __call__(self, *arguments: Any) -> Any:
        if _pending is not None:
            initialize_numba()
        return self.target(*arguments)

    @property
    def _numba_type_(self) -> Any:
        return _compiler.resolve_type(self.target)


def intrinsic(typer: Callable[..., Any]) -> Any:
    return Deferred(lambda: _extending.intrinsic(typer))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    deferred = Deferred(lambda: _compiler.make_cached_dispatcher(function, **_OPTIONS))
    return cast(Function, update_wrapper(deferred, function))


def jitable[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function into the kernels that call it."""
    _defer_registration(lambda: _extending.register_jitable(**_OPTIONS | options)(function))
    return function


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jitable`, but force inlining, for a function whose call overhead is measurable."""
    return jitable(function, forceinline=True)


def monomorphic_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, but it skips Numba's dispatch after the first call.

    Inferring the types of nested tuples takes longer than a centroid search. Later calls are
    therefore not type-checked, and must pass the same argument types as the first.
    """
    deferred: Any = kernel(function)
    compiled: Any = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            initialize_numba()
            compiled = deferred.target.compile(tuple(map(_compiler.typeof, arguments)))
        return compiled(*arguments)

    return cast(Function, call)
