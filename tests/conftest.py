import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import without_linux

import dataservice as ds

# Before the options are parsed, since other conftest files import the product by then.
if "--without-linux" in sys.argv:
    _folder = tempfile.TemporaryDirectory(prefix="ds-", dir="/tmp")  # short, since sockets lie there
    os.environ.update(without_linux.variables(_folder.name))
    without_linux.install()

_EXAMPLES = 10 if without_linux.is_on() else 100  # without Linux, each example starts a Python for each executor
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=_EXAMPLES, **_COMMON)
settings.register_profile("search", max_examples=2000, print_blob=True, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_addoption(parser):
    """.ci/run tests twice: without the frameworks, and then with them whatever the first pass left undone."""
    parser.addoption("--record-done", type=Path, metavar="FILE", help="list there the tests that need no second pass")
    parser.addoption("--leave-out-done", type=Path, metavar="FILE", help="leave out the tests that are listed there")
    parser.addoption("--without-linux", action="store_true", help="run the product as on macOS, without Linux's calls")


def pytest_terminal_summary(terminalreporter, config):
    if (record := config.getoption("--record-done")) is not None:
        passed = terminalreporter.stats.get("passed", [])
        done = [report.nodeid for report in passed if "again_with_frameworks" not in report.keywords]
        record.write_text("".join(f"{name}\n" for name in done), "utf-8")


def _parameters(item):
    return item.callspec.params.values() if hasattr(item, "callspec") else ()


def _leaves_out_long(config):
    return config.args_source is not pytest.Config.ArgsSource.ARGS and not config.getoption("markexpr")


def pytest_report_header(config):
    return "The tests marked `long` are left out. `pytest tests` runs them too." if _leaves_out_long(config) else []


def _leave_out(config, items, is_unwanted):
    config.hook.pytest_deselected(items=[item for item in items if is_unwanted(item)])
    items[:] = [item for item in items if not is_unwanted(item)]


def pytest_collection_modifyitems(config, items):
    if _leaves_out_long(config):
        _leave_out(config, items, lambda item: item.get_closest_marker("long"))
    if without_linux.is_on():
        for item in items:
            uses_shm = "shm" in (value for value in _parameters(item) if isinstance(value, str))
            if uses_shm or item.get_closest_marker("linux"):
                item.add_marker(pytest.mark.skip(reason="it is about what only Linux has"))
    if (record := config.getoption("--leave-out-done")) is not None:
        done = set(record.read_text("utf-8").splitlines())
        _leave_out(config, items, lambda item: item.nodeid in done)


def pytest_configure(config):
    """The tests, and every process that they start, use a token file and a cache of their own."""
    state, environment = tempfile.TemporaryDirectory(prefix="dataservice-tests-"), pytest.MonkeyPatch()
    config.add_cleanup(state.cleanup)
    config.add_cleanup(environment.undo)
    environment.setenv("XDG_STATE_HOME", state.name)
    environment.setenv("DATASERVICE_CACHE", os.path.join(state.name, "cache"))
    for name in list(os.environ):
        if name.startswith(("DATASERVICE_TOKEN", "DATASERVICE_TLS", "DATASERVICE_INSECURE")):
            environment.delenv(name)
    config.addinivalue_line("markers", "linux: is about what only Linux has, so --without-linux skips it")
    if config.getoption("--without-linux") and not without_linux.is_on():
        raise pytest.UsageError("give --without-linux in full, and on the command line")


@pytest.fixture(autouse=True)
def _no_use_of_linux():
    """The product may have caught the guard's error, or met it in another process."""
    yield
    assert not (without_linux.is_on() and (uses := without_linux.take_uses())), uses


@pytest.fixture(scope="session")
def clusters():
    """Shared clusters by their number of workers. Tests must leave them as they found them."""
    started = {}

    def cluster(workers):
        if workers not in started:
            started[workers] = ds.LocalCluster(workers, executors=2 if workers == 1 else 1)
        return started[workers]

    yield cluster
    for running in started.values():
        running.close()


@pytest.fixture
def cluster(clusters):
    return clusters(1)


@pytest.fixture(params=["shm", "tcp", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def servers():
    from support.processes import Servers

    with Servers() as started:
        yield started
