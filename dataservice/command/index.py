"""dataservice index"""

import argparse
import json
import os
from typing import Any

from dataservice import serving
from dataservice.command import service
from dataservice.command.terminal import tame
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.redaction import without_signature
from dataservice.sources import publishing, stored_index
from dataservice.sources.progress import Progress

_FILES_AT_ONCE = 4  # in each executor


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as {"name": "value"}')
    return value


def _parser() -> argparse.ArgumentParser:
    parser = service.parser(
        "index",
        "Finds the records of each file, on workers, and stores the indexes where every machine finds them. "
        "Files whose index is already stored are not read again.",
        dispatcher=None,
    )
    parser.add_argument("paths", nargs="+", metavar="PATHS", help="files, folders, globs or URLs, as a source takes")
    parser.add_argument("--format", choices=publishing.FORMATS, help="(default: from the files' names)")
    parser.add_argument(
        "--options",
        type=_json_object,
        default={},
        metavar="JSON",
        help='the keywords that the program gives the source, such as {"delimiter": ";"} or {"storage_options": {...}}',
    )
    parser.add_argument(
        "--to",
        default=os.environ.get(stored_index.VARIABLE),
        metavar="FOLDER",
        help=f"a shared folder or a URL (default: {stored_index.VARIABLE}, or hidden files beside the data)",
    )
    parser.add_argument(
        "--executors",
        type=serving.whole_number(1, 4096),
        metavar="N",
        help="without --dispatcher, how many processes read files (default: the cores that this one may use)",
    )
    return parser


def main() -> None:
    options = service.parse(_parser())
    storage_options = options.options.get("storage_options")
    name = options.format or publishing.format_of(options.paths, storage_options)
    files = publishing.files_of(options.paths, name, storage_options)
    folder = options.to if not options.to or "://" in options.to else os.path.abspath(options.to)

    # A source of the first file checks the options, and holds the format that they describe.
    first = getattr(Dataset, f"from_{name}")(files[0].path, **options.options)
    publisher = publishing.Publisher(plan_of(first).steps[0].code.kind, files, folder)
    counts = Dataset.range(len(files)).with_options(split_size=_FILES_AT_ONCE).map(publisher, threads=_FILES_AT_ONCE)
    records = 0
    with (
        counts.distribute(options.dispatcher, executors=options.executors, timeout=options.timeout) as loader,
        Progress("indexing", "files", len(files)) as progress,
    ):
        for count in loader:
            records += count
            progress.advance()
    print(f"indexed {records:,} records in {len(files):,} files")
    if folder:
        print(f"Programs and workers find the indexes with {stored_index.VARIABLE}={tame(without_signature(folder))}")
