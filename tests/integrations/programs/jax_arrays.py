"""JAX gets the batches' own buffers, on any device or sharding, and Orbax stores a loader's state."""

import importlib.util
import os
import threading

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dataservice as ds

cluster = ds.LocalCluster(executors=1)


def mapping_of(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= address < high:
                return line


def in_frames(array):
    return all("dataservice-frames" in mapping_of(s.data.unsafe_buffer_pointer()) for s in array.addressable_shards)


def sample(x):
    """Small arrays would be copied out of their frame."""
    arrays = {str(np.dtype(kind)): np.full((128, 160), x, kind) for kind in (np.float32, np.uint8, ml_dtypes.bfloat16)}
    return arrays | {"label": x, "name": str(x)}


data = ds.Dataset.range(96).map(sample).batch(8).map(lambda batch: batch | {"weight": np.float32(2)})
devices = jax.devices()
rows = NamedSharding(Mesh(np.array(devices), ("data",)), PartitionSpec("data"))
for device, expected in ((None, devices[:1]), (devices[2], devices[2:3]), ("cpu:1", devices[1:2]), (rows, devices)):
    with data.distribute(cluster, framework="jax", device=device) as loader:
        batches = list(loader)
        assert sum(1 for _ in loader) == 12  # which would write over a buffer that was given back too early
    for batch, inline in zip(batches, data, strict=True):
        assert batch["name"] == inline["name"]
        assert (batch["label"].dtype, batch["label"].tolist()) == (np.int32, inline["label"].tolist())
        assert (batch["weight"].devices(), batch["weight"]) == (set(expected), 2)
        for name in ("float32", "uint8", "bfloat16"):
            assert (batch[name].dtype.name, batch[name].devices()) == (name, set(expected))
            assert np.array_equal(batch[name], inline[name])
            assert in_frames(batch[name]), (device, name)
assert [shard.data.shape for shard in batches[0]["uint8"].addressable_shards] == [(2, 128, 160)] * 4


def first(dataset, **options):
    return next(iter(dataset.distribute(executors=0, **{"framework": "jax"} | options)))


with pytest.raises(ds.errors.InvalidArgument, match="no device 'cpu:9'"):
    first(data, device="cpu:9")
with pytest.raises(ds.errors.InvalidArgument, match=r"shape \(3,\).*drop_remainder"):
    first(ds.Dataset.range(3).batch(8), device=rows)
ids = ds.Dataset.from_sequence([1, 2**40]).batch(2)
with pytest.raises(ds.errors.InvalidArgument, match="1099511627776, which does not fit"):
    first(ids)
jax.config.update("jax_enable_x64", True)
assert first(ids).tolist() == [1, 2**40]
jax.config.update("jax_enable_x64", False)
with ds.Dataset.range(8).map(lambda x: np.full(1, x / 3)).distribute(cluster, device=jax.devices()[0]) as loader:
    thirds = iter(loader)
    with jax.enable_x64():  # which holds for this thread alone
        assert [next(thirds).dtype for _ in range(4)] == [np.float64] * 4
        assert "dataservice-transfer" in [thread.name for thread in threading.enumerate()]
    assert [third.dtype for third in thirds] == [np.float32] * 4

if importlib.util.find_spec("torch"):
    import torch

    halves = first(ds.Dataset.from_sequence([torch.tensor(1.5).bfloat16()] * 2).batch(2))
    assert (halves.dtype, halves.tolist()) == (ml_dtypes.bfloat16, [1.5, 1.5])
    with data.distribute(cluster, framework="torch") as loader:
        halves = next(iter(loader))["bfloat16"]
    assert (halves.dtype, halves[:, 0, 0].tolist()) == (torch.bfloat16, list(range(8)))
    assert "dataservice-frames" in mapping_of(halves.data_ptr())

if importlib.util.find_spec("orbax"):
    import orbax.checkpoint as ocp

    kept = ds.Dataset.range(99).shuffle().filter(lambda x: x % 3).batch(4, collate=list)
    for kind in ("Json", "PyTree"):
        saved, resumed = kept.distribute(cluster), kept.distribute(cluster)
        batches = iter(saved)
        next(batches)
        with ocp.CheckpointManager(os.path.abspath(kind)) as manager:
            manager.save(1, args=ocp.args.Composite(data=getattr(ocp.args, f"{kind}Save")(saved.get_state())))
            manager.wait_until_finished()
            resumed.set_state(
                manager.restore(1, args=ocp.args.Composite(data=getattr(ocp.args, f"{kind}Restore")())).data
            )
        assert list(resumed) == list(batches) == list(kept)[1:]
cluster.close()
