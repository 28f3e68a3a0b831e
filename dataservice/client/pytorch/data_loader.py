"""`DataLoader`: PyTorch's arguments and attributes."""

import inspect
import multiprocessing
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

try:
    import torch
    from torch.utils.data import BatchSampler, IterableDataset, IterDataPipe, RandomSampler
except ImportError as error:
    raise ImportError("ds.DataLoader needs PyTorch: pip install torch") from error

from dataservice import arguments, executor_count
from dataservice.client.connector import Connector
from dataservice.client.pytorch import accelerate_hook, plans
from dataservice.client.pytorch.default_samplers import DefaultSamplers
from dataservice.client.pytorch.sampler import Sampling
from dataservice.client.pytorch.torch_loader import TorchLoader, memo_of
from dataservice.client.services import Service
from dataservice.client.settings import Settings
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.errors import InvalidArgument
from dataservice.integrations import lightning_hook, versions
from dataservice.integrations.world import current_world

_FIXED = frozenset({"batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler"})
_OPTIONS = frozenset(inspect.signature(Dataset.distribute).parameters)


class WorkerCount(int):
    """The value of `loader.num_workers`. It also carries the arguments that PyTorch's loader does not have.

    A trainer builds a loader anew from the attributes that it knows of. So the new loader gets this one, and with it
    the others.
    """

    is_chosen: bool
    """False if the program has left `num_workers` out."""
    dataset: Any
    own_arguments: dict[str, Any]
    loader: "weakref.ref[DataLoader]"

    def __reduce__(self) -> Any:
        return int, (int(self),)

    def build_prepared(self, wrapper: Any, dataset: Any, batch_sampler: Any, given: dict[str, Any]) -> "DataLoader":
        """The loader within a wrapper of Accelerate, which has chosen its dataset and its samplers."""
        original = self.loader()
        defaults = original._defaults if original is not None else None
        if defaults is not None:
            defaults.detach()
        loader = DataLoader(dataset, batch_sampler=batch_sampler, **given, **self.own_arguments)
        loader._is_prepared = True
        if loader._defaults is not None:
            loader._defaults.detach()
        if original is not None and not original._is_prepared:
            original._prepared = weakref.ref(wrapper)
            if defaults is not None and batch_sampler is defaults.batch_sampler:
                loader._undivided = original._arguments | original._own_arguments
        return loader


class DataLoader(TorchLoader, torch.utils.data.DataLoader):  # type: ignore[misc]
    """PyTorch's `DataLoader`, with batches from this service's executors, and a position that can be saved.

    Example:
        loader = ds.DataLoader(dataset, batch_size=256, shuffle=True, num_workers=8)
        for epoch in range(loader.epoch, 90):
            for images, labels in loader:
                ...

    Args:
        dataset: An object with `__getitem__`, an iterable, or a `ds.Dataset`.
        batch_size, shuffle, sampler, batch_sampler, collate_fn, pin_memory, drop_last, timeout, worker_init_fn,
            multiprocessing_context, generator, persistent_workers, in_order: As in PyTorch.
        num_workers: The executors of this rank. By default, its share of the machine's cores. With 0, the batches are
            made in this process.
        prefetch_factor, pin_memory_device: Accepted and ignored. See `prefetch_bytes`.
        seed: Of the shuffle and of the dataset's random draws. By default it is drawn from torch's generator.
        shards: How many workers an iterable is told that there are. By default `num_workers`, if the iterable calls
            `get_worker_info()`, and otherwise 1.
        service: As for `Dataset.distribute`. The dataset then travels by pickle.
        **options: Those of `Dataset.distribute`, such as `num_consumers` and `device`.
    """

    __initialized = False  # PyTorch's class has the same private name, and subclasses of it set that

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
        versions.check_imported("accelerate", "torch", "transformers.trainer")
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"DataLoader has no argument {min(unknown)!r}")
        own: dict[str, Any] = {"seed": seed, "shards": shards, "service": service}
        own = {name: value for name, value in own.items() if value is not None} | options
        if isinstance(num_workers, WorkerCount) and num_workers.dataset is dataset:
            own = num_workers.own_arguments | own
        self._own_arguments = own
        self.dataset = dataset
        self.batch_size = arguments.optional_integer("batch_size", batch_size, 1)
        self.num_workers = num_workers
        self.drop_last = bool(drop_last)
        self.pin_memory = bool(pin_memory)
        self.pin_memory_device = pin_memory_device
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.generator = generator
        self.persistent_workers = bool(persistent_workers)
        self.in_order = in_order
        self.prefetch_factor = arguments.optional_integer("prefetch_factor", prefetch_factor, 0)
        if prefetch_factor is None and self.num_workers:
            self.prefetch_factor = 2
        if isinstance(dataset, IterDataPipe) and shuffle is not None:
            torch.utils.data.graph_settings.apply_shuffle_settings(dataset, shuffle)
            shuffle = None
        self._check(bool(shuffle), sampler, batch_sampler, collate_fn)
        defaults = self._set_samplers(bool(shuffle), sampler, batch_sampler)
        is_batched = self.batch_sampler is not None
        default_collate = torch.utils.data.default_collate if is_batched else torch.utils.data.default_convert
        self.collate_fn = default_collate if collate_fn is None else collate_fn
        self._dataset_kind = int(plans.is_iterable(dataset))
        self._IterableDataset_len_called = self._iterator = None
        self._has_told_length = False
        self._undivided: dict[str, Any] | None = None
        """In a wrapper of Accelerate on one rank: the arguments of the prepared loader, if that had its own order."""
        self._prepared: Any = None
        """A weak reference to what Accelerate's `prepare` has returned for it."""
        TorchLoader.__init__(
            self,
            self._make_connector(has_sampler=defaults is None),
            defaults,
            bool(shuffle),
            arguments.optional_integer("seed", own.get("seed"), 0, 2**64 - 1),
            arguments.optional_integer("shards", own.get("shards"), 1, plans.MAX_SHARDS),
        )
        self.__initialized = True
        accelerate_hook.install()

    def _check(self, shuffle: bool, sampler: Any, batch_sampler: Any, collate_fn: Any) -> None:
        for name, function in (("collate_fn", collate_fn), ("worker_init_fn", self.worker_init_fn)):
            if function is not None:
                arguments.function(name, function)
        if not (self.generator is None or isinstance(self.generator, torch.Generator)):
            raise TypeError(f"generator must be a torch.Generator, not {type(self.generator).__name__}")
        kind = type(self.dataset).__name__
        is_iterable = plans.is_iterable(self.dataset)
        if is_iterable and not hasattr(self.dataset, "__iter__"):
            raise TypeError(f"a dataset needs __getitem__ or __iter__, and {kind} has neither")
        if isinstance(self.dataset, Iterator) and not isinstance(self.dataset, IterableDataset) and is_iterable:
            raise TypeError(f"a {kind} can be read only once. Pass an IterableDataset, whose __iter__ starts anew")
        if is_iterable and (shuffle or sampler is not None or batch_sampler is not None):
            raise InvalidArgument(f"{kind} is iterable, so it has no indices for shuffle, sampler or batch_sampler")
        if "shards" in self._own_arguments and not is_iterable:
            raise InvalidArgument(f"shards is for an iterable dataset, and {kind} has indices")
        if sampler is not None and shuffle:
            raise InvalidArgument("give a sampler or shuffle=True, not both")
        if batch_sampler is not None and (self.batch_size != 1 or shuffle or sampler is not None or self.drop_last):
            raise InvalidArgument("batch_sampler takes the place of batch_size, shuffle, sampler and drop_last")
        if self.batch_size is None and self.drop_last:
            raise InvalidArgument("with batch_size=None there are no batches for drop_last to drop")

    def _set_samplers(self, shuffle: bool, sampler: Any, batch_sampler: Any) -> DefaultSamplers | None:
        """Returns the default samplers, if the loader has its own order."""
        dataset = self.dataset
        # Ranks that deal out one order may have seeded their generators differently.
        is_dealt = self._own_arguments.get("num_consumers") not in (None, 1)
        if shuffle and self.generator is not None and not (is_dealt or isinstance(dataset, Dataset)):
            sampler = RandomSampler(dataset, generator=self.generator)
        if sampler is None and batch_sampler is None:
            is_undivided = self._chose_share or not self._has_indices
            defaults = DefaultSamplers(self, dataset, self.batch_size, self.drop_last, shuffle, is_undivided)
            self.sampler = defaults.sampler
            self.batch_sampler = defaults.batch_sampler
            return defaults
        self.sampler = sampler
        if batch_sampler is not None:
            self.sampler = DefaultSamplers(self, dataset, None, False, False, self._chose_share).sampler
            self.batch_size = None
        elif self.batch_size is not None:
            batch_sampler = BatchSampler(sampler, self.batch_size, self.drop_last)
        self.batch_sampler = batch_sampler
        return None

    @property
    def _chose_share(self) -> bool:
        """Whether the program has said what each rank is to get. No trainer may then divide the loader."""
        return any(self._own_arguments.get(name) is not None for name in ("num_consumers", "job_name"))

    @property
    def _has_indices(self) -> bool:
        return (
            plan_of(self.dataset).indexed if isinstance(self.dataset, Dataset) else not plans.is_iterable(self.dataset)
        )

    def _make_connector(self, has_sampler: bool) -> Connector:
        options = {name: value for name, value in self._own_arguments.items() if name in _OPTIONS}
        service = options.pop("service", None)
        executors = options.pop("executors", None)
        source = self.sampler if self.batch_sampler is None else self.batch_sampler
        deals_itself = getattr(self.dataset, "_distributed", None) is not None  # Hugging Face's
        if deals_itself or (has_sampler and Sampling(source, False).replicas is not None):
            options |= {"num_consumers": None, "consumer_index": None, "job_name": None}
        # Lightning saves every loader's position, which needs an order.
        options.setdefault("ordered", bool(self.in_order) or has_sampler or lightning_hook.is_imported())
        settings = Settings(self.pin_memory, timeout=self.timeout or None, **options)
        if has_sampler and (settings.read_options().unordered_by or (settings.job_name and not settings.in_rounds)):
            option = settings.read_options().unordered_by or "job_name without num_consumers"
            raise InvalidArgument(f"a sampler sets the order, which cannot be kept with {option}")
        if service is None and executors is None:
            executors = self._chosen_workers()
        connector = Connector(settings, service, executors)
        if not has_sampler:
            connector.check_named()
        return connector

    def _chosen_workers(self) -> int | None:
        count: Any = self.num_workers
        return int(count) if getattr(count, "is_chosen", True) else None

    def _executors(self, forks: bool) -> int | None:
        given: int | None = self._own_arguments.get("executors")
        return super()._executors(forks) if given is None else given

    def _worker_count(self, given: Any) -> WorkerCount:
        number = arguments.optional_integer("num_workers", given, 0, 4096)
        share = executor_count.for_one_rank(len(current_world().neighbours))
        count = WorkerCount(share if number is None else number)
        count.is_chosen = getattr(given, "is_chosen", number is not None)
        count.dataset = self.dataset
        count.own_arguments = self._own_arguments
        count.loader = weakref.ref(self)
        return count

    @property
    def multiprocessing_context(self) -> Any:
        return self._context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        if isinstance(context, str):
            arguments.one_of("multiprocessing_context", context, tuple(multiprocessing.get_all_start_methods()))
            context = multiprocessing.get_context(context)
        if not (context is None or isinstance(context, multiprocessing.context.BaseContext)):
            raise TypeError(f"multiprocessing_context must be a start method or a context, not {context!r:.100}")
        self._context = context

    def _public_value(self, name: str, value: Any) -> Any:
        if name in _FIXED and self.__initialized:
            raise InvalidArgument(f"{name} cannot be changed once the DataLoader is made. Make another")
        return self._worker_count(value) if name == "num_workers" else value

    def __class_getitem__(cls, _: object) -> "type[DataLoader]":
        return cls

    def __len__(self) -> int:
        self._has_told_length = True
        return super().__len__()

    def __reduce__(self) -> Any:
        """The copy starts at epoch 0, with workers of its own."""
        return _rebuilt, (self._arguments | self._own_arguments,)

    # Accelerate

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks for this first, and passes a loader through if it is true."""
        accelerate_hook.install()
        return self._chose_share or not (self._has_indices or isinstance(self.dataset, IterableDataset))

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _loader_for(self, state: Mapping[str, Any]) -> "DataLoader":
        """A state that was saved without Accelerate's wrapper has the loader's own order, and goes on in that."""
        if self._undivided is None or "origin" in memo_of(state):
            return self
        loader = DataLoader(**self._undivided)
        loader._is_prepared = True
        return loader

    def _stand_in(self) -> Any:
        """What `prepare` has returned, if the loop reads that in place of this loader."""
        return self._prepared() if self._prepared is not None and self._run is None else None

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        """The position after the latest batch that the loop has received, or `unconsumed` batches before that."""
        stand_in = self._stand_in()
        state: dict[str, Any] = super().state_dict(unconsumed) if stand_in is None else stand_in.state_dict(unconsumed)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from a position that `state_dict` gave, in any process and on any rank."""
        stand_in = self._stand_in()
        if stand_in is None:
            super().load_state_dict(state)
        else:
            stand_in.load_state_dict(state)


_ARGUMENTS = frozenset(DataLoader.__init__.__annotations__) - {"options"}


def _rebuilt(given: dict[str, Any]) -> DataLoader:
    return DataLoader(**given)
