"""The choices of a loader's options, as types. `Dataset.distribute` explains each choice."""

from typing import Literal, TypeAlias

ModeName: TypeAlias = Literal["distributed_epoch", "parallel_epochs"]
Remainder: TypeAlias = Literal["auto", "drop", "pad", "uneven"]
Compression: TypeAlias = Literal["auto", "lz4"]
Transport: TypeAlias = Literal["auto", "shm", "tcp", "grpc"]
TargetWorkers: TypeAlias = Literal["any", "local"]
Framework: TypeAlias = Literal["numpy", "torch", "jax"]
