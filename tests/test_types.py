"""A type checker follows the element through a pipeline, and knows the choices of each option."""

import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import dataservice as ds
from dataservice import loader_options
from dataservice.client.ranks import REMAINDERS
from dataservice.client.settings import Settings
from dataservice.integrations.frameworks import FRAMEWORKS
from dataservice.rpc.connection import COMPRESSIONS, TRANSPORTS

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(importlib.util.find_spec("mypy") is None, reason="needs mypy")
def test_mypy_infers_the_elements_and_catches_misspelled_options():
    """It runs in the project's folder, to share the settings and the cache of the project's own mypy run."""
    command = [sys.executable, "-m", "mypy", "tests/support/typed_program.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("option", "accepted"),
    [
        (loader_options.Compression, COMPRESSIONS),
        (loader_options.Framework, FRAMEWORKS),
        (loader_options.ModeName, [str(mode) for mode in ds.ProcessingMode]),
        (loader_options.Remainder, REMAINDERS),
        (loader_options.Transport, TRANSPORTS),
    ],
)
def test_the_type_of_an_option_lists_the_choices_that_a_loader_accepts(option, accepted):
    assert set(get_args(option)) == set(accepted) - {None}


def keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}


def test_both_ways_to_get_a_loader_offer_every_setting_with_its_default():
    assert keyword_defaults(ds.from_dataset_id) == keyword_defaults(Settings)
    assert keyword_defaults(ds.Dataset.distribute) == keyword_defaults(Settings) | {"executors": None}
