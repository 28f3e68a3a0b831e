"""`samples`, `replay`, `skip`, `exclude` and `set_weights`, against what the plain inline run gives.

Every record is a number of its own, so a batch shows which records it holds.
"""

import collections
import contextlib
import gzip
import itertools
import json
import os
import random
import uuid

import numpy as np
import pytest

from dataservice import Dataset, Sample, errors
from dataservice.client import epoch as epoch_module
from dataservice.client import history
from dataservice.dataset.run.stopwatch import Stopwatch
from dataservice.dataset.state.steering import changes_from_start

SEEDS = int(os.environ.get("DATASERVICE_STEERING_SEEDS", "1"))
SHARDS = [range(10_000 + 1000 * shard, 10_000 + 1000 * shard + 23 * shard) for shard in range(5)]


def number_of(sample):
    if sample.shard is not None:
        return SHARDS[sample.shard][sample.index]
    return sample.index + (5000 if sample.source == "other" else 0)


def tokens(number):
    return np.full(1 + number % 11, number + 1)


def numbers_in(batch):
    """Of a packed batch, a number for each token."""
    if isinstance(batch, dict):
        return (batch["tokens"][batch["segment_ids"] > 0] - 1).tolist()
    return np.ravel(batch).tolist()


INDEXED = Dataset.range(210).shuffle()
STREAM = Dataset.from_shards(SHARDS, iter).shuffle(17)
OTHER = Dataset.range(5000, 5150).shuffle()
FILTERED = INDEXED.filter(lambda x: x % 5)


def mixed(first=FILTERED):
    return Dataset.mix({"first": first, "other": OTHER, "stream": STREAM}, [3, 2, 1], stop="all")


PIPELINES = {
    "indexed": INDEXED.map(int).batch(4),
    "elements": Dataset.range(60).shuffle(),
    "filtered elements": Dataset.range(90).shuffle().filter(lambda x: x % 7),
    "filtered": FILTERED.batch(5),
    "window": FILTERED.shuffle(45).batch(3),
    "stream": STREAM.batch(6),
    "repeated": FILTERED.repeat(2).batch(7),
    "held out": Dataset.range(200).filter(lambda x: x % 5).skip(20).take(120).batch(4),
    "zipped": FILTERED.zip(Dataset.range(300).filter(lambda x: x % 3)).batch(4),
    "expanded": INDEXED.flat_map(lambda x: [x] * (x % 3)).batch(5),
    "mixed": mixed().batch(8),
    "mixed indexed": Dataset.mix({"first": INDEXED, "other": OTHER}, stop="all").batch(6),
    "mixed window": mixed().shuffle(30).batch(8),
    "packed": FILTERED.map(tokens).resplit(256).pack(16).batch(3),
    "packed mix": mixed().map(tokens).pack(24, mode="fit").shuffle(9).batch(2).with_options(split_size=40),
    "rows": STREAM.map(tokens).pack(32).with_options(split_size=50),
    "by size": INDEXED.batch_by_size(lambda x: 1 + x % 5, 12, window=64, collate=list),
    "groups": FILTERED.group_by(lambda x: x % 3, 4).with_options(split_size=64).map(np.copy),
    "buckets": INDEXED.bucket_by_length(lambda x: x % 10, [3, 7], [2, 3, 4], collate=list).with_options(split_size=64),
}


def plain(batch):
    return {key: value.tolist() for key, value in batch.items()} if isinstance(batch, dict) else numbers_in(batch)


def flat(batches):
    return [number for batch in batches for number in numbers_in(batch)]


@contextlib.contextmanager
def ranks_of(dataset, count, service=None, state=None, remainder="uneven"):
    where = {"executors": 0} if service is None else {"service": service, "job_name": uuid.uuid4().hex}
    with contextlib.ExitStack() as stack:
        options = {"num_consumers": count, "remainder": remainder, "timeout": 60} | where
        loaders = [stack.enter_context(dataset.distribute(consumer_index=rank, **options)) for rank in range(count)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        yield loaders


def rounds(iterators, count=None):
    shares = [list(itertools.islice(iterator, count)) for iterator in iterators]
    return [batch for batches in itertools.zip_longest(*shares) for batch in batches if batch is not None]


# Lineage


@pytest.mark.filterwarnings("ignore:remainder")
@pytest.mark.parametrize("name", PIPELINES)
def test_any_step_is_named_and_replayed_before_during_and_after_the_loop(name):
    rng = random.Random(name)
    for _ in range(SEEDS):
        count = rng.randint(1, 3)
        with ranks_of(PIPELINES[name], count, remainder=rng.choice(["auto", "pad", "drop", "uneven"])) as loaders:
            loader = rng.choice(loaders)
            early = loader.replay(2)
            batches = []
            for step, batch in enumerate(loader):
                batches.append(plain(batch))
                if rng.random() < 0.1:
                    assert plain(loader.replay(step)) == batches[step]
            assert plain(early) == batches[2]
            for step in [0, len(batches) - 1, *rng.sample(range(len(batches)), 3)]:
                batch = loader.replay(step)
                assert plain(batch) == batches[step]
                assert set(map(number_of, loader.samples(step))) == set(numbers_in(batch))
            with pytest.raises(errors.InvalidArgument, match=f"which has {len(batches)} steps"):
                loader.samples(len(batches))
            next(iter(loader))
            assert plain(loader.replay(3, epoch=0)) == batches[3]


def test_a_replay_has_the_random_draws_and_leaves_the_loops_generators_alone():
    dataset = FILTERED.map(lambda x: x + random.random() + np.random.rand()).shuffle(8).batch(4)
    with dataset.distribute(executors=0) as loader:
        batches = list(loader)
        before = random.getstate()
        assert loader.replay(17).tolist() == batches[17].tolist()
        assert random.getstate() == before


@pytest.mark.parametrize("cursor_bytes", [1 << 20, 8000])
def test_an_old_step_costs_only_the_splits_near_it(monkeypatch, cursor_bytes):
    monkeypatch.setattr(epoch_module, "_SETTLE_SECONDS", -1)
    monkeypatch.setattr(epoch_module, "MAX_UNCONSUMED", 4)
    monkeypatch.setattr(history, "_MAX_CURSOR_BYTES", cursor_bytes)
    calls = []
    dataset = Dataset.range(9000).shuffle().filter(lambda x: calls.append(x) or x % 3).batch(32)
    with dataset.distribute(executors=0) as loader:
        batches = list(loader)
        assert loader._run.leg.size <= cursor_bytes
        calls.clear()
        assert [sample.index for sample in loader.samples(150)] == batches[150].tolist()
        assert len(calls) <= (128 if cursor_bytes > 8000 else 1000)


def test_an_indexed_pipeline_names_a_far_step_without_running_user_code():
    with Dataset.range(10**12).map(lambda x: 1 // 0).batch(2).distribute(executors=0) as loader:
        assert loader.samples(10**11) == [Sample("", 2 * 10**11), Sample("", 2 * 10**11 + 1)]
        with pytest.raises(ZeroDivisionError):
            loader.replay(10**11)


def write_files(folder, suffix):
    """Each record holds the name of its file and its number there."""
    for name, count in [("a", 7), ("b", 12), ("c", 9)]:
        rows = [{"id": f"{name}{suffix} {number}"} for number in range(count)]
        path = folder / f"{name}{suffix}"
        if suffix == ".parquet":
            pa = pytest.importorskip("pyarrow")
            pytest.importorskip("pyarrow.parquet").write_table(pa.Table.from_pylist(rows), path, row_group_size=5)
        else:
            text = "".join(json.dumps(row) + "\n" for row in rows).encode()
            path.write_bytes(gzip.compress(text) if suffix.endswith("gz") else text)
    return (Dataset.from_parquet if suffix == ".parquet" else Dataset.from_jsonl)(str(folder / f"*{suffix}"))


@pytest.mark.parametrize(
    ("suffix", "window"), [(".jsonl", None), (".jsonl", 6), (".jsonl.gz", 6), (".parquet", None), (".parquet", 6)]
)
def test_samples_have_their_file_and_offset_and_a_file_can_be_excluded(tmp_path, monkeypatch, suffix, window):
    dataset = write_files(tmp_path, suffix).shuffle(window).map(lambda row: row["id"]).batch(4, collate=list)
    monkeypatch.chdir(tmp_path)
    with dataset.distribute(executors=0) as loader:
        batches = list(loader)
        for step, batch in enumerate(batches):
            assert [f"{os.path.basename(one.file)} {one.offset}" for one in loader.samples(step)] == batch
        loader.set_epoch(0)
        iterator = iter(loader)
        next(iterator)
        with pytest.raises(errors.NotFound, match=r"no records from a file 'd\.txt'. Its files have paths such as"):
            loader.exclude([f"a{suffix}", "d.txt"])
        loader.exclude(f"b{suffix}")
        rest = [name for batch in batches[1:] for name in batch if not name.startswith("b")]
        assert list(itertools.chain.from_iterable(iterator)) == rest
        assert collections.Counter(name[0] for batch in loader for name in batch) == {"a": 7, "c": 9}


# Steering


def steered_run(dataset, seed, service=None, resumes=False):
    """One epoch under random steering, always at the same positions. With `resumes`, the ranks change on the way.

    Returns the batches, each excluded number with how many batches came before, and the next epoch's batches.
    """
    rng = random.Random(seed)
    layout = random.Random(f"{seed} {service is None}")
    members = next((step.names for step in dataset._plan.steps if hasattr(step, "names")), None)
    received = []
    excluded = {}
    with contextlib.ExitStack() as stack:
        loaders = stack.enter_context(ranks_of(dataset, 1, service))
        iterators = list(map(iter, loaders))
        for _ in range(4):
            count = rng.choice([0, 1, 1, 2]) * 6
            batches = rounds(iterators, count // len(loaders))
            received += batches
            if len(batches) < count or loaders[0].state_dict()["epoch"]:
                break
            for moment in ("before", "after"):
                if resumes and layout.random() < 0.5:
                    states = [loader.state_dict() for loader in loaders]
                    assert all(state == states[0] for state in states)
                    loaders = stack.enter_context(ranks_of(dataset, layout.randint(1, 3), service, states[0]))
                    iterators = list(map(iter, loaders))
                if moment == "after" or loaders[0].state_dict()["epoch"]:
                    continue
                if members and rng.random() < 0.4:
                    weights = {name: rng.randint(1, 5) for name in members}
                    for loader in loaders:
                        loader.set_weights(weights)
                    continue
                with ranks_of(dataset, 1, state=loaders[0].state_dict()) as (viewer,):
                    found = []
                    for distance in (0, 1, 4, 15):
                        with contextlib.suppress(errors.InvalidArgument):
                            found += viewer.samples(len(received) + distance, epoch=0)
                chosen = rng.sample(found, rng.randint(0, len(found)) // 2 + bool(found))
                for sample in chosen:
                    excluded.setdefault(sample, len(received))
                for loader in loaders:
                    loader.exclude(chosen)
        if not loaders[0].state_dict()["epoch"]:
            received += rounds(iterators)
        for loader in loaders:
            loader.set_epoch(1)
        return received, excluded, rounds(map(iter, loaders))


def without(batches, excluded, name):
    """The numbers of the batches, without the excluded records."""
    if name != "zipped":
        numbers = set(map(number_of, excluded))
        return [number for number in flat(batches) if number not in numbers]
    pairs = [pair for batch in batches for pair in zip(*batch, strict=True)]
    is_kept = [all(Sample(str(side), pair[side]) not in excluded for side in (0, 1)) for pair in pairs]
    return [number for pair in itertools.compress(pairs, is_kept) for number in pair]


@pytest.mark.parametrize("name", PIPELINES)
def test_steering_loses_and_repeats_nothing_and_is_the_same_across_resumes_on_other_ranks(name):
    dataset = PIPELINES[name]
    for seed in range(SEEDS):
        received, excluded, following = steered_run(dataset, f"{name}{seed}")
        for sample, count in excluded.items():
            assert sorted(without(received[count:], [sample], name)) == sorted(flat(received[count:]))
        assert sorted(without(received, excluded, name)) == sorted(without(list(dataset), excluded, name))
        assert sorted(flat(following)) == sorted(without(list(dataset.with_options(epoch=1)), excluded, name))
        again, _, following_again = steered_run(dataset, f"{name}{seed}", resumes=True)
        assert list(map(plain, again)) == list(map(plain, received))
        assert list(map(plain, following_again)) == list(map(plain, following))


@pytest.mark.parametrize("name", list(PIPELINES) if SEEDS > 1 else ["indexed", "packed mix"])
def test_steering_on_workers_gives_the_inline_batches(cluster, name):
    for seed in range(max(1, SEEDS // 10)):
        expected, _, following = steered_run(PIPELINES[name], f"{name}{seed}")
        received, _, following_there = steered_run(PIPELINES[name], f"{name}{seed}", cluster, resumes=True)
        assert list(map(plain, received + following_there)) == list(map(plain, expected + following))


@pytest.mark.parametrize("name", ["indexed", "window", "rows", "mixed"])
@pytest.mark.parametrize("count", [1, 3])
def test_skipped_steps_are_left_out_and_keep_their_numbers(cluster, name, count):
    expected = list(map(plain, PIPELINES[name]))
    with ranks_of(PIPELINES[name], count, cluster if name == "window" else None) as loaders:
        iterators = list(map(iter, loaders))
        rounds(iterators, 2)
        for loader in loaders:
            with pytest.raises(errors.InvalidArgument, match="the epoch has fewer left"):
                loader.skip(len(expected) // count)
            loader.skip(1)
            loader.skip(3)
            assert loader.next_step == 6
        state = loaders[0].state_dict()
        assert list(map(plain, rounds(iterators))) == expected[6 * count :]
        assert plain(loaders[0].replay(4)) == expected[4 * count]
    with ranks_of(PIPELINES[name], 2, state=state) as loaders:
        assert list(map(plain, rounds(map(iter, loaders)))) == expected[6 * count :]


@pytest.mark.parametrize("executors", [0, 1])
def test_a_loop_that_follows_a_break_counts_its_steps_from_zero(executors):
    with Dataset.range(5).shuffle().distribute(executors=executors) as loader:
        for step, _ in enumerate(loader, loader.next_step):
            assert loader.next_step == step + 1
            if step == 1:
                break
        steps = dict(enumerate(loader, loader.next_step))
        assert steps == {step: loader.replay(step) for step in range(5)}


def test_a_skip_to_the_end_ends_the_epoch_and_a_skip_past_it_is_refused():
    for dataset in (Dataset.range(6), Dataset.range(6).filter(lambda _: True)):
        with dataset.distribute(executors=0) as loader:
            assert [loader.skip(4) or x if x == 1 else x for x in loader] == [0, 1]
            assert loader.epoch == 1
            for x in loader:
                if x == 5:
                    with pytest.raises(errors.InvalidArgument, match="fewer left"):
                        loader.skip(1)


def test_steps_before_and_after_steering_replay_as_they_came():
    with PIPELINES["packed mix"].distribute(executors=0) as loader:
        batches = []
        for step, batch in enumerate(loader):
            batches.append(plain(batch))
            if step == 5:
                loader.exclude(loader.samples(6) + loader.samples(5))
            if step == 9:
                loader.set_weights([1, 1, 9])
        for step in (4, 5, 6, 9, 10, 30):
            assert plain(loader.replay(step)) == batches[step]
            assert set(map(number_of, loader.samples(step))) == set(numbers_in(loader.replay(step)))


def test_batches_stay_full_and_in_order_and_equal_steps_hold_among_ranks():
    with ranks_of(Dataset.range(50).batch(4), 3, remainder="auto") as loaders:
        iterators = list(map(iter, loaders))
        rounds(iterators, 1)
        for loader in loaders:
            loader.exclude([Sample("", 3), Sample("", 13), Sample("", 14)])
        shares = [list(iterator) for iterator in iterators]
    assert len(set(map(len, shares))) == 1
    assert shares[0][0].tolist() == [12, 15, 16, 17]
    assert flat(rounds(shares)) == [12, *range(15, 50)]


def test_a_rank_whose_workers_compute_only_its_share_goes_on_after_an_exclusion():
    dataset = Dataset.range(300).shuffle().map(lambda x: x + random.random()).batch(4, collate=list)
    shares = []
    for executors in (0, 1):
        with dataset.distribute(executors=executors, num_consumers=3, consumer_index=1, timeout=60) as loader:
            iterator = iter(loader)
            next(iterator)
            loader.exclude(loader.samples(2))
            shares.append(list(iterator) + list(loader))
    assert shares[0] == shares[1]


def test_time_goes_to_the_steps_of_the_jobs_plan_after_an_exclusion():
    plan = Dataset.range(9).map(int).batch(2)._plan
    last = plan.variant(changes_from_start({"excluded": {"any": [0, 1]}})).last
    assert Stopwatch().divide(last, 2.0) == {plan.steps[-1].number: 2.0}


def test_a_row_that_loses_a_document_is_as_if_packed_without_it():
    documents = Dataset.from_sequence([[1, 1], [2, 2], [3], [4, 4], [5]])
    with documents.pack(4, pad_value=-1).distribute(executors=0) as loader:
        iterator = iter(loader)
        next(iterator)
        loader.exclude(Sample("", 3))
        assert plain(next(iterator)) == {"tokens": [3, 5, -1, -1], "segment_ids": [1, 2, 0, 0], "positions": [0] * 4}


def test_padding_repeats_no_excluded_record():
    with ranks_of(Dataset.range(6), 2, remainder="pad") as loaders:
        for loader in loaders:
            loader.exclude(Sample("", 0))
        assert rounds(map(iter, loaders)) == [1, 2, 3, 4, 5, 1]
        assert loaders[1].samples(2) == [Sample("", 1)]


@pytest.mark.parametrize("after", [lambda data: data, lambda data: data.filter(lambda _: True)])
def test_a_record_that_raises_can_be_excluded(after):
    dataset = after(Dataset.range(40).map(lambda x: x + 0 // (x - 9))).batch(4)
    with dataset.distribute(executors=0) as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        loader.load_state_dict(loader.state_dict())
        loader.exclude(Sample("", 9))
        assert flat(loader) == [8, *range(10, 40)]


def test_a_steered_state_resumes_with_another_batch_size_and_mix():
    def build(weights, size):
        return Dataset.mix({"first": FILTERED, "other": OTHER}, weights, stop="all").batch(size)

    with build([1, 1], 4).distribute(executors=0) as loader:
        iterator = iter(loader)
        received = rounds([iterator], 3)
        loader.set_weights([9, 1])
        excluded = loader.samples(4) + loader.samples(30)
        loader.exclude(excluded)
        received += rounds([iterator], 2)
        state = loader.state_dict()
    expected = sorted(without(list(build([1, 1], 4)), excluded, ""))
    for weights, others in [([1, 1], 1), ([1, 4], 8)]:
        with ranks_of(build(weights, 10), 1, state=state) as (loader,):
            assert sorted(flat(received + list(loader))) == expected
            assert sum(number >= 5000 for number in next(iter(loader))) == others


def test_new_weights_hold_from_the_next_batch_and_a_paused_member_goes_on_where_it_was():
    dataset = Dataset.mix({"low": Dataset.range(99), "high": Dataset.range(100, 199).filter(bool)}).batch(4)
    with dataset.distribute(executors=0) as loader:
        iterator = iter(loader)
        assert next(iterator).tolist() == [0, 100, 1, 101]
        loader.set_weights({"low": 1, "high": 0})
        assert next(iterator).tolist() == [2, 3, 4, 5]
        state = loader.state_dict()
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    with ranks_of(dataset, 1, state=state) as (loader,):
        with pytest.raises(errors.FailedPrecondition, match="paused in mid-epoch"):
            loader.exclude(Sample("high", 3))
        loader.set_weights([0, 1])
        assert next(iter(loader)).tolist() == [102, 103, 104, 105]


def test_steering_after_a_break_is_in_the_state_and_in_the_next_epoch():
    dataset = Dataset.range(6)
    with dataset.distribute(executors=0) as loader:
        next(iter(loader))
        loader.exclude(Sample("", 2))
        state = loader.state_dict()
        assert list(loader) == [0, 1, 3, 4, 5]
    with ranks_of(dataset, 1, state=state) as (loader,):
        assert list(loader) == [1, 3, 4, 5]
        with pytest.raises(errors.InvalidArgument, match="Load a state that was saved at or before"):
            loader.samples(0, epoch=0)


def test_a_record_within_map_split_is_refused_only_while_its_split_is_in_use():
    dataset = Dataset.range(64).map_split(lambda numbers: reversed(list(numbers))).batch(8)
    with dataset.distribute(executors=0) as loader:
        iterator = iter(loader)
        next(iterator)
        assert len(loader.samples(0)) == 32
        with pytest.raises(errors.FailedPrecondition, match=r"map_split.*at a later step, or between epochs"):
            loader.exclude(Sample("", 3))
        loader.exclude(Sample("", 40))
        assert sorted(flat(iterator)) == [*range(24), *range(32, 40), *range(41, 64)]


@pytest.mark.parametrize(
    ("dataset", "call", "message"),
    [
        (INDEXED, lambda loader: loader.samples(-1), "step must be at least 0"),
        (INDEXED, lambda loader: loader.exclude([3]), "takes what samples"),
        (INDEXED, lambda loader: loader.exclude("a.txt"), "It reads no files"),
        (INDEXED, lambda loader: loader.exclude(Sample("", 210)), "is not a record of"),
        (INDEXED, lambda loader: loader.exclude(Sample("web", 1)), "has no source 'web'"),
        (INDEXED, lambda loader: loader.set_weights([1]), "has no mix"),
        (INDEXED.batch(2).repeat(), lambda loader: loader.exclude(Sample("", 1)), "put repeat"),
        (Dataset.range(1).repeat(), lambda loader: loader.exclude(Sample("", 0)), "repeated without end"),
        (mixed(), lambda loader: loader.set_weights({"first": 1}), "must name all members"),
        (mixed(), lambda loader: loader.set_weights([0, 0, 0]), "at least one weight"),
        (Dataset.mix([INDEXED, OTHER]), lambda loader: loader.set_weights([1, 2]), "a mix of a dict"),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(dataset, call, message):
    with dataset.distribute(executors=0) as loader:
        iterator = iter(loader)
        next(iterator)
        state = loader.state_dict()
        with pytest.raises((errors.DataServiceError, TypeError), match=message):
            call(loader)
        assert loader.state_dict() == state


def test_a_data_loader_says_what_to_write_instead():
    pytest.importorskip("torch")
    from dataservice import DataLoader

    with pytest.raises(errors.FailedPrecondition, match=r"Use Dataset\.from_sequence"):
        DataLoader(range(4), num_workers=0).samples(0)


# Schedules


@pytest.mark.parametrize("seed", range(6 * SEEDS))
def test_a_schedule_gives_what_set_weights_gives_at_its_positions_and_resumes_anywhere(seed):
    rng = random.Random(seed)
    members = {"first": rng.choice([INDEXED, FILTERED]), "other": OTHER, "late": rng.choice([STREAM, OTHER])}
    stop = rng.choice(["first", "all"])
    early, late = sorted(rng.sample(range(1, 120), 2))
    schedule = {0: [3, 1, 0], early: [1, rng.randint(1, 4), 2], late: [0, 1, rng.randint(1, 4)]}
    dataset = Dataset.mix(members, schedule=schedule, stop=stop)
    with Dataset.mix(members, stop=stop).distribute(executors=0) as loader:
        loader.set_weights(schedule[0])
        expected = []
        for number in loader:
            expected.append(number)
            if len(expected) in schedule:
                loader.set_weights(schedule[len(expected)])
    assert list(dataset) == expected
    position = rng.choice([early, late, rng.randrange(len(expected) - 1)])
    with dataset.distribute(executors=0) as loader:
        loader.skip(position)
        with ranks_of(dataset, 2, state=loader.state_dict()) as loaders:
            assert rounds(map(iter, loaders)) == expected[position:]


def test_a_wrong_schedule_is_refused():
    members = {"first": INDEXED, "other": OTHER}
    with pytest.raises(errors.InvalidArgument, match="cannot come back"):
        Dataset.mix(members, schedule={5: [0, 1], 9: [1, 1]})
    with pytest.raises(errors.InvalidArgument, match="Leave one out"):
        Dataset.mix(members, [1, 2], schedule={0: [1, 1]})
    with Dataset.mix(members, schedule={5: [2, 1]}).distribute(executors=0) as loader:
        with pytest.raises(errors.FailedPrecondition, match="follows a schedule"):
            loader.set_weights([1, 1])
        with pytest.raises(errors.FailedPrecondition, match="schedule"):
            Dataset.mix(members, schedule={6: [2, 1]}).distribute(executors=0).load_state_dict(loader.state_dict())
