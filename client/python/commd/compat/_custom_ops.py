"""Makes operations PyTorch custom ops, which only compiled code pays for."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_declared: dict[str, tuple[str, Callable[..., None]]] = {}
_registered: dict[str, Any] = {}
_constants: list[Callable[..., Any]] = []
_library: Any = None
_is_compiling: Callable[[], bool] = bool


def custom_op(name: str, parameters: str) -> Callable[[Function], Function]:
    """For a function that takes its arguments in order, and only writes to some of them."""

    def declare(function: Function) -> Function:
        _declared[name] = f"{name}({parameters}) -> ()", function
        if _library is not None:
            register_if_torch_is_loaded()

        @functools.wraps(function)
        def call(*arguments: Any) -> None:
            if _is_compiling():
                _registered[name](*arguments)
            else:
                function(*arguments)

        return cast(Function, call)

    return declare


def constant(function: Function) -> Function:
    """For a function that the compiler should call, and not look into."""
    _constants.append(function)
    return function


def register_if_torch_is_loaded() -> None:
    """Defines `torch.ops.commd`."""
    global _library, _is_compiling
    torch: Any = sys.modules.get("torch")
    # Paddle can put a likeness of itself under that name.
    if not getattr(getattr(torch, "Tensor", None), "__module__", "").startswith("torch"):
        return
    _library = _library or torch.library.Library("commd", "DEF")
    _is_compiling = torch.compiler.is_compiling
    for function in _constants:
        torch.compiler.assume_constant_result(function)
    for name in _declared.keys() - _registered.keys():
        schema, function = _declared[name]
        _library.define(schema)
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"commd::{name}", lambda *arguments: None, lib=_library)
        _registered[name] = getattr(torch.ops.commd, name).default
