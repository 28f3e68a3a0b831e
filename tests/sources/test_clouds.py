"""Each cloud's real driver, against a server on loopback. The drivers run where no other address exists."""

import importlib.util
from pathlib import Path

import pytest
from support.isolation import run_sealed

DRIVERS = {"s3": ["moto", "s3fs"], "gcs": ["gcsfs"], "azure": ["adlfs"], "hub": ["huggingface_hub"]}


@pytest.mark.parametrize("cloud", DRIVERS)
def test_with_the_real_driver(cloud, tmp_path):
    if not all(map(importlib.util.find_spec, DRIVERS[cloud])):
        pytest.skip(f"needs {' and '.join(DRIVERS[cloud])}")
    run_sealed(tmp_path, Path(__file__).parent / "sealed" / f"on_{cloud}.py")
