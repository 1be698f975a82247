"""Running code when another library's module is imported, and standing in if it cannot be."""

import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Hook(NamedTuple):
    imported: Callable[[ModuleType], None] | None
    """Gets the real module, once that has run."""
    stand_in: Callable[[ModuleType], None] | None = None
    """Fills an empty module, if there is no real one or it raises."""
    failed: Callable[[str, Exception], None] | None = None
    """Hears that the real one raised, before any stand-in is made. It may raise another error."""


def watch(name: str, hook: Hook) -> None:
    """Calls the hook when the module is imported, or now if it has been."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.hooks[name] = hook
    if sys.modules.get(name) is not None and hook.imported is not None:
        hook.imported(sys.modules[name])


class _Loader(importlib.abc.Loader):
    def __init__(self, hook: Hook, real: Any) -> None:
        self._hook, self._real = hook, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        hook = self._hook
        is_real = self._real is not None and self._run_real(module)
        fill = hook.imported if is_real else hook.stand_in
        if fill is not None:
            fill(module)

    def _run_real(self, module: ModuleType) -> bool:
        """False if it raised and has a stand-in, for which the module has been emptied."""
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._real
        blank = dict(vars(module))
        try:
            self._real.exec_module(module)
        except Exception as error:
            if self._hook.failed is not None:
                self._hook.failed(module.__name__, error)
            if self._hook.stand_in is None:
                raise
            vars(module).clear()
            vars(module).update(blank, __path__=[])
            for name in [name for name in sys.modules if name.startswith(f"{module.__name__}.")]:
                del sys.modules[name]
            return False
        return True


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}
        self._asking: set[str] = set()  # Another finder may ask all the rest, as this one does.

    def find_spec(
        self, name: str, path: Sequence[str] | None, module: ModuleType | None = None
    ) -> ModuleSpec | None:
        hook = self.hooks.get(name)
        if hook is None or name in self._asking:
            return None
        self._asking.add(name)
        try:
            specs = (finder.find_spec(name, path, module) for finder in list(sys.meta_path))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(hook, spec.loader)
            return spec
        if hook.stand_in is None:
            return spec
        return ModuleSpec(name, _Loader(hook, None), is_package=True)


_finder = _Finder()
