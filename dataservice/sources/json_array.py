"""Finds the items of a JSON array block by block, without parsing them.

An item ends at a comma or a closing bracket that lies outside all strings and directly within the array. A fault in
an item shows when the item is parsed. A fault that unbalances quotes or brackets makes the rest of the file one span,
which cannot be parsed.
"""

import numpy as np
from numpy.typing import NDArray

from dataservice.sources.index_cache import Spans

_SPACE, _TEXT, _QUOTE, _COMMA, _OPENING, _CLOSING = range(6)
_KINDS = {b" \t\r\n": _SPACE, b'"': _QUOTE, b",": _COMMA, b"[{": _OPENING, b"]}": _CLOSING}
_KIND_OF_BYTE = bytes(next((kind for some, kind in _KINDS.items() if byte in some), _TEXT) for byte in range(256))
_NO_SPANS: Spans = np.zeros((0, 3), np.int64)


class ItemCutter:
    """Takes a text whose first character, apart from spaces, is `[`. It is used like a LineCutter."""

    def __init__(self) -> None:
        self._offset = 0
        self._line = 1
        self._depth = 0
        self._in_string = False
        self._ends_in_escape = False
        self._ends_in_cr = False
        self._item: tuple[int, int] | None = None
        """The start and the line of an item that began in an earlier block."""
        self._closing: tuple[int, int] | None = None
        """The place and the line of the bracket that closed the array."""
        self._goes_on = False
        """Whether anything follows that bracket."""

    def cut(self, block: bytes) -> Spans:
        """Rows (start, stop, line number) for the items that end in this block. An empty block ends the text."""
        if not block:
            return self._last_span()
        spans = _NO_SPANS.copy()
        if self._closing is None:
            spans = self._items(block)
        elif block.strip():
            self._goes_on = True
        self._offset += len(block)
        return spans

    def _last_span(self) -> Spans:
        if self._closing is None:  # the span passes the end, which shows that the file is truncated
            start, line = self._item or (self._offset, self._line)
            return np.array([[start, self._offset + 1, line]], np.int64)
        if self._goes_on:
            start, line = self._closing
            return np.array([[start, self._offset, line]], np.int64)
        return _NO_SPANS.copy()

    def _items(self, block: bytes) -> Spans:
        kinds = np.frombuffer(self._without_escapes(block).translate(_KIND_OF_BYTE), np.uint8)
        opening, stops, is_closed = self._separators(kinds)
        # An item starts at the first character that is no space after the opening bracket or a comma.
        visible = np.append(np.flatnonzero(kinds != _SPACE), len(block))
        starts = visible[visible.searchsorted(np.append(opening + 1, stops + 1))]
        line_ends = self._line_ends(block)
        lines = self._line + line_ends.searchsorted(starts)
        spans = np.stack([starts, np.append(stops, len(block)), lines], axis=1)
        spans[:, :2] += self._offset
        if self._item is not None:
            spans[0, 0], spans[0, 2] = self._item
        start, stop, line = spans[-1].tolist()
        self._item = (start, line) if start < stop else None
        spans = spans[:-1]
        if is_closed:
            self._closing = (self._offset + int(stops[-1]), self._line + int(line_ends.searchsorted(stops[-1])))
            self._goes_on = self._item is not None
            if spans[-1, 0] == spans[-1, 1]:  # the array is empty, or a comma follows its last item
                spans = spans[:-1]
        self._line += len(line_ends)
        return spans

    def _without_escapes(self, block: bytes) -> bytes:
        """The block with other characters in place of escaped quotes and backslashes."""
        if self._ends_in_escape:
            block = b"_" + block[1:]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._ends_in_escape = block.endswith(b"\\")
        return block

    def _separators(self, kinds: NDArray[np.uint8]) -> tuple[int, NDArray[np.intp], bool]:
        """The place of the array's opening bracket or -1, the places where items stop, and whether the array ends."""
        places = np.flatnonzero(kinds >= _QUOTE)
        is_quote = kinds[places] == _QUOTE
        in_string = np.logical_xor.accumulate(np.append(self._in_string, is_quote))
        self._in_string = bool(in_string[-1])
        places = places[~(in_string[1:] | is_quote)]
        if not len(places):
            return -1, places, False
        marks = kinds[places]
        opening = int(places[0]) if self._depth == 0 else -1
        depths = self._depth + np.cumsum((marks == _OPENING).astype(np.int64) - (marks == _CLOSING))
        self._depth = int(depths[-1])
        stops = places[(marks == _COMMA) & (depths == 1)]
        closings = places[depths == 0]
        if not len(closings):
            return opening, stops, False
        return opening, np.append(stops[stops < closings[0]], closings[0]), True

    def _line_ends(self, block: bytes) -> NDArray[np.intp]:
        """The places of each LF and CR, without the LF of a CRLF."""
        if self._ends_in_cr and block.startswith(b"\n"):
            block = b" " + block[1:]
        self._ends_in_cr = block.endswith(b"\r")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n ").replace(b"\r", b"\n")
        return np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
