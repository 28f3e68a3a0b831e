"""Images in a folder for each class."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument, NotFound, ResourceExhausted
from dataservice.redaction import without_signature
from dataservice.sources import extras, paths, record_format, storage
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.source_file import File, in_threads

_NAME = "from_image_folder"
_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")  # some of Pillow's others start a program
_REMOTE_GROUP = 32


def source(root: Paths, classes: Iterable[str] | None, decode: bool, storage_options: StorageOptions) -> Step:
    names = distinct_names("classes", classes)
    if decode:
        extras.require("PIL.Image", f"{_NAME}, unless decode=False,")
    matches = paths.matches(root, storage_options)
    found = [pair for match in matches for pair in _images(match, storage_options)]
    if not found:
        shown = ", ".join(match.name if isinstance(match, File) else without_signature(match) for match in matches)
        raise NotFound(f"{_NAME} found no file that ends in one of {', '.join(_SUFFIXES)} in {shown:.300}")
    names = names or sorted({name for _, name in found})
    numbers = {name: number for number, name in enumerate(names)}
    for file, name in found:
        if name not in numbers:
            raise InvalidArgument(f"{file.name} is of the class {name!r}, which classes= lacks. Add it there")
    listed = [file for file, _ in found]
    labels = [numbers[name] for _, name in found]
    reader = Images(Files(listed, storage_options), names, labels, bool(decode))
    return steps.indexed(_NAME, reader, len(listed), listing(listed, labels, bool(decode)))


def _images(match: paths.Match, storage_options: StorageOptions) -> list[tuple[File, str]]:
    """Each image with its class: the first folder below a given directory, or else the folder that it is in."""
    files = [match] if isinstance(match, File) else paths.walk(match, lambda name: name[0] == ".", storage_options)
    images = [file for file in files if file.name.lower().endswith(_SUFFIXES)]
    if isinstance(match, str):
        parts = [file.path[len(match) :].lstrip("/").partition("/") for file in images]
        sorted_in = [(file, folder) for file, (folder, _, rest) in zip(images, parts, strict=True) if rest]
        if sorted_in and len(sorted_in) < len(images):
            loose = [file for file, (_, _, rest) in zip(images, parts, strict=True) if not rest]
            raise InvalidArgument(
                f"{len(loose):,} of the images in {without_signature(match)} are in no class's folder, such as "
                f"{loose[0].name}. Move them. Or, if no class's folder has folders of its own, leave them out with "
                f"{_NAME}({without_signature(match) + '/*/*'!r})"
            )
        if sorted_in:
            return sorted(sorted_in, key=lambda pair: pair[1])
    return [(file, os.path.basename(os.path.dirname(os.path.normpath(file.name)))) for file in images]


class Images:
    edges: Positions | None = None

    def __init__(self, files: Files, classes: list[str], labels: list[int], decode: bool) -> None:
        self._files = files
        self._labels = np.array(labels, np.int64)
        self._decode = decode
        self.classes = classes
        self.size = len(files)

    @property
    def files(self) -> Files:
        return self._files

    def path_of(self, position: int) -> str:
        return self._files[position].name

    def read(self, positions: Positions) -> Iterator[Any]:
        group = _REMOTE_GROUP if self._files.remote else 1
        for start in range(0, len(positions), group):
            numbers = positions[start : start + group].tolist()
            yield from map(self._element, numbers, in_threads(self._fetch, numbers))

    def _fetch(self, number: int) -> bytes | None:
        file = self._files[number]
        if file.size > record_format.MAX_RECORD_BYTES:
            return None
        with storage.open_file(file, self._files) as stored:
            return stored.read(0, file.size)

    def _element(self, number: int, data: bytes | None) -> Any:
        if data is None:
            limit = f"{self.path_of(number)} has more than {record_format.MAX_RECORD_BYTES:,} bytes, which is the limit"
            return Failure(ResourceExhausted(limit), "")
        if not self._decode:
            return data, int(self._labels[number])
        pillow = extras.require("PIL.Image", _NAME)
        try:
            return _pixels(pillow.open(io.BytesIO(data), formats=_FORMATS)), int(self._labels[number])
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types
            unknown = isinstance(error, pillow.UnidentifiedImageError)
            reason = "it is empty" if not data else "its format is unknown" if unknown else error
            return Failure(DataLoss(f"{self.path_of(number)} cannot be decoded as an image: {reason}"), "")


def _pixels(image: Any) -> NDArray[np.uint8]:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, 2)  # convert() would clip them
    if image.mode == "P" and "transparency" in image.info:  # or Pillow warns
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
