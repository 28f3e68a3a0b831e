"""The simulation can try every interleaving only while the cores leave clocks, threads and I/O to their shells."""

import ast
from pathlib import Path

import pytest

import dataservice

PACKAGE = Path(dataservice.__file__).parent
FORBIDDEN = {"asyncio", "grpc", "os", "queue", "secrets", "socket", "subprocess", "threading", "time"}


@pytest.mark.parametrize("core", ["client/read/core/*.py", "worker/core/*.py", "dispatcher/core.py"])
def test_a_core_imports_nothing_that_does_io(core):
    nodes = [node for path in PACKAGE.glob(core) for node in ast.walk(ast.parse(path.read_text()))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported
    assert not imported & FORBIDDEN
