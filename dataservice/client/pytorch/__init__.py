"""`ds.DataLoader`.

Theory of operation
-------------------

`DataLoader` is a subclass of PyTorch's, with the same public attributes, so trainers shard it as they shard any other.
They replace its sampler, or build it anew from its attributes. `TorchLoader` does the reading, and looks at those
attributes again for each epoch.

An epoch's order is one of three kinds:

- *Own order*: the loader's default samplers are untouched, and the order is that of `Dataset.range(n).shuffle()`.
- *Sampled*: the program reads a sampler, and sends its indices to the workers (`sampler.py`, `sampled_epoch.py`).
- *Iterable*: each shard is what one of PyTorch's workers would give.

`iter(loader)` takes a *copy* of the dataset, since that is when PyTorch starts its workers. A copy is a fork of the
program or a pickle. With `persistent_workers`, the first copy serves all epochs.
"""
