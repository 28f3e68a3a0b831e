import contextlib

import pytest
from support.nvml import stand_in

from dataservice.devices import GpuAllocator


@pytest.fixture
def host(tmp_path_factory):
    with stand_in(tmp_path_factory) as made_up:
        yield made_up


@pytest.fixture
def allocators(host):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(GpuAllocator(*arguments, **options))
