"""Executors are forks of a template that holds one loader's dataset."""

import json
import os
import signal

import psutil
import pytest
from support.processes import Gate, Tally, is_gone, run_python, wait_until, write_script

import dataservice as ds
from dataservice import Dataset, errors
from dataservice.executor import fork_server


def run(folder, script, *flags, **modules):
    for name, source in modules.items():
        write_script(folder, source, f"{name}.py")
    return json.loads(run_python(*flags, write_script(folder, script), cwd=folder).stdout)


def test_what_one_loaders_steps_change_never_reaches_another(cluster):
    def mark(x):
        json.marked_by_a_step = True
        return x

    with Dataset.range(999).map(mark).distribute(cluster) as first:
        assert len(list(first)) == 999
        with Dataset.range(999).map(lambda _: hasattr(json, "marked_by_a_step")).distribute(cluster) as second:
            assert set(second) == {False}


@pytest.mark.linux
def test_a_dataset_is_loaded_once_for_all_executors_and_their_replacements(tmp_path):
    tally = Tally(tmp_path)

    class Loaded:
        def __reduce__(self):
            return tally.add, ("loaded",)

    dataset = Dataset.range(4000).map(lambda x, loaded=Loaded(): (x, os.getpid()))  # noqa: B008
    with ds.LocalCluster(1, executors=3) as cluster, dataset.distribute(cluster, prefetch_bytes=1) as loader:
        elements = iter(loader)
        killed = next(elements)[1]
        os.kill(killed, signal.SIGKILL)
        numbers, pids = zip(*elements, strict=True)
    assert numbers == tuple(range(1, 4000))
    assert pids[-1] != killed
    assert tally.lines == ["loaded"]


@pytest.mark.parametrize("generations", [1, pytest.param(2, marks=pytest.mark.linux)], ids=["template", "starter"])
def test_a_killed_template_or_starter_is_replaced(generations):
    dataset = Dataset.range(3000).map(lambda x: (x, os.getpid()))
    with ds.LocalCluster(1, executors=2) as cluster, dataset.distribute(cluster, prefetch_bytes=1) as loader:
        elements = iter(loader)
        executor = psutil.Process(next(elements)[1])
        executor.parents()[generations - 1].kill()
        assert [x for x, _ in elements] == list(range(1, 3000))
        wait_until(lambda: is_gone(executor))


@pytest.mark.linux
def test_a_loaders_processes_end_with_it_also_while_its_dataset_loads(cluster, tmp_path):
    with Dataset.range(1).map(lambda _: (os.getpid(), os.getppid())).distribute(cluster) as loader:
        processes = list(map(psutil.Process, next(iter(loader))))
    wait_until(lambda: all(map(is_gone, processes)))

    gate, tally = Gate(tmp_path), Tally(tmp_path)

    def load_for_ever():
        tally.add(os.getpid())
        gate.wait()

    class Stuck:
        def __reduce__(self):
            return load_for_ever, ()

    with Dataset.range(1).map(lambda _, stuck=Stuck(): 0).distribute(cluster):  # noqa: B008
        gate.wait_for_arrival()
        template = psutil.Process(int(tally.lines[0]))
    wait_until(lambda: is_gone(template))
    assert len(tally.lines) == 1


def test_a_dataset_that_kills_whoever_loads_it_is_named(cluster):
    class Fatal:
        def __reduce__(self):
            return os._exit, (9,)

    with pytest.raises(errors.UserCodeError, match=r"exited with status 9.*while it loaded the dataset"):
        list(Dataset.range(1).map(lambda _, fatal=Fatal(): 0).distribute(cluster))  # noqa: B008


LEFT_BY_AN_IMPORT = {
    "thread": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        def echo(x):
            return pool.submit(int, x).result(30)
    """,
    "connection": """
        import socket, time
        ours, theirs = socket.socketpair()
        def echo(x):
            ours.send(x.to_bytes(2, "little"))
            time.sleep(0.001)
            return int.from_bytes(theirs.recv(2), "little")
    """,
    "file": """
        import time
        file = open("numbers", "rb", buffering=0)
        def echo(x):
            file.seek(x)
            time.sleep(0.001)
            return file.read(1)[0]
    """,
}


@pytest.mark.parametrize("left", LEFT_BY_AN_IMPORT)
def test_executors_do_not_share_what_an_import_has_opened(left, tmp_path):
    (tmp_path / "numbers").write_bytes(bytes(range(256)))
    script = """
        import dataservice as ds, opened
        print(list(ds.Dataset.range(256).map(opened.echo).with_options(split_size=8).distribute(executors=3)))
    """
    assert run(tmp_path, script, opened=LEFT_BY_AN_IMPORT[left]) == list(range(256))


def test_each_executor_draws_other_numbers_in_setup(tmp_path):
    import numpy as np

    tally = Tally(tmp_path)

    def meet(x, drawn):
        wait_until(lambda: len(tally.lines) == 2)
        return drawn

    dataset = Dataset.range(2).map(meet, setup=lambda: tally.add(np.random.rand())).with_options(split_size=1)
    with ds.LocalCluster(1, executors=2) as cluster:
        assert len(set(dataset.distribute(cluster))) == 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_step_can_hand_the_main_scripts_functions_and_classes_to_a_pool(method, tmp_path):
    script = f"""
        import dataclasses, multiprocessing
        import dataservice as ds

        @dataclasses.dataclass
        class Box:
            value: int

        def double(box):
            return Box(2 * box.value)

        def load(x):
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                return pool.apply(double, (Box(x),)).value

        if __name__ == "__main__":
            print(list(ds.Dataset.range(2).map(load).distribute(executors=1, prefetch_bytes=1)))
    """
    assert run(tmp_path, script) == [0, 2]


def test_a_rank_that_multiprocessing_has_spawned_can_use_a_service(cluster, tmp_path):
    script = f"""
        import multiprocessing
        import dataservice as ds

        def triple(x):
            return 3 * x

        def rank():
            print(list(ds.Dataset.range(3).map(triple).distribute({cluster.address!r})))

        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=rank)
            process.start()
            process.join()
    """
    assert run(tmp_path, script) == [0, 3, 6]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
@pytest.mark.linux
def test_a_fork_server_serves_no_other_user():
    name, listener = fork_server.listen()
    program = f"""
import os, socket
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect("\\0{name}")
    connection.sendall(b"executor")
"""
    with listener:
        run_python("-c", program)
        with listener.accept()[0] as connection:
            assert fork_server._read_request(connection) is None
