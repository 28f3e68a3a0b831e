"""Recognises secrets, so that they can be kept out of messages and files.

A secret is a value in `storage_options`, the signature of a URL, or the value of an environment variable that holds
a credential. A URL's signature is its query and its login (`user:password@`).
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

MIN_SEARCHED_LENGTH = 8
"""A shorter value would be found by chance in unrelated text."""

Span: TypeAlias = tuple[int, int]
"""The start and the stop of some bytes."""

# These patterns match only printable ASCII. In a pickle, a match therefore ends where its string ends.
_NOT_IN_URL = rb'\x00-\x20"<>\x7f-\xff'
_LOGIN = re.compile(
    rb"""://(
        [^%b/@?:]* : (?![0-9]*/) [^%b@]{1,4096}      # A password may hold a slash. A port is no password.
        | (?:(?<=http://)|(?<=https://)) [^%b/@?]+   # Over HTTP, a token may stand alone.
    )@"""
    % (_NOT_IN_URL, _NOT_IN_URL, _NOT_IN_URL),
    re.VERBOSE,
)
_QUERY = re.compile(rb"://[^%b?]{0,4096}\?([^%b']+)" % (_NOT_IN_URL, _NOT_IN_URL))
_SIGNING_PARAMETER = re.compile(rb"(sig|signature|token|key|credential|password|secret)=", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(KEY|PASS|DSN)(_|$)|_PWD$|(APIKEY|SECRET|TOKEN|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|CONNECTION_STRING)(_|$)",
    re.IGNORECASE,
)


class SecretDict(dict[Any, Any]):
    """A dict whose values are never printed, and never stored with a dataset's definition."""

    def __repr__(self) -> str:
        return f"<{len(self)} secret values>"


def without_signature(url: str) -> str:
    """The URL as messages may show it. A local path is returned as it is."""
    protocol, separator, rest = url.partition("://")
    if not separator or "/" in protocol:
        return url
    is_http = protocol.lower().startswith("http")
    before_query, _, query = rest.partition("?")
    if is_http or _SIGNING_PARAMETER.search(os.fsencode(query)):  # an object's name may hold a question mark
        rest = before_query
    host, slash, path = rest.partition("/")
    if "@" in host:
        has_login = is_http or ":" in host  # Azure writes container@account
        if has_login:
            rest = host.rpartition("@")[2] + slash + path
    elif re.fullmatch(r"[^:\[]*:[0-9]*[^0-9].*", host) and "@" in path:  # the password holds a slash
        rest = path.partition("@")[2]
    return f"{protocol}://{rest}"


def strings_in(value: object) -> Iterator[str]:
    """The strings among the values of nested dicts, lists and tuples."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(part)


def is_credential(name: str, value: str) -> bool:
    """Whether the name says that the value is a credential, and the value is not a path to one."""
    return len(value) >= MIN_SEARCHED_LENGTH and not os.path.isabs(value) and bool(_CREDENTIAL_NAME.search(name))


def credential_variables() -> list[str]:
    """The values of the environment variables that hold a credential."""
    return [value.strip() for name, value in os.environ.items() if is_credential(name, value.strip())]


def find_signatures(data: bytes, *, every_query: bool) -> Iterator[Span]:
    """Without `every_query`, a query counts only if it has a parameter such as `Signature=` or `token=`."""
    for login in _LOGIN.finditer(data):
        yield login.span(1)
    for query in _QUERY.finditer(data):
        if every_query or _SIGNING_PARAMETER.search(query[1]):
            yield query.span(1)


def find_values(data: bytes, values: Iterable[str | bytes]) -> Iterator[Span]:
    for value in values:
        wanted = _encoded(value) if isinstance(value, str) else value
        start = data.find(wanted)
        while start >= 0:
            yield start, start + len(wanted)
            start = data.find(wanted, start + len(wanted))


def overwrite(data: bytes, spans: Iterable[Span]) -> bytes:
    """Puts an asterisk in place of each byte of the spans."""
    changed = bytearray(data)
    for start, stop in spans:
        changed[start:stop] = b"*" * (stop - start)
    return bytes(changed)


def redact_bytes(data: bytes, values: Iterable[str] = ()) -> bytes:
    """Overwrites URL signatures, credential variables and `values`. The length stays, so a pickle still loads."""
    spans = [*find_signatures(data, every_query=True), *find_values(data, [*credential_variables(), *values])]
    return overwrite(data, spans)


def redact(text: str, values: Iterable[str] = ()) -> str:
    """The text with `***` in place of URL signatures, credential variables and `values`."""
    redacted = redact_bytes(_encoded(text), values).decode(errors="surrogatepass")
    return text if redacted == text else re.sub(r"\*{4,}", "***", redacted)


def _encoded(text: str) -> bytes:
    """As a pickle holds it."""
    return text.encode(errors="surrogatepass")
