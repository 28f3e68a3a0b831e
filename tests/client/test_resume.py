"""Saved states. Most run in this process, through the same split log as on workers, so that they can be many."""

import collections
import contextlib
import itertools
import json
import random
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.equality import assert_same, outcome
from support.pipelines import pipelines, split_sizes
from support.processes import Gate, Tally, run_python, write_script

import dataservice as ds
from dataservice import Dataset, errors
from dataservice.client import epoch


def records(shard):
    return (1000 * shard + int(n) for n in np.random.permutation(7 * shard % 23))


def coin(_):
    return random.random() < 0.7


STREAM = Dataset.from_shards(range(12), records, interleave=3)
SMALL = {
    "indexed": Dataset.range(70).shuffle().map(lambda x: x + random.random()).batch(4),
    "filter last": Dataset.range(90).filter(coin),
    "filter, batch": Dataset.range(200).shuffle().filter(coin).batch(3),
    "stream": STREAM.shuffle(20).random_map(lambda x, rng: x + rng.random()).batch(5),
    "packed": STREAM.map(lambda x: [x] * (x % 5)).pack(9).batch(2),
    "passes": Dataset.range(20).filter(coin).skip(2).repeat(4).shuffle(7).map(str),
    "mixed": Dataset.mix({"a": STREAM, "b": Dataset.range(30).filter(coin)}, [3, 1], stop="all").enumerate().batch(4),
    "skips": Dataset.range(99).map(lambda x: x // (x % 9)).ignore_errors(limit=8).shard(2, 1).map(abs),
    "zipped": STREAM.zip(Dataset.range(300).flat_map(lambda x: [x] * (x % 3))).batch(9, drop_remainder=True),
}


def local(dataset, **options):
    return dataset.distribute(executors=0, **options)


def through_json(state):
    return json.loads(json.dumps(state, sort_keys=True))


def resumed(loader, state):
    loader.load_state_dict(through_json(state))
    return loader


def state_after(loader, steps):
    elements = iter(loader)
    return list(itertools.islice(elements, steps)), loader.state_dict()


def states_of(loader):
    """Before the first element, and after each."""
    states = [loader.state_dict()]
    with contextlib.suppress(ZeroDivisionError):
        states.extend(loader.state_dict() for _ in loader)
    return states


@pytest.fixture(autouse=True)
def settles_at_every_piece(monkeypatch):
    monkeypatch.setattr(epoch, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(epoch, "MAX_UNCONSUMED", 3)


def check_every_position(dataset, states, make, positions=None):
    elements, *error = outcome(dataset)
    assert len(states) == len(elements) + 1
    for position in positions or range(len(states)):
        with resumed(make(dataset), states[position]) as loader:
            assert loader.state_dict() == states[position]
            if position == len(elements) and position and not error[0]:
                assert loader.epoch == 1
                assert outcome(loader) == outcome(dataset.with_options(epoch=1))
            else:
                assert outcome(loader) == (elements[position:], *error), position


@pytest.mark.parametrize("name", SMALL)
def test_a_state_restores_at_every_position_inline_and_on_workers(name, clusters):
    dataset = SMALL[name].with_options(split_size=8)
    with dataset.distribute(clusters(2), timeout=30) as loader:
        states = states_of(loader)
    assert states == states_of(local(dataset))
    check_every_position(dataset, states, local)
    expected = outcome(dataset)
    with dataset.distribute(clusters(3), timeout=30) as loader:
        for position, state in list(enumerate(states))[:-1]:
            assert outcome(resumed(loader, state)) == (expected[0][position:], *expected[1:])


endings = st.sampled_from([lambda d: d, lambda d: d.batch(7), lambda d: d.enumerate().take(90)])


@given(case=pipelines(modelled=False), split_size=split_sizes, ending=endings, data=st.data())
def test_any_pipeline_resumes_and_then_saves_the_states_of_an_unbroken_run(case, split_size, ending, data):
    dataset = ending(case.dataset).take(150).with_options(split_size=split_size)
    states = states_of(local(dataset))
    positions = data.draw(st.lists(st.integers(0, len(states) - 1), min_size=3, max_size=3))
    check_every_position(dataset, states, local, positions)
    if positions[0] < len(states) - 1:
        assert states_of(resumed(local(dataset), states[positions[0]])) == states[positions[0] :]


@settings(max_examples=settings().max_examples // 3)
@given(case=pipelines(modelled=False), split_size=split_sizes, ending=endings, data=st.data())
def test_workers_save_and_restore_the_same_states(clusters, case, split_size, ending, data):
    dataset = ending(case.dataset).with_options(split_size=split_size)
    elements, *error = outcome(dataset)
    position = data.draw(st.integers(0, max(0, len(elements) - 1)))
    budget = data.draw(st.sampled_from([None, 1]))
    with dataset.distribute(clusters(2), prefetch_bytes=budget, timeout=30) as loader:
        state = state_after(loader, position)[1]
        assert state == state_after(local(dataset), position)[1]
        assert outcome(resumed(loader, state)) == (elements[position:], *error)


@pytest.mark.parametrize(
    "dataset", [Dataset.range(12).shuffle().batch(4), Dataset.range(13).shuffle().filter(bool).batch(4)]
)
def test_states_at_an_epochs_edges(dataset):
    epochs = [list(dataset.with_options(epoch=n)) for n in range(3)]
    loader = local(dataset)
    fresh, last = loader.state_dict(), state_after(loader, 3)[1]
    list(loader)
    between = loader.state_dict()
    assert fresh.keys() == last.keys() == between.keys()
    for state, number in ((fresh, 0), (last, 1), (between, 2)):
        assert resumed(loader, state).epoch == number
        assert_same(list(loader), epochs[number])
    resumed(loader, last)
    received = []
    for number in range(3):  # a script that saved the epoch that it was in
        loader.set_epoch(number)
        received += loader
    assert_same(received, epochs[1] + epochs[2])


def test_a_loop_that_broke_off_at_the_last_batch_of_unknown_count_goes_on_with_the_next_epoch():
    dataset = Dataset.range(64).shuffle().filter(lambda x: True)
    loader = local(dataset)
    list(itertools.islice(loader, 64))
    assert resumed(loader, loader.state_dict()).epoch == 1
    assert list(loader) == list(dataset.with_options(epoch=1))


def test_a_state_between_epochs_does_not_repeat_the_finished_one():
    loader = local(Dataset.range(9))
    list(loader)
    loader.set_epoch(1)
    resumed(loader, loader.state_dict()).set_epoch(0)
    assert (list(loader), loader.epoch) == ([], 1)


def test_a_peek_within_the_loop_leaves_the_state_alone():
    loader = local(Dataset.range(9))
    for step, _ in enumerate(loader, 1):
        if step > 1:
            next(iter(loader))
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == divmod(step, 9)


@pytest.mark.parametrize("finish", [lambda d: d, lambda d: d.batch(4, collate=list), lambda d: d.shuffle(20).map(abs)])
@pytest.mark.parametrize("streamed", [False, True])
def test_every_state_before_an_error_resumes_once_its_cause_is_mended(finish, streamed):
    broken = [50]

    def read(x):
        return 1 // (x not in broken) and x

    source = (
        Dataset.from_shards([range(200)], lambda shard: map(read, shard)) if streamed else Dataset.range(200).map(read)
    )
    dataset = finish(source.filter(bool))
    states = states_of(local(dataset))
    broken.clear()
    expected = list(dataset)
    assert 5 < len(states) < len(expected)
    for position, state in enumerate(states):
        assert list(resumed(local(dataset), state)) == expected[position:]


def test_a_smaller_batch_does_not_draw_the_same_numbers_again():
    draws = Dataset.range(1000).map(lambda _: random.random())
    first, state = state_after(local(draws.batch(64)), 7)
    assert len(set(np.concatenate([*first, *resumed(local(draws.batch(8)), state)]))) == 1000


def test_files_may_move_but_not_change(tmp_path):
    for folder, text in (("train", "a\nb\n"), ("moved", "a\nb\n"), ("other", "c\nd\n")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "0.txt").write_text(text)
    state = state_after(local(Dataset.from_text(tmp_path / "train")), 1)[1]
    assert list(resumed(local(Dataset.from_text(tmp_path / "moved")), state)) == ["b"]
    with pytest.raises(errors.FailedPrecondition, match="list of files"):
        resumed(local(Dataset.from_text(tmp_path / "other")), state)


def test_set_epoch_keeps_a_restored_position_in_that_epoch_only():
    dataset = Dataset.range(9).shuffle()
    loader = local(dataset)
    loader.set_epoch(4)
    state = state_after(loader, 5)[1]
    iter(resumed(loader, state))
    loader.set_epoch(4)
    assert list(loader) == list(dataset.with_options(epoch=4))[5:]
    resumed(loader, state).set_epoch(6)
    assert list(resumed(local(dataset), loader.state_dict())) == list(loader) == list(dataset.with_options(epoch=6))


@pytest.mark.parametrize("name", ["indexed", "stream", "mixed"])
def test_unconsumed_steps_back_also_into_the_epoch_before(name):
    loader = local(SMALL[name].with_options(split_size=4))
    states = states_of(local(SMALL[name].with_options(split_size=4)))
    for position, _ in enumerate(loader, 1):
        assert [loader.state_dict(k) for k in range(min(position, 3) + 1)] == states[position::-1][:4]
    next(iter(loader))
    assert loader.state_dict(unconsumed=3) == states[-3]
    with pytest.raises(errors.InvalidArgument, match="only the last 0 batches"):
        resumed(loader, states[5]).state_dict(unconsumed=1)


def test_a_late_resume_runs_no_later_step_on_what_has_been_used_and_opens_no_finished_shard(cluster, tmp_path):
    tally = Tally(tmp_path, epoch=0)

    def read(shard):
        tally.add(f"open {shard}")
        return range(1000 * shard, 1000 * shard + 1000)

    dataset = Dataset.from_shards(range(20), read).map(tally.add).filter(lambda x: x % 3).batch(10).map(sum)
    with dataset.distribute(cluster) as loader:
        state = state_after(loader, 1233)[1]
        list(resumed(loader, state))  # lets the work of the first reading end
        before = len(tally.lines)
        assert len(list(resumed(loader, state))) == 1334 - 1233
    lines = tally.lines[before:]
    assert {line for line in lines if "open" in line} == {"open 18", "open 19"}
    assert 18_400 < min(int(line) for line in lines if line.isdigit()) <= 18_496


def test_a_state_of_one_source_is_under_a_kilobyte():
    long = Dataset.from_shards([f"s3://b/train-{n:06}.tar" for n in range(200_000)], lambda _: range(10**6))
    long = long.filter(bool).shuffle(100, seed=2**63).map(abs)
    for _ in range(60):
        long = long.map(abs)
    loader = local(long.ignore_errors(limit=9).batch(1000).with_options(seed=2**64 - 1))
    assert len(json.dumps(state_after(loader, 3)[1])) < 1000


def test_the_split_log_of_an_endless_pipeline_stays_small():
    shards = Dataset.from_shards(range(50), lambda n: range(n % 7), interleave=4).filter(coin).take(40)
    loader = local(Dataset.mix([shards.repeat(), Dataset.range(9).repeat().filter(coin)]).shuffle(5).batch(2))
    sizes = [
        sum(1 + len(record.sizes) // 8 for record in loader._run._log.records())
        for _ in itertools.islice(loader, 0, 3000, 50)
    ]
    assert max(sizes) < 150


@pytest.mark.parametrize(
    "source", [Dataset.range(203).shuffle(), STREAM.shuffle(9), Dataset.range(300).filter(coin).map(abs)]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_final_batch_may_change_its_size_again_and_again(source, workers, clusters):
    samples, state = [], None
    for size, steps in ((4, 5), (7, 3), (7, 2), (50, 0), (1, 9), (3, 1000)):
        dataset = source.batch(size).map(lambda batch: batch.tolist())
        with dataset.distribute(clusters(workers)) if workers else local(dataset) as loader:
            batches, state = state_after(loader if state is None else resumed(loader, state), steps)
            assert all(len(batch) == size for batch in batches[:-1])
            samples += itertools.chain.from_iterable(batches)
    assert samples == list(source)
    assert_same(list(resumed(local(dataset), state)), list(dataset.with_options(epoch=1)))


def named(name, source):
    return source.map(lambda x: (name, x))


MEMBERS = {
    "indexed": named("indexed", Dataset.range(150).shuffle()),
    "filtered": named("filtered", Dataset.range(90).shuffle().filter(lambda x: x % 4).shuffle(6).repeat(2)),
    "stream": named("stream", STREAM.shuffle(11)),
    "short": named("short", Dataset.range(7)),
}
AFTER_A_MIX = {
    "nothing": (lambda d, n: d, lambda elements: elements),
    "batch": (lambda d, n: d.map(tuple).batch(n, collate=list), itertools.chain.from_iterable),
    "window": (lambda d, n: d.shuffle(10).batch(n, collate=list), itertools.chain.from_iterable),
    "filter": (lambda d, n: d.filter(bool).batch(n, collate=list), itertools.chain.from_iterable),
    "filter last": (lambda d, n: d.filter(bool), lambda elements: elements),
}
recipes = st.lists(st.tuples(st.sampled_from(list(MEMBERS)), st.integers(1, 4)), min_size=1, max_size=5).map(dict)


def run_recipes(plans, after, make):
    """The elements of one epoch, through each (weights, batch size, steps) in turn, and whether it ended."""
    (finish, flatten), state, elements = AFTER_A_MIX[after], None, []
    for weights, size, steps in plans:
        mix = Dataset.mix({name: MEMBERS[name] for name in weights}, weights, stop="all")
        with make(finish(mix, size).with_options(split_size=8)) as loader:
            if state is not None and resumed(loader, state).epoch:
                return elements, True
            loader.set_epoch(0)
            received, state = state_after(loader, steps)
        elements += flatten(received)
    return elements, state["epoch"] == 1


@settings(max_examples=settings().max_examples * 3 // 4)
@given(
    st.lists(st.tuples(recipes, st.integers(1, 5), st.integers(0, 25)), min_size=1, max_size=4),
    st.sampled_from(list(AFTER_A_MIX)),
)
def test_each_member_of_a_changed_mix_goes_on_from_its_own_cursor(plans, after):
    if after not in ("nothing", "batch"):  # members can only be added where a later step holds part of the mix
        plans = [(collections.ChainMap(*(one[0] for one in plans[n::-1])), *plan[1:]) for n, plan in enumerate(plans)]
    plans = [*((dict(weights), size, steps) for weights, size, steps in plans)]
    plans.append((plans[-1][0], 3, 10_000))
    elements, ended = run_recipes(plans, after, local)
    assert ended
    for name, member in MEMBERS.items():
        own = collections.Counter(element for element in elements if element[0] == name)
        if all(name in weights for weights, _, _ in plans):
            assert own == collections.Counter(member)
        else:
            assert own <= collections.Counter(member)


@pytest.mark.parametrize("after", AFTER_A_MIX)
def test_a_changed_mix_gives_the_same_on_workers_and_every_member_its_own_sequence(after, clusters):
    first = {"indexed": 1, "filtered": 2, "stream": 1}
    whole = run_recipes([(first, 3, 10_000)], after, local)[0]
    plans = [(first, 3, 11), ({"short": 1, "stream": 5, "filtered": 1, "indexed": 2}, 4, 7)]
    if after in ("nothing", "batch"):
        plans.append(({"stream": 1}, 2, 4))
    plans.append(({"filtered": 1, "indexed": 9, "stream": 1, "short": 1}, 5, 10_000))
    elements = run_recipes(plans, after, local)[0]
    assert elements == run_recipes(plans, after, lambda dataset: dataset.distribute(clusters(2), timeout=30))[0]
    order = sorted if after == "window" else list
    for name in first:
        assert order(one for one in elements if one[0] == name) == order(one for one in whole if one[0] == name)


def test_new_weights_hold_from_the_resume_on():
    members = {name: Dataset.from_sequence([name]).repeat() for name in "ab"}
    state = state_after(local(Dataset.mix(members, [9, 1]).batch(10)), 3)[1]
    batch = next(iter(resumed(local(Dataset.mix(members, [1, 4]).batch(10)), state)))
    assert collections.Counter(batch) == {"a": 2, "b": 8}


def pair(weights, finish=lambda mix: mix, b=90):
    return finish(
        Dataset.mix({name: {"a": Dataset.range(80), "b": Dataset.range(b)}[name] for name in weights}, weights)
    )


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (Dataset.range(50).batch(2), Dataset.range(51).batch(2), r"length of range\(51\) is 51 here, and 50 there"),
        (Dataset.range(50), Dataset.range(50).with_options(seed=3), "the seed is 3 here, and 0 there"),
        (Dataset.range(50).shuffle(seed=1), Dataset.range(50).shuffle(), r"seed of shuffle\(\) is unset here, and 1"),
        (Dataset.from_shards(["ab"], list), Dataset.from_shards(["ba"], list), "list of files or shards"),
        (Dataset.range(50).map(abs), Dataset.range(50).map(str), "is str here, and abs there"),
        (Dataset.range(50).shuffle().batch(2), Dataset.range(50).shuffle().map(abs).batch(2), r"has map\(abs\) where"),
        (Dataset.range(50).batch(2).take(9), Dataset.range(50).batch(3).take(9), r"size of batch\(3\) is 3 here"),
        (Dataset.range(50).batch(2), Dataset.range(50).batch(2, drop_remainder=True), "drop_remainder"),
        (Dataset.mix([Dataset.range(9)] * 2), Dataset.mix([Dataset.range(9)] * 2, [1, 2]), "weights of mix"),
        (pair({"a": 1, "b": 1}), pair({"a": 2, "b": 1}, b=91), r"length of range\(91\)"),
        (pair({"a": 1, "b": 1}, Dataset.repeat), pair({"a": 2, "b": 1}, Dataset.repeat), r"under repeat\(\)"),
        (pair({"a": 1, "b": 1}, Dataset.shuffle), pair({"a": 2, "b": 1}, Dataset.shuffle), r"under shuffle\(\)"),
        (pair({"a": 1, "b": 1}, lambda d: d.shuffle(9)), pair({"a": 1}, lambda d: d.shuffle(9)), "'b' cannot leave"),
    ],
)
def test_any_other_difference_is_refused_and_named(before, after, message):
    state = state_after(local(before), 1)[1]
    with pytest.raises(errors.FailedPrecondition, match=message):
        local(after).load_state_dict(state)


def test_a_difference_far_along_a_long_pipeline_is_refused_too():
    def long(last):
        dataset = Dataset.range(9)
        for _ in range(40):
            dataset = dataset.map(abs)
        return dataset.map(last)

    assert list(resumed(local(long(abs)), state_after(local(long(abs)), 7)[1])) == [7, 8]
    with pytest.raises(errors.FailedPrecondition, match=r"a step after map\(abs\) differs"):
        local(long(str)).load_state_dict(local(long(abs)).state_dict())


def test_what_is_not_a_state_is_refused_and_leaves_the_loader_as_it_was(cluster):
    loader = local(Dataset.range(5))
    state = state_after(local(Dataset.range(5)), 2)[1]
    for bad, kind, message in (
        (json.dumps(state), TypeError, "not a str"),
        ({"loader": state}, errors.InvalidArgument, "lacks 'version'"),
        (state | {"position": 3}, errors.InvalidArgument, "edited or damaged"),
        (state | {"version": 3}, errors.FailedPrecondition, "version 3"),
    ):
        with pytest.raises(kind, match=message):
            loader.load_state_dict(bad)
    assert list(loader) == [0, 1, 2, 3, 4]
    loader.load_state_dict(state | {"position": np.array(2), "epoch": np.int64(0)})
    assert list(loader) == [2, 3, 4]
    for options in ({"ordered": False}, {"processing_mode": "parallel_epochs"}, {"job_name": "claims"}):
        with (
            Dataset.range(5).distribute(cluster, **options) as unordered,
            pytest.raises(errors.FailedPrecondition, match="no fixed order"),
        ):
            unordered.state_dict()


@pytest.mark.parametrize("finish", [lambda d: d, lambda d: d.batch(4), lambda d: d.shuffle(40).map(abs)])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_raises_if_a_partly_used_split_comes_out_otherwise_and_only_then(finish, workers, clusters, tmp_path):
    flaky = tmp_path / "flaky"

    def read(x):
        if str(x) == flaky.read_text():
            raise OSError
        return x

    flaky.write_text("")
    dataset = finish(Dataset.range(200).map(read).ignore_errors())
    with dataset.distribute(clusters(workers), timeout=30) if workers else local(dataset) as loader:
        received, state = state_after(loader, 3)
        flaky.write_text("1")
        with pytest.raises(errors.FailedPrecondition, match="other samples than before the state was saved"):
            next(iter(resumed(loader, state)))
        flaky.write_text("150")
        assert sorted(np.hstack([*received, *resumed(loader, state)])) == [x for x in range(200) if x != 150]


def test_a_signal_handler_can_save_while_the_loop_waits(cluster, tmp_path):
    gate, states = Gate(tmp_path), []

    def save(*_):
        states.append(loader.state_dict())
        gate.open()

    dataset = Dataset.range(99).filter(lambda x: x < 32 or not gate.wait())
    before = signal.signal(signal.SIGVTALRM, save)
    with dataset.distribute(cluster, timeout=60) as loader:
        elements = iter(loader)
        received = list(itertools.islice(elements, 32))
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
        received += elements
        signal.signal(signal.SIGVTALRM, before)
        assert list(resumed(loader, states[0])) == received[32:] == list(range(32, 99))


def test_a_state_restores_in_a_new_process_with_other_workers(tmp_path):
    script = write_script(
        tmp_path,
        """
        import itertools, json, pathlib, sys
        import dataservice as ds

        data = ds.Dataset.from_shards(range(40), lambda n: range(100 * n, 100 * n + n))
        data = data.shuffle(50).filter(bool).batch(7)
        file, loader = pathlib.Path("state.json"), data.distribute(executors=int(sys.argv[1]))
        if file.exists():
            loader.load_state_dict(json.loads(file.read_text()))
        print([batch.tolist() for batch in itertools.islice(loader, int(sys.argv[2]))])
        file.write_text(json.dumps(loader.state_dict()))
        """,
    )
    first, second = (json.loads(run_python(script, n, steps, cwd=tmp_path).stdout) for n, steps in ((1, 60), (3, 999)))
    (tmp_path / "state.json").unlink()
    assert first + second == json.loads(run_python(script, 0, 999, cwd=tmp_path).stdout)


def test_a_registered_dataset_resumes_without_its_code(cluster):
    with ds.from_dataset_id(cluster, ds.register_dataset(cluster, SMALL["stream"])) as loader:
        state = state_after(local(SMALL["stream"]), 9)[1]
        assert_same(list(resumed(loader, state)), list(SMALL["stream"])[9:])
