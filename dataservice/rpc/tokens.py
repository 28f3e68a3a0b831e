"""Where a process finds the tokens that it holds."""

import codecs
import hmac
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from dataservice import arguments, atomic_file
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.rpc.addresses import split_address
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE, TOKEN_VARIABLE

FILE_VARIABLE = "DATASERVICE_TOKEN_FILE"
MIN_LENGTH = 16
MAX_LENGTH = 1024

_ADVICE = "Make one with `openssl rand -hex 32`"
_MAX_FILE_BYTES = 8 * MAX_LENGTH
_OF_LOCAL_CLUSTER = re.compile(r"local-([0-9a-f]{32})-[0-9a-f]{64}")


class Token:
    """A shared secret, which no repr or error shows. `source` says where it came from."""

    def __init__(self, text: str, source: str) -> None:
        text = text.strip()
        if not MIN_LENGTH <= len(text) <= MAX_LENGTH:
            size = f"has {len(text)} characters" if text else "is empty"
            raise InvalidArgument(f"the token in {source} {size}, and needs {MIN_LENGTH} to {MAX_LENGTH}. {_ADVICE}")
        if not (text.isascii() and text.isprintable()):
            raise InvalidArgument(f"the token in {source} must be one line of printable ASCII. {_ADVICE}")
        self._secret = text.encode()
        self.source = source
        local = _OF_LOCAL_CLUSTER.fullmatch(text)
        self.cluster = local[1] if local else ""
        """The public name of the LocalCluster that it was made for, if any."""

    def __repr__(self) -> str:
        return f"<the token in {self.source}>"

    def reveal(self) -> str:
        return self._secret.decode()

    def sign(self, *words: str) -> str:
        return hmac.digest(self._secret, "\0".join(words).encode(errors="replace"), "sha256").hex()

    def matches(self, text: str) -> bool:
        """In constant time. Comparing signatures hides the length too."""
        return hmac.compare_digest(self.sign("bearer", text), self.sign("bearer", self.reveal()))


_remembered: dict[tuple[str, int], Token] = {}

# Out of the environment, so that user code neither prints it nor passes it on.
_handed_text = os.environ.pop(HANDED_TOKEN_VARIABLE, None)
handed = None if _handed_text is None else Token(_handed_text, "the parent process")
"""What a LocalCluster gave its server, or a worker its executor."""


def remember(address: str, token: str) -> None:
    """Makes this process use `token` for the service at `address`, and for that service's workers."""
    _remembered[split_address(address)] = Token(arguments.text("token", token), f"remember({address!r})")


def from_file(path: str | os.PathLike[str]) -> Token:
    source = f"the file {os.fspath(path)!r}"
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        if len(os.fspath(path)) >= MIN_LENGTH and not {"/", "."} & set(os.fspath(path)):
            source = "the token file, whose name looks like a token itself"
        raise InvalidArgument(f"cannot read a token from {source}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidArgument(f"{source} is too long for a token, which has at most {MAX_LENGTH} characters")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return Token(data.decode("utf-16" if wide else "utf-8-sig", "replace"), source)


def explicit() -> Token | None:
    """The token that the environment gives."""
    if TOKEN_VARIABLE in os.environ:
        return Token(os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE)
    return from_file(os.environ[FILE_VARIABLE]) if FILE_VARIABLE in os.environ else None


def personal() -> Token:
    """The token in this user's own file, which is made on first use."""
    for token in _personal_tokens():
        return token
    faults = []
    for path in _personal_paths():
        try:
            _create(path)
            return from_file(path)
        except OSError as error:
            faults.append(f"{path}: {error.strerror or error}")
    raise FailedPrecondition(f"cannot make a token file ({'; '.join(faults)}). Set {TOKEN_VARIABLE}")


def for_local_cluster() -> Token:
    """A new token, which this user's other processes can work out from the cluster's public name."""
    try:
        parent = personal()
    except (FailedPrecondition, InvalidArgument):  # then the cluster serves this process and its forks alone
        parent = Token(secrets.token_hex(32), "memory")
    return _derive(parent, secrets.token_hex(16))


def candidates(cluster: str) -> Iterator[Token]:
    """The tokens that may be a server's. `cluster` is the name that it gives, if it belongs to a LocalCluster."""
    yield from [*filter(None, [handed]), *_remembered.values()]
    if cluster:
        yield from (_derive(parent, cluster) for parent in _personal_tokens())
    given = explicit()
    yield from _personal_tokens() if given is None else [given]


def _derive(parent: Token, cluster: str) -> Token:
    return Token(f"local-{cluster}-{parent.sign('cluster', cluster)}", parent.source)


def _personal_paths() -> list[Path]:
    """The second is for a user without a home that can be written."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    folders = [Path(state, "dataservice"), Path(os.environ.get("TMPDIR") or "/tmp", f"dataservice-{os.geteuid()}")]
    return [folder / "token" for folder in folders if folder.is_absolute()]


def _personal_tokens() -> Iterator[Token]:
    for path in _personal_paths():
        try:
            _check_folder(path.parent)
            status = path.stat()
        except OSError:
            continue
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise FailedPrecondition(f"other users have access to the token file {path}. Delete it, to get a new one")
        yield from_file(path)


def _check_folder(folder: Path) -> None:
    if folder.lstat().st_uid != os.geteuid() or folder.stat().st_mode & 0o022:
        raise PermissionError("other users can write in its folder")


def _create(path: Path) -> None:
    """The file appears whole or not at all, and the first of several makers wins."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _check_folder(path.parent)
    with atomic_file.writing(path, mode=0o600, sync=True, overwrite=False) as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            raise PermissionError("its file system cannot keep other users out")
        file.write(f"{secrets.token_hex(32)}\n".encode())
