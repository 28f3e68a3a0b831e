"""Two ranks under torchrun, with collectives in their loops."""

import datetime
import itertools

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_exit import end_rank

import dataservice as ds

own = {"num_consumers": "auto", "executors": 1, "timeout": 120}
kept = ds.Dataset.range(300).shuffle().filter(lambda x: x % 7).batch(4, collate=list)
early = kept.distribute(**own)
early_data_loader = ds.DataLoader(range(37), 4, shuffle=True, remainder="uneven", **own)

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=150))
rank = dist.get_rank()
torch.manual_seed(rank)


def gathered(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def in_lockstep(batches):
    """A rank with a step more than the other would wait here in vain."""
    return [batch for own_batch in batches for batch in gathered(own_batch)]


def together(loader):
    return sorted(itertools.chain(*gathered([x for batch in loader for x in batch.tolist()])))


assert len(list(kept)) == 65
for epoch in range(2):
    assert in_lockstep(early) == list(kept.with_options(epoch=epoch))[:64]
assert together(early_data_loader) == list(range(37))

workers = gathered(next(iter(ds.Dataset.range(2).map(lambda _: psutil.Process().parents()[2].pid).distribute(**own))))
assert workers[0] == workers[1], "the ranks share one pool"

if rank == 0:  # while the other waits at the barrier
    assert list(kept.distribute(**own | {"num_consumers": 1})) == list(kept)
dist.barrier()

sampler = torch.utils.data.DistributedSampler(range(40))
assert together(ds.DataLoader(range(40), 4, sampler=sampler, **own)) == list(range(40))


def first_batch(seeds, **options):
    torch.manual_seed(seeds[rank])
    return next(iter(ds.DataLoader(range(999), 4, shuffle=True, num_workers=0, **options))).tolist()


# Ranks that deal out one order take rank 0's seed. Others keep their own, as under PyTorch.
dealt = [first_batch(seeds, num_consumers="auto") for seeds in ((1, 2), (1, 3), (2, 2))]
assert dealt[0] == dealt[1] != dealt[2]
assert len(set(map(tuple, gathered(first_batch((1, 2), num_consumers=1))))) == 2
assert len(set(map(tuple, gathered(first_batch((1, 1), num_consumers=1))))) == 1
torch.manual_seed(rank)

MAKERS = [
    lambda: ds.DataLoader(range(40), 4, shuffle=True, num_workers=0, num_consumers=1),
    lambda: kept.map(torch.tensor).distribute(**own),
    lambda: ds.DataLoader(range(40), 4, shuffle=True, **own),
    lambda: ds.DataLoader(range(40), 4, sampler=torch.utils.data.DistributedSampler(range(40)), **own),
]
for number, make in enumerate(MAKERS):
    first, second = make(), make()
    first.set_epoch(1)
    batches = iter(first)
    next(batches), next(batches)
    dist.barrier()  # as a step's gradients do
    dcp.save({"loader": first}, checkpoint_id=f"checkpoint-{number}")
    dcp.load({"loader": second}, checkpoint_id=f"checkpoint-{number}")
    rest = in_lockstep(batch.tolist() for batch in batches)
    assert len(rest) >= 6
    assert in_lockstep(batch.tolist() for batch in second) == rest
end_rank()
