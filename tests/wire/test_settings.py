"""What a program has set at run time holds on the workers as it does inline."""

import ast
import contextvars
import decimal

import pytest
from support.leaks import files_holding
from support.processes import run_python, write_script

import dataservice as ds
from dataservice import errors
from dataservice.wire import library_switches

CONFIG = """
    import argparse, threading

    SIZE = 32
    MISSING = object()
    args = argparse.Namespace(crop=1)
    lock = threading.Lock()
    table = {"scale": 1}
    database = None
    _handles = {}
    _connection = None
    _is_ready = False

    def resize(x):
        return x

    class Photos:
        augment = True

        def flags(self):
            return self.augment

    def default(options=args, *, flag=MISSING):
        return options.crop, flag is MISSING

    def lazily():
        global _connection, _is_ready
        if not _is_ready:
            _connection = threading.Lock()
            _handles["file"] = open(__file__)
            _is_ready = True
        return _connection.locked(), _handles["file"].closed
"""

STEPS = """
    import config
    from config import Photos, args

    def size(_):
        return config.SIZE

    def alias(_):
        return args.crop, args is config.args

    def late_import(_):
        import config as late
        return late.table["scale"]

    def by_name(_):
        return getattr(config, "SI" + "ZE")

    class Reader(Photos):
        def __call__(self, _):
            return self.flags()
"""


def both(folder, cluster, settings, steps, *flags):
    """Each step's result inline and on the workers, or the type of its error."""
    write_script(folder, CONFIG, "config.py")
    write_script(folder, STEPS, "steps.py")
    script = f"""
import csv, decimal, io, threading, warnings
import numpy as np
import config, steps
import dataservice as ds
{settings}

def result(elements):
    try:
        return next(iter(elements))
    except Exception as error:
        return type(error).__name__, str(error) if isinstance(error, ds.errors.DataServiceError) else ""

datasets = [ds.Dataset.range(1).map(step) for step in [{steps}]]
print([[result(dataset) for dataset in datasets], [result(one.distribute({cluster.address!r})) for one in datasets]])
"""
    return ast.literal_eval(run_python(*flags, write_script(folder, script), cwd=folder).stdout)


def test_globals_class_attributes_defaults_and_patches_of_the_users_modules_travel(cluster, tmp_path):
    settings = """
config.SIZE = 224
config.args.crop = 7
config.table["scale"] = 3
config.Photos.augment = False
config.resize = lambda x: x + 5
config.WEIGHTS = np.arange(1000.0)
"""
    steps = """steps.size, steps.alias, steps.late_import, steps.by_name, steps.Reader(), lambda _: config.default(),
        lambda x: config.resize(x), lambda _: float(config.WEIGHTS.sum()), lambda _: config.lock.locked(),
        lambda _: next(iter(ds.Dataset.range(1).map(steps.size)))"""
    inline, distributed = both(tmp_path, cluster, settings, steps)
    assert distributed == inline == [224, (7, True), 3, 224, False, (7, True), 5, 499500.0, False, 224]


def test_what_a_step_opens_on_first_use_is_opened_again_on_the_worker(cluster, tmp_path):
    assert both(tmp_path, cluster, "", "lambda _: config.lazily()") == [[(False, False)]] * 2


def test_a_setting_that_cannot_travel_is_named_only_if_a_step_reads_it(cluster, tmp_path):
    settings = "config.database = config.args.log = threading.Lock()\nconfig.args.crop = 7"
    steps = "lambda _: config.database is None, lambda _: config.args.log is None, steps.alias"
    inline, (database, log, crop) = both(tmp_path, cluster, settings, steps)
    assert inline == [False, False, (7, True)]
    assert (database[0], log[0], crop) == ("FailedPrecondition", "FailedPrecondition", (7, True))
    assert "the pipeline reads config.database, which the program has set to an object of type lock" in database[1]
    assert "config.args.log" in log[1]


def test_the_switches_of_python_and_of_libraries_travel(cluster, tmp_path):
    settings = """
from PIL import Image, ImageFile
ImageFile.LOAD_TRUNCATED_IMAGES = True
Image.MAX_IMAGE_PIXELS = None
np.seterr(divide="raise")
csv.field_size_limit(5)
decimal.getcontext().prec = 3
warnings.simplefilter("error", UserWarning)

def asserting(_):
    return eval("__debug__")
"""
    steps = """lambda _: (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS), lambda _: np.ones(1) / 0,
        lambda _: list(csv.reader(["too long"])), lambda _: str(decimal.Decimal(1) / 3), lambda _: warnings.warn("odd"),
        asserting"""
    inline, distributed = both(tmp_path, cluster, settings, steps, "-O")
    expected = [(True, None), ("FloatingPointError", ""), ("Error", ""), "0.333", ("UserWarning", ""), False]
    assert distributed == inline == expected


def test_torchs_default_dtype_travels(cluster):
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)
    try:
        assert next(iter(ds.Dataset.range(1).map(lambda _: torch.ones(1)).distribute(cluster))).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert next(iter(ds.Dataset.range(1).map(lambda _: torch.ones(1)).distribute(cluster))).dtype == torch.float32


def test_a_modules_text_reaches_no_disk_and_survives_a_restart_if_the_import_gives_it(tmp_path):
    (tmp_path / "login").write_text("read-from-a-file")
    module = f"""
        LOGIN = open({str(tmp_path / "login")!r}).read()
        NAME = "first"
        SIZE = 1
    """
    script = """
        import dataservice as ds, config
        config.NAME = "-".join(["set", "at", "run", "time"])
        config.SIZE = 2
        steps = [lambda _: (config.LOGIN, config.SIZE), lambda _: config.NAME]
        with ds.LocalCluster(1, 1, "state") as cluster:
            ids = [ds.register_dataset(cluster, ds.Dataset.range(1).map(step)) for step in steps]
            assert list(ds.from_dataset_id(cluster, ids[1])) == [config.NAME]
            print(*ids)
    """
    write_script(tmp_path, module, "config.py")
    unchanged, changed = run_python(write_script(tmp_path, script), cwd=tmp_path).stdout.split()
    assert files_holding(tmp_path / "state", "read-from-a-file") == []
    assert files_holding(tmp_path / "state", "set-at-run-time") == []
    with ds.LocalCluster(1, 1, tmp_path / "state") as cluster:
        assert list(ds.from_dataset_id(cluster, unchanged)) == [("read-from-a-file", 2)]
        with pytest.raises(errors.FailedPrecondition, match=r"reads config\.NAME.*Register the dataset again"):
            list(ds.from_dataset_id(cluster, changed))


def test_reading_the_settings_sets_no_context_variable_in_the_program():
    context = contextvars.Context()
    context.run(library_switches.capture)
    assert dict(context) == {}
    with decimal.localcontext() as local:
        local.prec = 5
        assert library_switches.capture()["decimal context"] == (5, "ROUND_HALF_EVEN")
