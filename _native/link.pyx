"""Sends and receives whole, checksummed messages on a socket, without the GIL."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.errno cimport EINTR, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memset
from posix.uio cimport iovec
from posix.unistd cimport close

from crc32c cimport crc32c_extend, crc32c_portable, crc32c_prepare
from layout cimport FRAME_LIMIT

import os

from dataservice.errors import DataLoss, ResourceExhausted, Unavailable

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL, SHUT_RDWR
    struct msghdr:
        iovec *msg_iov
        size_t msg_iovlen
    ssize_t sendmsg(int descriptor, const msghdr *message, int flags)
    ssize_t recv(int descriptor, void *data, size_t size, int flags)
    int shutdown(int descriptor, int how)

cdef extern from "descriptors.h" nogil:
    int pass_descriptor(int socket, int descriptor)
    int take_descriptor(int socket)

crc32c_prepare()

cdef enum:
    MAGIC = 0x4b4c5344  # "DSLK"
    HEAD_LIMIT = 1 << 27
    # A Unix socket takes this much whole or not at all.
    ATOMIC_BYTES = 2048
    # Summing and copying a piece in turn finds it in the cache the second time.
    PIECE = 1 << 18

cdef enum Fault:  # positive values are errno
    CLOSED = -1
    CUT = -2
    DAMAGED = -3
    TOO_LARGE = -4

cdef struct Prefix:
    uint32_t magic
    uint32_t head_size
    uint64_t payload_size
    uint32_t head_checksum
    uint32_t checksum  # of the fields above, so that a damaged size is never waited for


def crc32c(const unsigned char[::1] data, uint32_t crc=0, bint portable=False):
    """Extends a CRC32C. `portable` forces the code that processors without the instruction run."""
    with nogil:
        if portable:
            crc = crc32c_portable(crc, &data[0], data.shape[0])
        else:
            crc = crc32c_extend(crc, &data[0], data.shape[0])
    return crc


cdef int send_parts(int descriptor, iovec *parts, size_t count, int flags=0) noexcept nogil:
    cdef msghdr message
    cdef ssize_t sent
    memset(&message, 0, sizeof(message))
    while count:
        message.msg_iov, message.msg_iovlen = parts, count
        sent = sendmsg(descriptor, &message, MSG_NOSIGNAL | flags)
        if sent < 0:
            if errno == EINTR:
                continue
            return errno
        flags = 0  # a message that has begun must be finished
        while count and <size_t> sent >= parts.iov_len:
            sent -= parts.iov_len
            parts, count = parts + 1, count - 1
        if count:
            parts.iov_base, parts.iov_len = <char *> parts.iov_base + sent, parts.iov_len - sent
    return 0


cdef int send_message(
    int descriptor, char *head, size_t head_size, char *payload, size_t size, int flags
) noexcept nogil:
    cdef Prefix prefix = Prefix(MAGIC, head_size, size, crc32c_extend(0, head, head_size), 0)
    cdef uint32_t checksum = 0
    cdef iovec parts[4]
    cdef size_t count = 2, piece
    cdef int fault
    prefix.checksum = crc32c_extend(0, &prefix, sizeof(Prefix) - 4)
    parts[0], parts[1] = iovec(&prefix, sizeof(Prefix)), iovec(head, head_size)
    if size == 0:
        return send_parts(descriptor, parts, count, flags)
    while size:
        piece = min(size, <size_t> PIECE)
        checksum = crc32c_extend(checksum, payload, piece)
        parts[count], parts[count + 1] = iovec(payload, piece), iovec(&checksum, 4)
        payload, size = payload + piece, size - piece
        fault = send_parts(descriptor, parts, count + (1 if size else 2))
        if fault:
            return fault
        count = 0
    return 0


cdef int receive_exactly(int descriptor, void *target, size_t size, int at_end=CUT) noexcept nogil:
    cdef ssize_t received
    while size:
        received = recv(descriptor, target, size, MSG_WAITALL)
        if received > 0:
            target, size, at_end = <char *> target + received, size - received, CUT
        elif received == 0:
            return at_end
        elif errno != EINTR:
            return errno
    return 0


cdef int receive_payload(int descriptor, unsigned char *target, size_t size, size_t *progress) noexcept nogil:
    cdef uint32_t checksum = 0, expected
    cdef size_t piece
    cdef int fault
    while size:
        piece = min(size, <size_t> PIECE)
        fault = receive_exactly(descriptor, target, piece)
        if fault:
            return fault
        progress[0] += 1
        checksum = crc32c_extend(checksum, target, piece)
        target, size = target + piece, size - piece
    return receive_exactly(descriptor, &expected, 4) or (DAMAGED if expected != checksum else 0)


cdef int check(int fault) except -1:
    if fault == DAMAGED:
        raise DataLoss("a message arrived damaged, or the peer is not a dataservice process")
    if fault == TOO_LARGE:
        raise ResourceExhausted("the peer sent a message that is larger than allowed")
    if fault == CUT:
        raise Unavailable("the connection closed in the middle of a message")
    if fault:
        raise Unavailable("the connection closed" if fault == CLOSED else os.strerror(fault))
    return 0


@cython.final
cdef class Link:
    """Owns a connected socket. One thread may send while another receives, and any may close it.

    A message is a short head and an optional payload.
    """

    cdef int descriptor, calls
    cdef bint closed
    cdef char *head
    cdef object spare
    cdef size_t last_size
    cdef readonly size_t progress  # rises as bytes arrive, also within a long message

    def __cinit__(self):
        self.descriptor = -1

    def __init__(self, connection):
        connection.setblocking(True)
        self.descriptor = connection.detach()

    def __dealloc__(self):
        free(self.head)
        if self.descriptor >= 0:
            close(self.descriptor)

    def close(self):
        """Ends the calls in progress, and fails later ones, with Unavailable."""
        if not self.closed:
            self.enter()
            self.closed, self.spare = True, None
            shutdown(self.descriptor, SHUT_RDWR)
            self.leave()

    cdef int enter(self) except -1:
        check(CLOSED if self.closed else 0)
        self.calls += 1
        return 0

    cdef void leave(self) noexcept:
        # Closing during a call would let the number be reused under it.
        self.calls -= 1
        if self.closed and not self.calls:
            close(self.descriptor)
            self.descriptor = -1

    def send(self, bytes head not None, const unsigned char[::1] payload=None):
        cdef char *head_data = head
        cdef size_t head_size = len(head), size = 0 if payload is None else payload.shape[0]
        cdef char *data = <char *> &payload[0] if size else NULL
        cdef int fault
        if head_size > HEAD_LIMIT:
            raise ResourceExhausted(f"a message's head has {head_size:,} bytes, and the limit is {HEAD_LIMIT:,}")
        self.enter()
        with nogil:
            fault = send_message(self.descriptor, head_data, head_size, data, size, 0)
        self.leave()
        check(fault)

    def send_at_once(self, bytes head not None):
        """On a Unix socket, sends a short message if that takes no waiting. Returns whether it did."""
        if self.closed or len(head) > ATOMIC_BYTES:
            return False
        return send_message(self.descriptor, head, len(head), NULL, 0, MSG_DONTWAIT) == 0

    def receive(self, allocate=None):
        """Returns (head, payload or None). Without `allocate(size)`, a payload is refused."""
        cdef Prefix prefix
        cdef unsigned char[::1] target
        cdef unsigned char *room = NULL
        cdef size_t capacity = 0, limit = 0 if allocate is None else FRAME_LIMIT
        cdef bint received = False
        cdef int fault
        # Frames are alike in size. With room ready, one arrives without a wait for the GIL halfway.
        if self.spare is None and self.last_size and allocate is not None:
            self.spare = allocate(self.last_size + self.last_size // 16)
        payload = self.spare
        if payload is not None:
            target = payload
            room, capacity = &target[0], target.shape[0]
        self.enter()
        try:
            with nogil:
                fault = self.receive_head(&prefix, limit)
                if not fault and capacity // 2 < prefix.payload_size <= capacity:
                    fault = receive_payload(self.descriptor, room, prefix.payload_size, &self.progress)
                    received = True
            check(fault)
            if prefix.payload_size and not received:
                target = payload = allocate(prefix.payload_size)
                if <size_t> target.shape[0] < prefix.payload_size:
                    raise ValueError("allocate() returned less than it was asked for")
                with nogil:
                    fault = receive_payload(self.descriptor, &target[0], prefix.payload_size, &self.progress)
                check(fault)
        finally:
            self.leave()
        head = PyBytes_FromStringAndSize(self.head, prefix.head_size)
        if not prefix.payload_size:
            return head, None
        self.spare, self.last_size = None, prefix.payload_size
        return head, memoryview(payload)[:prefix.payload_size]

    cdef int receive_head(self, Prefix *prefix, size_t payload_limit) noexcept nogil:
        cdef int fault = receive_exactly(self.descriptor, prefix, sizeof(Prefix), CLOSED)
        if fault:
            return fault
        if prefix.magic != MAGIC or prefix.checksum != crc32c_extend(0, prefix, sizeof(Prefix) - 4):
            return DAMAGED
        if prefix.head_size > HEAD_LIMIT or prefix.payload_size > payload_limit:
            return TOO_LARGE
        cdef char *head = <char *> realloc(self.head, prefix.head_size + 1)
        if head == NULL:
            return TOO_LARGE
        self.head = head
        self.progress += 1
        fault = receive_exactly(self.descriptor, head, prefix.head_size)
        return fault or (DAMAGED if prefix.head_checksum != crc32c_extend(0, head, prefix.head_size) else 0)

    def send_descriptor(self, int descriptor):
        """Passes an open file to the peer of a Unix socket, between two messages."""
        cdef int fault
        self.enter()
        with nogil:
            fault = pass_descriptor(self.descriptor, descriptor)
        self.leave()
        check(fault)

    def receive_descriptor(self):
        cdef int descriptor
        self.enter()
        with nogil:
            descriptor = take_descriptor(self.descriptor)
        self.leave()
        if descriptor < 0:
            raise Unavailable("a shared file did not arrive: the peer left, or too many files are open")
        return descriptor
