"""Whole programs with an embedded cluster."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.processes import is_gone, run_python, wait_until, write_script

pytestmark = pytest.mark.long


def test_a_script_needs_no_main_guard_and_may_use_modules_beside_it(tmp_path):
    module = """
        import dataclasses
        from pathlib import Path

        @dataclasses.dataclass
        class Sample:
            text: str

        class Lines:
            def __len__(self): return 3
            def __getitem__(self, index): return Sample(Path("lines.txt").read_text().split()[index])
    """
    script = """
        import functools, os
        import dataservice as ds
        from beside import Lines

        os.environ["SUFFIX"] = "!"

        @functools.cache
        def suffix():
            return os.environ["SUFFIX"]

        def shout(sample):
            if ds.context().epoch == 0:
                print("from an executor")
            return sample.text + suffix()

        print(list(ds.Dataset.from_sequence(Lines()).map(shout).map(lambda text: text.upper()).distribute()))
    """
    (tmp_path / "code").mkdir()
    (tmp_path / "lines.txt").write_text("a b c")
    write_script(tmp_path / "code", module, "beside.py")
    done = run_python("-W", "error", write_script(tmp_path / "code", script), cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("from an executor\n" * 3 + "['A!', 'B!', 'C!']\n", "")


def test_a_program_may_come_from_standard_input(tmp_path):
    program = "import dataservice as ds\nprint(sum(ds.Dataset.range(100).map(lambda x: 2 * x).distribute()))"
    assert run_python("-", input=program, cwd=tmp_path).stdout == "9900\n"


def test_an_edited_module_and_another_of_the_same_name_get_fresh_executors(cluster, tmp_path):
    script = f"""
        import dataservice as ds

        def value(_):
            import settings
            return settings.VALUE

        print(*ds.Dataset.range(1).map(value).distribute({cluster.address!r}))
    """
    for user, value in (("ann", 1), ("ann", 22), ("bob", 333)):
        (tmp_path / user).mkdir(exist_ok=True)
        write_script(tmp_path / user, f"VALUE = {value}", "settings.py")
        if not (tmp_path / user / "train.py").exists():
            write_script(tmp_path / user, script)
        assert run_python(tmp_path / user / "train.py").stdout == f"{value}\n"


def test_loaders_share_one_embedded_cluster_with_one_math_thread_each(tmp_path):
    script = """
        import os, psutil
        import dataservice as ds
        from dataservice import linux

        def worker():
            return psutil.Process().parents()[2 if linux.IS_LINUX else 1].pid

        place = ds.Dataset.range(200).map(lambda _: (worker(), os.environ["OMP_NUM_THREADS"]))
        train, validation = iter(place.repeat().distribute()), place.distribute()
        print(len({next(train), *validation, next(train)}), next(train)[1])
    """
    assert run_python(write_script(tmp_path, script)).stdout == "1 1\n"


@pytest.mark.parametrize("ending", ["exit", "interrupt", "kill"])
def test_however_the_program_ends_no_process_is_left(tmp_path, ending):
    script = """
        import os, signal, sys, warnings
        import dataservice as ds

        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 and later warn of the fork below
        signal.signal(signal.SIGINT, signal.default_int_handler)
        elements = iter(ds.Dataset.range(64).map(lambda i: i if i < 32 else sum(range(10**12))).distribute())
        next(elements)
        if os.fork() == 0:  # a child that outlives the program must not keep the cluster
            os.close(1), os.close(2)
            sys.stdin.read()
            os._exit(0)
        print("ready", flush=True)
        if sys.argv[1] == "exit":
            os.read(int(sys.argv[2]), 1)
        else:
            list(elements)
    """
    reading, writing = os.pipe()
    command = [sys.executable, write_script(tmp_path, script), ending, str(reading)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, pass_fds=[reading], **pipes) as program:
        assert program.stdout.readline() == "ready\n"
        family = psutil.Process(program.pid).children(recursive=True)
        servers = [process for process in family if "-m" in process.cmdline()]
        assert len(servers) >= 2
        os.close(reading), os.close(writing)
        if ending != "exit":
            program.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
        assert program.wait(20) == {"exit": 0, "interrupt": -signal.SIGINT, "kill": -signal.SIGKILL}[ending]
        wait_until(lambda: all(map(is_gone, servers)), 20)
        assert program.stderr.read().splitlines()[-1:] == ["KeyboardInterrupt"] * (ending == "interrupt")


def test_a_loader_is_usable_after_an_interrupt_and_is_refused_after_a_fork(tmp_path):
    script = """
        import os, signal
        import dataservice as ds

        signal.signal(signal.SIGINT, signal.default_int_handler)
        trainer = os.getpid()

        def interrupt_once(index):
            if ds.context().epoch == 0 and index == 0:
                os.kill(trainer, signal.SIGINT)
            return index

        loader = ds.Dataset.range(99).map(interrupt_once).distribute()
        try:
            list(loader)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        if os.fork() == 0:
            try:
                iter(loader)
            except ds.errors.FailedPrecondition as error:
                print(error)
        else:
            os.wait()
            print(sum(loader))
    """
    lines = run_python("-W", "ignore", write_script(tmp_path, script)).stdout.splitlines()
    assert lines == [
        "interrupted",
        "a Loader cannot be used in a forked process. Call distribute() after the fork",
        "4851",
    ]


def test_the_loop_may_keep_twenty_thousand_batches_with_few_descriptors(tmp_path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import numpy as np
        import dataservice as ds

        batches = ds.Dataset.range(20_000).map(lambda i: np.full(4096, i)).batch(1).with_options(split_size=1)
        kept = list(batches.distribute(prefetch_bytes=200_000))
        print(all((batch == index).all() for index, batch in enumerate(kept)), len(kept))
    """
    assert run_python(write_script(tmp_path, script)).stdout == "True 20000\n"


@pytest.mark.again_with_frameworks
def test_an_inline_program_loads_neither_grpc_nor_torch():
    program = "import sys, dataservice as ds; list(ds.Dataset.range(9).map(abs).batch(2))\n"
    program += "print({'grpc', 'torch'} & {*sys.modules})"
    assert run_python("-c", program).stdout == "set()\n"


@pytest.mark.parametrize(("executors", "processes", "first"), [(2, 1, "dispatcher with the worker"), (5, 2, "worker")])
def test_embedded_servers_that_die_are_started_again(tmp_path, executors, processes, first):
    script = f"""
        import psutil
        import dataservice as ds

        total = 0
        for value in ds.Dataset.range(3000).distribute(executors={executors}, prefetch_bytes=1, timeout=60):
            total += value
            role = {{1000: "dataservice.worker", 2000: "dataservice.dispatcher"}}.get(value)
            if role:
                next(child for child in psutil.Process().children() if role in child.cmdline()).kill()
        print(total, len(psutil.Process().children()))
    """
    done = run_python(write_script(tmp_path, script))
    assert done.stdout == f"{sum(range(3000))} {processes}\n"
    assert f"the {first} ended with status -9. Starting it again" in done.stderr


def test_a_program_may_fork_while_it_reads_and_the_child_may_have_loaders_of_its_own(tmp_path):
    script = """
        import itertools, os
        import dataservice as ds

        def in_child(work):
            if not (child := os.fork()):
                work()
                os._exit(0)
            return os.waitpid(child, 0)[1]

        elements = iter(ds.Dataset.range(10**9).map(abs).distribute(executors=1))
        for start in range(0, 20_000, 500):
            assert list(itertools.islice(elements, 500)) == list(range(start, start + 500))
            assert in_child(lambda: None) == 0
        in_child(lambda: print(list(ds.Dataset.range(3).map(abs).distribute(executors=1)), flush=True))
    """
    assert run_python("-W", "ignore", write_script(tmp_path, script)).stdout == "[0, 1, 2]\n"


def test_an_executor_that_starts_after_an_edit_runs_the_module_that_the_job_began_with(tmp_path):
    write_script(tmp_path, "import os\ndef label(x): return 'old', os.getpid()", "labels.py")
    script = """
        import os, pathlib, signal
        import dataservice as ds
        import labels

        with ds.Dataset.range(1).map(labels.label).distribute(executors=1, prefetch_bytes=1) as loader:
            ((_, executor),) = loader
            pathlib.Path(labels.__file__).write_text("def label(x): return 'new', 0")
            os.kill(executor, signal.SIGKILL)
            ((text, successor),) = loader
        print(text, successor != executor)
    """
    assert run_python(write_script(tmp_path, script)).stdout == "old True\n"


def test_what_user_code_prints_and_logs_reaches_the_terminal_and_it_sees_the_arguments(tmp_path):
    script = """
        import logging, sys
        import dataservice as ds

        def talk(x):
            print("printed", sys.argv[1:])
            logging.getLogger("mine").info("logged")
            logging.getLogger("mine").debug("too fine")

        logging.basicConfig(level=logging.INFO)
        list(ds.Dataset.range(1).map(talk).distribute(executors=1))
    """
    done = run_python(write_script(tmp_path, script), "--size=3")
    assert set(done.stdout.splitlines()) == {"printed ['--size=3']"}
    assert "logged" in done.stderr
    assert "too fine" not in done.stderr


def test_modules_that_are_imported_only_on_the_worker_are_the_ones_that_python_would_find(tmp_path):
    for name in ("dup.py", "dup/__init__.py", "dup/plain/inner.py", "generated.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        write_script(tmp_path, f"NAME = {name!r}", name)
    script = """
        import os, pathlib, py_compile, shutil
        import dataservice as ds

        def names(_):
            import dup.plain.inner, generated
            return dup.NAME, dup.plain.inner.NAME, generated.NAME

        source = pathlib.Path("generated.py")
        os.utime(source, ns=(2 * 10**18,) * 2)
        py_compile.compile("generated.py")
        source.write_text("NAME = 'GENERATED.py'")
        os.utime(source, ns=(2 * 10**18 + 9,) * 2)  # the same size and second
        loader = ds.Dataset.range(1).map(names).distribute(executors=1)
        shutil.rmtree("dup")
        print(*next(iter(loader)))
    """
    printed = run_python(write_script(tmp_path, script), cwd=tmp_path).stdout
    assert printed == "dup/__init__.py dup/plain/inner.py GENERATED.py\n"


def test_a_programs_first_loader_ends_when_it_is_dropped_without_a_collection():
    program = "import gc, weakref, dataservice as ds; gc.disable()\n"
    program += "loader = ds.Dataset.range(9).distribute(); list(loader); left = weakref.ref(loader); del loader\n"
    assert run_python("-c", program + "print(left())").stdout == "None\n"
