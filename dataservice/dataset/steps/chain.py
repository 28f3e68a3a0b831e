"""Collects the parts of a `concatenate`, so that concatenating in a loop costs the same for each part."""

from collections.abc import Sequence

from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.steps.merge import Concatenate
from dataservice.dataset.steps.step import Step, check_size, finite
from dataservice.errors import InvalidArgument


class Chain:
    """A `Concatenate` step that has not been built yet. It checks the same limits, without visiting earlier parts."""

    def __init__(self, parts: Sequence["Step | Chain"]) -> None:
        if any(part.length == ENDLESS for part in parts[:-1]):
            raise InvalidArgument("nothing can follow an endless dataset. Put it last, or bound it with take(n)")
        self._parts = tuple(parts)
        # The parts of a nested concatenation become this one's own, so that step is not counted.
        self.depth: int = max(part.depth if _is_nested(part) else part.depth + 1 for part in parts)
        self.step_count: int = 1 + sum(part.step_count for part in parts) - sum(map(_is_nested, parts))
        check_size(self.depth, self.step_count)

        lengths = [part.length for part in parts if part.length is not None]
        self.length: int | None = None
        if ENDLESS in lengths:
            self.length = ENDLESS
        elif len(lengths) == len(parts):
            self.length = finite(sum(lengths))

    def build(self) -> Concatenate:
        inputs: list[Step] = []
        pending: list[Step | Chain] = [self]
        while pending:
            part = pending.pop()
            if isinstance(part, Chain):
                pending += reversed(part._parts)
            elif isinstance(part, Concatenate):
                inputs += part.inputs
            else:
                inputs.append(part)
        return Concatenate(inputs=tuple(inputs))


def _is_nested(part: Step | Chain) -> bool:
    return isinstance(part, (Chain, Concatenate))
