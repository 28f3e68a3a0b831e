import itertools
from types import SimpleNamespace

import lz4.block
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.elements import elements
from support.equality import assert_same
from support.frames import decode, encode

from dataservice import errors
from dataservice._native.planes import from_planes, to_planes
from dataservice.wire import compression
from dataservice.wire.compression import LZ4, SHUFFLED_LZ4, Compressor, expand_block

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(0, 50_000, 100_000)
PIXELS = (RNG.integers(0, 256, 100_000) * (RNG.random(100_000) < 0.5) / 255).astype(np.float32)
NOISE = RNG.integers(0, 256, 400_000, np.uint8)


def codec_for(compressor, array):
    packed = compressor.compress_block(memoryview(array).cast("B"), array.itemsize)
    return packed and packed[0]


@given(st.integers(0, 9000), st.integers(1, 16))
def test_the_byte_shuffle_is_a_transposition_and_can_be_undone(size, width):
    data, planes, again = np.random.default_rng(size).bytes(size), bytearray(size), bytearray(size)
    to_planes(data, planes, width)
    whole = size - size % width
    assert planes == np.frombuffer(data[:whole], np.uint8).reshape(-1, width).T.tobytes() + data[whole:]
    from_planes(planes, again, width)
    assert again == data


@given(st.lists(elements, max_size=3))
def test_a_compressed_frame_expands_to_the_same_elements(values):
    packed = encode(values).compress(Compressor(always=True).compress_block, bytearray)
    assert_same(decode(packed.expand(expand_block, bytearray)), values)


def test_the_codec_is_chosen_for_each_tensor():
    compressor = Compressor(always=True)
    assert [codec_for(compressor, array) for array in (TOKENS, PIXELS, NOISE)] == [SHUFFLED_LZ4, LZ4, None]
    frame = encode([{"tokens": TOKENS, "noise": NOISE}])
    assert len(frame.compress(compressor.compress_block, bytearray).data) < NOISE.nbytes + TOKENS.nbytes // 3


def test_auto_compresses_for_a_slow_link_and_not_for_a_fast_one():
    slow, fast = Compressor(always=False), Compressor(always=False)
    slow.observe_send(1_000, 100.0)
    fast.observe_send(10**12, 1e-3)
    assert (slow.may_pay, codec_for(slow, TOKENS), codec_for(slow, NOISE)) == (True, SHUFFLED_LZ4, None)
    assert (fast.may_pay, codec_for(fast, TOKENS)) == (False, None)


@pytest.fixture
def ticking(monkeypatch):
    """Whatever the compressor times takes 100 µs for each reading of the clock."""
    monkeypatch.setattr(compression, "time", SimpleNamespace(thread_time=itertools.count(0, 1e-4).__next__))


def test_auto_rests_after_sampling_in_vain_and_then_tries_again(ticking):
    compressor, noise, tokens = Compressor(always=False), encode([NOISE]), encode([TOKENS])
    compressor.observe_send(1_000, 100.0)
    assert compressor.pack(noise, bytearray, 0) is noise
    assert compressor.pack(tokens, bytearray, 0) is tokens
    compressor.observe_send(1_000, 0.1)
    assert [compressor.pack(tokens, bytearray, 0).compressed for _ in range(2)] == [True, True]


def test_lz4_never_rests():
    compressor = Compressor(always=True)
    assert [compressor.pack(encode([array]), bytearray, 0).compressed for array in (NOISE, TOKENS)] == [False, True]


@pytest.mark.parametrize(("unsent", "compressed"), [(0, False), (1_000_000, False), (4_000_000, True)])
def test_auto_uses_the_time_that_a_backlog_takes(ticking, unsent, compressed):
    compressor = Compressor(always=False)
    compressor.observe_send(250_000_000, 1.0)
    assert compressor.pack(encode([TOKENS]), bytearray, unsent).compressed == compressed


@pytest.mark.parametrize(("codec", "size"), [(LZ4, 999), (LZ4, 1001), (SHUFFLED_LZ4, 0), (9, 1000)])
def test_a_block_that_lies_about_its_size_or_codec_is_refused(codec, size):
    data = memoryview(lz4.block.compress(bytes(1000), store_size=False))
    with pytest.raises(errors.DataLoss):
        expand_block(codec, data, 1, memoryview(bytearray(size)))
