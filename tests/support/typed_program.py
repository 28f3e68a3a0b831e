"""A user's program, for mypy alone. tests/test_types.py checks it, and nothing runs it.

A line with `type: ignore` is a mistake that must be caught: strict mypy reports an ignore that is not needed.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import dataservice as ds
from dataservice import Dataset, Loader


def read(shard: str) -> Iterator[bytes]:
    yield shard.encode()


def load_vocabulary() -> dict[str, int]:
    return {}


def look_up(word: str, vocabulary: dict[str, int]) -> int:
    return vocabulary[word]


def lengths(texts: Dataset[str]) -> Dataset[int]:
    return texts.map(len)


def total(values: list[int]) -> float:
    return sum(values)


numbers = Dataset.range(10)
lines = Dataset.from_text("*.txt")

# Sources
assert_type(numbers, Dataset[int])
assert_type(lines, Dataset[str])
assert_type(Dataset.from_sequence([1.5]), Dataset[float])
assert_type(Dataset.from_shards(["a"], read), Dataset[bytes])
assert_type(Dataset.from_generator(lambda: read("a")), Dataset[bytes])
assert_type(Dataset.from_arrays(np.zeros(3)), Dataset[Any])
assert_type(Dataset.from_jsonl("a"), Dataset[Any])
assert_type(Dataset.from_csv("a"), Dataset[dict[str, str]])
assert_type(Dataset.from_tfrecord("a"), Dataset[dict[str, Any]])
assert_type(Dataset.from_tfrecord("a", parse=False), Dataset[bytes])
assert_type(Dataset.from_image_folder("a"), Dataset[tuple[NDArray[Any], int]])
assert_type(Dataset.from_image_folder("a", decode=False), Dataset[tuple[bytes, int]])
assert_type(Dataset.from_npy("a"), Dataset[Any])
assert_type(Dataset.from_tokens("a"), Dataset[NDArray[Any]])
assert_type(Dataset.from_array_record("a"), Dataset[bytes])
assert_type(Dataset.from_files("a"), Dataset[dict[str, Any]])
assert_type(Dataset.from_parquet("a"), Dataset[dict[str, Any]])
assert_type(Dataset.from_video_clips("a", 8), Dataset[dict[str, Any]])
assert_type(Dataset.mix({"a": lines, "b": lines}, stop="all"), Dataset[str])

# Steps that keep the element
assert_type(lines.filter(lambda line: line.strip()).shuffle().repeat().take(5).skip(1).shard(2, 0), Dataset[str])
assert_type(lines.sample([1.0]).cache().snapshot("a").resplit(4).ignore_errors().with_options(seed=1), Dataset[str])
assert_type(lines[1:], Dataset[str])

# Steps that change it
assert_type(lines.map(len, threads="auto"), Dataset[int])
assert_type(lines.map(look_up, setup=load_vocabulary), Dataset[int])
assert_type(numbers.random_map(lambda x, rng: x + rng.random()), Dataset[float])
assert_type(lines.flat_map(read), Dataset[bytes])
assert_type(numbers.map_split(lambda split: [str(sum(split))]), Dataset[str])
assert_type(lines.enumerate(), Dataset[tuple[int, str]])
assert_type(lines.zip(numbers), Dataset[tuple[str, int]])
assert_type(lines.zip(numbers, lines), Dataset[tuple[str, int, str]])
assert_type(lines.concatenate(numbers), Dataset[str | int])
assert_type(lines.apply(lengths), Dataset[int])
assert_type(numbers.batch(2), Dataset[Any])
assert_type(numbers.batch(2, collate=total), Dataset[float])
assert_type(numbers.batch(2, collate=list), Dataset[list[int]])
assert_type(numbers.group_by(lambda x: x % 2, 2, collate=total), Dataset[float])
assert_type(numbers.batch_by_size(float, 8, collate=total), Dataset[float])
assert_type(lines.bucket_by_length(len, [3], 2), Dataset[Any])
assert_type(numbers.padded_batch(2), Dataset[Any])
assert_type(lines.flat_map(read).map(list).pack(8, mode="fit"), Dataset[dict[str, Any]])

# Running
assert_type(lines[0], str)
assert_type(lines[np.int64(0)], str)
assert_type(list(lines), list[str])
assert_type(lines.reduce(lambda count, line: count + len(line), 0), int)
assert_type(lines.distribute(framework="torch"), Loader[Any])
assert_type(lines.distribute(device="cuda"), Loader[Any])
assert_type(ds.from_dataset_id("host:1", ds.register_dataset("host:1", lines), remainder="pad"), Loader[Any])
with lines.distribute(num_consumers="auto", processing_mode=ds.ProcessingMode.DISTRIBUTED_EPOCH) as loader:
    assert_type(list(loader), list[str])
    assert_type(loader.replay(0), str)

# Both classes are covariant, and an annotation may leave the element out.
wider_dataset: Dataset[object] = lines
wider_loader: Loader[object] = loader
plain: Dataset = lines

# Mistakes
narrower: Dataset[int] = lines  # type: ignore[assignment]
numbers.map(read)  # type: ignore[arg-type]
numbers.filter(read)  # type: ignore[arg-type]
numbers.map(str, threads="many")  # type: ignore[call-overload]
numbers.pack(8, mode="fitt")  # type: ignore[arg-type]
Dataset.mix([lines], stop="last")  # type: ignore[arg-type]
lines.distribute(remainder="padd")  # type: ignore[call-overload]
lines.distribute(num_consumer=2)  # type: ignore[call-overload]
ds.from_dataset_id("host:1", "id", transport="udp")  # type: ignore[arg-type]
ds.from_dataset_id("host:1", "id", time_out=1)  # type: ignore[call-arg]
