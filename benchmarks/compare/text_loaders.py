"""The pipeline of examples/text_pipeline.py, and the nearest that each other loader has to it.

All read the same shards with the same functions, and deliver tokens, segment ids and positions.
"""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare.meter import Epochs
from benchmarks.compare.sample_loaders import import_grain, start_ray
from benchmarks.compare.workloads import CORES, Text
from examples import text_pipeline as example

LENGTH, BATCH_SIZE, SHUFFLE_BUFFER, WEIGHTS = 1024, 8, 10_000, [0.75, 0.25]
FIELDS = "tokens", "segment_ids", "positions"
TEXTS_PER_CALL = 4096
"""Where packing is a function of a batch of texts, it pads one row for this many."""

Read = Callable[[list[Path]], Iterator[str]]
_tokenizer = functools.cache(example.load_tokenizer)


def _corpora() -> Iterator[tuple[list[list[Path]], Read]]:
    for files, read in example.CORPORA.values():
        paths = files()
        yield [paths[first :: example.SHARDS] for first in range(example.SHARDS)], read


def _tokenize(texts: Any, file: str) -> list[list[int]]:
    return [one.ids for one in _tokenizer(file).encode_batch([text + example.END_OF_TEXT for text in texts])]


def _tokenize_and_pack(batch: dict[str, Any], file: str) -> dict[str, np.ndarray]:
    pieces = _tokenize(batch["text"], file)
    tokens = np.concatenate(pieces).astype(np.int32)
    places, opens = np.arange(len(tokens)), np.zeros(len(tokens), bool)
    opens[np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int)] = opens[::LENGTH] = True
    segments = np.cumsum(opens)
    fields = {
        "tokens": tokens,
        "segment_ids": segments - segments[places - places % LENGTH] + 1,
        "positions": places - np.maximum.accumulate(places * opens),
    }
    padding = (0, -len(tokens) % LENGTH)
    return {name: np.pad(field.astype(np.int32), padding).reshape(-1, LENGTH) for name, field in fields.items()}


def dataservice(work: Text, **options: Any) -> Epochs:
    return example.build(work.tokenizer_file, length=LENGTH, batch_size=BATCH_SIZE).distribute(**options).__iter__


_texts: list[str] = []


def _tokenize_part(start: int, file: str) -> np.ndarray:
    return np.concatenate([example.tokenize(text, _tokenizer(file)) for text in _texts[start : start + 512]])


def tokenizer_alone(work: Text) -> Epochs:
    """The limit: the example's `tokenize` on every core, with the texts already in memory."""
    _texts[:] = work.texts()
    pool = multiprocessing.get_context("fork").Pool(CORES)

    def epoch() -> Iterator[dict[str, np.ndarray]]:
        tokenize = functools.partial(_tokenize_part, file=work.tokenizer_file)
        for tokens in pool.imap_unordered(tokenize, range(0, len(_texts), 512)):
            yield {"tokens": tokens, "segment_ids": np.ones_like(tokens)}

    return epoch


def grain(work: Text) -> Epochs:
    """Its mix ends with the first corpus that does, so both repeat without end, and there are no epochs to check."""
    grain = import_grain()
    steps, file = grain.experimental, work.tokenizer_file

    class Records(steps.FlatMapTransform):  # type: ignore[misc, name-defined]
        def __init__(self, read: Read) -> None:
            self.read = read

        def flat_map(self, shard: list[Path]) -> list[str]:
            return list(self.read(shard))

    def rows(shards: list[list[Path]], read: Read) -> Any:
        source = grain.MapDataset.source(shards).shuffle(seed=0).repeat()
        texts = steps.FlatMapIterDataset(source.to_iter_dataset(grain.ReadOptions(0, 0)), Records(read))
        texts = steps.WindowShuffleIterDataset(texts.filter(example.is_prose), window_size=SHUFFLE_BUFFER, seed=0)
        tokens = texts.map(functools.partial(_tokenize_one, file=file))
        return steps.ConcatThenSplitIterDataset(tokens, length_struct={"tokens": LENGTH})

    batches = grain.IterDataset.mix([rows(*corpus) for corpus in _corpora()], WEIGHTS).batch(BATCH_SIZE)
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=CORES, per_worker_buffer_size=8))
    return lambda: ({"tokens": batch["tokens"], "segment_ids": batch["tokens_segment_ids"]} for batch in batches)


def _tokenize_one(text: str, file: str) -> dict[str, np.ndarray]:
    return {"tokens": example.tokenize(text, _tokenizer(file))}


def ray_data(work: Text) -> Epochs:
    """Ray has no window to shuffle in between steps, so it shuffles within each shard, and the shards' order."""
    ray, file = start_ray(), work.tokenizer_file

    def rows(shards: list[list[Path]], read: Read) -> Any:
        def texts(batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
            kept = [text for number in batch["id"] for text in read(shards[number]) if example.is_prose(text)]
            np.random.default_rng().shuffle(kept)
            return {"text": kept}

        numbers = ray.data.range(len(shards), override_num_blocks=len(shards)).randomize_block_order()
        packed = numbers.map_batches(texts, batch_size=None)
        return packed.map_batches(_tokenize_and_pack, fn_kwargs={"file": file}, batch_size=None)

    first, second = (rows(*corpus) for corpus in _corpora())
    dataset = first.mix(second, weights=WEIGHTS)
    return lambda: dataset.iter_batches(batch_size=BATCH_SIZE)


def _records(shards: list[list[Path]], read: Read) -> Iterator[dict[str, str]]:
    return ({"text": text} for shard in shards for text in read(shard))


def _collate(rows: list[dict[str, list[int]]]) -> dict[str, np.ndarray]:
    """Rows arrive as lists. PyTorch would make a tensor of each column, and `with_format` takes twice as long."""
    return {name: np.array([row[name] for row in rows], np.int32) for name in FIELDS}


def hugging_face(work: Text) -> Epochs:
    """`datasets` in streaming mode, whose shards are divided among a DataLoader's workers."""
    import datasets
    from torch.utils.data import DataLoader

    # Declared features, and one open shard at a time, are both faster than the defaults.
    features = datasets.Features(dict.fromkeys(FIELDS, datasets.List(datasets.Value("int32"), length=LENGTH)))

    def rows(shards: list[list[Path]], read: Read) -> Any:
        texts = datasets.IterableDataset.from_generator(_records, gen_kwargs={"shards": shards, "read": read})
        texts = texts.filter(example.is_prose, input_columns="text")
        texts = texts.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER, max_buffer_input_shards=1)
        options = {"batched": True, "batch_size": TEXTS_PER_CALL, "remove_columns": "text", "features": features}
        return texts.map(_tokenize_and_pack, fn_kwargs={"file": work.tokenizer_file}, **options)

    corpora = [rows(*corpus) for corpus in _corpora()]
    mixed = datasets.interleave_datasets(corpora, WEIGHTS, 0, stopping_strategy="all_exhausted_without_replacement")
    loader = DataLoader(mixed, BATCH_SIZE, num_workers=CORES, collate_fn=_collate, persistent_workers=True)
    return lambda: loader
