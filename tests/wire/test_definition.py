import functools
import threading

import numpy as np
import pytest
from support.equality import assert_same
from support.processes import run_python, shared_bytes, wait_until, write_script

import dataservice as ds
from dataservice import Dataset
from dataservice._protos.types_pb2 import Environment
from dataservice.dataset.dataset import plan_of
from dataservice.dataset.plan.plan import Plan
from dataservice.wire.definition import pack
from dataservice.wire.environment import differences


def blob_sizes(dataset):
    """Without the last, which holds the tests' own modules."""
    return [blob.size for blob in pack(plan_of(dataset)).definition.blobs[:-1]]


def test_arrays_travel_outside_the_pickle_and_once():
    array = np.arange(1_000_000)
    code, arrays = blob_sizes(Dataset.from_arrays(array).map(lambda x: x + array[0]))
    assert code < 10_000
    assert arrays == array.nbytes


def test_a_sliding_window_travels_as_the_bytes_under_it(cluster):
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(100_000), 1000)[::-1]
    dataset = Dataset.from_arrays(windows).shuffle().take(50)
    assert sum(blob_sizes(dataset)) < 810_000
    assert_same(list(dataset.distribute(cluster)), list(dataset))


def test_a_read_only_memmap_travels_as_a_reference(cluster, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(1_000_000).reshape(-1, 10))
    view = np.load(tmp_path / "tokens.npy", mmap_mode="r")[5::3, 2:]
    for dataset in (Dataset.from_arrays(view).take(99), Dataset.range(99).map(lambda i: view[i]).batch(9)):
        assert sum(blob_sizes(dataset)) < 10_000
        assert_same(list(dataset.distribute(cluster)), list(dataset))


def test_arrays_of_every_layout_arrive_with_their_values(cluster):
    torch = pytest.importorskip("torch")
    base = np.arange(60_000).reshape(200, 300)
    columns = [base.T[:200], base[:, ::7], np.asfortranarray(base), base.astype("M8[s]"), torch.from_numpy(base).half()]
    dataset = Dataset.from_arrays(tuple(columns)).batch(64)
    assert_same(list(dataset.distribute(cluster)), list(dataset))


@pytest.mark.linux
def test_a_large_array_is_held_once_per_host_and_dropped_with_its_job(servers):
    dispatcher = servers.dispatcher()
    workers = [servers.worker(dispatcher) for _ in range(2)]
    array = np.ones((400, 100_000), np.uint8)

    def inode(_):
        with open("/proc/self/maps") as maps:
            return max((line.split() for line in maps if "dataservice-blob" in line), key=_span)[4]

    with (
        Dataset.from_arrays(array)
        .map(inode)
        .distribute(dispatcher.address, processing_mode="parallel_epochs") as loader
    ):
        assert len(set(loader)) == 1
        assert shared_bytes(dispatcher.pid, "dataservice-blob") >= array.nbytes
    wait_until(lambda: not any(shared_bytes(server.pid, "dataservice-blob") for server in (dispatcher, *workers)))


def _span(fields):
    low, high = fields[0].split("-")
    return int(high, 16) - int(low, 16)


def test_what_cannot_be_pickled_is_named_at_distribute():
    class Store:
        def __init__(self):
            self.size, self.guard = 3, threading.Lock()

    store = Store()

    def look_up(index):
        return store.size

    message = r"map\(look_up\) cannot be sent.*the variable 'store' > the attribute 'guard', an object of type lock"
    with pytest.raises(ds.errors.InvalidArgument, match=message):
        Dataset.range(3).map(abs).map(look_up).distribute("127.0.0.1:1")


def test_a_huge_pickle_draws_a_warning_that_names_the_object():
    table = {"small": 1, "texts": bytes(70 << 20)}
    with pytest.warns(UserWarning, match=r"73 MB.*the variable 'table' > the item 'texts'"):
        pack(plan_of(Dataset.range(1).map(lambda i: table["small"])))


def test_a_cached_local_function_travels(cluster):
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert list(Dataset.range(90).map(fibonacci).distribute(cluster))[-1] == 1779979416004714189


@pytest.mark.parametrize(
    "outline",
    [
        "",
        "[]",
        '{"version": 1, "options": {}, "steps": []}',
        plan_of(Dataset.range(3).take(1)).outline.replace("[0]", "[1]"),
    ],
)
def test_a_damaged_outline_is_refused(outline):
    with pytest.raises(ds.errors.InvalidArgument, match="outline is damaged"):
        Plan.from_outline(outline)


def test_an_outline_of_another_release_is_refused():
    with pytest.raises(ds.errors.FailedPrecondition, match="another release"):
        Plan.from_outline(plan_of(Dataset.range(3)).outline.replace('"version": 2', '"version": 3'))


def test_an_array_of_the_other_byte_order_keeps_it(cluster):
    arrays = [np.arange(6, dtype=">i4")[::2], np.array(["a", "b"], ">U1")[::-1], np.zeros(2, ">M8[s]")]
    assert [array.dtype for array in Dataset.from_sequence(arrays).distribute(cluster)] == [a.dtype for a in arrays]


def test_an_error_in_loading_says_how_the_workers_packages_differ():
    theirs = Environment(packages={"numpy": "0.9", "absent": "1.2", "pytest": pytest.__version__})
    assert differences(theirs, ModuleNotFoundError(name="absent.part")) == (
        f", which has no absent, where the program has 1.2; numpy {np.__version__}, not 0.9"
    )


def test_a_module_that_is_too_large_to_travel_is_refused_if_the_workers_file_differs(tmp_path):
    script = """
        from pathlib import Path
        import pytest
        import dataservice as ds
        from dataservice.wire import modules

        def read(name):
            return __import__(name).VALUE

        modules.MAX_BYTES = 0
        with ds.LocalCluster(1, 1) as cluster, pytest.warns(UserWarning, match="do not travel"):
            elements = ds.Dataset.from_sequence(["same", "edited"]).map(read)
            dataset_id = ds.register_dataset(cluster, elements)
            Path("edited.py").write_text("VALUE = 2")
            elements = iter(ds.from_dataset_id(cluster, dataset_id))
            assert next(elements) == 1
            with pytest.raises(ds.errors.FailedPrecondition, match="edited.py did not travel.*another version"):
                next(elements)
    """
    for name in ("same.py", "edited.py"):
        write_script(tmp_path, "VALUE = 1", name)
    run_python(write_script(tmp_path, script), cwd=tmp_path)
