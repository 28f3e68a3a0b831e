import itertools

import pytest

from dataservice.sources import record_format


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DATASERVICE_CACHE", str(folder))
    return folder / "index"


@pytest.fixture
def write(tmp_path):
    """Writes bytes or text to a file, which is a new one unless it is named."""
    numbers = itertools.count()

    def write(data, name=None):
        path = tmp_path / (name or f"file{next(numbers)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """So that short inputs cross the edges of blocks."""
    monkeypatch.setattr(record_format, "BLOCK_BYTES", 28)
