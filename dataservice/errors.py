"""The errors that the service raises. An exception from user code keeps its own type instead."""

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
    """The base of every error below."""


# The caller has something to change.


class InvalidArgument(DataServiceError, ValueError):
    """An argument, a pipeline or an element has no sound meaning."""


class NotFound(DataServiceError, LookupError):
    """The dataset, job or task does not exist, or no longer does."""


class FailedPrecondition(DataServiceError, RuntimeError):
    """The request is sound, but cannot work in this set-up."""


class ResourceExhausted(DataServiceError):
    """A stated limit was passed."""


class Unauthenticated(DataServiceError):
    """This process and the server do not hold the same token, or a certificate was not accepted."""


class UserCodeError(DataServiceError, RuntimeError):
    """User code killed its executor, or raised something that cannot be raised in the loop."""


class Cancelled(DataServiceError):
    """The caller closed the loader or cancelled the client."""


# The cluster or the network is at fault, and trying again may work.


class Unavailable(DataServiceError, ConnectionError):
    """A server cannot be reached, or the connection to it broke."""


class DeadlineExceeded(DataServiceError, TimeoutError, RuntimeError):
    """The timeout passed."""


class DataLoss(DataServiceError):
    """Bytes arrived damaged."""


# We are at fault.


class Internal(DataServiceError):
    """A bug in dataservice."""
