"""A snapshot's elements are those of epoch 0, whatever is stored and whatever runs it."""

import contextlib
import itertools
import random
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.elements import elements
from support.equality import assert_same, outcome
from support.pipelines import continued, pipelines, split_sizes

import dataservice as ds
from dataservice.client.fill import fill_snapshots

seeds = st.integers(0, 99)


def some(share):
    return settings(max_examples=int(settings().max_examples * share))


def is_light(case):
    """Hundreds of passes make thousands of files."""
    return not re.search(r"cycle\(n=\d\d", case.text)


def spoil(folder, seed):
    """Leaves some of the splits, deletes some and damages the rest."""
    rng = random.Random(seed)
    share = rng.choice([0.1, 0.5])
    for path in sorted(folder.rglob("*.split")):
        with contextlib.suppress(FileNotFoundError):  # workers may still be at it
            if (draw := rng.random()) < share:
                path.unlink()
            elif draw < share + 0.1:
                data = bytearray(path.read_bytes())
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
                path.write_bytes(data)


@some(0.4)
@given(pipelines(modelled=False).filter(is_light), split_sizes, seeds)
def test_a_snapshot_gives_epoch_0_in_every_epoch_and_pass(tmp_path_factory, case, split_size, seed):
    dataset = case.dataset.with_options(split_size=split_size, seed=seed % 2)
    expected = outcome(dataset)
    folder = tmp_path_factory.mktemp("snapshot")
    stored = dataset.with_options(epoch=5).snapshot(folder)
    assert outcome(stored) == expected
    assert outcome(stored.with_options(epoch=1, seed=7, split_size=5)) == expected
    if expected[0] and not expected[1]:
        assert outcome(ds.Dataset.from_snapshot(folder)) == expected
    spoil(folder, seed)
    assert outcome(stored.repeat(2)) == (expected if expected[1] else (expected[0] * 2, None, None))


@some(0.08)
@given(pipelines().filter(is_light), split_sizes)
def test_a_snapshot_that_workers_have_filled_opens_as_the_plain_list(tmp_path_factory, clusters, case, split_size):
    folder = tmp_path_factory.mktemp("snapshot")
    fill_snapshots(case.dataset.with_options(split_size=split_size).snapshot(folder), clusters(1), timeout=60)
    assert list(ds.Dataset.from_snapshot(folder)) == case.model


@st.composite
def around_snapshots(draw, folder):
    case = draw(pipelines(False, 1, 4).filter(is_light))
    for _ in range(draw(st.sampled_from([1, 1, 2]))):
        case = case.then(case.dataset.snapshot(folder), case.model, "snapshot()", streamed=False)
        case = draw(continued(case, False, 1, 3).filter(is_light))
    return case.dataset


@some(0.12)
@given(st.data(), seeds)
def test_later_steps_depend_neither_on_what_is_stored_nor_on_workers(tmp_path_factory, clusters, data, seed):
    folder = tmp_path_factory.mktemp("snapshot")
    dataset = data.draw(around_snapshots(folder)).with_options(epoch=seed % 3)
    with dataset.distribute(clusters(1 + seed % 2 * 2), timeout=60) as loader:
        expected = outcome(loader)
        assert outcome(dataset) == expected
        spoil(folder, seed)
        loader.set_epoch(seed % 3)
        assert outcome(loader) == expected
    assert outcome(dataset) == expected


@some(0.2)
@given(st.data(), seeds)
def test_a_saved_state_resumes_whatever_is_stored(tmp_path_factory, data, seed):
    folder = tmp_path_factory.mktemp("snapshot")
    dataset = data.draw(around_snapshots(folder)).with_options(epoch=1)
    expected, error, _ = outcome(dataset)
    states, taken = [], len(expected) * seed // 100
    for _ in ("stored", "not stored"):
        loader = dataset.distribute(executors=0)
        running = iter(loader)
        list(itertools.islice(running, taken))
        states.append(loader.state_dict())
        shutil.rmtree(folder, ignore_errors=True)
    assert states[0] == states[1]
    outcome(dataset)
    spoil(folder, seed)
    loader.load_state_dict(states[0])
    assert outcome(loader)[:2] == (expected[taken:], error)


@some(0.15)
@given(st.lists(elements, min_size=1, max_size=4))
def test_every_kind_of_element_comes_back(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("snapshot")
    dataset = ds.Dataset.from_sequence(values)
    assert_same(list(dataset.snapshot(folder)), list(dataset))
    assert_same(list(ds.Dataset.from_snapshot(folder, allow_pickle=True)), list(dataset))


def drawing(x, rng):
    return [*x, rng.random(), random.random(), np.random.random(), ds.context().epoch]


@pytest.mark.parametrize("before", [lambda d: d, lambda d: d.filter(len)], ids=["indexed", "staged"])
def test_steps_after_it_vary_and_draw_other_values_than_those_before(tmp_path, before):
    source = ds.Dataset.from_sequence([[n] for n in range(40)])
    dataset = before(source.random_map(drawing)).snapshot(tmp_path).random_map(drawing)
    first, second = np.array(list(dataset)), np.array(list(dataset.with_options(epoch=1)))
    assert (first[:, :5] == second[:, :5]).all()
    assert (first[:, 5:] != second[:, 5:]).all()
    assert (first[:, 1:4] != first[:, 5:8]).all()


def test_draws_before_it_do_not_depend_on_which_element_is_asked_for_first(tmp_path):
    dataset = ds.Dataset.from_sequence([[n] for n in range(100)]).random_map(drawing)
    assert sorted(dataset.snapshot(tmp_path / "a").shuffle()) == list(dataset)
    assert dataset.snapshot(tmp_path / "b")[45] == list(dataset)[45]


def test_an_element_that_is_changed_in_place_is_read_afresh(tmp_path):
    def spoiling(array):
        array += 1
        return int(array[0])

    dataset = ds.Dataset.from_sequence([3, 50_000]).map(np.zeros).with_options(split_size=1).snapshot(tmp_path)
    assert list(dataset.take(1).repeat(2).concatenate(dataset.skip(1).repeat(2)).map(spoiling)) == [1] * 4


def test_a_state_resumes_with_another_batch_size_and_in_another_folder(tmp_path):
    def loader(folder, size):
        dataset = ds.Dataset.range(200).map(abs).snapshot(tmp_path / folder).shuffle()
        return dataset.batch(size).distribute(executors=0)

    first, second = loader("a", 10), loader("b", 7)
    seen = list(itertools.islice(iter(first), 3))
    second.load_state_dict(first.state_dict())
    assert np.concatenate([*seen, *second]).tolist() == np.concatenate(list(loader("a", 10))).tolist()


@pytest.mark.parametrize(
    ("build", "kind", "text"),
    [
        (lambda d, path: d.repeat().snapshot(path), ValueError, "endless"),
        (lambda d, path: d.snapshot("s3://bucket/x"), ValueError, "mounted disk"),
        (lambda d, path: d.snapshot(__file__), ValueError, "is a file"),
        (lambda d, path: d.snapshot(3), TypeError, "path"),
        (lambda d, path: d.snapshot(path, version=1.5), TypeError, "version"),
        (lambda d, path: d.filter(bool).snapshot(path).shuffle(), ValueError, "buffer_size"),
    ],
)
def test_what_has_no_meaning_is_refused_when_it_is_built(tmp_path, build, kind, text):
    with pytest.raises(kind, match=text):
        build(ds.Dataset.range(3), tmp_path)
