"""Tells what a store's fault means, and tries again where that can help.

A driver's exceptions hold the URL and often the credentials, in their text and in their attributes. None of them
leaves this package, not even as the cause or the context of another error.
"""

import logging
import os
import re
import time
import urllib.parse
from collections.abc import Callable
from typing import TypeVar

from dataservice import redaction
from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import DataServiceError, FailedPrecondition, Unavailable
from dataservice.redaction import without_signature

logger = logging.getLogger("dataservice")

RETRY_SECONDS = (0.25, 1.0, 4.0, 10.0)
"""The pauses between the tries of one request."""

STALL_SECONDS = 30.0
"""A try fails when its connection has been silent for this long."""

RANGE_PAST_END = 416

_MAX_ASKED_PAUSE_SECONDS = 60.0
_ABSENT_STATUSES = (404, 410)
_REFUSING_STATUSES = (401, 402, 403, 405, 407, 451, 501)
_REFUSING_TYPES = re.compile("Credentials|Authentication|CertVerification|CertificateError")
_REFUSING_TEXTS = ("Forbidden", "Bucket is requester pays")  # gcsfs raises plain errors that start with these
_INVALID_URL = re.compile("InvalidURL|ValueError: Invalid URL", re.IGNORECASE)  # as http.client and aiohttp say it
_MIN_HIDDEN_LENGTH = 4

_Result = TypeVar("_Result")

_waiting: dict[tuple[object, ...], object] = {}
"""By process, store and pause: the request that has warned."""


def retried(url: str, storage_options: StorageOptions, attempt: Callable[[], _Result], verb: str = "read") -> _Result:
    """The result of `attempt`, which is called again after a fault that may pass.

    Raises:
        FileNotFoundError: The store has no such object.
        FailedPrecondition: The store refuses the request.
        Unavailable: Every try has failed.
    """
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except Exception as error:
            failure = _translate(error, url, storage_options, verb)
            asked_pause = _asked_pause(error)
        if not isinstance(failure, Unavailable):
            raise failure  # outside the except block, so that it has no context
        name = without_signature(url)
        pause = next(pauses, None)
        if pause is None:
            raise Unavailable(f"{name} could not be {verb} in {len(RETRY_SECONDS) + 1} tries ({failure})")
        _warn_and_wait(name, f"could not be {verb} ({failure})", max(pause, asked_pause))


def _warn_and_wait(name: str, complaint: str, seconds: float) -> None:
    """When a store goes away, all of a process's requests fail together. Only one of those that wait alike warns."""
    key = (os.getpid(), *name.split("/", 3)[:3], seconds)
    caller = object()
    is_first = _waiting.setdefault(key, caller) is caller
    try:
        if is_first:
            logger.warning("%s %s. Trying again in %g s", name, complaint, seconds)
        time.sleep(seconds)
    finally:
        if is_first:
            del _waiting[key]


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a driver's error. Each library keeps it in another place."""
    for fault in (error, error.__cause__):
        response = getattr(fault, "response", None)
        if isinstance(response, dict):  # botocore
            statuses = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        elif hasattr(fault, "status"):  # aiohttp, and this package
            statuses = [getattr(fault, "status", None)]
        else:  # the Hub and Azure, then gcsfs
            statuses = [getattr(response, "status_code", None), getattr(fault, "code", None)]
        for status in statuses:
            if isinstance(status, int) and status >= 400:
                return status
    return None


def is_refusal(error: BaseException) -> bool:
    if isinstance(error, PermissionError) or status_of(error) in _REFUSING_STATUSES:
        return True
    if any(_REFUSING_TYPES.search(type(fault).__name__) for fault in (error, error.__cause__)):
        return True
    return type(error) in (OSError, ValueError) and str(error).startswith(_REFUSING_TEXTS)


def is_absence(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError) or status_of(error) in _ABSENT_STATUSES


def describe(fault: BaseException, url: str, storage_options: StorageOptions) -> str:
    """The fault's type and text, without secrets. A driver may quote a part of one, or quote it in another form."""
    secrets = list(redaction.strings_in(storage_options))
    name = without_signature(url)
    for whole in [*secrets, url]:
        parts = re.split(r"[\s:/@?&=]", whole)
        secrets += [part for part in parts if part not in name]
    secrets += [urllib.parse.unquote(secret) for secret in secrets]
    hidden = [secret for secret in secrets if len(secret) >= _MIN_HIDDEN_LENGTH]
    variables = [value.strip() for value in os.environ.values()]
    hidden += [value for value in variables if len(value) >= redaction.MIN_SEARCHED_LENGTH]
    return f"{type(fault).__name__}: {redaction.redact(str(fault).replace(url, name), hidden)}"


def _translate(error: Exception, url: str, storage_options: StorageOptions, verb: str) -> Exception:
    """A new error to raise in place of the driver's. Only after an Unavailable is another try worthwhile."""
    name = without_signature(url)
    if isinstance(error, DataServiceError):
        return type(error)(*error.args)
    if is_refusal(error):  # first, because the Hub's driver reports a 401 as a missing file
        description = describe(error, url, storage_options)
        return FailedPrecondition(f"{name} may not be {verb} ({description}). Check storage_options")
    if is_absence(error):
        return FileNotFoundError(name)
    description = describe(error, url, storage_options)
    if isinstance(error, TypeError):
        return TypeError(f"{name} cannot be {verb} ({description}). Check storage_options")
    if _INVALID_URL.match(description):
        return FailedPrecondition(f"{name} is not a valid URL ({description})")
    if isinstance(error, NotImplementedError):
        return FailedPrecondition(f"{name} cannot be {verb} by its driver ({description})")
    return Unavailable(description)


def _asked_pause(error: Exception) -> float:
    """The seconds in the Retry-After header of a store that is busy."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    seconds = str(headers.get("Retry-After", ""))
    return min(float(seconds), _MAX_ASKED_PAUSE_SECONDS) if seconds.isdecimal() else 0.0
