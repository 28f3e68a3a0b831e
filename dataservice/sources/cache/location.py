"""Says where the caches are, and how large the host cache may be."""

import functools
import os
import re
import tempfile

from dataservice import linux
from dataservice.errors import InvalidArgument

_NETWORK_FILE_SYSTEM = re.compile(r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|wekafs|panfs|afs|fuse\.(?!overlay|fuse-over)")
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e[0-9]{1,2})?) ?(?:([kmgt])(i?))?b?")


def root() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("DATASERVICE_CACHE") or os.path.join(caches, "dataservice")


def data_folder() -> str:
    """On a cluster, the home folder is often on a file server. The default is then a local folder."""
    if os.environ.get("DATASERVICE_CACHE") or not is_on_network(root()):
        return os.path.join(root(), "data")
    return os.path.join(tempfile.gettempdir(), f"dataservice-cache-{os.getuid()}")


@functools.cache
def is_on_network(path: str) -> bool:
    real = os.path.realpath(path) + "/"
    kinds = {folder.rstrip("/") + "/": kind for folder, kind in linux.file_systems().items()}
    nearest = max(filter(real.startswith, kinds), key=len, default="")
    return bool(_NETWORK_FILE_SYSTEM.match(kinds.get(nearest, "")))


def parse_limit(text: str) -> int | None:
    """The value of DATASERVICE_CACHE_BYTES. None if it is not set."""
    if not text.strip():
        return None
    found = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if found is None:
        raise InvalidArgument(f"DATASERVICE_CACHE_BYTES is {text!r:.100}. Write a size such as 500GB, or 0")
    number, prefix, binary = found.groups()
    exponent = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** exponent)
