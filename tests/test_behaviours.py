"""What goes wrong for users of other loaders, each with the test that shows that it does not here."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.processes import run_python, shared_bytes, write_script

from dataservice import Dataset

MEGABYTE = 1 << 20

# A name without a file is in this one.
BEHAVIOURS = {
    "The dataset holds a large list or array": [
        "test_memory_grows_with_neither_executors_nor_epochs",
        "wire/test_definition.py::test_a_large_array_is_held_once_per_host_and_dropped_with_its_job",
    ],
    "/dev/shm is 64 MB": ["test_a_small_dev_shm_is_not_even_used"],
    "The loop keeps 20,000 batches, with 256 descriptors": [
        "client/test_program.py::test_the_loop_may_keep_twenty_thousand_batches_with_few_descriptors"
    ],
    "Augmentation uses np.random or random": [
        "dataset/test_randomness.py::test_draws_differ_between_samples_epochs_passes_and_seeds_and_repeat_between_runs",
        "integrations/test_data_loader.py::"
        "test_random_draws_differ_between_samples_and_epochs_and_repeat_on_any_workers",
    ],
    "The user forgets set_epoch": [
        "client/test_loader.py::test_each_iterator_runs_the_next_epoch_from_its_first_element_on",
        "integrations/test_data_loader.py::test_a_distributed_sampler_is_honoured_and_not_sharded_again",
    ],
    "The user changes their sampler between epochs": [
        "integrations/test_data_loader.py::test_a_sampler_is_read_when_its_epoch_starts_and_never_ahead"
    ],
    "An iterable dataset runs on several workers": [
        "integrations/test_data_loader.py::test_an_iterable_comes_once_and_resumes"
    ],
    "take(n) on a sharded stream": ["test_take_on_a_sharded_stream_counts_over_all_workers"],
    "A filter leaves ranks unequal": [
        "client/test_ranks.py::test_the_remainder_is_dropped_padded_or_uneven",
        "integrations/test_frameworks.py::"
        "test_under_torchrun_ranks_share_a_pool_take_equal_steps_and_one_may_evaluate_alone",
    ],
    "A shard count does not divide": ["test_ranks_take_equal_steps_from_any_number_of_shards"],
    "Validation over several ranks": ["client/test_ranks.py::test_the_remainder_is_dropped_padded_or_uneven"],
    "Resume late in a long epoch": [
        "client/test_resume.py::test_a_late_resume_runs_no_later_step_on_what_has_been_used_and_opens_no_finished_shard"
    ],
    "State is saved right after an epoch's last batch": ["client/test_resume.py::test_states_at_an_epochs_edges"],
    "Only rank 0's state is saved": [
        "client/test_ranks.py::test_the_ranks_in_turn_equal_the_inline_run_also_across_a_resume_on_other_ranks",
        "integrations/test_data_loader.py::test_rank_zeros_state_restores_another_rank",
    ],
    "The loop breaks early, then iterates again": [
        "client/test_loader.py::test_after_a_break_comes_a_whole_new_epoch_and_the_old_work_is_dropped"
    ],
    "The trainer dies by kill -9": [
        "client/test_program.py::test_however_the_program_ends_no_process_is_left",
        "worker/test_service.py::test_a_job_whose_client_was_killed_is_collected_with_its_tasks_and_buffers",
    ],
    "The parent has opened a cloud client or started threads": ["test_executors_inherit_no_thread_and_no_held_lock"],
    "Lambdas, local classes, a notebook, no main guard": [
        "client/test_program.py::test_a_script_needs_no_main_guard_and_may_use_modules_beside_it",
        "client/test_loader.py::test_a_class_sent_by_value_comes_back_as_itself_and_unchanged",
        "integrations/test_frameworks.py::test_a_notebook_survives_an_interrupt_and_picks_up_an_edited_module",
    ],
    "Each worker starts a BLAS thread per core": [
        "client/test_program.py::test_loaders_share_one_embedded_cluster_with_one_math_thread_each"
    ],
    "Each worker inherits a one-core affinity": ["test_executors_use_all_cores_although_openmp_has_pinned_the_trainer"],
    "One sample raises": [
        "client/test_errors.py::test_an_error_comes_after_the_batches_before_it_with_its_type_traceback_and_index",
        "sources/test_access.py::test_an_error_in_a_later_step_names_the_samples_file",
    ],
    "One sample hangs": [
        "worker/test_faults.py::test_a_sample_that_never_returns_is_logged_with_its_stack_and_raises_at_the_timeout"
    ],
    "A worker is killed for memory": [
        "worker/test_service.py::test_the_sequence_survives_the_death_of_any_server_process"
    ],
    "A sample is a dict of 100 small arrays": ["test_a_hundred_arrays_come_in_one_buffer"],
    "Train and validation loaders live in one program": [
        "client/test_program.py::test_loaders_share_one_embedded_cluster_with_one_math_thread_each",
        "test_a_paused_loader_blocks_no_other",
    ],
    "The loop keeps every batch's labels": [
        "worker/test_memory.py::test_buffers_are_recycled_and_a_kept_label_does_not_pin_its_images"
    ],
    "Only rank 0 evaluates": [
        "client/test_own_workers.py::test_a_loader_among_ranks_warns_once_and_is_not_sharded_unasked",
        "integrations/test_frameworks.py::"
        "test_under_torchrun_ranks_share_a_pool_take_equal_steps_and_one_may_evaluate_alone",
    ],
    "A function closes over a huge memmap": [
        "wire/test_definition.py::test_a_read_only_memmap_travels_as_a_reference",
        "wire/test_definition.py::test_a_huge_pickle_draws_a_warning_that_names_the_object",
    ],
}


def test_every_behaviour_has_its_tests():
    for behaviour, tests in BEHAVIOURS.items():
        assert tests, behaviour
        for test in tests:
            file, _, name = test.rpartition("::")
            source = (Path(__file__).parent / file if file else Path(__file__)).read_text("utf-8")
            assert re.search(rf"^def {name}\(", source, re.MULTILINE), f"{behaviour}: there is no {test}"


@pytest.mark.linux
def test_memory_grows_with_neither_executors_nor_epochs(servers):
    dispatcher = servers.dispatcher()
    worker = servers.worker(dispatcher, executors=2)
    table = np.ones((128, MEGABYTE), np.uint8)

    def read_all(_):
        own = psutil.Process().memory_info()
        return int(table.min()), own.rss - own.shared

    def held():
        servers = (dispatcher.pid, worker.pid)
        own = [psutil.Process(pid).memory_info() for pid in servers]
        return sum(one.rss - one.shared for one in own) + max(shared_bytes(pid, "dataservice-") for pid in servers)

    with Dataset.range(4).map(read_all).with_options(split_size=1).distribute(dispatcher.address) as loader:
        epochs = [(list(loader), held()) for _ in range(6)]
    values, private = zip(*(element for elements, _ in epochs for element in elements), strict=True)
    assert set(values) == {1}
    assert max(private) < table.nbytes, "an executor has a copy of its own"
    assert max(private) - min(private) < 20 * MEGABYTE
    assert epochs[-1][1] - epochs[0][1] < 20 * MEGABYTE


@pytest.mark.linux
def test_a_small_dev_shm_is_not_even_used(tmp_path):
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"]).returncode:
        pytest.skip("making a mount namespace needs root")
    script = """
        import shutil
        import numpy as np
        import dataservice as ds

        data = ds.Dataset.range(100).map(lambda x: np.full(1 << 20, x, np.uint8)).batch(10)
        with data.distribute(executors=1, transport="shm") as loader:
            kept = list(loader)
            assert np.concatenate([batch[:, -1] for batch in kept]).tolist() == list(range(100))
            assert shutil.disk_usage("/dev/shm")[:2] == (64 << 20, 0)
    """
    subprocess.run([*small, sys.executable, write_script(tmp_path, script)], check=True, timeout=170)


def test_executors_inherit_no_thread_and_no_held_lock(tmp_path):
    write_script(tmp_path, "import threading\nlock, opened = threading.Lock(), []", "cloud.py")
    script = """
        import socket, threading
        import cloud
        import dataservice as ds

        def hold():
            with cloud.lock:
                cloud.opened.append(socket.socket())
                held.set()
                threading.Event().wait()

        def fetch(x):
            return cloud.lock.acquire(blocking=False), [bool(one) for one in cloud.opened]

        held = threading.Event()
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        print(list(ds.Dataset.range(1).map(fetch).distribute(executors=1)), fetch(0))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "[(True, [])] (False, [True])\n"


@pytest.mark.linux
def test_executors_use_all_cores_although_openmp_has_pinned_the_trainer(tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not ctypes.util.find_library("gomp"):
        pytest.skip("needs two cores and libgomp")
    script = """
        import ctypes, os
        import dataservice as ds

        def cores(_):
            ctypes.CDLL("libgomp.so.1")  # as importing torch does
            return sorted(os.sched_getaffinity(0))

        print(len(cores(0)), *ds.Dataset.range(1).map(cores).distribute(), len(cores(0)))
    """
    done = run_python(write_script(tmp_path, script), env=os.environ | {"OMP_PROC_BIND": "true"})
    assert done.stdout == f"1 {cores} 1\n"


@pytest.mark.linux
@pytest.mark.parametrize(("program", "executor"), [("SCHED_OTHER", "SCHED_BATCH"), ("SCHED_IDLE", "SCHED_IDLE")])
def test_executors_are_scheduled_as_batch_work_unless_the_program_has_another_policy(tmp_path, program, executor):
    script = f"""
        import os
        import dataservice as ds

        os.sched_setscheduler(0, os.{program}, os.sched_param(0))
        print(*ds.Dataset.range(1).map(os.sched_getscheduler).distribute(executors=1), os.sched_getscheduler(0))
    """
    done = run_python(write_script(tmp_path, script))
    assert done.stdout == f"{getattr(os, executor)} {getattr(os, program)}\n"


@pytest.mark.linux
def test_a_hundred_arrays_come_in_one_buffer(cluster):
    def owner(array):
        while isinstance(array, (np.ndarray, memoryview)):
            array = array.obj if isinstance(array, memoryview) else array.base
        return array

    data = Dataset.range(64).map(lambda x: {field: np.full(600, x + field) for field in range(100)}).batch(32)
    with data.distribute(cluster, transport="shm") as loader:
        batches = list(loader)
    for number, batch in enumerate(batches):
        assert [array[0, 0] for array in batch.values()] == [32 * number + field for field in range(100)]
        (buffer,) = {id(owner(array)) for array in batch.values()}
        assert buffer != id(None)


def shards(*lengths):
    return Dataset.from_shards(list(enumerate(lengths)), lambda shard: (1000 * shard[0] + x for x in range(shard[1])))


def test_take_on_a_sharded_stream_counts_over_all_workers(clusters):
    with shards(50, 50, 50, 50).take(70).distribute(clusters(2)) as loader:
        assert list(loader) == [*range(50), *range(1000, 1020)]


def test_ranks_take_equal_steps_from_any_number_of_shards(cluster):
    data, share = shards(70, 3, 28), {"job_name": "unequal shards", "num_consumers": 2, "remainder": "pad"}
    with (
        data.distribute(cluster, consumer_index=0, **share) as first,
        data.distribute(cluster, consumer_index=1, **share) as second,
    ):
        assert [x for both in zip(first, second, strict=True) for x in both] == [*data, 0]


def test_a_paused_loader_blocks_no_other(cluster):
    endless = Dataset.range(1000).repeat().map(lambda x: np.full(10_000, x)).filter(len).batch(8).map(lambda b: b[0, 0])
    with endless.distribute(cluster) as train, Dataset.range(500).map(str).distribute(cluster, timeout=120) as test:
        batches = iter(train)
        for step in range(3):
            assert next(batches) == 8 * step
            assert list(test) == list(map(str, range(500)))
