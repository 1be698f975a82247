"""Makes operations PyTorch custom ops, which only compiled code pays for.

They are defined as soon as PyTorch is imported, since code from a compile cache calls them without
having been traced. For the same reason their arguments must mean the same in every run.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from commd.compat import _imports

Function = TypeVar("Function", bound=Callable[..., Any])

_declared: dict[str, tuple[str, Callable[..., None]]] = {}
_defined: dict[str, Any] = {}
_torch: Any = None
_library: Any = None
_is_compiling: Callable[[], bool] = bool


def is_compiling() -> bool:
    return _is_compiling()


def torch_module() -> Any:
    return _torch


def custom_op(name: str, parameters: str) -> Callable[[Function], Function]:
    """For a function that takes its arguments in order, and only writes to some of them."""

    def declare(function: Function) -> Function:
        _declared[name] = f"{name}({parameters}) -> ()", function
        if _library is not None:
            _define(name)

        @functools.wraps(function)
        def call(*arguments: Any) -> None:
            if _is_compiling():
                _defined[name](*arguments)
            else:
                function(*arguments)

        return cast(Function, call)

    return declare


def _define(name: str) -> None:
    schema, function = _declared[name]
    _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, lambda *arguments: None, "Meta")
    _defined[name] = getattr(_torch.ops.commd, name).default


def _define_all(torch: Any) -> None:
    global _torch, _library, _is_compiling
    # Paddle can put a likeness of itself under that name.
    if _library or not getattr(getattr(torch, "Tensor", None), "__module__", "").startswith(
        "torch"
    ):
        return
    _torch, _library = torch, torch.library.Library("commd", "DEF")
    _is_compiling = torch.compiler.is_compiling
    for name in _declared:
        _define(name)


_imports.watch("torch", _imports.Hook(_define_all))
