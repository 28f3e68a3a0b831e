"""An exception from user code, as a value that takes the failed element's place."""

import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataservice import pickling
from dataservice.errors import UserCodeError
from dataservice.redaction import redact

USER_ERRORS = (Exception, SystemExit)
MAX_SHARDS = 1 << 22

_RECORD_BITS = 40
_LISTED_SAMPLES = 8
_MAX_TEXT = 50_000
_MAX_PICKLE = 16 << 20


def record_origin(shard: int, record: int) -> int:
    """The source index of a streamed record. Those of indexed sources are not negative."""
    return ~(shard << _RECORD_BITS | record)


def name_samples(origins: Sequence[int]) -> str:
    def name(origin: int) -> str:
        return str(origin) if origin >= 0 else f"{~origin % (1 << _RECORD_BITS)} of shard {~origin >> _RECORD_BITS}"

    unique = list(dict.fromkeys(origins))
    more = f" and {len(unique) - _LISTED_SAMPLES} more" if len(unique) > _LISTED_SAMPLES else ""
    return f"sample{'s' if len(unique) > 1 else ''} {', '.join(map(name, unique[:_LISTED_SAMPLES]))}{more}"


class RemoteTraceback(Exception):
    """Shows where user code raised on a worker, as the cause of the error in the loop."""


@dataclass(eq=False)
class Failure:
    error: BaseException
    place: str
    """Such as "in map(decode), at sample 7"."""
    remote_traceback: str = ""
    skipped_by: int | None = None
    """The number of the `ignore_errors` step that skipped it."""
    final: bool = False
    """It ended an earlier stage, so there is nothing after it to go on with."""

    @property
    def summary(self) -> str:
        """For logs and snapshots."""
        return redact(f"{type(self.error).__qualname__} {self.place}: {_message(self.error)}")

    def exception(self) -> BaseException:
        """The error to raise in the loop: of the original type, and saying where it happened."""
        error = self.error
        if isinstance(error, StopIteration):  # it would end the loop in silence
            error = RuntimeError("user code raised StopIteration")
            error.__cause__ = self.error
        elif isinstance(error, SystemExit) and not _is_from_signal_handler(error):  # it would end the program
            error = UserCodeError(f"user code called sys.exit({_message(error)})")
            error.__cause__ = self.error
        plain = type(error).__str__ in (BaseException.__str__, OSError.__str__, ImportError.__str__)
        if plain and len(error.args) == 1 and _message(error) == error.args[0] and not hasattr(error, "msg"):
            if not error.args[0].endswith(f"({self.place})"):
                error.args = (f"{error.args[0]} ({self.place})",)
        else:
            notes = vars(error).setdefault("__notes__", [])
            if f"Raised {self.place}." not in notes:
                notes.append(f"Raised {self.place}.")
        if self.remote_traceback:
            error.__cause__ = RemoteTraceback(f"on a worker, {self.place}:\n{self.remote_traceback}")
        elif not hasattr(error, "add_note") and hasattr(error, "__notes__") and error.__cause__ is None:
            error.__cause__ = RemoteTraceback(self.place)  # Python 3.10 prints no notes
        return error

    def __reduce__(self) -> Any:
        text = self.remote_traceback or "".join(traceback.format_exception(self.error)).rstrip()
        if len(text) > _MAX_TEXT:
            text = f"{text[: _MAX_TEXT // 2]}\n[...]\n{text[-_MAX_TEXT // 2 :]}"
        name = f"{type(self.error).__qualname__}: {_message(self.error)}"
        return _revive, (_pickle_error(self.error), name, self.place, text)


def _is_from_signal_handler(error: BaseException) -> bool:
    """In the inline run, the program's own handler may call sys.exit() while a step is running."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers]  # looks into a functools.partial
    codes = [getattr(function, "__code__", None) for function in functions]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_TEXT]
    except Exception:
        return "<its __str__ raised>"


class _Rebuilt:
    """Unpickles as an exception whose `__init__` does not run: many take other arguments than they store."""

    def __init__(self, kind: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self.parts = kind, args, attributes

    def __reduce__(self) -> Any:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _pickle_error(error: BaseException) -> bytes:
    """The most faithful form that loads again with the same type and message."""
    kind = type(error)
    message = _message(error)
    attributes = {name: value for name, value in vars(error).items() if _round_trip(value)[0]}
    fallback = b""
    for form in (error, _Rebuilt(kind, error.args, attributes), _Rebuilt(kind, (message,), attributes)):
        pickled, loaded = _round_trip(form)
        if type(loaded) is kind and _message(loaded) == message:
            return pickled
        if type(loaded) is kind and _message(loaded):  # as when the message shows an object's address
            fallback = fallback or pickled
    return fallback


def _round_trip(value: Any) -> tuple[bytes, Any]:
    try:
        pickled = pickling.dumps(value)
        return (pickled, pickling.loads(pickled)) if len(pickled) <= _MAX_PICKLE else (b"", None)
    except Exception:
        return b"", None


def _revive(pickled: bytes, name: str, place: str, text: str) -> Failure:
    try:
        error = pickling.loads_stored(pickled)
    except Exception:  # its class may exist only on the worker
        error = UserCodeError(name)
    return Failure(error, place, text)
