"""Sends and receives whole, checksummed messages on a socket, without the GIL."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset
from posix.fcntl cimport F_SETFL, O_NONBLOCK, fcntl
from posix.uio cimport iovec
from posix.unistd cimport close

from crc32c cimport crc32c_by, crc32c_extend, crc32c_prepare, crc_best_method
from layout cimport FRAME_LIMIT

import os

from dataservice import linux
from dataservice.errors import DataLoss, ResourceExhausted, Unavailable

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL, SHUT_RDWR, SOL_SOCKET, SO_RCVLOWAT
    struct msghdr:
        iovec *msg_iov
        size_t msg_iovlen
    ssize_t sendmsg(int descriptor, const msghdr *message, int flags)
    ssize_t recv(int descriptor, void *data, size_t size, int flags)
    int setsockopt(int descriptor, int level, int option, const void *value, unsigned size)
    int shutdown(int descriptor, int how)

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd *watched, unsigned long count, int milliseconds)

cdef extern from * nogil:
    """
    #ifdef __linux__
    #include <linux/sockios.h>
    #include <sys/ioctl.h>
    static int unsent_bytes(int socket) { int size; return ioctl(socket, SIOCOUTQNSD, &size) ? 0 : size; }
    #else
    #define unsent_bytes(socket) 0
    #endif
    """
    int unsent_bytes(int socket)

cdef extern from "descriptors.h" nogil:
    int pass_descriptor(int socket, int descriptor)
    int take_descriptor(int socket)

cdef extern from "ack_batcher.h" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t *lock, void *attributes)
    int pthread_mutex_lock(pthread_mutex_t *lock)
    int pthread_mutex_trylock(pthread_mutex_t *lock)
    int pthread_mutex_unlock(pthread_mutex_t *lock)
    int pthread_atfork(void *before, void *in_parent, void (*in_child)() noexcept nogil)
    ctypedef struct AckBatcher:
        pthread_mutex_t lock
        char *data
        double patience
    size_t post_size_at(const char *message)
    long post_add(AckBatcher *batcher, const char *part, size_t size, bint is_action)
    char *post_take(AckBatcher *batcher, bint keep_last, size_t *size)
    int post_nap_milliseconds(AckBatcher *batcher, int *is_due)

cdef bint is_linux = linux.IS_LINUX
cdef int forks = 0  # that lie between the program's first process and this one


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


pthread_atfork(NULL, NULL, count_fork)
crc32c_prepare()
CRC_METHODS = ("table", "instruction", "folding")[:crc_best_method + 1]

cdef enum:
    MAGIC = 0x4b4c5344  # "DSLK"
    HEAD_LIMIT = 1 << 27
    # A Unix socket takes this much whole or not at all.
    ATOMIC_BYTES = 2048
    SHORT_BYTES = 1 << 14
    # Summing and copying a piece in turn finds it in the cache the second time.
    PIECE = 1 << 18
    # TCP takes longer writes at less cost, which outweighs the cache.
    SENT_PIECE = 1 << 20
    # Waking for every packet of a large payload costs both ends more than copying it does.
    WAKE_BYTES = 1 << 20
    PACKET_BYTES = 1 << 16
    # On a slow link, what has come by then is taken, so that the peer does not seem silent.
    WAKE_MILLISECONDS = 100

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


def crc32c(const unsigned char[::1] data, uint32_t crc=0, str method=None):
    """Extends a CRC32C, by the fastest of this processor's CRC_METHODS unless one is named."""
    cdef int number = crc_best_method if method is None else CRC_METHODS.index(method)
    with nogil:
        crc = crc32c_by(number, crc, &data[0], data.shape[0])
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
        piece = min(size, <size_t> SENT_PIECE)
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


cdef void wake_at(int descriptor, int size, int *current) noexcept nogil:
    if is_linux and size != current[0]:  # elsewhere, a mark may be more than the socket's buffer ever holds
        current[0] = size
        setsockopt(descriptor, SOL_SOCKET, SO_RCVLOWAT, current, sizeof(int))


cdef int receive_payload(int descriptor, unsigned char *target, size_t size, size_t *progress) noexcept nogil:
    cdef uint32_t checksum = 0, expected
    cdef pollfd watched = pollfd(descriptor, POLLIN, 0)
    cdef ssize_t received
    cdef int fault = 0, mark = 1
    while size and not fault:
        received = recv(descriptor, target, min(size, <size_t> PIECE), MSG_DONTWAIT)
        if received > 0:
            progress[0] += 1
            checksum = crc32c_extend(checksum, target, received)
            target, size = target + received, size - received
        elif received == 0:
            fault = CUT
        elif errno == EAGAIN:
            wake_at(descriptor, min(size, <size_t> WAKE_BYTES) if size > <size_t> PACKET_BYTES else 1, &mark)
            poll(&watched, 1, WAKE_MILLISECONDS)
        elif errno != EINTR:
            fault = errno
    wake_at(descriptor, 1, &mark)
    return fault or receive_exactly(descriptor, &expected, 4) or (DAMAGED if expected != checksum else 0)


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

    A message is a short head and an optional payload. With a `patience`, a thread that waits in `receive` sends what
    has been posted, and an action once a part has followed it or those seconds have passed.
    """

    cdef int descriptor, calls, born_after_forks
    cdef bint closed, posts
    cdef AckBatcher batcher
    cdef pthread_mutex_t sending
    cdef char *head
    cdef object spare
    cdef size_t last_size
    cdef readonly size_t progress  # rises as bytes arrive, also within a long message

    def __cinit__(self):
        self.descriptor, self.born_after_forks = -1, forks
        pthread_mutex_init(&self.sending, NULL)
        pthread_mutex_init(&self.batcher.lock, NULL)

    def __init__(self, connection, patience=None):
        connection.setblocking(True)
        self.descriptor, self.posts = connection.detach(), patience is not None
        self.batcher.patience = patience or 0

    def __dealloc__(self):
        free(self.head)
        free(self.batcher.data)
        if self.descriptor >= 0:
            close(self.descriptor)

    def close(self):
        """Ends the calls in progress, and fails later ones, with Unavailable."""
        if not self.closed:
            self.enter()
            self.closed, self.spare = True, None
            if self.posts and self.born_after_forks == forks:
                fcntl(self.descriptor, F_SETFL, O_NONBLOCK)  # a frozen peer must not hold up the end
                self.try_posted(False)
            shutdown(self.descriptor, SHUT_RDWR)
            self.leave()

    @property
    def unsent(self):
        """How many bytes wait in the kernel for their turn on the wire. 0 where that is not known."""
        return 0 if self.closed else unsent_bytes(self.descriptor)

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
            pthread_mutex_lock(&self.sending)
            fault = self.send_posted(True) or send_message(self.descriptor, head_data, head_size, data, size, 0)
            pthread_mutex_unlock(&self.sending)
        self.leave()
        check(fault)

    def post(self, bytes part not None, bint is_action=False):
        """Leaves part of a head, to be sent soon together with others. Returns False if it never will be.

        A message holds one action at most, and leaves when the next is posted at the latest. `send` may overtake it.
        Without an action this never waits, so it is safe in a finalizer.
        """
        if self.closed or self.born_after_forks != forks:
            return False
        cdef long earlier = post_add(&self.batcher, part, len(part), is_action)
        if earlier < 0:
            raise MemoryError()
        if earlier and is_action:
            self.flush(True)
        return True

    cpdef flush(self, bint keep_last=False):
        """Sends what has been posted, unless another thread is sending. A failure shows in `receive`."""
        if not self.closed and self.born_after_forks == forks:
            self.enter()
            with nogil:
                self.try_posted(keep_last)
            self.leave()

    cdef void try_posted(self, bint keep_last) noexcept nogil:
        if not pthread_mutex_trylock(&self.sending):
            if self.send_posted(keep_last):
                shutdown(self.descriptor, SHUT_RDWR)
            pthread_mutex_unlock(&self.sending)

    cdef int send_posted(self, bint keep_last) noexcept nogil:
        cdef size_t total, size, at = 0
        cdef char *messages = post_take(&self.batcher, keep_last, &total)
        cdef int fault = 0
        while messages != NULL and at < total and not fault:
            size = post_size_at(messages + at)
            fault = send_message(self.descriptor, messages + at + 4, size, NULL, 0, 0)
            at += 4 + size
        free(messages)
        return fault

    cdef void send_posted_until_readable(self) noexcept nogil:
        cdef pollfd watched = pollfd(self.descriptor, POLLIN, 0)
        cdef int is_due, nap, events = 0
        while not events or (events < 0 and errno == EINTR):
            nap = post_nap_milliseconds(&self.batcher, &is_due)
            if is_due:
                self.try_posted(False)
            events = poll(&watched, 1, nap)

    def send_at_once(self, bytes head not None):
        """On a Unix socket, sends a short message if that takes no waiting. Returns whether it did."""
        if self.closed or len(head) > ATOMIC_BYTES or not is_linux:  # macOS may wait in spite of MSG_DONTWAIT
            return False
        return send_message(self.descriptor, head, len(head), NULL, 0, MSG_DONTWAIT) == 0

    def hold_descriptor(self):
        """Returns the socket's number, for polling. It stays this socket's until `release_descriptor`."""
        self.enter()
        return self.descriptor

    def release_descriptor(self):
        self.leave()

    def receive_at_once(self):
        """The head of the next message, if that is short, sound and has come whole. Else None, and nothing is taken."""
        cdef char data[SHORT_BYTES]
        cdef Prefix prefix
        cdef ssize_t received = -1 if self.closed else recv(self.descriptor, data, SHORT_BYTES, MSG_DONTWAIT | MSG_PEEK)
        if received < <ssize_t> sizeof(Prefix):
            return None
        memcpy(&prefix, data, sizeof(Prefix))
        if prefix.magic != MAGIC or prefix.checksum != crc32c_extend(0, &prefix, sizeof(Prefix) - 4):
            return None
        if prefix.payload_size or prefix.head_size > received - sizeof(Prefix):
            return None
        if prefix.head_checksum != crc32c_extend(0, data + sizeof(Prefix), prefix.head_size):
            return None
        if receive_exactly(self.descriptor, data, sizeof(Prefix) + prefix.head_size):
            return None
        self.progress += 1
        return PyBytes_FromStringAndSize(data + sizeof(Prefix), prefix.head_size)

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
                if self.posts:
                    self.send_posted_until_readable()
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
