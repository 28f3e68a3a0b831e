import os
import sys

import pytest
from support import nvml
from support.nvml import GIB, Card, uuid_of

from dataservice.devices.gpu import Gpu
from dataservice.devices.inventory import discover, visible
from dataservice.errors import InvalidArgument, ResourceExhausted


def names(gpus):
    return " ".join(gpu.name.removeprefix("GPU:") for gpu in gpus)


def test_a_gpu_has_its_numbers_and_its_place(host):
    host.has(Card(nvlink=1), Card(), Card(switch=1), Card(numa_node=65), Card(numa_node=65, nvlink=1))
    first, *others = discover().allowed
    assert first == Gpu(uuid_of(0), index=0, minor=4, model="H100", numa_node=0, bus="00000000:10:00.0")
    assert [first.link_to(other) for other in others] == ["switch", "numa-node", "system", "nvlink"]
    assert others[-1].numa_node == 65


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, "0 1 2 3/0 3/1"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("2,0", "2 0"),
        (" 2 , 01,", "2 1"),
        ("1gpu,2", "1 2"),
        ("0,-1,2", "0"),
        ("0,4,2", "0"),
        ("0,,2", "0"),
        ("9" * 5000, ""),
        ("1,0,1", ""),
        ("3", "3/0 3/1"),
        (f"{uuid_of(2)},{uuid_of(0)[:10]}", "2 0"),
        (uuid_of(1).upper(), "1"),
        (f"{uuid_of(1)},GPU-nothing,{uuid_of(0)}", "1"),
        (f"1,{uuid_of(0)}", "1"),
        ("GPU-", ""),
        (uuid_of(3, 1), "3/1"),
        (uuid_of(3, 0)[:12], "3/0"),
        (f"MIG-{uuid_of(3)}/2/0", "3/1"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_cuda_visible_devices_is_respected(host, monkeypatch, variable, expected):
    host.has(Card(), Card(), Card(), Card(instances=(GIB, GIB)))
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert names(discover().allowed) == expected


def test_a_prefix_of_two_uuids_ends_the_variable():
    present = [Gpu("GPU-aa1", 0), Gpu("GPU-aa2", 1), Gpu("GPU-b", 2)]
    assert names(visible(present, "GPU-b,GPU-aa,GPU-aa1")) == "2"


@pytest.mark.parametrize("error", [nvml.NO_PERMISSION, nvml.GPU_IS_LOST])
def test_a_gpu_that_cannot_be_opened_is_not_counted(host, monkeypatch, error):
    host.has(Card(open_error=error), Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert (names(discover().present), names(discover().allowed)) == ("1 2", "1")


def test_indices_over_several_models_warn_unless_their_order_is_fixed(host, monkeypatch, caplog):
    host.has(Card(model="T4"), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    discover()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    discover()
    assert caplog.text.count("another order") == 1


@pytest.mark.parametrize("error", [nvml.NOT_SUPPORTED, nvml.NO_PERMISSION])
def test_a_gpu_that_refuses_queries_is_granted_last(host, allocators, error):
    host.has(Card(query_error=error), Card(free=GIB))
    allocator = allocators()
    silent, other = allocator.allowed()
    assert (silent, silent.link_to(other)) == (Gpu(uuid_of(0), 0), "unknown")
    assert [allocator.assign(owner, 1).allowed for owner in "ab"] == [(other,), (silent,)]


@pytest.mark.parametrize("listed", ["2,0", " 2, 0,", [2, 0, 2], [uuid_of(2), "0"], f"{uuid_of(2)[:9]},0"])
def test_a_list_counts_as_nvidia_smi_does_whatever_the_variable(host, monkeypatch, listed):
    host.has(Card(), Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,0")
    assert names(discover(listed).allowed) == "2 0"


@pytest.mark.parametrize(
    ("listed", "kind", "message"),
    [
        ("0,7", InvalidArgument, f"'7' is not the index or the UUID of one GPU.*{uuid_of(1)}"),
        ("GPU-", InvalidArgument, "'GPU-' is not"),
        ([1], InvalidArgument, "'1' is listed, but hidden: CUDA_VISIBLE_DEVICES is '0'"),
        ([-1], InvalidArgument, "at least 0"),
        ([0.0], TypeError, "must be an integer"),
        (2, TypeError, "list of indices"),
    ],
)
def test_a_wrong_list_names_its_entry(host, monkeypatch, listed, kind, message):
    host.has(Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(kind, match=message):
        discover(listed)


@pytest.mark.parametrize(
    ("error", "reason"),
    [(nvml.DRIVER_NOT_LOADED, "Driver Not Loaded"), (nvml.VERSION_MISMATCH, "mismatch"), (0, "pip install nvidia-ml")],
)
def test_no_driver_or_no_package_means_no_gpus(host, allocators, monkeypatch, caplog, error, reason):
    host.has(Card(), start_error=error)
    if not error:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    allocator = allocators()
    assert (allocator.allowed(), allocator.free_count(), allocator.assign("a", 0).allowed) == ((), 0, ())
    with pytest.raises(ResourceExhausted, match=f"1 requested, 0 available.*{reason}"):
        allocator.assign("a", 1)
    assert bool(caplog.text) == (error == nvml.VERSION_MISMATCH)
    assert not host.ledger.exists()


def test_a_gpu_whose_name_is_no_text_is_still_found(host):
    host.has(Card(model=os.fsdecode(b"\xf8\x90")))
    assert [(gpu.uuid, gpu.model) for gpu in discover().allowed] == [(uuid_of(0), None)]
