"""A loader's options, checked before anything is started."""

import dataclasses
from typing import Any

from dataservice import arguments
from dataservice.client.ranks import REMAINDERS, Share
from dataservice.client.read.options import ReadOptions
from dataservice.errors import InvalidArgument
from dataservice.integrations.frameworks import converter_for
from dataservice.integrations.world import current_world
from dataservice.rpc.connection import COMPRESSIONS, TRANSPORTS
from dataservice.rpc.modes import ProcessingMode

_MAX_NAME = 256
_MAX_CONSUMERS = 1 << 16


class Settings:
    def __init__(
        self,
        pin: bool = False,
        /,
        *,
        processing_mode: str | ProcessingMode = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | str | None = None,
        consumer_index: int | None = None,
        remainder: str = "auto",
        ordered: bool = True,
        compression: str | None = "auto",
        transport: str = "auto",
        target_workers: str = "any",
        prefetch_bytes: int | None = None,
        framework: str | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> None:
        arguments.one_of("compression", compression, COMPRESSIONS)
        arguments.one_of("transport", transport, TRANSPORTS)
        arguments.one_of("remainder", remainder, REMAINDERS)
        arguments.one_of("target_workers", target_workers, ("any", "local"))
        self.transport = transport
        self.compression = compression
        self.local_only = target_workers == "local"
        self.converter = converter_for(framework, device, pin)
        self.mode = ProcessingMode.parse(processing_mode)
        self.job_name = _checked_name(job_name)
        self.finds_rank = isinstance(num_consumers, str)
        self.chose_share = num_consumers is not None or job_name is not None
        """Whether the program has said what each rank is to get."""
        self.in_rounds = num_consumers is not None and (num_consumers, consumer_index) != (1, None)
        self._read = ReadOptions(
            parallel=self.mode is ProcessingMode.PARALLEL_EPOCHS,
            ordered=bool(ordered),
            prefetch_bytes=arguments.optional_integer("prefetch_bytes", prefetch_bytes, 1),
            timeout=arguments.seconds("timeout", timeout),
            share=_share(num_consumers, consumer_index, remainder),
        )
        if self.in_rounds and self._read.unordered_by:
            raise InvalidArgument(
                f"num_consumers deals out one ordered sequence, which {self._read.unordered_by} has not"
            )

    def read_options(self) -> ReadOptions:
        """For the ranks as they are now."""
        if not self.finds_rank:
            return self._read
        world = current_world()
        return dataclasses.replace(self._read, share=Share(world.size, world.rank, self._read.share.remainder))


def _checked_name(name: str | None) -> str | None:
    if name is not None and not (0 < len(arguments.text("job_name", name)) <= _MAX_NAME and name.isprintable()):
        raise InvalidArgument(f"job_name must be 1 to {_MAX_NAME} printable characters, not {name!r:.300}")
    return name


def _share(consumers: int | str | None, index: int | None, remainder: str) -> Share:
    if isinstance(consumers, str):
        if consumers != "auto":
            raise InvalidArgument(f'num_consumers must be a number or "auto", not {consumers!r:.100}')
        if index is not None:
            raise InvalidArgument('num_consumers="auto" finds the consumer_index too. To choose them, give both')
        return Share(remainder=remainder)
    if index is None and consumers in (None, 1):
        return Share()
    if consumers is None or index is None:
        raise InvalidArgument("num_consumers and consumer_index go together: give both, or neither")
    count = arguments.integer("num_consumers", consumers, 1, _MAX_CONSUMERS)
    return Share(count, arguments.integer("consumer_index", index, 0, count - 1), remainder)
