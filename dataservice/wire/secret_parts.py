"""Separates a dataset's secrets from its definition, which a dispatcher may write to disk.

The secrets are the program's environment variables, its arguments, and the *cuts*. A cut is a stretch of the
pickled code, or of the modules' source, that holds a secret. The stored blob has asterisks in that place. An
executor writes the cuts back into its private copy of the blob.

The secrets travel beside the definition, in a `Secrets` message. Every process keeps that message only in memory.
"""

import contextlib
import hmac
import pickle
import secrets
from collections.abc import Iterable, Iterator

from dataservice import redaction
from dataservice._protos.types_pb2 import Secrets
from dataservice.errors import ResourceExhausted

MAX_BYTES = 100 << 20
"""Leaves room for the definition in the message that gives an executor its dataset."""

_ID_KEY = secrets.token_bytes(32)


class Finder:
    """Finds the secrets of one dataset."""

    def __init__(self) -> None:
        self._pickles: list[bytes] = []
        self._values = set(redaction.credential_variables())

    def add_values(self, values: Iterable[str]) -> None:
        self._values.update(values)

    def add_pickle(self, pickled: bytes, options: object = None) -> None:
        """Marks a pickle within the code as secret. The strings of `options` are secret wherever else they occur."""
        self._pickles.append(pickled)
        for value in redaction.strings_in(options):
            # A signed URL is found by its form. A search for each of a million URLs would never end.
            if len(value) >= redaction.MIN_SEARCHED_LENGTH and redaction.without_signature(value) == value:
                self._values.add(value)

    def cut_code(self, code: bytes) -> tuple[bytes, list[Secrets.Cut]]:
        spans = [
            *redaction.find_values(code, [*self._pickles, *self._values]),
            *redaction.find_signatures(code, every_query=False),
        ]
        return _cut(code, spans)

    def cut_sources(self, sources: bytes, code_cuts: Iterable[Secrets.Cut]) -> tuple[bytes, list[Secrets.Cut]]:
        """Cuts only what this dataset uses. An unrelated URL in a module must not make the dataset need secrets."""
        spans = list(redaction.find_values(sources, self._values))
        used = b"\0".join(cut.data for cut in code_cuts)
        if used:
            signatures = redaction.find_signatures(sources, every_query=True)
            spans += [(start, stop) for start, stop in signatures if sources[start:stop] in used]
        return _cut(sources, spans)


def _cut(data: bytes, spans: list[redaction.Span]) -> tuple[bytes, list[Secrets.Cut]]:
    if not spans:
        return data, []
    cuts = []
    covered = 0
    for start, stop in sorted(spans):
        if stop > covered:
            start = max(start, covered)
            cuts.append(Secrets.Cut(offset=start, data=data[start:stop]))
            covered = stop
    return redaction.overwrite(data, spans), cuts


def restore(blob: memoryview, cuts: Iterable[Secrets.Cut]) -> None:
    for cut in cuts:
        blob[cut.offset : cut.offset + len(cut.data)] = cut.data


def without_secrets(text: str, message: Secrets) -> str:
    """The text with `***` in place of the dataset's secrets, and of all else that `redaction.redact` finds."""
    variables = [value for name, value in message.variables.items() if redaction.is_credential(name, value)]
    parts = [*(cut.data for cut in message.code_cuts), *message.settings]
    values = [value for part in parts for value in _strings_in(part) if len(value) >= redaction.MIN_SEARCHED_LENGTH]
    return redaction.redact(text, [*variables, *values])


def _strings_in(part: bytes) -> Iterator[str]:
    """A part is one value or a pickle. The pickle is only scanned, and never loaded."""
    if not part.startswith(pickle.PROTO):
        yield part.decode(errors="ignore")
        return
    import pickletools  # slow to import, and needed only after an error

    with contextlib.suppress(ValueError):
        for _, argument, _ in pickletools.genops(part):
            if isinstance(argument, str):
                yield argument


def assign_id(message: Secrets) -> None:
    """Equal secrets get one id within a process. The id is keyed, so nobody can test a guess against it."""
    message.ClearField("id")
    content = message.SerializeToString(deterministic=True)
    if len(content) > MAX_BYTES:
        raise ResourceExhausted(
            f"the dataset's signed URLs and other secrets have {len(content):,} bytes, and the limit is "
            f"{MAX_BYTES:,}. Read the URLs from a file, or sign each one in a map"
        )
    if content:
        message.id = hmac.new(_ID_KEY, content, "sha256").hexdigest()[:32]
