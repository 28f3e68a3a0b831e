"""Finds the lines of a text, and the rows and fields of a table."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memchr

import numpy as np

cdef enum:
    LF = 10
    CR = 13
    QUOTE = 34

cdef enum Place:
    FIELD_START, IN_FIELD, IN_QUOTES


cdef inline Py_ssize_t find(const unsigned char *data, Py_ssize_t at, Py_ssize_t size, int byte) noexcept nogil:
    cdef const void *found = memchr(data + at, byte, size - at)
    return <const unsigned char *> found - data if found else size


@cython.final
cdef class LineCutter:
    """Takes a text block by block. A line ends at LF, CRLF or CR, unless it is a table's and within quotes."""

    cdef int delimiter
    cdef bint keeps_blanks, spaced, blank, after_cr
    cdef Place place
    cdef int64_t offset, start, first_line, line

    def __init__(self, bint keeps_blanks, int delimiter=-1, bint spaced=False):
        """A delimiter makes it a table, as for `split_row`. A blank line has only spaces, tabs and delimiters."""
        self.keeps_blanks, self.delimiter, self.spaced, self.blank = keeps_blanks, delimiter, spaced, True
        self.first_line = self.line = 1

    def cut(self, bytes block not None):
        """Rows (start, stop, line number) for the lines that end in this block. An empty block ends the text."""
        cdef const unsigned char *data = block
        cdef Py_ssize_t size = len(block), at = 0, count = 0, next_lf = -1, next_cr = -1, end
        spans = np.empty((size + 1, 3), np.int64)
        cdef int64_t[:, ::1] rows = spans
        with nogil:
            while at < size:
                if self.after_cr and data[at] == LF:
                    at += 1
                    self.start += self.place != IN_QUOTES
                if next_lf < at:
                    next_lf = find(data, at, size, LF)
                if next_cr < at:
                    next_cr = find(data, at, size, CR)
                end = min(next_lf, next_cr)
                self.pass_over(data, at, end)
                self.after_cr = end < size and data[end] == CR
                if end < size:
                    self.line += 1
                    if self.place != IN_QUOTES:
                        count += self.end_line(self.offset + end, &rows[count, 0])
                at = end + 1
            if not size and self.start < self.offset:
                count = self.end_line(self.offset, &rows[0, 0])
        self.offset += size
        return spans[:count]

    cdef void pass_over(self, const unsigned char *data, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Py_ssize_t at = start
        cdef Place place = self.place
        while self.blank and at < stop:
            self.blank = data[at] == c" " or data[at] == c"\t" or data[at] == self.delimiter
            at += 1
        if self.delimiter < 0:
            return
        for at in range(start, stop):
            if data[at] == QUOTE and place != IN_FIELD:
                # After a closing quote, another opens them again: that is how a doubled one works.
                place = FIELD_START if place == IN_QUOTES else IN_QUOTES
            elif place != IN_QUOTES and not (self.spaced and data[at] == c" "):
                place = FIELD_START if data[at] == self.delimiter else IN_FIELD
        self.place = place

    cdef bint end_line(self, int64_t stop, int64_t *row) noexcept nogil:
        cdef bint kept = self.keeps_blanks or not self.blank
        row[0], row[1], row[2] = self.start, stop, self.first_line
        self.start, self.first_line, self.blank, self.place = stop + 1, self.line, True, FIELD_START
        return kept


def count_openings(bytes record not None):
    """How many `[` and `{` it has, which bounds how deep its JSON is nested."""
    cdef const unsigned char *data = record
    cdef Py_ssize_t at
    cdef unsigned int count = 0
    for at in range(len(record)):
        count += (data[at] | 0x20) == c"{"
    return count


cdef str take_field(bytes row, Py_ssize_t *cursor, char delimiter, bint spaced, Py_ssize_t number):
    """The field at the cursor, which moves past its delimiter. After the last one, that is past the row's end."""
    cdef const char *data = row
    cdef Py_ssize_t size = len(row), start = cursor[0], at
    cdef bint doubled = False
    while spaced and start < size and data[start] == c" ":
        start += 1
    if start == size or data[start] != QUOTE:
        at = find(<const unsigned char *> data, start, size, delimiter)
        cursor[0] = at + 1
        return data[start:at].decode("utf-8")
    at = start
    while True:
        at = find(<const unsigned char *> data, at + 1, size, QUOTE) + 1
        if at > size:
            raise ValueError(f"the quote that opens field {number + 1} is never closed")
        if at == size or data[at] != QUOTE:
            break
        doubled = True
    if at < size and data[at] != delimiter:
        raise ValueError(f"field {number + 1} goes on after its closing quote. Double the quotes in it")
    cursor[0] = at + 1
    field = data[start + 1:at - 1].decode("utf-8")
    return field.replace('""', '"') if doubled else field


def split_row(bytes row not None, char delimiter, bint spaced):
    """The fields of a row in UTF-8. They lose their quotes, and if `spaced` the spaces before them."""
    cdef list fields = []
    cdef Py_ssize_t cursor = 0
    while cursor <= len(row):
        fields.append(take_field(row, &cursor, delimiter, spaced, len(fields)))
    return fields


def read_rows(list rows not None, char delimiter, bint spaced, list names not None, Py_ssize_t width):
    """Each row's fields by name. A row may also have `width` of them, if those without a name are empty."""
    cdef dict fields, template = dict.fromkeys(names)  # a copy of it never has to grow
    cdef list found = []
    cdef bytes row
    cdef Py_ssize_t cursor, count
    cdef bint unnamed
    for row in rows:
        fields, cursor, count, unnamed = template.copy(), 0, 0, False
        while cursor <= len(row):
            field = take_field(row, &cursor, delimiter, spaced, count)
            if count < len(names):
                fields[names[count]] = field
            elif field:
                unnamed = True
            count += 1
        if count != len(names) and (count != width or unnamed):
            raise ValueError(
                f"the row has {count} field{'s' * (count > 1)} between {chr(delimiter)!r}, which does not fit "
                f"the column names {names!r:.200}"
            )
        found.append(fields)
    return found
