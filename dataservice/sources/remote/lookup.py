"""Asks a store about files whose URLs are known, with as few round trips as it allows."""

import collections
import functools
from collections.abc import Callable, Sequence

from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import FailedPrecondition
from dataservice.sources.progress import Progress
from dataservice.sources.remote import faults
from dataservice.sources.remote.drivers import store_of
from dataservice.sources.remote.store import Details, Listing, Store
from dataservice.sources.remote.transfer import check_details
from dataservice.sources.source_file import File, in_threads

_MIN_FILES_TO_LIST_SPAN = 8
_FILES_IN_SPAN = 5000
"""The pages of one listing come in turn, so a long list of files is divided among several listings."""


def check_unchanged(files: Sequence[File], storage_options: StorageOptions) -> None:
    """Raises if the store no longer has one of these files in the version that was listed. Local files are left out."""
    remote_files = [file for file in files if file.remote]
    with Progress("checking", "files", len(remote_files)) as progress:
        listed = list_together([file.path for file in remote_files], storage_options, progress)
        for file in remote_files:
            if file.path in listed:
                check_details(file, listed[file.path])

        def check(file: File) -> None:
            check_details(file, describe(file.path, storage_options))
            progress.advance()

        in_threads(check, [file for file in remote_files if file.path not in listed])


def describe(url: str, storage_options: StorageOptions) -> Details | None:
    """None if the store has no such file or folder."""
    store = store_of(url, storage_options)
    try:
        return faults.retried(url, storage_options, lambda: store.info(url))
    except FileNotFoundError:
        return None


def list_together(urls: Sequence[str], storage_options: StorageOptions, progress: Progress) -> dict[str, Details]:
    """The details of those files that a listing gives more cheaply than `describe` would, by their URLs."""
    by_store: dict[Store, list[str]] = collections.defaultdict(list)
    for url in urls:
        by_store[store_of(url, storage_options)].append(url)
    found: dict[str, Details] = {}
    for store, its_urls in by_store.items():
        found |= _list_in(store, its_urls, progress)
    return found


def _list_in(store: Store, urls: Sequence[str], progress: Progress) -> dict[str, Details]:
    url_of = {store.path_of(url): url for url in urls}

    def run(listing: tuple[str, Callable[[], Listing]]) -> dict[str, Details]:
        path, attempt = listing
        try:
            entries = faults.retried(url_of[path], store.storage_options, attempt)
        except (FileNotFoundError, FailedPrecondition):  # a user may be allowed to read files, and not to list them
            return {}
        found = {url_of[path]: entries[path] for path in entries if path in url_of and entries[path]["type"] == "file"}
        progress.advance(len(found))
        return found

    listings = _spans(store, sorted(url_of)) if store.lists_spans else _folders(store, list(url_of))
    return {url: details for found in in_threads(run, listings) for url, details in found.items()}


def _spans(store: Store, paths: list[str]) -> list[tuple[str, Callable[[], Listing]]]:
    """For each listing, one of its paths and a function that makes it."""
    by_bucket = collections.defaultdict(list)
    for path in paths:
        by_bucket[path.partition("/")[0]].append(path)
    spans = [
        some[start : start + _FILES_IN_SPAN]
        for some in by_bucket.values()
        for start in range(0, len(some), _FILES_IN_SPAN)
    ]
    return [
        (span[0], functools.partial(store.list_span, span)) for span in spans if len(span) >= _MIN_FILES_TO_LIST_SPAN
    ]


def _folders(store: Store, paths: list[str]) -> list[tuple[str, Callable[[], Listing]]]:
    """For each listing, one of its paths and a function that makes it."""
    least = store.min_files_to_list_folder
    if least is None or len(paths) <= store.max_files_to_ask_about:
        return []
    by_folder = collections.defaultdict(list)
    for path in paths:
        by_folder[path.rpartition("/")[0]].append(path)

    def list_folder(folder: str) -> Listing:
        return {details["name"]: details for details in store.list_folder(folder)}

    return [
        (some[0], functools.partial(list_folder, folder)) for folder, some in by_folder.items() if len(some) >= least
    ]


def modified_ns(file: File, storage_options: StorageOptions) -> int | None:
    """When the store says that the file was last changed. None if it does not say."""
    store = store_of(file.path, storage_options)
    moment = faults.retried(file.path, storage_options, lambda: store.modified(file.path))
    return None if moment is None else int(moment.timestamp() * 1e9)
