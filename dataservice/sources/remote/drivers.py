"""Gives the `Store` for a URL. A process has one for each host or bucket and set of options."""

import importlib
import os
import re
import threading

from dataservice.dataset.steps.files import StorageOptions
from dataservice.sources import extras
from dataservice.sources.remote.store import Store

_CLOUD_STORES = {"s3fs": "S3Store", "gcsfs": "GoogleStore", "adlfs": "AzureStore", "huggingface_hub": "HubStore"}
"""By the package of the driver. A user may have registered another driver for the same protocol."""

_CLOUD_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
_PROTOCOLS_OF_ONE_SERVER = ("s3", "s3a", "gs", "gcs", "hf")
_VERSION_IN_URL = re.compile(r"[?&](versionid|generation)=|#[0-9]+$", re.IGNORECASE)

_lock = threading.Lock()
_stores: dict[tuple[int, str, str], Store] = {}
"""A forked child keeps its parent's stores, and never uses them. If they were collected, their event loop would take
their sockets out of the selector that the child shares with the parent, and the parent's reads would stall."""


def store_of(url: str, storage_options: StorageOptions) -> Store:
    key = (os.getpid(), _server_of(url), repr(dict(storage_options or {})))
    if key not in _stores:
        with _lock:
            if key not in _stores:
                _stores[key] = _kind_of(url)(url, storage_options)
    return _stores[key]


def _server_of(url: str) -> str:
    """The part of the URL from which a driver may take options."""
    protocol, _, rest = url.partition("://")
    host = "" if protocol in _PROTOCOLS_OF_ONE_SERVER else rest.partition("/")[0]
    names_version = protocol in _CLOUD_PROTOCOLS and _VERSION_IN_URL.search(rest)
    return f"{protocol}://{host}?version" if names_version else f"{protocol}://{host}"


def _kind_of(url: str) -> type[Store]:
    """The modules are imported here, because a program that reads only local files needs none of them."""
    protocol = url.partition("://")[0]
    kind: type[Store] = Store
    if protocol in ("http", "https"):
        kind = importlib.import_module("dataservice.sources.remote.web").WebStore
    elif protocol in _CLOUD_PROTOCOLS and (name := _CLOUD_STORES.get(_package_of_driver(protocol))):
        kind = getattr(importlib.import_module("dataservice.sources.remote.clouds"), name)
    return kind


def _package_of_driver(protocol: str) -> str:
    fsspec = extras.require("fsspec", f"reading {protocol}:// URLs")
    try:
        return str(fsspec.get_filesystem_class(protocol).__module__.partition(".")[0])
    except (ImportError, ValueError):  # connecting will say what to install
        return ""


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
