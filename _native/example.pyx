"""Parses TensorFlow's Example and SequenceExample messages.

An Example is a SequenceExample without feature lists. Unknown fields are refused, since they are all that tells
a message of another type from an empty Example. A field that comes twice is merged as protobuf would.
"""

cimport numpy as cnp
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

import numpy as np

cnp.import_array()

cdef enum:
    # Tags: the field's number, and its wire type in the low three bits.
    FIRST = 0x0a
    SECOND = 0x12
    THIRD = 0x1a
    SINGLE_INTEGER = 0x08
    SINGLE_FLOAT = 0x0d

cdef struct Message:
    const unsigned char *at
    const unsigned char *end


cdef int refuse(str reason) except -1:
    raise ValueError(f"it is not an Example or a SequenceExample ({reason}). Pass parse=False for its bytes")


cdef inline int take_varint(Message *message, uint64_t *value) except -1:
    cdef int shift = 0
    cdef uint64_t byte
    value[0] = 0
    while message.at < message.end and shift < 70:
        byte = message.at[0]
        message.at += 1
        value[0] |= (byte & 127) << shift
        if byte < 128:
            return 0
        shift += 7
    return refuse("a number has no end")


cdef inline int take_tag(Message *message) except -1:
    cdef int tag = message.at[0]
    message.at += 1
    return tag


cdef inline int take_bytes(Message *message, uint64_t size, Message *part) except -1:
    if size > <uint64_t> (message.end - message.at):
        refuse("a field is longer than its message")
    part.at, part.end = message.at, message.at + size
    message.at = part.end
    return 0


cdef inline int take_part(Message *message, Message *part) except -1:
    cdef uint64_t size
    take_varint(message, &size)
    return take_bytes(message, size, part)


cdef inline int take_field(Message *message, int last_tag, Message *part) except -1:
    """The next field of a message whose fields all have a length, and tags up to `last_tag`."""
    cdef int tag = take_tag(message)
    if tag & 7 != FIRST & 7 or not FIRST <= tag <= last_tag:
        refuse("it has an unknown field")
    take_part(message, part)
    return tag


cdef Py_ssize_t read_integers(Message message, int64_t *values) except -1:
    """Counts them, and stores them unless `values` is NULL."""
    cdef Message packed
    cdef uint64_t value
    cdef Py_ssize_t count = 0
    while message.at < message.end:
        if message.at[0] == SINGLE_INTEGER:
            message.at += 1
            packed.at = message.at
            take_varint(&message, &value)
            packed.end = message.at
        else:
            take_field(&message, FIRST, &packed)
        while packed.at < packed.end:
            if values:
                take_varint(&packed, &value)  # one without an end was not counted, and has no room
                values[count] = <int64_t> value
                count += 1
            else:
                count += packed.at[0] < 128
                packed.at += 1
    return count


cdef Py_ssize_t read_floats(Message message, char *values) except -1:
    """Counts them, and stores them unless `values` is NULL."""
    cdef Message packed
    cdef Py_ssize_t size = 0
    while message.at < message.end:
        if message.at[0] == SINGLE_FLOAT:
            message.at += 1
            take_bytes(&message, 4, &packed)
        else:
            take_field(&message, FIRST, &packed)
        if (packed.end - packed.at) % 4:
            refuse("a float is cut short")
        if values:
            memcpy(values + size, packed.at, packed.end - packed.at)
        size += packed.end - packed.at
    return size // 4


cdef read_list(int kind, Message message):
    cdef Message part
    cdef cnp.npy_intp count
    cdef cnp.ndarray array
    cdef list strings
    if kind == FIRST:
        strings = []
        while message.at < message.end:
            take_field(&message, FIRST, &part)
            strings.append((<const char *> part.at)[:part.end - part.at])
        return strings
    if kind == SECOND:
        count = read_floats(message, NULL)
        array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT32, 0)
        read_floats(message, cnp.PyArray_BYTES(array))
    else:
        count = read_integers(message, NULL)
        array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
        read_integers(message, <int64_t *> cnp.PyArray_DATA(array))
    return array


cdef read_feature(Message message, values, int *kind):
    """`values` and `kind` are what the feature holds so far, for `joined`."""
    cdef Message part
    cdef int tag
    while message.at < message.end:
        tag = take_field(&message, THIRD, &part)
        more = read_list(tag, part)
        if tag != kind[0]:
            values = more
        elif tag == FIRST:
            values.extend(more)
        elif type(values) is list:
            values.append(more)
        else:
            values = [values, more]
        kind[0] = tag
    return values


cdef inline joined(values, int kind):
    """Numbers that came in parts are joined once, since doing so for each part would take quadratic time."""
    if values is None:
        return []
    return np.concatenate(values) if kind > FIRST and type(values) is list else values


cdef list read_steps(Message message):
    cdef Message part
    cdef int kind
    cdef list steps = []
    while message.at < message.end:
        take_field(&message, FIRST, &part)
        kind = 0
        values = read_feature(part, None, &kind)
        steps.append(joined(values, kind))
    return steps


cdef int read_map(Message message, dict found, bint of_steps) except -1:
    cdef Message entry, part
    cdef int kind
    while message.at < message.end:
        take_field(&message, FIRST, &entry)
        name, values, kind = "", None, 0
        while entry.at < entry.end:
            if take_field(&entry, SECOND, &part) == FIRST:
                try:
                    name = PyUnicode_DecodeUTF8(<const char *> part.at, part.end - part.at, NULL)
                except UnicodeDecodeError:
                    refuse("a name is not UTF-8")
            elif of_steps:
                values = values or []
                values.extend(read_steps(part))
            else:
                values = read_feature(part, values, &kind)
        found[name] = joined(values, kind)
    return 0


def parse(bytes payload not None):
    """A dict of the features and the feature lists. Raises ValueError for any other message."""
    cdef Message message, part
    cdef dict features = {}, lists = {}
    cdef bint of_steps
    message.at = payload
    message.end = message.at + len(payload)
    while message.at < message.end:
        of_steps = take_field(&message, SECOND, &part) == SECOND
        read_map(part, lists if of_steps else features, of_steps)
    for name, steps in lists.items():
        if name in features:
            raise ValueError(f"{name!r} names both a feature and a feature list. Pass parse=False for its bytes")
        features[name] = steps
    return features
