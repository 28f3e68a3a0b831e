"""Checks a frame's header and index, and copies frames block by block. It never looks inside an element."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

from crc32c cimport crc32c_extend, crc32c_prepare
from dataservice._native.memory cimport copy_bytes
from layout cimport (
    DATA_START, FLAG_PLAIN, NOTES_BLOCK, FIRST_LEAF_BLOCK, FRAME_LIMIT, FRAME_MAGIC, FRAME_VERSION, TAGS_BLOCK,
    TYPES_BLOCK, Block, Entry, Header, aligned, index_size,
)

from dataservice.errors import DataLoss, FailedPrecondition

crc32c_prepare()

cdef enum:
    MAX_EXPANSION = 256  # LZ4 cannot do better


cdef uint32_t checksum(const Header *header, const void *index) noexcept:
    cdef const char *rest = <const char *> &header.stage
    cdef uint32_t crc = crc32c_extend(0, rest, <const char *> (header + 1) - rest)
    return crc32c_extend(crc, index, index_size(header))


cdef void seal(char *frame, Header *header) noexcept:
    """Completes the header of a frame whose index is in place."""
    header.magic, header.version = FRAME_MAGIC, FRAME_VERSION
    header.size = header.index_offset + index_size(header)
    header.checksum = checksum(header, frame + header.index_offset)
    memset(frame, 0, DATA_START)
    memcpy(frame, header, sizeof(Header))


cdef inline require(bint condition, str fault):
    if not condition:
        raise DataLoss(f"damaged frame: {fault}")


cdef class Frame:
    """The elements of consecutive splits. Every offset in it has been checked against its length."""

    def __cinit__(self, data):
        self.data = memoryview(data).cast("B")
        self.start = <char *> PyMemoryView_GET_BUFFER(self.data).buf
        cdef size_t size = len(self.data)
        require(size >= DATA_START, "it is shorter than a header")
        memcpy(&self.header, self.start, sizeof(Header))
        require(self.header.magic == FRAME_MAGIC, "it does not start like one")
        if self.header.version != FRAME_VERSION:
            raise FailedPrecondition(
                f"a frame has version {self.header.version}, and this process reads version {FRAME_VERSION}. "
                "Install the same dataservice release everywhere"
            )
        require(self.header.size == size, "its length is not the one in its header")
        cdef size_t index_bytes = index_size(&self.header)
        require(DATA_START <= self.header.index_offset <= size, "its index is outside it")
        require(index_bytes == size - self.header.index_offset, "its index does not end with it")
        require(self.header.block_count >= FIRST_LEAF_BLOCK and self.header.split_count > 0, "a part is missing")
        # A private copy is aligned, and stays as it was checked.
        self.blocks = <Block *> PyMem_Malloc(index_bytes)
        if self.blocks == NULL:
            raise MemoryError()
        memcpy(self.blocks, self.start + self.header.index_offset, index_bytes)
        self.entries = <Entry *> (self.blocks + self.header.block_count)
        self.ends = <uint64_t *> (self.entries + self.header.element_count)
        require(self.header.checksum == checksum(&self.header, self.blocks), "its checksum is wrong")
        self.check_index()

    def __dealloc__(self):
        PyMem_Free(self.blocks)

    cdef check_index(self):
        cdef size_t at, total = 0, limit = self.header.index_offset
        cdef Block *block
        cdef Entry *entry
        for at in range(self.header.block_count):
            block = &self.blocks[at]
            require(DATA_START <= block.offset <= limit, "a block starts outside it")
            require(block.stored_size <= limit - block.offset, "a block ends outside it")
            if block.codec:
                require(block.size <= block.stored_size * MAX_EXPANSION, "a block claims too large a size")
            else:
                require(block.size == block.stored_size, "a block has two sizes")
            require(block.width > 0, "a block has items of no width")
            total += block.size
            require(total <= FRAME_LIMIT, "its blocks are larger than a frame may be")
        for at in range(self.header.element_count):
            entry = &self.entries[at]
            require(self.tags_start(at) <= entry.tags_end <= self.blocks[TAGS_BLOCK].size, "an element overruns")
            require(self.blocks_start(at) <= entry.blocks_end <= self.header.block_count, "a block is missing")
        for at in range(1, self.header.split_count):
            require(self.ends[at - 1] <= self.ends[at], "its splits are out of order")
        require(self.ends[self.header.split_count - 1] == self.header.element_count, "its counts disagree")

    cdef size_t tags_start(self, size_t element) noexcept:
        return self.entries[element - 1].tags_end if element else 0

    cdef size_t blocks_start(self, size_t element) noexcept:
        return self.entries[element - 1].blocks_end if element else FIRST_LEAF_BLOCK

    cdef block(self, size_t number):
        return self.data[self.blocks[number].offset:self.blocks[number].offset + self.blocks[number].stored_size]

    def __len__(self):
        return self.header.element_count

    @property
    def address(self):
        cdef Header *header = &self.header
        return header.stage, header.shard, header.epoch, header.seed, header.copy, header.pass_key

    @property
    def first_split(self):
        return self.header.first_split

    @property
    def split_count(self):
        return self.header.split_count

    def origin(self, size_t element):
        """The source index of an element."""
        if element >= self.header.element_count:
            raise IndexError(f"element {element} is not in this frame")
        return self.entries[element].origin

    @property
    def notes(self):
        """The errors that were raised or skipped, encoded. Empty if there were none."""
        return bytes(self.block(NOTES_BLOCK))

    @property
    def is_plain(self):
        """Whether its writer has said that its elements hold no pickles."""
        return bool(self.header.flags & FLAG_PLAIN)

    @property
    def compressed(self):
        cdef size_t at
        for at in range(self.header.block_count):
            if self.blocks[at].codec:
                return True
        return False

    def bounds(self, uint64_t split):
        """The range of elements that belongs to a split."""
        cdef uint64_t at = split - self.header.first_split
        if at >= self.header.split_count:
            raise IndexError(f"split {split} is not in this frame")
        return self.ends[at - 1] if at else 0, self.ends[at]

    @property
    def sizes(self):
        """Two uint32 for each split: its number of elements, and the CRC32C of their source indices."""
        cdef size_t split, element = 0
        cdef bytes table = PyBytes_FromStringAndSize(NULL, 8 * <size_t> self.header.split_count)
        cdef uint32_t *row = <uint32_t *> <char *> table
        for split in range(self.header.split_count):
            row[0], row[1] = self.ends[split] - element, 0
            while element < self.ends[split]:
                row[1] = crc32c_extend(row[1], &self.entries[element].origin, 8)
                element += 1
            row += 2
        return table

    def select(self, uint64_t split, list elements, bytes notes, allocate):
        """A new frame, addressed as one split, that holds the elements at these indices."""
        cdef size_t at, element, number, tags_end = 0, blocks_end = FIRST_LEAF_BLOCK
        require(not self.compressed, "it is still compressed")
        all_tags, tags, leaves = self.block(TAGS_BLOCK), [], []
        for element in elements:
            if element >= self.header.element_count:
                raise IndexError(f"element {element} is not in this frame")
            tags.append(all_tags[self.tags_start(element):self.entries[element].tags_end])
            for number in range(self.blocks_start(element), self.entries[element].blocks_end):
                leaves.append(plain(self.block(number), self.blocks[number].width))
        parts = [plain(b"".join(tags), 1), plain(self.block(TYPES_BLOCK), 1), plain(notes, 1), *leaves]
        cdef Header header = self.header
        header.first_split, header.split_count, header.element_count = split, 1, len(elements)
        cdef unsigned char[::1] frame = assemble(&header, parts, allocate, None)
        cdef Entry *entries = <Entry *> (&frame[header.index_offset] + header.block_count * sizeof(Block))
        for at, element in enumerate(elements):
            tags_end += self.entries[element].tags_end - self.tags_start(element)
            blocks_end += self.entries[element].blocks_end - self.blocks_start(element)
            entries[at] = Entry(self.entries[element].origin, tags_end, blocks_end)
        (<uint64_t *> (entries + header.element_count))[0] = header.element_count
        seal(<char *> &frame[0], &header)
        return Frame(frame.base)

    def compress(self, compress_block, allocate):
        """Offers each block to `compress_block(data, width)`, which returns (codec, bytes) or None."""
        cdef size_t at
        cdef bint changed = False
        require(not self.compressed, "it is already compressed")
        parts = []
        for at in range(self.header.block_count):
            data, width = self.block(at), self.blocks[at].width
            packed = compress_block(data, width) if at != NOTES_BLOCK else None
            if packed is None:
                parts.append(plain(data, width))
            else:
                codec, stored = packed
                parts.append((stored, len(stored), len(data), codec, width))
                changed = True
        return with_blocks(self, parts, allocate, None) if changed else self

    def expand(self, expand_block, allocate):
        """Undoes `compress`. `expand_block(codec, data, width, target)` must fill `target`."""
        cdef size_t at
        if not self.compressed:
            return self
        parts = []
        for at in range(self.header.block_count):
            size = self.blocks[at].size
            parts.append((self.block(at), size, size, self.blocks[at].codec, self.blocks[at].width))
        return with_blocks(self, parts, allocate, expand_block)


cdef tuple plain(data, size_t width):
    """A part for `assemble`: (data, stored size, size, codec, width)."""
    return data, len(data), len(data), 0, width


cdef Frame with_blocks(Frame source, list parts, allocate, expand_block):
    cdef Header header = source.header
    cdef unsigned char[::1] frame = assemble(&header, parts, allocate, expand_block)
    cdef size_t table = header.block_count * sizeof(Block)
    memcpy(&frame[header.index_offset + table], source.entries, index_size(&header) - table)
    seal(<char *> &frame[0], &header)
    return Frame(frame.base)


cdef assemble(Header *header, list parts, allocate, expand_block):
    """Lays out blocks and their table. With `expand_block`, compressed parts are expanded, not copied."""
    cdef size_t offset = DATA_START, at, end
    cdef const unsigned char[::1] source
    for part in parts:
        offset = aligned(offset + <size_t> part[1])
    header.block_count, header.index_offset = len(parts), offset
    view = memoryview(allocate(offset + index_size(header)))
    cdef unsigned char[::1] frame = view
    if <size_t> frame.shape[0] != offset + index_size(header):
        raise ValueError("allocate() returned another size than it was asked for")
    cdef Block *block = <Block *> &frame[offset]
    offset = DATA_START
    for at in range(header.block_count):
        data, block[at].stored_size, block[at].size, block[at].codec, block[at].width = parts[at]
        block[at].offset, end = offset, offset + block[at].stored_size
        if block[at].codec and expand_block is not None:
            expand_block(block[at].codec, data, block[at].width, view[offset:end])
            block[at].codec = 0
        elif end > offset:
            source = data
            copy_bytes(<char *> &frame[offset], <const char *> &source[0], end - offset)
        offset = aligned(end)
        memset(&frame[end], 0, offset - end)
    return view
