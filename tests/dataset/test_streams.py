import collections
import itertools
import tracemalloc

import pytest

from dataservice import Dataset


def numbered(shard):
    number, size = shard
    return ((number, record) for record in (itertools.count() if size is None else range(size)))


def stream(sizes, **options):
    return Dataset.from_shards(list(enumerate(sizes)), numbered, **options)


def test_an_unshuffled_stream_gives_file_order():
    sizes = [0, 70, 0, 0, 1, 32]
    assert list(stream(sizes)) == [(number, record) for number, size in enumerate(sizes) for record in range(size)]


def test_interleaving_takes_turns_and_replaces_a_shard_that_ends():
    assert list(stream([1, 3, 2], interleave=2)) == [(0, 0), (1, 0), (2, 0), (1, 1), (2, 1), (1, 2)]


def test_a_shuffled_stream_mixes_the_records_of_sixteen_shards_and_changes_each_epoch():
    dataset = stream([50] * 40).filter(bool).shuffle(160)
    epochs = [list(dataset.with_options(epoch=epoch)) for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(stream([50] * 40))
    first_shards = [{number for number, _ in epoch[:160]} for epoch in epochs]
    assert list(map(len, first_shards)) == [16, 16]
    assert first_shards[0] != first_shards[1]
    assert [record for _, record in epochs[0][:160]] != sorted(record for _, record in epochs[0][:160])


def test_a_shuffle_does_not_change_what_an_earlier_take_chose():
    assert sorted(stream([5] * 40).take(20).shuffle(8)) == list(stream([5] * 4))


def test_endless_shards_share_the_turns():
    counts = collections.Counter(number for number, _ in stream([None, 3, None], interleave=3).take(1003))
    assert counts == {0: 500, 1: 3, 2: 500}


def test_open_shards_are_closed_when_the_loop_leaves():
    open_now = set()

    def read(shard):
        open_now.add(shard)
        try:
            yield from itertools.count()
        finally:
            open_now.remove(shard)

    elements = iter(Dataset.from_shards(["a", "b", "c"], read, interleave=2).map(abs))
    next(elements)
    assert open_now == {"a", "b"}
    elements.close()
    assert not open_now


def test_a_read_error_names_the_shard_and_the_record():
    def read(name):
        yield from range(40)
        raise OSError("bad block")

    elements = iter(Dataset.from_shards(["a.txt", "b.txt"], read).skip(38))
    assert [next(elements), next(elements)] == [38, 39]
    with pytest.raises(OSError, match=r"bad block \(in read\('a.txt'\), at sample 40 of shard 0\)"):
        next(elements)
    assert len(list(Dataset.from_shards(["a.txt", "b.txt"], read).ignore_errors(OSError))) == 80


@pytest.mark.long
@pytest.mark.parametrize(
    "dataset",
    [
        stream([None] * 4).shuffle(50).batch(8),
        stream([3] * 20_000, interleave=4).filter(bool).batch(8),
        Dataset.mix([Dataset.range(9).filter(bool).repeat(), stream([None])]).batch(8, collate=len),
    ],
    ids=["endless shards", "many shards", "many passes"],
)
def test_memory_stays_flat_on_a_long_stream(dataset):
    elements = iter(dataset)
    collections.deque(itertools.islice(elements, 200), maxlen=0)
    tracemalloc.start()
    try:
        collections.deque(itertools.islice(elements, 1500), maxlen=0)
        assert tracemalloc.get_traced_memory()[0] < 150_000
    finally:
        tracemalloc.stop()


def test_skipping_far_into_a_stream_does_not_hold_what_it_skips():
    dataset = Dataset.from_shards(range(50), lambda _: (bytes(10_000) for _ in range(100)), interleave=3).skip(4990)
    tracemalloc.start()
    try:
        assert len(list(dataset)) == 10
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
