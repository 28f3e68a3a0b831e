"""Gives a DataLoader's plan a part of its sampler's order."""

import json
import zlib
from collections.abc import Sequence

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.steps.sampled import Sampled


def with_order(plan: Plan, order: Sequence[bytes], rounds_before: int) -> Plan:
    carried = {plan.paths[0]: [len(order), zlib.crc32(b"".join(order)), rounds_before]}
    part = plan.variant(json.dumps({"floor": 0, "carried": carried, "draws": {}}))
    give_order(part, order, 0)
    return part


def give_order(plan: Plan, order: Sequence[bytes], first: int) -> None:
    if isinstance(source := plan.steps[0], Sampled):
        source.order = order
        source.order_from = first


def order_of(plan: Plan) -> Sequence[bytes]:
    return source.order if isinstance(source := plan.steps[0], Sampled) else ()
