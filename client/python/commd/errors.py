"""The exceptions that commd raises."""


class Error(Exception):
    """The base of all of them."""


class InvalidArgumentError(Error, ValueError):
    """The request can never succeed as written."""


class NotFoundError(Error, LookupError):
    """No such buffer or device."""


class ConflictError(Error):
    """The rank is taken, the buffer is suspended or in use, or two operations overlapped."""


class UnavailableError(Error, ConnectionError):
    """There is no daemon, no driver, or no path between the GPUs."""


class OutOfMemoryError(Error, MemoryError):
    """The device or the arena is full, or one of the daemon's limits is reached."""


class DeadlineError(Error, TimeoutError):
    """A rank did not arrive in time."""


class MismatchError(Error):
    """Ranks gave different specs or made different calls."""


class AbortedError(Error):
    """A rank went away, or the buffer was destroyed or closed."""


class PermissionDeniedError(Error, PermissionError):
    """The buffer, the GPU or the socket is another user's."""


class InternalError(Error):
    """The operating system or the driver failed."""


class SpoiledError(Error):
    """A rank dropped out, so the last steps may not be whole. The buffer goes on without it."""


# In the order of commd::ErrorCode.
BY_CODE: tuple[type[Error], ...] = (
    InvalidArgumentError,
    NotFoundError,
    ConflictError,
    UnavailableError,
    OutOfMemoryError,
    DeadlineError,
    MismatchError,
    AbortedError,
    PermissionDeniedError,
    InternalError,
    SpoiledError,
)
