import random

import numpy as np
import pytest
from support.processes import run_python, write_script

import dataservice as ds
from dataservice import Dataset


def global_draws(_):
    return random.random(), np.random.random()


def test_draws_differ_between_samples_epochs_passes_and_seeds_and_repeat_between_runs():
    for dataset in (Dataset.range(100).map(global_draws), Dataset.range(100).random_map(lambda _, rng: rng.random(2))):
        variants = [dataset.repeat(2).repeat(2), dataset.with_options(epoch=1), dataset.with_options(seed=1)]
        draws = [float(draw) for variant in variants for pair in variant for draw in pair]
        assert len(set(draws)) == len(draws) == 1200
        assert draws[:200] == [draw for pair in dataset for draw in pair]


def test_each_epoch_and_pass_has_a_new_order_unless_told_otherwise():
    for reshuffle, orders in ((None, 3), (False, 1)):
        dataset = Dataset.range(50).shuffle(reshuffle=reshuffle)
        twice = list(dataset.repeat(2))
        assert len({tuple(twice[:50]), tuple(twice[50:]), tuple(dataset.with_options(epoch=1))}) == orders


def test_an_elements_generator_depends_on_neither_splits_nor_threads_nor_later_steps():
    def build(threads):
        tripled = Dataset.range(90).filter(bool).flat_map(lambda x: [x] * 3)
        return tripled.random_map(lambda _, rng: rng.random(), threads=threads)

    draws = list(build(1))
    assert len(set(draws)) == len(draws)
    assert list(build(4).with_options(split_size=5).skip(7)) == draws[7:]


def test_two_random_steps_draw_differently_and_a_generator_can_spawn():
    dataset = Dataset.range(9).random_map(lambda _, rng: [rng.random()])
    dataset = dataset.random_map(lambda x, rng: [*x, rng.random(), *(child.random() for child in rng.spawn(2))])
    assert len({draw for draws in dataset for draw in draws}) == 36


def test_a_seed_applies_to_the_whole_pipeline_and_a_branch_keeps_its_own():
    base = Dataset.range(40)
    assert (
        list(base.with_options(seed=3).shuffle()) == list(base.shuffle().with_options(seed=3)) != list(base.shuffle())
    )
    one, other = base.shuffle(), base.shuffle().with_options(seed=2)
    assert list(one.zip(other)) == list(zip(one, other, strict=True))
    assert all(
        list(order) not in (list(one), list(other)) for order in zip(*one.zip(other).with_options(seed=9), strict=True)
    )


def test_indexing_gives_the_element_that_iteration_gives():
    dataset = Dataset.range(70).shuffle().map(global_draws)
    assert [dataset[index] for index in range(70)] == list(dataset)


def test_the_inline_run_leaves_the_callers_generators_alone():
    torch = pytest.importorskip("torch")

    def after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return random.random(), np.random.random(), torch.rand(1).item()

    dataset = Dataset.range(70).map(lambda x: (global_draws(x), torch.rand(1)))
    assert after(lambda: list(dataset)) == after(lambda: dataset[40]) == after(lambda: None)


def test_torch_is_seeded_even_if_a_split_is_the_first_to_import_it(tmp_path):
    pytest.importorskip("torch")
    script = """
        import random, sys
        import dataservice as ds

        def draw(index):
            before = random.random()
            import torch
            return before, torch.rand(1).item(), random.random()

        dataset = ds.Dataset.range(70).map(draw)
        distributed = list(dataset.distribute(executors=2))
        assert "torch" not in sys.modules
        assert list(dataset) == list(dataset) == distributed
        print(len(set(distributed)))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "70\n"


def test_user_code_sees_the_epoch_and_the_seed():
    dataset = Dataset.range(1).map(lambda _: (ds.context().epoch, ds.context().seed)).repeat(2)
    assert list(dataset.with_options(seed=8, epoch=3)) == [(3, 8)] * 2
