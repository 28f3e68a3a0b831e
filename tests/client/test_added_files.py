"""A resume after files were added to a source, against the plain inline runs over the former files and over all."""

import contextlib
import gzip
import itertools
import json
import os
import random
import uuid

import numpy as np
import pytest
from support.counting_store import CountingStore

from dataservice import Dataset, errors

SEEDS = int(os.environ.get("DATASERVICE_STEERING_SEEDS", "1"))


def write_text(path, numbers):
    path.write_text("".join(f"{number}\n" for number in numbers))


def write_gzip(path, numbers):
    path.write_bytes(gzip.compress("".join(f"{number}\n" for number in numbers).encode()))


def write_parquet(path, numbers):
    pa = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pa.table({"x": pa.array(numbers, pa.int64())}), path, 7)


def write_npy(path, numbers):
    np.save(path, np.array(numbers, np.int64))


def write_tokens(path, numbers):
    np.array(numbers, np.uint16).tofile(path)


def odd_rows(paths):
    return Dataset.from_parquet(paths, filters=[("x", "in", list(range(1, 2000, 2)))])


FORMATS = {
    "text": (".txt", write_text, Dataset.from_text),
    "jsonl": (".jsonl", write_text, Dataset.from_jsonl),
    "gzip": (".txt.gz", write_gzip, Dataset.from_text),
    "parquet": (".parquet", write_parquet, Dataset.from_parquet),
    "filtered parquet": (".parquet", write_parquet, odd_rows),
    "npy": (".npy", write_npy, Dataset.from_npy),
    "tokens": (".bin", write_tokens, lambda paths: Dataset.from_tokens(paths, sequence_length=1, dtype="uint16")),
}


def number(record):
    return int(np.ravel(record["x"] if isinstance(record, dict) else record)[0])


def with_draw(value, rng):
    return value + 10_000 * int(rng.integers(1000))


PIPELINES = {
    "plain": lambda source: source.map(number).batch(4),
    "whole": lambda source: source.shuffle().map(number).random_map(with_draw).batch(4),
    "window": lambda source: source.map(number).shuffle(9).random_map(with_draw).batch(3),
    "shards": lambda source: source.shuffle(shards=2).map(number).batch(4),
    "filtered": lambda source: source.map(number).filter(lambda x: x % 5).shuffle(11).repeat(2).batch(6),
    "mixed": lambda source: Dataset.mix(
        {"files": source.map(number).shuffle(9), "other": Dataset.range(5000, 5030)}, stop="all"
    ).batch(4),
}


class Folder:
    """The file of each name holds numbers of its own. Each file is newer than those before."""

    def __init__(self, path, kind="text", url=None):
        self._path = path
        self._url = url
        self._suffix, self._write, self._read = FORMATS[kind]
        self._files = []

    def path_of(self, name):
        return self._path / f"{name:02}{self._suffix}"

    def add(self, *names):
        for name in names:
            self._write(self.path_of(name), list(range(100 * name, 100 * name + 16 + name * 7 % 13)))
            os.utime(self.path_of(name), (1e9, 1e9 + len(self._files)))
            self._files.append(self.path_of(name))

    def source(self):
        return self._read([f"{self._url}/{file.name}" if self._url else file for file in sorted(self._files)])


@contextlib.contextmanager
def ranks_of(dataset, count=1, state=None, service=None, remainder="uneven"):
    where = {"executors": 0} if service is None else {"service": service, "job_name": uuid.uuid4().hex}
    options = {"num_consumers": count, "remainder": remainder, "timeout": 60} | where
    with contextlib.ExitStack() as stack:
        loaders = [stack.enter_context(dataset.distribute(consumer_index=rank, **options)) for rank in range(count)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        yield loaders


def rounds(loaders, count=None):
    """The ranks take their steps in turn."""
    iterators = list(map(iter, loaders))
    batches = []
    for _ in itertools.islice(itertools.count(), count):
        own = [batch.tolist() for iterator in iterators for batch in itertools.islice(iterator, 1)]
        if not own:
            break
        batches += own
    return batches


def epoch_of(dataset, epoch):
    with ranks_of(dataset) as loaders:
        loaders[0].set_epoch(epoch)
        return rounds(loaders)


def state_after(dataset, steps):
    with ranks_of(dataset) as loaders:
        rounds(loaders, steps)
        return loaders[0].state_dict()


def check_two_resumes(folder, build, rng, service=None):
    names = rng.sample(range(12), 8)
    folder.add(*names[: rng.choice([1, 2, 4])])
    former = build(folder.source())
    expected = epoch_of(former, 0)
    first = rng.randint(1, max(1, len(expected) - 3))
    state = state_after(former, first)

    folder.add(*names[4:6])
    with ranks_of(build(folder.source()), 1, state, service) as loaders:
        middle = rounds(loaders, rng.randint(0, min(2, len(expected) - first - 1)))
        state = loaders[0].state_dict()

    folder.add(*names[6 : rng.choice([6, 8])])
    grown = build(folder.source())
    with ranks_of(grown, rng.randint(1, 3), state, service) as loaders:
        assert middle + rounds(loaders) == expected[first:]
        assert rounds(loaders) == epoch_of(grown, 1)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_epoch_ends_over_the_former_files_and_the_next_has_all(tmp_path_factory, kind, pipeline):
    if (kind, pipeline) == ("gzip", "whole"):
        pipeline = "window"  # compressed files have no index
    for seed in range(SEEDS):
        folder = Folder(tmp_path_factory.mktemp("files"), kind)
        check_two_resumes(folder, PIPELINES[pipeline], random.Random(f"{kind} {pipeline} {seed}"))


@pytest.mark.parametrize("kind", ["text", "parquet", "npy"])
@pytest.mark.parametrize("pipeline", ["window", "shards"])
def test_remote_files_may_be_added(tmp_path, kind, pipeline):
    with CountingStore(tmp_path) as store:
        check_two_resumes(Folder(tmp_path, kind, store.url), PIPELINES[pipeline], random.Random(kind + pipeline))


@pytest.mark.parametrize(
    ("kind", "pipeline"), [("text", "window"), ("text", "mixed"), ("gzip", "filtered"), ("parquet", "shards")]
)
def test_workers_leave_out_the_added_files(tmp_path, cluster, kind, pipeline):
    check_two_resumes(Folder(tmp_path, kind), PIPELINES[pipeline], random.Random(kind + pipeline), cluster)


@pytest.mark.parametrize("kind", ["text", "gzip", "parquet"])
@pytest.mark.parametrize("names", [[5], [2, 5, 8]])
def test_exclusions_keep_their_records(tmp_path, kind, names):
    def exclude_from_step(loader, step):
        sample = loader.samples(step)[-1]
        loader.exclude(sample)
        return 100 * int(os.path.basename(sample.file)[:2]) + sample.offset

    def build():
        return folder.source().map(number).shuffle(9).batch(2)

    folder = Folder(tmp_path, kind)
    folder.add(*names)
    with ranks_of(build()) as (loader,):
        batches = iter(loader)
        next(batches)
        excluded = {exclude_from_step(loader, 6)}
        if len(names) > 1:
            loader.exclude([folder.path_of(2), folder.path_of(8)])
        next(batches)
        state = loader.state_dict()
        excluded.add(exclude_from_step(loader, 4))
        expected = [batch.tolist() for batch in batches]

    folder.add(0, 3, 6)
    with ranks_of(build(), state=state) as (loader,):
        assert exclude_from_step(loader, 4) in excluded
        loader.exclude(folder.path_of(3))
        assert loader.replay(2).tolist() == expected[0]
        state = loader.state_dict()
    folder.add(1)
    with ranks_of(build(), 2, state) as loaders:
        assert rounds(loaders) == expected
        everything = set(folder.source().map(number))
        kept = {value for value in everything - excluded if value // 100 not in (2, 3, 8)}
        assert sorted(itertools.chain(*rounds(loaders))) == sorted(kept)


@pytest.mark.parametrize("kind", ["text", "gzip"])
def test_the_batch_size_and_the_weights_may_change_too(tmp_path, kind):
    def rest(state):
        members = {"files": folder.source().map(number).shuffle(9), "other": Dataset.range(5000, 5030)}
        with ranks_of(Dataset.mix(members, stop="all").batch(5), state=state) as (loader,):
            iterator = iter(loader)
            batches = [next(iterator)]
            loader.set_weights({"files": 0, "other": 1})
            batches.append(next(iterator))
            loader.set_weights({"files": 3, "other": 1})
            return [batch.tolist() for batch in (*batches, *iterator)]

    folder = Folder(tmp_path, kind)
    folder.add(2, 4)
    state = state_after(PIPELINES["mixed"](folder.source()), 2)
    expected = rest(state)
    folder.add(1, 3)
    assert rest(state) == expected


@pytest.mark.parametrize("remainder", ["pad", "auto"])
def test_the_last_round_has_only_former_records(tmp_path, remainder):
    def rest():
        with ranks_of(PIPELINES["plain"](folder.source()), 3, state, remainder=remainder) as loaders:
            return rounds(loaders)

    folder = Folder(tmp_path)
    folder.add(2, 4)
    state = state_after(PIPELINES["plain"](folder.source()), 2)
    expected = rest()
    folder.add(1)
    assert rest() == expected


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_state_at_the_edge_of_an_epoch_goes_on_with_all_files(tmp_path, epoch):
    folder = Folder(tmp_path)
    folder.add(2)
    state = state_after(PIPELINES["window"](folder.source()), None if epoch else 0)
    folder.add(1, 3)
    grown = PIPELINES["window"](folder.source())
    with ranks_of(grown, state=state) as loaders:
        assert rounds(loaders) == epoch_of(grown, epoch)


def test_a_cache_does_not_mistake_the_former_positions_for_those_of_today(tmp_path):
    folder = Folder(tmp_path)
    folder.add(2)
    state = state_after(folder.source().map(number).cache().batch(4), 1)
    folder.add(1)
    with ranks_of(folder.source().map(number).cache().batch(4), state=state) as loaders:
        assert list(itertools.chain(*rounds(loaders))) == list(range(204, 217))
        assert rounds(loaders) == epoch_of(PIPELINES["plain"](folder.source()), 1)


def test_parquet_batches_are_gathered_from_the_former_rows(tmp_path):
    folder = Folder(tmp_path, "parquet")
    folder.add(2, 4)
    former = folder.source().shuffle().batch(16)
    state = state_after(former.map(lambda batch: batch["x"]), 1)
    folder.add(1, 3)
    with ranks_of(folder.source().shuffle().batch(16).map(lambda batch: batch["x"]), state=state) as loaders:
        assert rounds(loaders) == [batch["x"].tolist() for batch in former][1:]


def test_images_may_be_added_unless_the_labels_shift(tmp_path):
    def add(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(name)
        return Dataset.from_image_folder(tmp_path, decode=False).shuffle()

    former = add("b/1.jpg", "b/3.jpg", "c/1.jpg", "c/2.jpg")
    with ranks_of(former) as (loader,):
        next(iter(loader))
        state = loader.state_dict()
    with ranks_of(add("b/2.jpg", "c/0.jpg", "d/1.jpg"), state=state) as (loader,):
        assert list(loader) == list(former)[1:]
        assert len(list(loader)) == 7
    with ranks_of(add("a/1.jpg")) as (loader,), pytest.raises(errors.FailedPrecondition, match="files were added"):
        loader.load_state_dict(state)


def test_a_parquet_file_that_would_change_the_former_rows_is_refused(tmp_path):
    pa = pytest.importorskip("pyarrow")
    folder = Folder(tmp_path, "parquet")
    folder.add(1)
    state = state_after(PIPELINES["plain"](folder.source()), 1)
    pytest.importorskip("pyarrow.parquet").write_table(pa.table({"x": [1, None]}), folder.path_of(2))
    grown = PIPELINES["plain"](Dataset.from_parquet(tmp_path))
    with ranks_of(grown) as (loader,), pytest.raises(errors.FailedPrecondition, match="would be read otherwise"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("kind", ["text", "gzip"])
def test_files_behind_a_snapshot_are_refused(tmp_path, kind):
    def build():
        return folder.source().map(number).snapshot(tmp_path / "snapshot").batch(4)

    folder = Folder(tmp_path, kind)
    folder.add(1, 2)
    state = state_after(build(), 1)
    folder.add(3)
    with ranks_of(build()) as (loader,), pytest.raises(errors.FailedPrecondition, match="files were added"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("fault", ["changed", "removed", "other step"])
def test_any_other_change_is_still_refused(tmp_path, fault):
    folder = Folder(tmp_path)
    folder.add(1, 2)
    state = state_after(PIPELINES["plain"](folder.source()), 1)
    folder.add(3, 4)
    if fault == "changed":
        write_text(folder.path_of(1), [7])
    elif fault == "removed":
        folder.path_of(1).unlink()
    build = PIPELINES["whole" if fault == "other step" else "plain"]
    grown = build(Dataset.from_text(tmp_path))
    with ranks_of(grown) as (loader,), pytest.raises(errors.FailedPrecondition, match="saved by another pipeline"):
        loader.load_state_dict(state)
