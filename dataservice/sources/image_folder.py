"""Images in a folder for each class."""

import bisect
import collections
import contextlib
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument, NotFound, ResourceExhausted
from dataservice.redaction import without_signature
from dataservice.sources import extras, image_pixels, paths, record_format, storage
from dataservice.sources.cache.byte_ranges import ByteRanges
from dataservice.sources.cache.planner import Planned
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.former_listing import ListedAs
from dataservice.sources.source_file import File, in_threads

_NAME = "from_image_folder"
_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_AFTER_SLASH = chr(ord("/") + 1)
_REMOTE_GROUP = 32


def source(
    root: Paths, classes: Iterable[str] | None, decode: bool, mode: str | None, storage_options: StorageOptions
) -> Step:
    names = distinct_names("classes", classes)
    if mode not in ("RGB", None):
        raise InvalidArgument(f'mode must be "RGB", or None to keep the depth and channels of each file, not {mode!r}')
    if decode:
        extras.require("PIL.Image", f"{_NAME}, unless decode=False,")
    matches = paths.matches(root, storage_options)
    is_local = all((match.path if isinstance(match, File) else match).startswith("/") for match in matches)
    with paths.without_garbage_collection() if is_local else contextlib.nullcontext():
        return _source_of(matches, names, bool(decode), bool(decode) and mode is None, storage_options)


def _source_of(
    matches: list[paths.Match],
    names: list[str] | None,
    decode: bool,
    keeps_depth: bool,
    storage_options: StorageOptions,
) -> Step:
    listed: list[File] = []
    image_classes: list[str] = []
    for match in matches:
        for name, images in _images_by_class(match, storage_options):
            listed += images
            image_classes += [name] * len(images)
    if not listed:
        shown = ", ".join(match.name if isinstance(match, File) else without_signature(match) for match in matches)
        raise NotFound(f"{_NAME} found no file that ends in one of {', '.join(_SUFFIXES)} in {shown:.300}")
    names = names or sorted(set(image_classes))
    labels = _labels(listed, image_classes, names)
    reader = Images(Files(listed, storage_options), names, labels, decode, keeps_depth)
    options = [labels, decode, "own depth"] if keeps_depth else [labels, decode]
    reader.files.listed_as = _ImagesListedAs(reader._labels, *options[1:])
    return steps.indexed(_NAME, reader, len(listed), listing(listed, *options))


class _ImagesListedAs(ListedAs):
    """The labels are part of the listing, so a new class that shifts them is refused."""

    def __init__(self, labels: Positions, *options: Any) -> None:
        super().__init__(*options)
        self._labels = labels

    def listings(self, files: Sequence[File], kept: list[int]) -> Iterator[str]:
        yield listing([files[number] for number in kept], self._labels[kept].tolist(), *self.options)


def _labels(images: list[File], image_classes: list[str], names: list[str]) -> list[int]:
    numbers = {name: number for number, name in enumerate(names)}
    try:
        return list(map(numbers.__getitem__, image_classes))
    except KeyError as error:
        (name,) = error.args
        image = images[image_classes.index(name)]
        raise InvalidArgument(f"{image.name} is of the class {name!r}, which classes= lacks. Add it there") from None


def _images_by_class(match: paths.Match, storage_options: StorageOptions) -> list[tuple[str, list[File]]]:
    """An image's class is the first folder below a given directory, or else the folder that the image is in."""
    if isinstance(match, File):
        return [(_folder_of(match), [match])] if match.name.lower().endswith(_SUFFIXES) else []
    files = paths.walk(match, _is_hidden, storage_options)
    if files and files[0].remote:
        images = [file for file in files if file.name.lower().endswith(_SUFFIXES)]
    else:  # the same, without the cost of `name` for each of millions
        images = [file for file in files if file.path.lower().endswith(_SUFFIXES)]
    if not images:
        return []
    by_folder = _by_first_folder(images, match)
    loose = by_folder.pop("", [])
    if not by_folder:
        return [(_folder_of(loose[0]), loose)]
    if loose:
        shown = without_signature(match)
        raise InvalidArgument(
            f"{len(loose):,} of the images in {shown} are in no class's folder, such as {loose[0].name}. Move them. "
            f"Or, if no class's folder has folders of its own, leave them out with {_NAME}({shown + '/*/*'!r})"
        )
    return sorted(by_folder.items())


def _folder_of(image: File) -> str:
    return os.path.normpath(image.name).rsplit("/", 2)[-2]


def _is_hidden(name: str) -> bool:
    return name[0] == "."


def _by_first_folder(images: list[File], directory: str) -> dict[str, list[File]]:
    """`images` are sorted, so those of one folder are adjacent. The images in no folder are under ""."""
    by_folder: dict[str, list[File]] = collections.defaultdict(list)
    start = 0
    while start < len(images):
        path = images[start].path
        folder, _, rest = path[len(directory) :].lstrip("/").partition("/")
        stop = start + 1
        if rest:
            past_folder = path[: -len(rest) - 1] + _AFTER_SLASH
            stop = bisect.bisect_left(images, past_folder, stop, key=operator.attrgetter("path"))
        by_folder[folder if rest else ""] += images[start:stop]
        start = stop
    return by_folder


class Images(Planned):
    _keeps_depth = False

    def __init__(self, files: Files, classes: list[str], labels: list[int], decode: bool, keeps_depth: bool) -> None:
        self.files = files
        self._labels = np.array(labels, np.int64)
        self._decode = decode
        self._keeps_depth = keeps_depth
        self.classes = classes
        self.size = len(files)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_files" in state:  # its name in readers that were stored earlier
            self.files = vars(self).pop("_files")

    def byte_ranges(self, positions: Positions) -> Iterator[ByteRanges]:
        start = np.zeros(1, np.int64)
        for number in positions.tolist():
            size = self.files.sizes[number : number + 1]
            if size[0] <= record_format.MAX_RECORD_BYTES:
                yield ByteRanges(number, start, size)

    @property
    def decodes(self) -> bool:
        return self._decode

    def path_of(self, position: int) -> str:
        return self.files[position].name

    def read(self, positions: Positions) -> Iterator[Any]:
        group = _REMOTE_GROUP if self.files.remote else 1
        for start in range(0, len(positions), group):
            numbers = positions[start : start + group].tolist()
            yield from map(self._element, numbers, in_threads(self._fetch, numbers))

    def _fetch(self, number: int) -> bytes | None:
        file = self.files[number]
        if file.size > record_format.MAX_RECORD_BYTES:
            return None
        with storage.open_file(file, self.files) as stored:
            return stored.read(0, file.size)

    def _element(self, number: int, data: bytes | None) -> Any:
        if data is None:
            limit = f"{self.path_of(number)} has more than {record_format.MAX_RECORD_BYTES:,} bytes, which is the limit"
            return Failure(ResourceExhausted(limit), "")
        if not self._decode:
            return data, int(self._labels[number])
        extras.require("PIL.Image", _NAME)
        try:
            with image_pixels.errors_named(self.path_of(number)):
                return image_pixels.decode(data, self._keeps_depth), int(self._labels[number])
        except (DataLoss, InvalidArgument) as error:
            return Failure(error.with_traceback(None), "")
