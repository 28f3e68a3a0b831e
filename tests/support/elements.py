"""Strategies for elements of every kind."""

import collections
import dataclasses

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


dtypes = arrays.scalar_dtypes() | arrays.nested_dtypes(max_leaves=3) | arrays.unicode_string_dtypes()
dtypes |= arrays.byte_string_dtypes() | st.sampled_from([np.dtype(code) for code in ("g", "G", "q", "Q", "V5")])


@st.composite
def strided_arrays(draw):
    """Any bytes, under any dtype, seen through any strides."""
    dtype = draw(dtypes.filter(lambda dtype: dtype.itemsize))
    shape = draw(
        arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5) | st.sampled_from([(70, 90), (40_000,)])
    )
    size = int(np.prod(shape)) * dtype.itemsize
    noise = np.random.default_rng(draw(st.integers(0, 99))).integers(0, draw(st.sampled_from([2, 256])), size, np.uint8)
    array = np.ndarray(shape, dtype, noise)
    steps = tuple(slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape)
    array = array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) and draw(st.booleans()) else array


scalars = arrays.scalar_dtypes().flatmap(arrays.from_dtype)
texts = st.text(st.characters(codec=None)) | st.just("é" * 2000)
leaves = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), texts, st.binary(), st.just(b"x" * 5000), scalars,
    st.complex_numbers(allow_nan=False), st.frozensets(st.integers()), strided_arrays(), strided_arrays(),
)  # fmt: skip
elements = st.recursive(
    leaves,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=3) | st.integers(), parts, max_size=3),
        st.builds(Pair, parts, parts),
        st.builds(Record, parts, parts),
    ),
    max_leaves=6,
)
