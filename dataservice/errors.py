"""The errors that dataservice raises. An exception from user code keeps its own type instead.

Most of them also derive from the built-in exception with the same meaning, so `except ValueError` catches
`InvalidArgument`. An argument of the wrong type raises a plain `TypeError`.
"""

__all__ = [
    "Cancelled",
    "DataLoss",
    "DataServiceError",
    "DeadlineExceeded",
    "FailedPrecondition",
    "Internal",
    "InvalidArgument",
    "NotFound",
    "ResourceExhausted",
    "Unauthenticated",
    "Unavailable",
    "UserCodeError",
]


class DataServiceError(Exception):
    """The base class of all errors of dataservice.

    Examples:
        >>> try:
        ...     Dataset.range(10).batch(0)
        ... except ds.errors.DataServiceError as error:
        ...     print(type(error).__name__, isinstance(error, ValueError))
        InvalidArgument True
    """


# The caller has something to change.


class InvalidArgument(DataServiceError, ValueError):
    """An argument, a pipeline or an element is not valid. It is also a `ValueError`."""


class NotFound(DataServiceError, LookupError):
    """A dataset, job, task or device does not exist, or no longer does. It is also a `LookupError`."""


class FailedPrecondition(DataServiceError, RuntimeError):
    """The request is valid, but cannot work in this set-up. It is also a `RuntimeError`.

    Typical causes are another Python version on a worker, a state that comes from another pipeline, and a server that
    keeps dying after its restarts.
    """


class ResourceExhausted(DataServiceError):
    """A limit was passed, or too few GPUs are free. docs/limits.md lists the limits."""


class Unauthenticated(DataServiceError):
    """This process and the server do not hold the same token, or a certificate was refused. See docs/security.md."""


class UserCodeError(DataServiceError, RuntimeError):
    """User code failed in a way that its own exception cannot report. It is also a `RuntimeError`.

    A sample has killed three executors, has called `sys.exit()`, or has raised an exception that cannot be loaded in
    the training program.
    """


class Cancelled(DataServiceError):
    """The loader or client was closed, or the job or the wait was cancelled."""


# The cluster or the network is at fault, and trying again may work.


class Unavailable(DataServiceError, ConnectionError):
    """A server cannot be reached, or the connection to it broke. It is also a `ConnectionError`.

    A loader keeps trying by itself, until its `timeout` passes.
    """


class DeadlineExceeded(DataServiceError, TimeoutError, RuntimeError):
    """A timeout passed. The message says what was being waited for.

    It is also a `TimeoutError`, and a `RuntimeError` like the error of PyTorch's `DataLoader`.
    """


class DataLoss(DataServiceError):
    """A file is truncated or damaged, or bytes arrived damaged over the network.

    A loader recovers from damage on the network by itself. `Dataset.ignore_errors` skips the elements of damaged files.
    """


# We are at fault.


class Internal(DataServiceError):
    """A bug in dataservice. Please report it, with the output of `dataservice doctor`."""
