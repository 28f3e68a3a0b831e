"""Checks the weights that `mix` and `set_weights` are given."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from dataservice import arguments
from dataservice.dataset.building.rules import integer_weights
from dataservice.errors import InvalidArgument

Weights: TypeAlias = Sequence[float] | Mapping[str, float]


def weights_of(members: list[Any], weights: Weights | None) -> list[int]:
    """Whole numbers in the same ratios, in the order of the members."""
    if isinstance(weights, Mapping):
        if weights.keys() != set(members):
            raise InvalidArgument(f"the weights name {list(weights)}, but the datasets are {members}")
        weights = [weights[name] for name in members]
    shares = [1.0] * len(members) if weights is None else list(weights)
    if not members or len(shares) != len(members):
        raise InvalidArgument(f"mix needs a weight for each dataset, and has {len(shares)} for {len(members)}")
    return integer_weights([f"dataset {name}" for name in members], shares)


def phases_of(
    members: list[Any], weights: Weights | None, schedule: Mapping[int, Weights] | None
) -> list[tuple[int, list[int]]]:
    """Ascending positions from 0 on, each with the weights from there."""
    if not isinstance(schedule, Mapping | None):
        raise TypeError(f"schedule must be a dict of positions and their weights, not a {type(schedule).__name__}")
    given = {arguments.integer("a position of the schedule", start): own for start, own in (schedule or {}).items()}
    if weights is not None and 0 in given:
        raise InvalidArgument("both `weights` and the schedule give the weights at position 0. Leave one out")
    phases = [(start, weights_of(members, own)) for start, own in sorted(({0: weights} | given).items())]
    for lane, name in enumerate(members):
        present = [number for number, (_, own) in enumerate(phases) if own[lane]]
        if present and present[-1] - present[0] >= len(present):
            raise InvalidArgument(
                f"the dataset {name!r} leaves the mix with the weight 0, and cannot come back later in the schedule. "
                "Give it a tiny weight in between"
            )
    return phases
