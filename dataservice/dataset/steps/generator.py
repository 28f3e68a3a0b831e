"""The source that reads one generator, as a stream with one shard."""

from collections.abc import Iterator
from typing import Any

from dataservice._native import loops
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.steps.shards import ReadShards


class ReadGenerator(ReadShards):
    """`code` is a function without arguments."""

    @property
    def label(self) -> str:
        return f"from_generator({self.name})"

    def _records(self, number: int) -> Iterator[Any]:
        count = 0
        try:
            for record in loops.Guarded(loops.call_with(self.code, ())):
                yield record
                count += 1
        except USER_ERRORS as error:
            yield Failure(error, f"in {self.label}, at sample {count}")
