"""`device=` with PyTorch. Its "meta" device takes the path of an accelerator, without the copies."""

import collections
import dataclasses
import itertools
import random
import threading

import numpy as np
import pytest
from support.processes import Gate, run_python, wait_until, write_script

import dataservice as ds
from dataservice import Dataset, errors

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def moving_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dataservice-transfer"]


@pytest.mark.parametrize("inline", [False, True])
def test_every_tensor_arrives_on_the_device(cluster, inline):
    def sample(x):
        return {"image": np.zeros((x + 1, 2)), "name": "a", "text": collections.UserDict(ids=[torch.ones(3)])}

    where = {"executors": 0} if inline else {"service": cluster}
    with Dataset.range(3).map(sample).distribute(device="meta", **where) as loader:
        batches = list(loader)
    assert [(batch["image"].is_meta, len(batch["image"]), batch["name"]) for batch in batches] == [
        (True, rows, "a") for rows in (1, 2, 3)
    ]
    assert batches[0]["text"]["ids"][0].is_meta


def test_a_named_tuple_or_a_dataclass_moves_by_its_own_method(cluster):
    @dataclasses.dataclass
    class Labelled:
        image: torch.Tensor
        label: torch.Tensor

        def to(self, device):
            return Labelled(self.image.to(device), self.label)

    def sample(x):
        return torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)]), Labelled(torch.ones(1), torch.ones(1))

    with Dataset.range(1).map(sample).distribute(cluster, device="meta") as loader:
        ((packed, labelled),) = loader
    assert (packed.data.is_meta, packed.batch_sizes.tolist()) == (True, [2, 2, 1])
    assert (labelled.image.is_meta, labelled.label.is_meta) == (True, False)


def test_batches_are_moved_ahead_and_the_state_stays_at_the_loop(cluster):
    moved = []

    class Batch(int):
        def to(self, device):
            moved.append(int(self))
            return self

    dataset = Dataset.range(6).filter(lambda x: x < 9).map(Batch)
    expected = dataset.distribute(executors=0)
    with dataset.distribute(cluster, device="meta") as loader:
        for batch, _ in zip(loader, expected, strict=True):
            wait_until(lambda batch=batch: len(moved) == min(batch + 3, 6))
            assert batch == 5 or loader.state_dict() == expected.state_dict()
        assert loader.state_dict() == expected.state_dict()


def test_an_error_comes_at_its_place_and_a_break_ends_the_thread(cluster, tmp_path):
    with Dataset.range(9).map(lambda x: 1 // (x - 3)).distribute(cluster, device="meta") as loader:
        received = []
        with pytest.raises(ZeroDivisionError, match="sample 3"):
            received.extend(loader)
        assert received == [-1, -1, -1]
    gate = Gate(tmp_path)
    dataset = Dataset.range(2).map(lambda x: x and gate.wait()).with_options(split_size=1)
    with dataset.distribute(cluster, device="meta") as loader:
        for _ in loader:
            gate.wait_for_arrival()
            assert moving_threads()
            break
        assert not moving_threads()
        gate.open()


def test_the_sampler_and_unpickling_run_in_the_loops_thread_and_leave_its_draws_alone(cluster, monkeypatch):
    monkeypatch.setattr("dataservice.client.pytorch.sampler._READ_LATER", 8)
    monkeypatch.setattr("dataservice.client.pytorch.sampled_epoch._PART_BATCHES", (4, 4))
    threads = []

    class Endless:
        def __iter__(self):
            while True:
                threads.append(threading.get_ident())
                yield random.randrange(50)

    class Leaf:
        def __setstate__(self, state):
            threads.append(threading.get_ident())

        def __getstate__(self):
            return 1

    def run(**options):
        random.seed(1)
        with ds.DataLoader(range(50), 2, sampler=Endless(), collate_fn=collate, service=cluster, **options) as loader:
            return [(indices, random.random()) for indices, _ in itertools.islice(loader, 100)]

    def collate(indices):
        return indices, Leaf()

    assert run(device="meta") == run()
    assert set(threads) == {threading.get_ident()}


def test_a_loop_at_the_top_of_a_module_gets_that_modules_classes(tmp_path):
    """Unpickling them in another thread would wait for the import, which waits for the loop."""
    module = """
        import os
        import dataservice as ds

        class Leaf:
            pass

        if os.environ["LOOP_PROCESS"] == str(os.getpid()):
            leaves = list(ds.Dataset.range(9).map(lambda _: Leaf()).distribute(device="meta", executors=1))
    """
    write_script(tmp_path, module, "training.py")
    main = "import os; os.environ['LOOP_PROCESS'] = str(os.getpid()); import training; print(len(training.leaves))"
    assert run_python("-c", main, cwd=tmp_path).stdout == "9\n"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "gpu"}, errors.InvalidArgument, "not a PyTorch device"),
        ({"device": "cuda:99"}, errors.FailedPrecondition, r"PyTorch sees \d+ CUDA"),
        ({"device": "cpu", "framework": "numpy"}, errors.InvalidArgument, "NumPy has no devices"),
    ],
)
def test_a_device_that_cannot_work_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Dataset.range(1).distribute(**options)


@needs_gpu
def test_batches_reach_a_gpu_whole_while_it_is_busy(cluster):
    dataset = Dataset.range(200).map(lambda x: np.full(1 << 20, x, np.float32))
    weights, sums = torch.rand(2048, 2048, device="cuda"), []
    with dataset.distribute(cluster, device="cuda") as loader:
        for batch in loader:
            weights = (weights @ weights).tanh()
            sums.append(torch.stack([batch.min(), batch.max()]))
    assert torch.stack(sums).tolist() == [[x, x] for x in range(200)]


@needs_gpu
def test_pin_memory_pins(cluster):
    assert all(batch.is_pinned() for batch in ds.DataLoader(range(9), 2, pin_memory=True, service=cluster))


def test_the_thread_that_moves_batches_uses_one_core_and_the_loop_keeps_its_own(cluster):
    class Probe:
        def to(self, device):
            return torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        loader = Dataset.range(2).map(lambda _: Probe()).distribute(cluster, device="meta")
        assert (list(loader), torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(before)
