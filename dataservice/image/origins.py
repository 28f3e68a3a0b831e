"""Where the pixels of a `PendingImage` come from. Each origin computes only the rectangle that is asked for."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from dataservice._native import resize
from dataservice.sources import image_pixels
from dataservice.sources.jpeg_file import JpegFile


class Span(NamedTuple):
    """Consecutive rows or columns, which may be wanted last to first."""

    start: int
    size: int
    is_reversed: bool = False

    def part(self, offset: int, size: int) -> "Span":
        """`offset` counts in the order in which they are wanted."""
        skipped = self.size - offset - size if self.is_reversed else offset
        return Span(self.start + skipped, size, self.is_reversed)

    def reversed(self) -> "Span":
        return Span(self.start, self.size, not self.is_reversed)

    @property
    def step(self) -> int:
        return -1 if self.is_reversed else 1


class Origin(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """The height, the width and the number of channels."""

    def pixels(self, rows: Span, columns: Span) -> NDArray[Any]:
        """The result may not be contiguous."""


@dataclass(slots=True)
class ArrayOrigin:
    array: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def pixels(self, rows: Span, columns: Span) -> NDArray[Any]:
        box = self.array[rows.start : rows.start + rows.size, columns.start : columns.start + columns.size]
        return box[:: rows.step, :: columns.step]


@dataclass(slots=True)
class JpegOrigin:
    """With `may_reduce`, a resize may put an origin with a higher `reduction` in the place of this one."""

    file: JpegFile
    name: str
    may_reduce: bool = False
    reduction: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.file.size(self.reduction), 3)

    def pixels(self, rows: Span, columns: Span) -> NDArray[Any]:
        with image_pixels.errors_named(self.name):
            box = self.file.region(rows.start, columns.start, rows.size, columns.size, reduction=self.reduction)
        return box[:: rows.step, :: columns.step]


@dataclass(slots=True)
class ResizedOrigin:
    """A rectangle of another origin, whose pixels are uint8, at a new size."""

    source: Origin
    source_rows: Span
    source_columns: Span
    height: int
    width: int
    is_bicubic: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width, self.source.shape[2]

    def pixels(self, rows: Span, columns: Span) -> NDArray[Any]:
        vertical = (self.source_rows.size, self.height, *rows)
        horizontal = (self.source_columns.size, self.width, *columns)
        top, bottom = resize.source_span(vertical, self.is_bicubic)
        left, right = resize.source_span(horizontal, self.is_bicubic)
        needed_rows = self.source_rows.part(top, bottom - top)
        needed_columns = self.source_columns.part(left, right - left)
        return resize.resize(self.source.pixels(needed_rows, needed_columns), vertical, horizontal, self.is_bicubic)
