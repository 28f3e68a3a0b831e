"""Two processes of jax.distributed find their ranks, share one pool, and make global arrays."""

import os
import subprocess
import sys

if len(sys.argv) == 1:
    address = "127.0.0.1:12355"  # in a network namespace of its own
    ranks = [subprocess.Popen([sys.executable, __file__, address, str(rank)]) for rank in range(2)]
    try:
        sys.exit(any(os.wait()[1] for _ in ranks))
    finally:
        for process in ranks:
            process.kill()

import jax
import numpy as np
import psutil
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dataservice as ds
from dataservice.client import same_data

own = {"num_consumers": "auto", "executors": 1, "framework": "jax", "timeout": 120}
data = ds.Dataset.range(60).shuffle().filter(lambda x: x % 7).batch(4, drop_remainder=True)
early, expected, rank = data.distribute(device="cpu", **own), np.array(list(data)), int(sys.argv[2])
jax.distributed.initialize(sys.argv[1], 2, rank, cluster_detection_method="deactivate")

assert [batch.tolist() for batch in early] == expected[rank::2].tolist()
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
whole = [process_allgather(batch, tiled=True).tolist() for batch in data.distribute(device=rows, **own)]
assert whole == expected.reshape(-1, 8).tolist()
worker = next(iter(ds.Dataset.range(2).map(lambda _: psutil.Process().parents()[2].pid).distribute(**own)))
assert len(set(process_allgather(worker).tolist())) == 1

same_data._WAIT_SECONDS = 120  # so that a slow process cannot be missed
with pytest.raises(ds.errors.InvalidArgument, match="same pipeline as another rank"):
    list(data.distribute(executors=0))
assert list(ds.Dataset.range(rank, 4, 2).distribute(executors=0)) == [rank, rank + 2]
jax.distributed.shutdown()
