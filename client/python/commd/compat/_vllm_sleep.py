"""Lets go of the drop-ins' buffers while vLLM sleeps, or is ready for a snapshot."""

import importlib
from typing import Any

from commd.compat import _checkpoints
from commd.compat._custom_sums import EngineClass
from commd.compat._vllm_moe import MoePath

# Groups that may reach into other engines of a data-parallel deployment.
_ACROSS_ENGINES = ("dp", "ep", "eplb", "world")


class _Communicator(MoePath):
    """vLLM makes these calls on all ranks of its group."""

    def suspend(self) -> None:
        super().suspend()
        _checkpoints.prepare(self)

    def resume(self) -> None:
        _checkpoints.restore(self)
        super().resume()

    def checkpoint_prepare(self) -> None:
        super().checkpoint_prepare()
        _checkpoints.prepare(self)

    def checkpoint_restore(self) -> None:
        _checkpoints.restore(self, self.cpu_group)
        super().checkpoint_restore()


class _Worker(EngineClass):  # type: ignore[misc]
    """By default, its sleep does not tell the communicators. Engines may be woken one by one, so
    the buffers that they share stay, or the first would wait for the rest."""

    def sleep(self, *arguments: Any, **options: Any) -> None:
        super().sleep(*arguments, **options)
        for communicator in self._commd_communicators():
            _checkpoints.prepare(communicator)

    def wake_up(self, *arguments: Any, **options: Any) -> None:
        for communicator in self._commd_communicators():
            _checkpoints.restore(communicator)
        super().wake_up(*arguments, **options)

    def _commd_communicators(self) -> list[Any]:
        is_alone = self.parallel_config.data_parallel_size == 1
        groups = importlib.import_module("vllm.distributed.parallel_state")._groups
        found = [
            getattr(reference(), "device_communicator", None)
            for name, reference in groups.items()
            if is_alone or name.partition(":")[0] not in _ACROSS_ENGINES
        ]
        return [communicator for communicator in found if communicator is not None]


EXTENSIONS = {"CudaCommunicator": _Communicator, "Worker": _Worker}
