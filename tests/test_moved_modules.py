"""What the first release stored names modules that have moved since. The digests here are that release's."""

import pickle

import pytest

import dataservice as ds
from dataservice import moved_modules, pickling
from dataservice.dataset.plan.fingerprint import Fingerprints
from dataservice.dataset.primitives.columns import Table
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps.step import name_of


def by_name(module, name):
    return f"c{module}\n{name}\n.".encode()


def submodule(name):
    """As cloudpickle stores a module."""
    return f"ccloudpickle.cloudpickle\nsubimport\n(V{name}\ntR.".encode()


@pytest.mark.parametrize(
    ("module", "value", "digest"),
    [
        ("seeding", ds.context, "53b12028ef177097"),
        ("columns", Table, "f3a21e36c48376bd"),
        ("failure", Failure, "683e48c4be29e151"),
    ],
)
def test_a_moved_name_loads_and_keeps_its_part_in_a_snapshots_key(module, value, digest):
    assert pickling.loads_stored(by_name(f"dataservice.dataset.{module}", value.__name__)) is value
    assert pickling.loads_stored(pickle.dumps(value)) is value
    assert Fingerprints().of(value).hex().startswith(digest)


@pytest.mark.parametrize(
    ("module", "name", "digest"),
    [
        ("dataset", "Dataset.take", "1681248e28b3ef74"),
        ("file_sources", "FileSources.from_parquet", "dcbbd92861c12cb3"),
        ("file_sources", "FileSources.from_text", "e4399345bf1fd321"),
    ],
)
def test_a_method_that_is_passed_to_a_step_loads_and_keeps_its_name_and_its_part_in_a_key(module, name, digest):
    method = getattr(ds.Dataset, name.partition(".")[2])
    assert pickling.loads_stored(b"\x80\x04" + by_name(f"dataservice.dataset.{module}", name)) == method
    assert name_of(method) == name
    assert Fingerprints().of(method).hex().startswith(digest)


def test_every_moved_module_is_where_the_table_says():
    for first, current in moved_modules._CURRENT.items():
        assert pickling.loads_stored(submodule(first)).__name__ == current


def test_a_function_that_happens_to_name_a_former_submodule_loads():
    assert pickling.loads_stored(submodule("dataservice.together")) is ds
    with pytest.raises(ModuleNotFoundError, match="a_missing_module"):
        pickling.loads_stored(submodule("a_missing_module"))


def test_a_dataset_that_user_code_refers_to_keeps_its_part_in_a_snapshots_key():
    assert Fingerprints().of(ds.Dataset.range(3)).hex().startswith("e98a1be5")
    assert Fingerprints().of(ds.Dataset.range(9).shuffle()).hex().startswith("1aa709c0")
