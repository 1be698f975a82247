"""DeepEP's events, and the stream on which its asynchronous calls run."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from commd import _frameworks
from commd._frameworks import Framework, FrameworkName
from commd.errors import InvalidArgumentError

Result = TypeVar("Result")


class EventHandle:
    """Marks where the current stream is. Without a GPU there is nothing to mark."""

    def __init__(self, framework: FrameworkName | Framework | None = None) -> None:
        library = framework if isinstance(framework, Framework) else _frameworks.named(framework)
        self._event = None
        if library.uses_gpu():
            self._cuda = library.module.cuda
            self._event = self._cuda.Event()
            self._event.record()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._cuda.current_stream().wait_event(self._event)


class EventOverlap:
    def __init__(self, event: Any = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._releases_at_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self.hook_after_wait is not None:
            raise InvalidArgumentError("this EventOverlap has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases_at_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait(self._releases_at_exit)
        self._releases_at_exit = False


def wait_for(event: Any) -> bool:
    """Makes the current stream wait for a handle or an overlap. False if it holds no event."""
    handle = getattr(event, "event", event)
    if handle is not None:
        handle.current_stream_wait()
    return handle is not None


class Overlap:
    """Runs a call on the current stream, or for PyTorch on a stream of its own."""

    def __init__(self, library: Framework, device: int | None) -> None:
        self.library, self.device, module = library, device, library.module
        has_stream = device is not None and module.__name__ == "torch"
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
            return result, EventOverlap(EventHandle(self.library) if asynchronous else None)
        cuda = self.library.module.cuda
        caller = cuda.current_stream()
        cuda.set_stream(stream)
        try:
            if not wait_for(previous_event):
                stream.wait_stream(caller)
            result = call()
            event = EventHandle(self.library)
        finally:
            cuda.set_stream(caller)
        for tensor in _tensors_in((inputs, result)):
            tensor.record_stream(stream)
            tensor.record_stream(caller)
        return result, EventOverlap(event)

    def pin(self, hook: Callable[[], None]) -> Callable[[], None]:
        """Makes a hook work on the stream that is current now, as DeepEP's do.

        A stream from which it is called instead waits for that work. A hook works only once; after
        that it just makes its caller's stream wait.
        """
        library, device = self.library, self.device
        if device is None:
            return hook
        stream, handle, is_due = library.current_stream(device), library.stream(device), True

        def pinned() -> None:
            nonlocal is_due
            if is_due and library.stream(device) != handle:
                with library.use_stream(stream):
                    hook()
                library.current_stream(device).wait_stream(stream)
            else:
                hook()
            is_due = False

        return pinned


def _tensors_in(value: Any) -> Iterator[Any]:
    if hasattr(value, "record_stream"):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
