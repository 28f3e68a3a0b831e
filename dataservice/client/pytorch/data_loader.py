"""`DataLoader`: PyTorch's arguments and attributes."""

import inspect
import multiprocessing
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Generic, Literal, Protocol, TypeVar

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
from dataservice.loader_options import Compression, Framework, ModeName, Remainder, TargetWorkers, Transport
from dataservice.rpc.modes import ProcessingMode

_FIXED = frozenset({"batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler"})
_OPTIONS = frozenset(inspect.signature(Dataset.distribute).parameters)

T_co = TypeVar("T_co", covariant=True)


class MapStyleDataset(Protocol[T_co]):
    def __getitem__(self, index: Any, /) -> T_co: ...


class WorkerCount(int):
    """The value of `loader.num_workers`. It also carries the arguments that PyTorch's loader does not have.

    A trainer builds a loader anew from the attributes that it knows of. So the new loader gets this one, and with it
    the others.
    """

    is_chosen: bool
    """False if the program has left `num_workers` out."""
    dataset: Any
    own_arguments: dict[str, Any]
    loader: "weakref.ref[DataLoader[Any]]"

    def __reduce__(self) -> Any:
        return int, (int(self),)

    def build_prepared(
        self, wrapper: Any, dataset: Any, batch_sampler: Any, given: dict[str, Any]
    ) -> "DataLoader[Any]":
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


class DataLoader(TorchLoader, torch.utils.data.DataLoader, Generic[T_co]):  # type: ignore[misc]
    """A replacement for PyTorch's `DataLoader` that can resume in mid-epoch and survives the death of a worker.

    It is a subclass of `torch.utils.data.DataLoader`, and takes the same arguments in the same order. As in PyTorch,
    `DataLoader[T]` is a loader whose dataset has samples of type `T`. It is also a `Loader`, so it counts epochs and
    has `state_dict`, `stats` and `close`. The batches are computed in processes that are called executors.

    These things differ from PyTorch:

    - `num_workers` defaults to this rank's share of the cores, and not to 0.
    - `shuffle=True` without a `generator` gives another order, and the dataset's random draws are other numbers.
      The draws are the same for any `num_workers`.
    - An iterable dataset that never calls `get_worker_info()` is read once, and not once for each worker.
    - A sampler is read when its epoch starts, unless it has a method that updates it.
    - An executor that dies is replaced, and the epoch goes on with the same batches.
    - Tensors arrive contiguous, so convert them to `channels_last` in the loop.

    Accelerate, Lightning and the Hugging Face Trainer divide this loader among ranks as they divide PyTorch's. In a
    loop of your own, keep your `DistributedSampler`, or pass `num_consumers="auto"`.

    An exception in the dataset reaches the loop with its own type, and names the sample. The next `next()` gives the
    batch after it. An iterable dataset cannot go on after an exception, and raises `FailedPrecondition`. So do
    `samples`, `replay`, `skip`, `exclude` and `set_weights`, which only the loader of `Dataset.distribute` supports.
    docs/details/dataloader.md has more on workers, samplers, iterable datasets and seeds.

    Examples:
        >>> import torch
        >>> dataset = torch.utils.data.TensorDataset(torch.zeros(10, 3), torch.arange(10))
        >>> loader = ds.DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, seed=0)
        >>> for epoch in range(loader.epoch, 2):
        ...     print([labels.tolist() for features, labels in loader])
        [[1, 5, 3, 0], [7, 6, 8, 2], [9, 4]]
        [[3, 7, 0, 4], [1, 2, 6, 8], [9, 5]]
        >>> loader.close()

        This is the share of the second of two ranks. Under a launcher, pass `num_consumers="auto"` instead.

        >>> list(ds.DataLoader(range(8), batch_size=2, num_workers=0, num_consumers=2, consumer_index=1))
        [tensor([2, 3]), tensor([6, 7])]

    Args:
        dataset: An object with `__getitem__` (and perhaps `__getitems__`), an iterable, or a `ds.Dataset`.
        batch_size: The number of samples in a batch. With None, samples come one by one, without a batch axis.
        shuffle: Whether each epoch has a new order, which follows from `seed`. With a `generator` and without
            `num_consumers`, the order is the one that PyTorch gives.
        sampler: Yields the indices of the samples, in place of `shuffle`. It stays in this process. A sampler with
            `set_epoch` and an `epoch` attribute is given the loader's epoch.
        batch_sampler: Yields a list of indices for each batch, in place of `batch_size`, `shuffle`, `sampler` and
            `drop_last`.
        num_workers: The number of executors of this rank. By default it is the rank's share of the machine's cores.
            With 0, the batches are made in this process. With a `service`, it only sets the default of `shards`.
        collate_fn: Turns a list of samples into a batch. The default is PyTorch's `default_collate`.
        pin_memory: Whether a thread copies each batch to pinned memory, if there is a CUDA device. `device` also
            copies the batch to the GPU.
        drop_last: Whether to leave out a last batch that has fewer than `batch_size` samples.
        timeout: The most seconds that one `next()` may wait before it raises `DeadlineExceeded`. 0 means no limit.
        worker_init_fn: Runs once in each executor, and gets the executor's number. Seeds that it sets have no
            effect, since `random`, NumPy and torch are seeded before each batch.
        multiprocessing_context: A start method or its context. With "fork", executors are forks of the program as it
            is at `iter(loader)`. With the other methods, the dataset is pickled. The default is the program's start
            method, except that a program that has started JAX is not forked.
        generator: The generator that `shuffle` and the default `seed` draw from, in place of torch's global one.
        prefetch_factor: Accepted and ignored. Use `prefetch_bytes`.
        persistent_workers: Whether the executors and their copy of the dataset serve all epochs. Otherwise each
            iterator takes a new copy, and so sees what the program has changed in the dataset.
        pin_memory_device: Accepted and ignored.
        in_order: With False, batches come as they finish, and the loader has no `state_dict`. The order is still
            kept with a sampler, and under Lightning.
        seed: The seed of the shuffle and of the dataset's random draws. By default it comes from a loaded state, or
            else is drawn from `generator` or torch's global generator, so `torch.manual_seed` makes a run repeat.
            The default is 0 for ranks without a process group, with `job_name` alone, and with `consumer_index`.
        shards: For an iterable dataset, the number of copies that are read at once, up to 1,024. Each copy is told
            by `get_worker_info()` that it is one of that many workers. The default is `num_workers` if you give
            that and the dataset calls `get_worker_info()`. Otherwise the default is 1, so no sample comes twice.
        service: Where the executors run: a dispatcher's "host:port", a `LocalCluster` or a `ClusterResolver`. The
            dataset is then pickled. By default, executors start on this machine.
        processing_mode: With "distributed_epoch", the workers share one copy of each epoch. With "parallel_epochs",
            each worker of the service adds a copy with a seed of its own, and batches come in no fixed order.
        job_name: The name by which several processes share one job. Ranks need it when `service` is an address.
            Without `num_consumers`, each process takes batches from the epoch as fast as it can.
        num_consumers: The number of ranks that take turns at the batches of one order. "auto" finds that number
            and this rank from the launcher. It is ignored if the sampler divides the data, as `DistributedSampler`
            does, and after Hugging Face's `split_dataset_by_node`.
        consumer_index: This rank, from 0, when `num_consumers` is a number.
        remainder: What happens when an epoch's last batches are fewer than the ranks. "drop" leaves them out, "pad"
            adds the epoch's first batches, and "uneven" gives them to the first ranks. "auto" drops them with
            `shuffle`, `drop_last` or one of PyTorch's random samplers, and otherwise divides their samples among
            the ranks. An iterable dataset cannot be divided that way, and needs `drop_last` or another choice.
        ordered: The name that `Dataset.distribute` has for `in_order`. If it is given, it overrides `in_order`.
        compression: "lz4" compresses each tensor that shrinks, and None compresses nothing. "auto" compresses
            between machines where that saves time. Shared memory is never compressed.
        transport: How batches reach this process: "shm" (shared memory), "tcp" or "grpc". "auto" takes the first
            of these that works, for each worker.
        target_workers: With "local", only the service's workers on this machine are used. The loader waits if there
            are none.
        prefetch_bytes: A budget for the batches that are computed ahead of the loop. With 1, nothing is computed
            before the loop asks for it. By default, each executor works a few batches ahead.
        executors: The name that `Dataset.distribute` has for the number of executors. If it is given, it overrides
            `num_workers` for that purpose.
        framework: Converts the arrays and tensors in a batch to those of NumPy, PyTorch or JAX. By default they stay
            as `collate_fn` made them.
        device: A device to which a thread copies batches ahead of the loop, such as "cuda", a `torch.device`, a
            `jax.Device` or a `jax.sharding.Sharding`.

    Raises:
        InvalidArgument: A value is out of range, or two arguments exclude each other, as `sampler` and `shuffle` do.
        TypeError: The dataset has neither `__getitem__` nor `__iter__`, or is an iterator that can be read only once.
        FailedPrecondition: The imported PyTorch, Lightning, Accelerate or Transformers is too old.

    Attributes:
        dataset: The dataset. Like `batch_size`, `drop_last`, `sampler`, `batch_sampler` and `persistent_workers`, it
            cannot be assigned once the loader is made.
        sampler: Your sampler, or a default one whose `set_epoch` sets the loader's epoch.
        num_workers: The number of executors, also if the argument was left out.
    """

    __initialized = False  # PyTorch's class has the same private name, and subclasses of it set that

    def __init__(
        self,
        dataset: MapStyleDataset[T_co] | Iterable[T_co],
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
        multiprocessing_context: Literal["fork", "spawn", "forkserver"] | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shards: int | None = None,
        service: Service | None = None,
        processing_mode: ModeName | ProcessingMode = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | Literal["auto"] | None = None,
        consumer_index: int | None = None,
        remainder: Remainder = "auto",
        ordered: bool | None = None,
        compression: Compression | None = "auto",
        transport: Transport = "auto",
        target_workers: TargetWorkers = "any",
        prefetch_bytes: int | None = None,
        executors: int | None = None,
        framework: Framework | None = None,
        device: Any = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name in _PARAMETERS}
        versions.check_imported("accelerate", "torch", "transformers.trainer")
        own = _own_arguments_among(self._arguments)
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
        """The context whose start method decides how executors start, or None for the program's default."""
        return self._context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        if isinstance(context, str):
            arguments.one_of("multiprocessing_context", context, tuple(multiprocessing.get_all_start_methods()))
            context = multiprocessing.get_context(context)
        if not (context is None or isinstance(context, BaseContext)):
            raise TypeError(f"multiprocessing_context must be a start method or a context, not {context!r:.100}")
        self._context = context

    def _public_value(self, name: str, value: Any) -> Any:
        if name in _FIXED and self.__initialized:
            raise InvalidArgument(f"{name} cannot be changed once the DataLoader is made. Make another")
        return self._worker_count(value) if name == "num_workers" else value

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

    def _loader_for(self, state: Mapping[str, Any]) -> "DataLoader[Any]":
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
        """Returns the position after the latest batch that the loop has received.

        Examples:
            >>> import torch
            >>> loader = ds.DataLoader(torch.arange(6), batch_size=2, num_workers=0)
            >>> batches = iter(loader)
            >>> next(batches)
            tensor([0, 1])
            >>> state = loader.state_dict()
            >>> state["epoch"], state["position"]
            (0, 1)

        Args:
            unconsumed: The number of batches that the loop has received but not yet trained on, up to 1,024. The
                position is that many batches earlier.

        Returns:
            A flat dict of numbers and text, which `torch.save` and JSON can store. It has the keys of a `Loader`'s
            state, and the key "sampler".

        Raises:
            FailedPrecondition: Batches come in no fixed order, as with `in_order=False`.
            InvalidArgument: `unconsumed` is more than the loader can step back.
        """
        stand_in = self._stand_in()
        state: dict[str, Any] = super().state_dict(unconsumed) if stand_in is None else stand_in.state_dict(unconsumed)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from a saved position, in any process and on any rank.

        A dataset with indices starts at the saved batch, and reads no earlier sample. An iterable dataset is read
        again up to the position. The state of rank 0 restores every rank.

        Examples:
            >>> import torch
            >>> loader = ds.DataLoader(torch.arange(6), batch_size=2, num_workers=0)
            >>> for batch in loader:
            ...     torch.save(loader.state_dict(), "loader.pt")
            ...     break
            >>> resumed = ds.DataLoader(torch.arange(6), batch_size=2, num_workers=0)
            >>> resumed.load_state_dict(torch.load("loader.pt"))
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]

        Args:
            state: What `state_dict` of a `DataLoader` has returned.

        Raises:
            InvalidArgument: The state is damaged, or does not come from a `DataLoader`.
            FailedPrecondition: The state does not fit this loader, or batches come in no fixed order. Also if the
                ranks' samplers have generators that one rank's state cannot restore. Each rank must then load its
                own state.
        """
        stand_in = self._stand_in()
        if stand_in is None:
            super().load_state_dict(state)
        else:
            stand_in.load_state_dict(state)


_PARAMETERS = dict(list(inspect.signature(DataLoader.__init__).parameters.items())[1:])
_NOT_IN_PYTORCH = ({"seed", "shards"} | _OPTIONS) - {"timeout"}


def _own_arguments_among(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that PyTorch's loader does not have, and that differ from their defaults."""
    return {
        name: value for name, value in given.items() if name in _NOT_IN_PYTORCH and value != _PARAMETERS[name].default
    }


def _rebuilt(given: dict[str, Any]) -> DataLoader[Any]:
    return DataLoader(**given)
