"""Without a service, a DataLoader's executors are forks of the program."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from support.processes import is_gone, run_python, wait_until, write_script

import dataservice as ds
from dataservice import errors

torch = pytest.importorskip("torch")
data = torch.utils.data


@pytest.fixture(autouse=True)
def forking(monkeypatch):
    """Under --without-linux, these tests are of a program that has chosen to fork."""
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("fork")
    )


class Calling(data.Dataset):
    def __init__(self, length, get):
        self.length = length
        self.get = get

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get(index)


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def loader_of(length, get, batch_size=4, **options):
    return ds.DataLoader(Calling(length, get), batch_size, **{"num_workers": 2} | options)


def test_shared_values_tensors_queues_and_proxies_work_as_under_pytorch():
    value, tensor, queue = multiprocessing.Value("i", 0), torch.zeros(20).share_memory_(), multiprocessing.Queue()
    with multiprocessing.Manager() as manager:
        cache = manager.dict(scale=1)

        def get(index):
            tensor[index] += 1
            queue.put(index)
            return value.value + index * cache["scale"]

        with loader_of(20, get, persistent_workers=True) as loader:
            assert flat(loader) == list(range(20))
            value.value = 100
            cache["scale"] = 2
            assert flat(loader) == list(range(100, 140, 2))
            assert sorted(queue.get(timeout=60) for _ in range(40)) == sorted([*range(20)] * 2)
    assert tensor.tolist() == [2] * 20


def test_persistent_workers_that_are_no_forks_see_a_shared_tensor_change_between_epochs():
    offsets = torch.zeros(4, 2, dtype=torch.bfloat16).share_memory_()[:, 0]
    spawned = {"persistent_workers": True, "multiprocessing_context": "spawn", "num_workers": 1}
    with loader_of(4, lambda index: index + int(offsets[index]), **spawned) as loader:
        assert flat(loader) == [0, 1, 2, 3]
        offsets[2] = 50
        assert flat(loader) == [0, 1, 52, 3]


@pytest.mark.parametrize(("crashes", "outcome"), [(2, "[0, 1, 2, 3]"), (99, "3 times, and each fork was killed by")])
def test_a_fork_that_crashes_at_once_is_made_again(tmp_path, crashes, outcome):
    script = f"""
        import os, signal
        import dataservice as ds

        program, forks = os.getpid(), [0]

        def count():
            forks[0] += 1

        def crash():
            if os.getppid() == program and forks[0] <= {crashes}:
                os.kill(os.getpid(), signal.SIGKILL)

        os.register_at_fork(before=count, after_in_child=crash)
        try:
            print(next(iter(ds.DataLoader(range(4), 4, num_workers=1, multiprocessing_context="fork"))).tolist())
        except ds.errors.FailedPrecondition as error:
            print(error)
    """
    assert outcome in run_python(write_script(tmp_path, script)).stdout


def test_an_open_file_has_a_position_of_its_own_in_each_executor(tmp_path):
    (tmp_path / "numbers").write_bytes(bytes(range(200)))
    with open(tmp_path / "numbers", "rb", buffering=0) as file:
        file.seek(7)

        def get(index):
            file.seek(index)
            os.sched_yield()
            return file.read(1)[0]

        assert flat(loader_of(200, get)) == list(range(200))
        assert file.tell() == 7


def test_each_iterator_has_the_program_as_it_was_at_iter(monkeypatch):
    loader = loader_of(400, lambda _: json.dumps(0) == "patched")
    before = iter(loader)
    monkeypatch.setattr(json, "dumps", lambda _: "patched")
    during = iter(loader)
    monkeypatch.undo()
    pairs = [(left.tolist(), right.tolist()) for left, right in zip(before, during, strict=True)]
    assert pairs == [([False] * 4, [True] * 4)] * 100


def test_a_batch_keeps_the_programs_own_classes():
    class Local:
        lock = threading.Lock()

    assert all(type(one) is Local for one in loader_of(3, lambda _: Local(), None))


@pytest.mark.parametrize("victim", ["executor", "worker"])
@pytest.mark.parametrize("asks_for_worker", [False, True])
def test_a_killed_process_is_replaced_with_the_state_of_the_first_fork(victim, asks_for_worker):
    state = {"offset": 0}
    generator = np.random.default_rng(0)

    def get(index):
        return index + state["offset"] + generator.random(), os.getpid()

    options = {"seed": 1, "worker_init_fn": id if asks_for_worker else None, "prefetch_bytes": 1, "num_workers": 5}
    expected = flat(values for values, _ in loader_of(200, get, seed=1, num_workers=0))
    batches = iter(loader_of(200, get, **options))
    first, pids = next(batches)
    state["offset"] = 1000
    if victim == "executor":
        os.kill(int(pids[0]), signal.SIGKILL)
    else:
        (worker,) = (
            child for child in psutil.Process().children() if _has_flags(child, "--executors=5", "--forked-programs")
        )
        worker.kill()
    assert flat([first, *(values for values, _ in batches)]) == expected


def _has_flags(process, *flags):
    try:
        return set(flags) <= set(process.cmdline())
    except psutil.Error:
        return False


def test_a_killed_template_is_an_error_and_the_next_epoch_works():
    loader = loader_of(400, lambda _: os.getppid(), prefetch_bytes=1)
    batches = iter(loader)
    os.kill(int(next(batches)[0]), signal.SIGKILL)
    with pytest.raises(errors.UserCodeError, match="fork of the program was killed"):
        list(batches)
    assert len(flat(loader)) == 400


@pytest.mark.parametrize("ending", ["exhausted", "dropped", "closed"])
def test_the_forks_end_with_their_iterator_and_log_nothing(ending, capfd):
    loader = loader_of(4000, lambda _: (os.getpid(), os.getppid()), persistent_workers=ending == "closed")
    batches = iter(loader)
    processes = [psutil.Process(int(pids[0])) for pids in next(batches)]
    if ending == "exhausted":
        list(batches)
    del batches
    if ending == "closed":
        assert not any(map(is_gone, processes))
        loader.close()
    wait_until(lambda: not any(process.is_running() for process in processes))
    assert "an executor" not in capfd.readouterr().err


def test_the_forks_end_with_a_killed_program_and_leave_its_handlers_and_output_alone(tmp_path):
    script = """
        import atexit, os, signal, sys
        import dataservice as ds

        atexit.register(print, "at exit")
        signal.signal(signal.SIGUSR1, lambda *_: print("a checkpoint", flush=True))
        print("buffered")

        class Pids(list):
            def __getitem__(self, index):
                return os.getpid(), os.getppid()

        loader = ds.DataLoader(Pids(range(99)), None, num_workers=1, prefetch_bytes=1, multiprocessing_context="fork")
        batches = iter(loader)
        for pid in (pids := next(batches)):
            os.kill(pid, signal.SIGUSR1)
        assert all(next(batches) == pids for _ in range(9))
        print(*pids, flush=True)
        input()
    """
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": variables}
    with subprocess.Popen([sys.executable, write_script(tmp_path, script)], **pipes) as program:
        assert program.stdout.readline() == "buffered\n"
        forks = [psutil.Process(int(pid)) for pid in program.stdout.readline().split()]
        program.kill()
        assert program.stdout.read() == ""
    wait_until(lambda: all(map(is_gone, forks)))


def test_spawn_is_honoured():
    json.only_in_this_process = True
    try:
        inherits = [
            flat(loader_of(1, lambda _: "only_in_this_" + "process" in dir(json), multiprocessing_context=context))
            for context in (None, "fork", "spawn", multiprocessing.get_context("forkserver"))
        ]
    finally:
        del json.only_in_this_process
    assert inherits == [[True], [True], [False], [False]]


def test_worker_info_is_pytorchs_type_and_does_not_depend_on_scheduling_or_a_resume():
    def get(index):
        info = data.get_worker_info()
        assert type(info) is data._utils.worker.WorkerInfo
        threading.Event().wait(random.SystemRandom().random() / 1000)
        return info.id, info.seed

    def loader():
        return loader_of(90, get, 2, num_workers=3, seed=1, sampler=range(90))

    ids, seeds = map(flat, zip(*loader(), strict=True))
    assert ids == [index // 2 % 3 for index in range(90)]
    assert len(set(seeds)) == 45
    first, second = loader(), loader()
    list(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert list(map(flat, zip(*second, strict=True))) == [ids[14:], seeds[14:]]


def test_a_collation_that_seeds_itself_by_its_worker_draws_anew_and_stays_out_of_dev_shm():
    class Masking:
        generator = None

        def __call__(self, samples):
            if self.generator is None:
                self.generator = torch.Generator().manual_seed(7 + data.get_worker_info().id)
            stacked = data.default_collate([torch.ones(2)] * len(samples))
            return torch.rand((), generator=self.generator).item(), stacked.is_shared()

    runs = [list(ds.DataLoader(range(32), 2, collate_fn=Masking(), num_workers=n, seed=0)) for n in (2, 3)]
    assert runs[0] == runs[1]
    masks, shared = zip(*runs[0], strict=True)
    assert (len(set(masks)), any(shared)) == (16, False)


def test_stats_cover_all_epochs():
    loader = loader_of(8, lambda index: threading.Event().wait(0.02) or index)
    for _ in range(3):
        list(loader)
    assert loader.stats()["elements"] == 6
    wait_until(lambda: loader.stats()["step_seconds"].get("fetch(Calling)", 0) >= 3 * 8 * 0.02)


def test_check_takes_a_data_loader_and_uses_nothing_up():
    lock = threading.Lock()
    generator = torch.Generator().manual_seed(1)
    loader = loader_of(99, lambda index: lock.locked() + random.random(), shuffle=True, generator=generator)
    states = generator.get_state(), torch.get_rng_state()
    ds.check(loader)
    assert all(map(torch.equal, states, (generator.get_state(), torch.get_rng_state())))
    assert loader.epoch == 0
    with pytest.raises(errors.FailedPrecondition, match=r"fetch\(Calling\) is not deterministic"):
        ds.check(loader_of(99, lambda _: os.getpid()))


def test_a_subclass_may_replace_its_samplers_as_it_may_under_pytorch():
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(ds.DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self._DataLoader__initialized = False
            self.batch_sampler = Repeating(self.batch_sampler)
            self._DataLoader__initialized = True

    assert flat(itertools.islice(Endless(range(3), 2, num_workers=2), 4)) == [0, 1, 2] * 2
    loader = ds.DataLoader(range(6), 2, num_workers=0)
    loader.batch_sampler.batch_size = 3
    assert (len(loader), [len(batch) for batch in loader]) == (2, [3, 3])


def test_a_framework_that_is_too_old_is_refused_when_the_loader_is_built(tmp_path):
    script = """
        import sys, types
        import dataservice as ds

        for package, module in (("accelerate", "accelerate"), ("lightning", "lightning.pytorch.loops.fit_loop")):
            sys.modules.update({name: types.ModuleType(name) for name in (package, module, "lightning.pytorch")})
            sys.modules[package].__version__ = "0.9.1"
            try:
                ds.DataLoader(range(9))
            except ds.errors.FailedPrecondition as error:
                print(error)
            del sys.modules[package]
    """
    accelerate, lightning = run_python(write_script(tmp_path, script)).stdout.splitlines()
    assert "has imported accelerate 0.9.1" in accelerate
    assert "pip install -U lightning" in lightning
