"""Under ranks, Hugging Face's iterable datasets and webdataset's give each sample once."""

import os

import datasets
import torch
import webdataset
from datasets.distributed import split_dataset_by_node

import dataservice as ds
from dataservice.dataset.plan.identity import identity_among_ranks


def of_ranks(make, **options):
    """Each rank's samples. A rank needs a job of its own here, since they run one after the other."""
    shares = []
    for rank in range(2):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        name = {"job_name": f"rank {rank}"} if "num_consumers" in options and "service" in options else {}
        with ds.DataLoader(make(rank), 3, **options, **name) as loader:
            shares.append([int(x) for batch in loader for x in batch["x"]])
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    return shares


def rows():
    return datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(num_shards=4)


def tars(**options):
    pipeline = webdataset.WebDataset("part-{0..3}.tar", shardshuffle=False, **options)
    return pipeline.map(lambda sample: {"x": int(sample["txt"])})


for part in range(4):
    with webdataset.TarWriter(f"part-{part}.tar") as writer:
        for x in range(6 * part, 6 * part + 6):
            writer.write({"__key__": str(x), "txt": str(x)})

DEALT = {"num_consumers": "auto", "remainder": "drop"}
CASES = [
    (lambda rank: rows(), DEALT),
    (lambda rank: split_dataset_by_node(rows(), rank, 2), {}),
    (lambda rank: split_dataset_by_node(rows(), rank, 2), DEALT | {"shards": 2}),
    (lambda rank: tars(), DEALT | {"shards": 2}),
    (lambda rank: tars(nodesplitter=webdataset.split_by_node), {"shards": 2}),
    (lambda rank: tars(nodesplitter=webdataset.split_by_node), DEALT),
]
# Ranks must find that these are one pipeline, although each copy holds numbers of its own process.
identities = [
    [identity_among_ranks(ds.DataLoader(make(), seed=0, **DEALT)._plan()) for make in (rows, tars)] for _ in range(2)
]
assert identities[0] == identities[1]
assert len(set(identities[0])) == 2

shuffled, pytorchs = rows().shuffle(seed=1, buffer_size=8), ([], [])
for epoch in (0, 1, 2, 7):
    shuffled.set_epoch(epoch)
    for workers in range(2):
        pytorchs[workers].append([row["x"] for row in torch.utils.data.DataLoader(shuffled, None, num_workers=workers)])

cluster = ds.LocalCluster(executors=1)
for where, expected in zip(({"num_workers": 0}, {"service": cluster}), pytorchs, strict=True):
    for number, (make, options) in enumerate(CASES):
        first, second = of_ranks(make, **options, **where)
        assert (len(first), sorted(first + second)) == (12, list(range(24))), (number, where, first, second)

    shuffled.set_epoch(0)
    with ds.DataLoader(shuffled, None, **where) as loader:
        epochs = [[row["x"] for row in loader] for _ in range(3)]
        assert shuffled.epoch == 0
        shuffled.set_epoch(7)
        assert [*epochs, [row["x"] for row in loader]] == expected, where
cluster.close()
