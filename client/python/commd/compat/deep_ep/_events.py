"""DeepEP's events, and the stream on which its asynchronous calls run."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from commd import _frameworks
from commd._frameworks import FrameworkName

Result = TypeVar("Result")


class EventHandle:
    """Marks where the current stream is. Without a GPU there is nothing to mark."""

    def __init__(self, framework: FrameworkName | None = None) -> None:
        self._cuda = getattr(_frameworks.named(framework).module, "cuda", None)
        self._event = None
        if self._cuda is not None and self._cuda.is_available():
            self._event = self._cuda.Event()
            self._event.record()

    def current_stream_wait(self) -> None:
        if self._cuda is not None and self._event is not None:
            self._cuda.current_stream().wait_event(self._event)


class EventOverlap:
    def __init__(self, event: Any = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()


def wait_for(event: Any) -> bool:
    """Makes the current stream wait for a handle or an overlap. False if it holds no event."""
    handle = getattr(event, "event", event)
    if handle is not None:
        handle.current_stream_wait()
    return handle is not None


class Overlap:
    """Runs a call on the current stream, or for PyTorch on a stream of its own."""

    def __init__(self, framework: FrameworkName | None, on_gpu: bool) -> None:
        self._framework = framework
        self.library = _frameworks.named(framework)
        module = self.library.module
        self.device = self.library.current_device() if on_gpu else None
        has_stream = on_gpu and module.__name__ == "torch"
        self._stream = module.cuda.Stream(priority=-1) if has_stream else None

    def stream(self) -> Any:
        if self._stream is None and self.device is not None:
            return self.library.current_stream(self.device)
        return self._stream

    def run(
        self, call: Callable[[], Result], inputs: Any, previous_event: Any, asynchronous: bool
    ) -> tuple[Result, EventOverlap]:
        """`inputs` and the result hold every tensor that the call uses and does not free."""
        stream = self._stream
        if not asynchronous or stream is None:
            wait_for(previous_event)
            result = call()
            return result, EventOverlap(EventHandle(self._framework) if asynchronous else None)
        cuda = self.library.module.cuda
        caller = cuda.current_stream()
        cuda.set_stream(stream)
        try:
            if not wait_for(previous_event):
                stream.wait_stream(caller)
            result = call()
            event = EventHandle(self._framework)
        finally:
            cuda.set_stream(caller)
        for tensor in _tensors_in((inputs, result)):
            tensor.record_stream(stream)
            tensor.record_stream(caller)
        return result, EventOverlap(event)


def _tensors_in(value: Any) -> Iterator[Any]:
    if hasattr(value, "record_stream"):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
