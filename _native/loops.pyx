"""The loops that a stage runs once for each element, and its calls of user code.

User code may fork. `call`, `call_with`, `Guarded` and `Mapped` end a child that comes back from the code that forked it.
"""

cimport cython
from libc.stdint cimport int64_t

from dataservice import forked_child

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void *before, void *in_parent, void (*in_child)() noexcept nogil)

cdef int forks = 0  # that lie between the program's first process and this one


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


pthread_atfork(NULL, NULL, count_fork)


cpdef call_with(function, tuple arguments):
    """`function(*arguments)`, which returns or raises only in the process that called it."""
    cdef int forks_before = forks
    try:
        result = function(*arguments)
    except BaseException as error:
        if forks != forks_before:
            forked_child.end(error)
        raise
    if forks != forks_before:
        forked_child.end(None)
    return result


@cython.binding(False)
def call(function, argument, /):
    """Like `call_with` for one argument. It builds no tuple, so it takes half the time."""
    cdef int forks_before = forks
    try:
        result = function(argument)
    except BaseException as error:
        if forks != forks_before:
            forked_child.end(error)
        raise
    if forks != forks_before:
        forked_child.end(None)
    return result


@cython.final
cdef class Guarded:
    """Iterates over user code. Each `next` returns or raises only in the process that called it."""

    cdef object iterator

    def __init__(self, iterable):
        self.iterator = call_with(iter, (iterable,))

    def __iter__(self):
        return self

    def __next__(self):
        cdef int forks_before = forks
        try:
            element = next(self.iterator, self)
        except BaseException as error:
            if forks != forks_before:
                forked_child.end(error)
            raise
        if forks != forks_before:
            forked_child.end(None)
        if element is self:
            raise StopIteration
        return element


@cython.final
cdef class Along:
    """Gives an element for each origin, and puts that in `cell` just before the element is made."""

    cdef object origins, elements
    cdef int64_t[::1] cell
    cdef readonly int64_t taken

    def __init__(self, int64_t[::1] cell not None, origins, elements):
        if not len(cell):
            raise ValueError("the cell is empty")
        self.cell, self.origins, self.elements = cell, iter(origins), elements

    def __iter__(self):
        return self

    def __next__(self):
        self.cell[0] = next(self.origins)
        element = next(self.elements)
        self.taken += 1
        return element


@cython.final
cdef class Mapped:
    """Gives `function(element, *extra)` for an element at each position.

    One of type `failure` passes unchanged. For one of `errors`, it gives `fail(error, position)`.
    """

    cdef object function, elements, errors, fail
    cdef tuple extra
    cdef type failure
    cdef const int64_t[:] positions
    cdef Py_ssize_t at

    def __init__(
        self, function, tuple extra not None, const int64_t[:] positions not None, elements, type failure, errors, fail
    ):
        self.function, self.extra, self.positions, self.elements = function, extra, positions, iter(elements)
        self.failure, self.errors, self.fail = failure, errors, fail

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == self.positions.shape[0]:
            raise StopIteration
        element = next(self.elements, self)
        if element is self:
            raise ValueError("there are fewer elements than positions")
        self.at += 1
        if type(element) is self.failure:
            return element
        cdef int forks_before = forks
        try:
            element = self.function(element, *self.extra) if self.extra else self.function(element)
        except BaseException as error:
            if forks != forks_before:
                forked_child.end(error)
            if not isinstance(error, self.errors):
                raise
            return self.fail(error, self.positions[self.at - 1])
        if forks != forks_before:
            forked_child.end(None)
        return element


def pour(items, add, Py_ssize_t room, type stop_at):
    """Calls `add(element, origin)` for up to `room` pairs (origin, element). Returns (room left, origin, cause).

    It stops early at an element of type `stop_at` or an exception from `add`, which is the cause. Else that is None.
    """
    if room > 0:
        for origin, element in items:
            room -= 1
            if type(element) is stop_at:
                return room, origin, element
            try:
                add(element, origin)
            except Exception as error:
                return room, origin, error
            if not room:
                break
    return room, 0, None
