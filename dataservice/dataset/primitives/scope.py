"""What a step needs to know, besides positions, to give its elements."""

from typing import NamedTuple

from dataservice._native.memory import Arena
from dataservice.dataset.primitives.addresses import Address, Passes
from dataservice.dataset.primitives.inputs import Inputs


class Scope(NamedTuple):
    address: Address
    inputs: Inputs
    arena: Arena | None = None
    passes: Passes = ()

    def at(self, address: Address) -> "Scope":
        return Scope(address, self.inputs, self.arena, self.passes)
