"""Each test has a process of its own, in which no stand-in has been loaded."""

import importlib.util
import shutil
import subprocess

import pytest
from support.processes import run_python


def smi(*arguments):
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=120).stdout


@pytest.fixture(autouse=True)
def real_gpu(tmp_path, monkeypatch):
    listing = smi("-L") if shutil.which("nvidia-smi") and importlib.util.find_spec("pynvml") else ""
    if "GPU-" not in listing or "MIG-" in listing:
        pytest.skip("needs a GPU that is not in MIG mode")
    monkeypatch.setenv("DATASERVICE_GPU_LEDGER", str(tmp_path / "ledger"))


def test_the_inventory_agrees_with_nvidia_smi():
    program = """
from dataservice.devices import GpuAllocator
for gpu in GpuAllocator().assign("nobody", 0).denied:
    print(gpu.index, gpu.uuid, gpu.bus, gpu.model, sep=", ")
"""
    expected = smi("--query-gpu=index,uuid,pci.bus_id,name", "--format=csv,noheader")
    assert run_python("-c", program).stdout == expected


@pytest.mark.parametrize("count", [0, 1])
def test_cuda_sees_only_the_grant(count):
    listing = """
import ctypes, uuid
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
name = ctypes.create_string_buffer(16)
if cuda.cuInit(0) != 100:  # CUDA_ERROR_NO_DEVICE
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), ordinal) == cuda.cuDeviceGetUuid(name, device) == 0
    print(f"GPU-{uuid.UUID(bytes=name.raw)}")
"""
    program = f"""
import os, subprocess, sys
from dataservice.devices import GpuAllocator
with GpuAllocator() as allocator:
    grant = allocator.assign("test", {count})
    print(*[gpu.uuid for gpu in grant.allowed], flush=True)
    subprocess.run([sys.executable, "-c", {listing!r}], env=os.environ | grant.environment, check=True)
"""
    granted, *seen = run_python("-c", program).stdout.splitlines()
    assert (granted.split(), len(seen)) == (seen, count)
