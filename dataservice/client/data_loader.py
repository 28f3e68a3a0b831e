"""`DataLoader`: PyTorch's arguments and batches, from this service's workers."""

import collections
import contextlib
import inspect
import json
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

try:
    import torch
    from torch.utils.data import BatchSampler, IterableDataset, RandomSampler
except ImportError as error:
    raise ImportError("ds.DataLoader needs PyTorch: pip install torch") from error

from dataservice import arguments, linux
from dataservice.client.connector import Connector
from dataservice.client.epoch import Epoch
from dataservice.client.loader import Loader
from dataservice.client.read.options import ReadOptions
from dataservice.client.same_data import is_sharded, warn_of_same_data
from dataservice.client.sampled_epoch import SampledEpoch
from dataservice.client.sampler import Sampling
from dataservice.client.services import Service
from dataservice.client.settings import Settings
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.plan.stage import SPLIT_SIZE
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.state.resume import Place
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.sampled import Fetch, Sampled
from dataservice.errors import InvalidArgument
from dataservice.integrations.collate import collate
from dataservice.integrations.torch_datasets import IterableReader, MapReader
from dataservice.integrations.world import current_world

logger = logging.getLogger("dataservice")

_CHOSEN_SEEDS = 2**32  # PyTorch's own are random 64-bit numbers
_FIXED = frozenset({"batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler"})
_OPTIONS = frozenset(inspect.signature(Dataset.distribute).parameters)

_first_orders: collections.deque[tuple[int, ...]] = collections.deque(maxlen=64)
"""The dataset's id, the seed, the epoch and the rank with which each recent shuffling loader began."""


class _OwnOrder:
    """`loader.sampler` where the order is ours, for programs that call its `set_epoch` or ask its length."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = weakref.proxy(loader)
        self.data_source = loader.dataset

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.data_source)


class DataLoader(Loader):
    """A `Loader` for a PyTorch dataset. `options` are those of `distribute`. docs/dataloader.md has the details.

    It is no subclass of PyTorch's, which Accelerate would rebuild and shard again.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shards: int | None = None,
        service: Service | None = None,
        **options: Any,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name in _ARGUMENTS} | options
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.worker_init_fn = worker_init_fn
        self.batch_size = arguments.optional_integer("batch_size", batch_size, 1)
        self.num_workers = arguments.optional_integer("num_workers", num_workers, 0, 4096)
        self.drop_last = bool(drop_last)
        self.pin_memory = bool(pin_memory)
        self.generator = generator
        self.persistent_workers = bool(persistent_workers)
        self._shuffle = bool(shuffle)
        self._given_seed = self._seed = arguments.optional_integer("seed", seed, 0, 2**64 - 1)
        self._shards = arguments.optional_integer("shards", shards, 1, 1024)
        self.prefetch_factor = arguments.optional_integer("prefetch_factor", prefetch_factor, 1)
        self.timeout = timeout
        self.in_order = in_order
        self.multiprocessing_context = multiprocessing_context
        self.pin_memory_device = pin_memory_device
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"DataLoader has no argument {min(unknown)!r}")
        if not (generator is None or isinstance(generator, torch.Generator)):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        self._iterable = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
        self._check(sampler, batch_sampler)
        dealt = options.get("num_consumers") not in (None, 1)  # ranks may have seeded their generators differently
        if self._shuffle and generator is not None and not (dealt or isinstance(dataset, Dataset)):
            sampler = RandomSampler(dataset, generator=generator)
        if batch_sampler is not None:
            self.batch_size = None
        elif sampler is not None and self.batch_size is not None:
            batch_sampler = BatchSampler(sampler, self.batch_size, self.drop_last)
        self.sampler = _OwnOrder(self) if sampler is None else sampler
        self.batch_sampler = batch_sampler
        self._batched = self.batch_size is not None or batch_sampler is not None
        source = sampler if batch_sampler is None else batch_sampler
        self._sampling = None if source is None else Sampling(source, self._batched, generator)
        self._loaded_memo: dict[str, Any] = {}
        self._built: Plan | None = None
        self._sent = False
        super().__init__(self._make_connector(service, timeout or None, bool(in_order), options))
        if self._sampling is not None and (epoch := self._sampling.chosen_epoch()):
            self.set_epoch(epoch)
        if self._sampling is not None:
            self._sampling.mark_epoch()
        self._may_overlap &= self._sampling is None and not self._iterable

    def _check(self, sampler: Any, batch_sampler: Any) -> None:
        for name in ("collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None:
                arguments.function(name, getattr(self, name))
        kind = type(self.dataset).__name__
        ordering = self._shuffle or sampler is not None or batch_sampler is not None
        if self._iterable and not hasattr(self.dataset, "__iter__"):
            raise TypeError(f"a dataset needs __getitem__ or __iter__, and {kind} has neither")
        if isinstance(self.dataset, Iterator) and not isinstance(self.dataset, IterableDataset):
            raise TypeError(f"a {kind} can be read only once. Pass an IterableDataset, whose __iter__ starts anew")
        if self._iterable and ordering:
            raise InvalidArgument(f"{kind} is iterable, so it has no indices for shuffle, sampler or batch_sampler")
        if self._shards is not None and not self._iterable:
            raise InvalidArgument(f"shards is for an iterable dataset, and {kind} has indices")
        if sampler is not None and self._shuffle:
            raise InvalidArgument("give a sampler or shuffle=True, not both")
        if batch_sampler is not None and (
            self.batch_size != 1 or self._shuffle or sampler is not None or self.drop_last
        ):
            raise InvalidArgument("batch_sampler takes the place of batch_size, shuffle, sampler and drop_last")
        if self.batch_size is None and self.drop_last:
            raise InvalidArgument("with batch_size=None there are no batches for drop_last to drop")

    def _make_connector(
        self, service: Service | None, timeout: float | None, in_order: bool, options: dict[str, Any]
    ) -> Connector:
        sampled = self._sampling is not None
        executors = options.pop("executors", None)
        deals_itself = getattr(self.dataset, "_distributed", None) is not None  # Hugging Face's
        if deals_itself or (self._sampling is not None and self._sampling.replicas is not None):
            options |= {"num_consumers": None, "consumer_index": None, "job_name": None}
        options.setdefault("ordered", in_order or sampled)
        settings = Settings(self.pin_memory, timeout=timeout, **options)
        if sampled and (settings.read_options().unordered_by or (settings.job_name and not settings.in_rounds)):
            option = settings.read_options().unordered_by or "job_name without num_consumers"
            raise InvalidArgument(f"a sampler sets the order, which cannot be kept with {option}")
        self._per_rank = self.num_workers if service is None and executors is None else None
        connector = Connector(settings, service, executors if self._per_rank is None else self._per_rank)
        if not sampled:
            connector.check_named()
        if self._iterable and self._shards is None and (self.num_workers or 0) > 1:
            logger.warning(
                "%s is read by one executor, so that nothing comes twice. If it divides itself by get_worker_info(), "
                "pass shards=%d",
                type(self.dataset).__name__,
                self.num_workers,
            )
        return connector

    def __class_getitem__(cls, _: object) -> "type[DataLoader]":
        return cls

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and hasattr(self, "_connector"):
            raise InvalidArgument(f"{name} cannot be changed once the DataLoader is made. Make another")
        object.__setattr__(self, name, value)

    def __reduce__(self) -> Any:
        """The copy starts at epoch 0, with workers of its own."""
        return _rebuilt, (self._arguments,)

    # The pipeline

    def _choose_seed(self) -> int:
        """Ranks often seed PyTorch differently, and must agree on the order."""
        if self._seed is None and current_world().size == 1 and not self._connector.settings.in_rounds:
            chosen = (self.generator or torch.default_generator).initial_seed()
            self._seed = chosen if chosen < _CHOSEN_SEEDS else 0
        return self._seed or 0

    def _build(self) -> Plan:
        if isinstance(self.dataset, Dataset) and self._sampling is None:
            return plan_of(self._pipeline(self.dataset))
        if self._iterable:
            return plan_of(self._stream().with_options(seed=self._choose_seed()))
        rank = 0 if self._connector.settings.in_rounds else current_world().rank
        seed = hash((self._choose_seed(), rank))
        reader = MapReader(self.dataset, self._batched, self.collate_fn, self.worker_init_fn, seed)
        if self._sampling is None:
            indices = Dataset.range(len(self.dataset)).with_options(seed=self._choose_seed())
            plan = plan_of(self._grouped(indices, None))
            source = plan.steps[-1]
            options = plan.options
        else:
            source = Sampled()
            options = Options(seed=self._choose_seed(), split_size=1)
        name = type(self.dataset).__name__
        code = (reader, reader.set_up)
        return Plan.of(Fetch(inputs=(source,), code=code, name=name, threads=1, random=False, has_setup=True), options)

    def _grouped(self, dataset: Dataset, collate: Callable[[Any], Any] | None) -> Dataset:
        dataset = dataset.shuffle() if self._shuffle else dataset
        if self.batch_size is None:
            return dataset
        return dataset.batch(self.batch_size, drop_remainder=self.drop_last, collate=collate)

    def _pipeline(self, dataset: Dataset) -> Dataset:
        dataset = self._grouped(dataset.with_options(seed=self._given_seed), self.collate_fn or collate)
        return dataset if self._batched else dataset.map(self.collate_fn or torch.utils.data.default_convert)

    def _stream(self) -> Dataset:
        size = self.batch_size or 1
        shards = self._shards or 1
        world = current_world()
        rank = (0, 1) if self._connector.settings.in_rounds else (world.rank, world.size)
        reader = IterableReader(
            *(self.dataset, self._batched, self.collate_fn, self.worker_init_fn, size, self.drop_last, shards),
            rank=rank if world.size > 1 else None,
            follows_epoch=callable(getattr(self.dataset, "set_epoch", None)) and getattr(self.dataset, "epoch", 1) == 0,
        )
        reader.__qualname__ = f"{type(self.dataset).__name__}[{size}]"  # type: ignore[attr-defined]
        stream = Dataset.from_shards(range(shards), reader, interleave=shards)
        return stream.with_options(split_size=divide_up(SPLIT_SIZE, size))

    def _plan(self) -> Plan:
        self._built = self._built or self._build()
        return self._built

    def _length(self) -> int:
        if self._sampling is not None:
            return len(self._sampling.source)  # type: ignore[arg-type]
        if self._sent and self.persistent_workers and self._plan().indexed:
            return super()._length()
        samples = len(self.dataset)
        size = self.batch_size or 1
        return samples // size if self.drop_last else divide_up(samples, size)

    def _connect(self) -> ReadOptions:
        """PyTorch's workers get the dataset anew for each epoch, unless they are persistent."""
        self._check_usable()
        if self._per_rank:  # in PyTorch each rank has that many, and here they share one pool
            most = max(self._per_rank, linux.usable_cores())
            self._connector.executors = min(self._per_rank * len(current_world().neighbours), most)
        if not (self._sent and (self.persistent_workers or self._options.claiming)):
            self._built = self._build()
            self._connector.use(self._built, reloads=not self.persistent_workers)
            self._sent = True
        return super()._connect()

    # Epochs

    def set_epoch(self, n: int) -> None:
        super().set_epoch(n)
        if self._sampling is not None:
            self._sampling.set_epoch(n, even_blindly=True)

    @property
    def epoch(self) -> int:
        if self._sampling is not None and (chosen := self._sampling.chosen_epoch()) is not None:
            self.set_epoch(chosen)
        return super().epoch

    @property
    def _foresees_epochs(self) -> bool:
        return self.persistent_workers and self._sampling is None

    def _new_epoch(self, place: Place, options: ReadOptions) -> Epoch:
        if self._sampling is None:
            self._warn_of_repeat(place)
            return super()._new_epoch(place, options)
        memo = self._loaded_memo
        with self._own_generators(place.epoch, options):
            if place is self._restored and "shape" in memo:
                order = self._sampling.resume(memo, place.epoch)
            else:
                self._sampling.set_epoch(place.epoch)
                order, memo = self._sampling.begin(place.epoch, not self._has_own_order)
        return SampledEpoch(self._plan(), place, self._job, options, order, memo)

    @property
    def _has_own_order(self) -> bool:
        """Whether it is one of several ranks, each with its own sampler."""
        return current_world().size > 1 and not self._connector.settings.in_rounds

    @contextlib.contextmanager
    def _own_generators(self, epoch: int, options: ReadOptions) -> Iterator[None]:
        """Among ranks a sampler's global generators are seeded by us, so that one state can restore every order."""
        if options.share.consumers == 1 and not self._has_own_order:
            yield
            return
        # A sampler that deals out the data itself must draw alike on every rank.
        apart = self._has_own_order and self._sampling is not None and self._sampling.replicas is None
        with seeding.generators_kept():
            seeding.seed_split(self._plan().address(epoch, copy=current_world().rank * apart), ENDLESS)
            yield

    def _check_ranks(self, plan: Plan, epoch: int) -> None:
        """PyTorch's loader gives every rank all of its data too, so a script may rely on that."""
        if self._may_overlap and (world := current_world()).size > 1 and not is_sharded(plan):
            self._may_overlap = False
            warn_of_same_data(world)

    def _warn_of_repeat(self, place: Place) -> None:
        if self._shuffle and self._run is None and self._given_seed is None and place is not self._restored:
            order = id(self.dataset), self._plan().options.seed or 0, place.epoch, self._options.share.index
            if _first_orders.count(order) == 1:
                logger.warning(
                    "this DataLoader has the same order and random draws as an earlier one of its dataset. "
                    "Keep one loader for all epochs, or give each a seed= or a set_epoch of its own"
                )
            _first_orders.append(order)

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        state = super().state_dict(unconsumed)
        memo = {}
        if self._sampling is not None:
            runs = (self._run, self._run and self._run.before) if not state["after_end"] else ()
            run = next((run for run in runs if isinstance(run, SampledEpoch) and run.number == state["epoch"]), None)
            memo = run.memo if run else self._loaded_memo if state["position"] else self._sampling.memo_between_epochs()
        return state | {"sampler": json.dumps(memo | {"seed": self._plan().options.seed})}

    def _read_sampler(self, epoch: int) -> None:
        assert self._sampling is not None
        with self._own_generators(epoch, self._options):
            self._sampling.set_epoch(epoch)
            self._sampling.begin(epoch, checked=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        memo = _memo_of(state)
        before = (self._seed, self._built)
        if self._given_seed is None and memo.get("seed") is not None:
            self._seed = memo["seed"]
            self._built = None
        try:
            super().load_state_dict(state)
        except BaseException:
            self._seed, self._built = before
            raise
        self._sent &= self._seed == before[0]
        if self._sampling is not None and self._restored is not None:
            if self._has_own_order:
                memo = self._sampling.with_own_generators(memo, self._restored.epoch, self._read_sampler)
            self._loaded_memo = memo
            self._sampling.restore_generators(self._loaded_memo)
            self._sampling.set_epoch(self._restored.epoch)


_ARGUMENTS = frozenset(DataLoader.__init__.__annotations__) - {"options"}


def _rebuilt(given: dict[str, Any]) -> DataLoader:
    return DataLoader(**given)


def _memo_of(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        return {}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        text = state["sampler"]
        return dict(json.loads(text.item() if hasattr(text, "item") else text))
    raise InvalidArgument("this is not what a DataLoader's state_dict() returned: its 'sampler' is missing or damaged")
