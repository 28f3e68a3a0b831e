"""All that runs ahead of a training loop. `Prefetcher` is the only entry.

Theory of operation
-------------------

A loop's `next()` should find its batch ready, so a loader works ahead of the loop in three places:

1. **Across the edge between epochs** (`prefetcher.py`). Once the workers have leased all of this epoch, the next one is
   opened early. The loop uses it only if it does ask for that epoch, and the workers confirm their early work.
2. **From frames to batches** (`ready_ranges.py`). The thread that receives a frame also orders and decodes it.
3. **To the device** (`device_transfer.py`). One thread transfers decoded batches.

One rule holds for all three: **user code runs only in the loop's thread.** A sampler borrows the process's global
generators, and unpickling may import the module that the loop is running in. Errors and waits are left to the loop too,
so each error is raised at its place in the sequence.
"""
