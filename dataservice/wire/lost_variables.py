"""Runs a registered dataset whose program's variables and arguments were lost in a dispatcher's restart.

The definition holds a short, salted checksum of each variable. An executor keeps those of its worker's variables
that match. Every other variable of the program is *lost*: it is unset, and Python code that asks for it fails.
So a dataset goes on working if only variables that it never reads have changed, such as a scheduler's job id.
"""

import hmac
import os
import re
import secrets
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from dataservice import linux
from dataservice._protos.types_pb2 import Secrets, VariableChecksums
from dataservice.errors import FailedPrecondition

_OF_THE_WORKER = re.compile(
    "PATH|HOME|TMPDIR|TERM|PYTHONPATH|LD_LIBRARY_PATH|XDG_(CACHE|STATE)_HOME"
    "|DATASERVICE_(CACHE|CACHE_BYTES|INDEX|INSECURE|TOKEN_FILE|TLS_.*)|" + "|".join(linux.BINDING_VARIABLES)
)
"""The variables that describe where a process runs. The worker's values are used, whatever the program had."""

SALT = secrets.token_bytes(16)
_PLAIN_ENVIRON = type(os.environ)


def _checksum(salt: bytes, text: str, size: int) -> int:
    return int.from_bytes(hmac.digest(salt, os.fsencode(text), "sha256")[:size], "little")


def _name_checksum(salt: bytes, name: str) -> int:
    return _checksum(salt, name, 8)


def _value_checksum(salt: bytes, name: str, value: str) -> int:
    """Has only 32 bits, so that it says little about the value."""
    return _checksum(salt, f"{name}={value}", 4)


def checksums_of(program: Secrets) -> VariableChecksums:
    checksums = VariableChecksums(salt=SALT, had_arguments=len(program.arguments) > 1)
    for name, value in program.variables.items():
        if not _OF_THE_WORKER.fullmatch(name):
            checksums.values[_name_checksum(SALT, name)] = _value_checksum(SALT, name, value)
    return checksums


def unchanged(variables: Mapping[str, str], checksums: VariableChecksums) -> dict[str, str]:
    """Those of a worker's variables that the dataset may see."""
    kept = {}
    for name, value in variables.items():
        expected = checksums.values.get(_name_checksum(checksums.salt, name))
        if expected == _value_checksum(checksums.salt, name, value) or _OF_THE_WORKER.fullmatch(name):
            kept[name] = value
    return kept


class LostValueRead(BaseException):
    """Is no Exception, so that neither `ignore_errors` nor a fallback in user code hides it."""


def error_to_report(error: BaseException) -> BaseException:
    """What an executor reports for an error that ended a run."""
    if not isinstance(error, LostValueRead):
        return error
    return lost_error(str(error)).with_traceback(error.__traceback__)


def lost_error(what: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"the dataset reads {what}. The dispatcher keeps that only in memory, and has restarted. "
        "Register the dataset again, and use the id that register_dataset returns"
    )


class _GuardedEnviron(_PLAIN_ENVIRON):  # type: ignore[valid-type, misc]
    """The class of `os.environ` while variables are lost. `get`, `in` and `os.getenv` all call `__getitem__`."""

    checksums: VariableChecksums

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except KeyError:
            if _name_checksum(self.checksums.salt, name) in self.checksums.values:
                raise LostValueRead(f"the variable {name}, which had another value when it was registered") from None
            raise


class _GuardedArguments(list[str]):
    """Stands for `sys.argv` while the arguments are lost. Only the program's name may be read."""

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._refuse()
        return super().__getitem__(0)

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: object) -> NoReturn:
        raise LostValueRead("sys.argv, which held the arguments of the program that registered it")

    __iter__ = __len__ = __contains__ = copy = count = index = _refuse


def guard(checksums: VariableChecksums) -> None:
    """Makes every read of a lost variable or argument fail, until `remove_guard`."""
    _GuardedEnviron.checksums = checksums
    os.environ.__class__ = _GuardedEnviron
    if checksums.had_arguments:
        sys.argv = _GuardedArguments(sys.argv[:1])


def remove_guard() -> None:
    os.environ.__class__ = _PLAIN_ENVIRON
    if isinstance(sys.argv, _GuardedArguments):
        sys.argv = [sys.argv[0]]
