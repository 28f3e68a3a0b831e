"""Talks to object stores and web servers.

| Module | Job |
|---|---|
| `listing` | Turns URLs, globs and folders into files |
| `lookup` | Asks about many known files with few requests |
| `transfer` | Reads and writes bytes, and checks that they are of the listed version |
| `faults` | Tries again after a fault, and keeps secrets out of errors |
| `drivers` | Chooses the `Store` for a URL |
| `store`, `web`, `clouds` | One try of one request, for each kind of store |
| `connections` | The HTTP client that `web` uses |
"""

from dataservice.sources.remote.listing import match_all, walk
from dataservice.sources.remote.lookup import check_unchanged, modified_ns
from dataservice.sources.remote.transfer import RemoteFile, read_small, write

__all__ = ["RemoteFile", "check_unchanged", "match_all", "modified_ns", "read_small", "walk", "write"]
