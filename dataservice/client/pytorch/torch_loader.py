"""Reads a PyTorch dataset: it builds each epoch's plan, takes a copy of the dataset, and keeps the sampler's state."""

import contextlib
import copy
import dataclasses
import json
import logging
import multiprocessing
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe

from dataservice import executor_count, linux
from dataservice.client.connector import Connector
from dataservice.client.epoch import Epoch
from dataservice.client.loader import PEEK_ROUNDS, Loader
from dataservice.client.pytorch import plans
from dataservice.client.pytorch.batches import Batches
from dataservice.client.pytorch.default_samplers import DefaultSamplers
from dataservice.client.pytorch.sampled_epoch import SampledEpoch
from dataservice.client.pytorch.sampler import Sampling
from dataservice.client.pytorch.seed import LoaderSeed, draw
from dataservice.client.pytorch.shared_tensors import SharedTensors
from dataservice.client.read.options import ReadOptions
from dataservice.client.same_data import is_sharded, warn_of_same_data
from dataservice.dataset.dataset import Dataset
from dataservice.dataset.plan.code_walk import CodeWalk
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.state.resume import Place
from dataservice.dataset.steps.index import divide_up
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.executor.program_template import ProgramTemplate
from dataservice.integrations.pass_history import FixedHistory, PassHistory
from dataservice.integrations.torch_iterables import Replica
from dataservice.integrations.torch_workers import users_init
from dataservice.integrations.world import current_world

logger = logging.getLogger("dataservice")

_CHECKED_BATCHES = 8


class DatasetCopy(NamedTuple):
    """The dataset as it was when an iterator was made."""

    plan: Plan
    template: ProgramTemplate | None
    has_fixed_executors: bool
    made_for: tuple[Any, ...]
    """Another copy is needed when this changes."""
    shared_tensors: SharedTensors
    """Another copy is needed when one of these changes. A fork sees their changes, so it lists none."""


class TorchLoader(Loader[Any]):
    """`DataLoader` sets the public attributes, and a program or a trainer may change them between epochs."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    generator: torch.Generator | None
    persistent_workers: bool
    multiprocessing_context: Any

    def __init__(
        self,
        connector: Connector,
        defaults: DefaultSamplers | None,
        shuffle: bool,
        seed: int | None,
        shards: int | None,
    ) -> None:
        super().__init__(connector)
        self._defaults = defaults
        self._shuffle = shuffle
        self._given_shards = self._shards = shards
        self._iterable = plans.is_iterable(self.dataset)
        self._is_prepared = False
        """Whether Accelerate has built it. Accelerate keeps the ranks' generators and the dataset's epoch in step."""
        settings = connector.settings
        is_launchers = settings.finds_rank or not settings.in_rounds
        has_unknown_peers = not is_launchers or (settings.job_name is not None and not settings.in_rounds)
        self._seed = LoaderSeed(
            seed,
            is_common=settings.in_rounds or isinstance(self.dataset, IterDataPipe),
            kind=type(self.dataset).__name__,
            timeout=settings.read_options().timeout,
        )
        if has_unknown_peers:
            self._seed.restore({"seed": 0})
        self._sampling: Sampling | None = None
        self._loaded_memo: dict[str, Any] = {}
        self._history = PassHistory() if self._iterable else None
        self._replica = Replica(self.dataset, None)
        """The program's own iterable, when it is read in this process."""
        self._peeks = 0
        self._fresh_seed: int | None = None
        """For the epoch that is beginning. See `LoaderSeed.fresh_seed`."""
        self._built: Plan | None = None
        self._copy: DatasetCopy | None = None
        self._follow_samplers()

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning records what PyTorch's `__setattr__` sets, and sets that on the loader that it builds anew."""
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, self._public_value(name, value))

    def _public_value(self, name: str, value: Any) -> Any:
        """What to store for a value that is assigned to a public attribute."""
        raise NotImplementedError

    # The order

    def _follow_samplers(self) -> None:
        """Takes the order from `sampler` or `batch_sampler`, unless those are the unchanged defaults."""
        source = self.sampler if self.batch_sampler is None else self.batch_sampler
        if self._iterable or (self._defaults is not None and self._defaults.are_unchanged_in(self)):
            return
        if self._sampling is not None and self._sampling.source is source:
            self._sampling.find_layers()
            return
        if self._defaults is not None:
            self._defaults.detach()
        self._sampling = Sampling(source, self.batch_sampler is not None)
        self._built = None
        if epoch := self._sampling.chosen_epoch():
            self.set_epoch(epoch)
        self._sampling.mark_epoch()

    @property
    def _is_pipeline(self) -> bool:
        return isinstance(self.dataset, Dataset) and self._sampling is None

    def _seed_value(self) -> int:
        return self._seed.value(self.generator, advances=self.generator is None or self._sampling is None)

    # The plan

    def _user_code(self) -> CodeWalk:
        return CodeWalk({"": (self.dataset, self.collate_fn, users_init(self.worker_init_fn))})

    def _shard_count(self) -> int:
        """An iterable that does not ask which worker it is in would give every sample once for each shard."""
        if self._shards is None:
            workers = self._chosen_workers() or 1
            walk = CodeWalk({"": (self.dataset, users_init(self.worker_init_fn))})
            divides_itself = walk.asks_for_worker or "apply_sharding" in walk.names
            self._shards = min(workers, plans.MAX_SHARDS) if divides_itself else 1
            if workers > 1 and not divides_itself:
                logger.warning(
                    "%s does not call get_worker_info(), so one executor reads it, and each sample comes once. "
                    "To have %d copies read, as PyTorch does, pass shards=%d",
                    *(type(self.dataset).__name__, workers, workers),
                )
        return self._shards

    def _chosen_workers(self) -> int | None:
        """`num_workers`, if the program has given it."""
        raise NotImplementedError

    def _build(self) -> Plan:
        if self._is_pipeline:
            return plans.of_pipeline(self, self._shuffle, self._seed.given)
        seed = self._seed_value()
        in_rounds = self._connector.settings.in_rounds
        if self._iterable:
            return plans.of_iterable(self, seed, self._shard_count(), in_rounds, *self._epoch_state())
        if self._sampling is None:
            return plans.in_own_order(self, seed, self._shuffle, in_rounds)
        return plans.in_samplers_order(self, seed, in_rounds)

    def _epoch_state(self) -> tuple[Replica, int | None, PassHistory | FixedHistory | None]:
        """For an iterable: the dataset, whether it is given the loader's epoch, and the passes that it has seen."""
        assert self._history is not None
        follows = not self._is_prepared and self._dataset_epoch() == 0
        skipped_epochs = self._peeks if follows else None
        if self._connector.inline and self._shard_count() == 1:
            self._replica.collate_fn = plans.users_collate(self)
            return self._replica, skipped_epochs, self._history
        replica = Replica(self.dataset, plans.users_collate(self))
        if not self.persistent_workers:
            return replica, skipped_epochs, None
        if self._connector.inline or self._forks():
            return replica, skipped_epochs, self._history
        epoch = self._epoch or 0
        return replica, skipped_epochs, FixedHistory(self._history.before(epoch), epoch)

    def _dataset_epoch(self) -> int | None:
        epoch = getattr(self.dataset, "epoch", None) if callable(getattr(self.dataset, "set_epoch", None)) else None
        return int(epoch) if hasattr(epoch, "__index__") else None  # type: ignore[arg-type]

    def _plan(self) -> Plan:
        self._built = self._built or self._build()
        return self._built

    def _plan_in_state(self) -> Plan:
        """Ranks may have seeds of their own, and their states must be equal."""
        plan = self._plan()
        seed = plan.options.seed if self._is_pipeline else self._seed.memo()["seed"]
        if seed == plan.options.seed:
            return plan
        return Plan.of(plan.steps[-1], dataclasses.replace(plan.options, seed=seed))

    def _plan_to_check(self) -> tuple[Plan, bool]:
        """For `ds.check`: a plan that needs no sampler, and whether to run it in forks. It draws nothing."""
        self._follow_samplers()
        seed = self._seed.given or 0
        if self._is_pipeline:
            return self._build(), False
        if self._iterable:
            replica = Replica(self.dataset, plans.users_collate(self))
            plan = plans.of_iterable(self, seed, self._shard_count(), False, replica, None, None, always_copies=True)
        elif self._sampling is None:
            plan = plans.in_own_order(self, seed, self._shuffle, False)
        else:
            plan = plans.in_samplers_order(self, seed, False, self._sampling.peek(_CHECKED_BATCHES))
        return plan, self._forks()

    def _drops_by_default(self) -> bool:
        """It builds no plan, which would draw the seed."""
        self._follow_samplers()
        if self._is_pipeline:
            return super()._drops_by_default()
        if self._sampling is not None:
            return self._sampling.drops_by_default
        return self._shuffle or self.drop_last

    def _length(self) -> int:
        self._follow_samplers()
        if self._sampling is not None:
            return len(self._sampling.source)  # type: ignore[arg-type]
        if self._copy is not None and self.persistent_workers and self._plan().indexed:
            return super()._length()
        samples = len(self.dataset)
        size = self.batch_size or 1
        return samples // size if self.drop_last else divide_up(samples, size)

    # Copies of the dataset

    def _forks(self) -> bool:
        """Wherever PyTorch would, unless other clients are to share the executors' work."""
        settings = self._connector.settings
        is_shared_stream = self._iterable and settings.in_rounds and current_world().size > 1
        if self._connector.has_service or settings.job_name is not None or is_shared_stream or self._is_pipeline:
            return False
        context = self.multiprocessing_context
        if context is not None:
            return bool(context.get_start_method() == "fork")
        has_jax_threads = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
        default = multiprocessing.get_all_start_methods()[0]
        method = multiprocessing.get_start_method(allow_none=True) or default
        # Python 3.14's default is "forkserver". PyTorch's workers still share memory with the program there.
        shares_memory = method == "fork" or method == default == "forkserver"
        return shares_memory and not has_jax_threads

    def _executors(self, forks: bool) -> int | None:
        """A fork serves one rank. Otherwise a machine's ranks share one pool."""
        workers = self._chosen_workers()
        ranks = len(current_world().neighbours)
        if forks:
            return executor_count.for_one_rank(ranks) if workers is None else workers
        return workers and min(workers * ranks, max(workers, linux.usable_cores()))

    def _copy_is_for(self) -> tuple[Any, ...]:
        seed = None if self._is_pipeline else self._seed_value()
        # A persistent copy sees a later `set_epoch` only if it is a fork that is read in place.
        sees_epoch = not self._iterable or (self._forks() and self._dataset_epoch() != 0)
        epoch = None if sees_epoch else (self._dataset_epoch(), self._peeks if self._dataset_epoch() == 0 else 0)
        return seed, self._sampling is None, self._shard_count() if self._iterable else None, epoch

    def _take_copy(self) -> DatasetCopy:
        self._follow_samplers()
        made_for = self._copy_is_for()
        is_kept = self.persistent_workers or self._options.claiming
        kept = self._copy if is_kept else None
        if kept is not None and kept.made_for == made_for and not kept.shared_tensors.have_changed():
            return kept
        forks = self._forks()
        self._connector.set_executors(self._executors(forks))
        plan = self._built = self._build()
        template = None
        has_fixed_executors = False
        shared_tensors = SharedTensors(())
        if not self._connector.inline and not self._is_pipeline:
            walk = self._user_code()
            has_fixed_executors = self._iterable or walk.asks_for_worker or users_init(self.worker_init_fn) is not None
            template = self._connector.fork_program(plan, walk.classes) if forks else None
            if is_kept and template is None:
                shared_tensors = SharedTensors(walk.objects)
        if template is None:
            self._connector.use(plan, reloads=not self.persistent_workers, fixed_executors=has_fixed_executors)
        self._copy = DatasetCopy(plan, template, has_fixed_executors, made_for, shared_tensors)
        return self._copy

    def _read_from(self, taken: DatasetCopy | None) -> DatasetCopy:
        """Makes the next epoch read that copy, or a new one if a loaded state has outdated it."""
        is_closed = taken is not None and taken.template is not None and taken.template.is_closed
        if taken is None or is_closed or taken.made_for != self._copy_is_for():
            taken = self._take_copy()
        if taken.template is not None:
            self._copy = taken
            self._built = taken.plan
            self._connector.use_forked(taken.plan, taken.template, taken.has_fixed_executors)
        return taken

    def _release(self, taken: DatasetCopy) -> None:
        """PyTorch's workers end with their iterator, unless they are persistent. Safe in a finalizer."""
        if taken.template is not None and not self.persistent_workers:
            self._connector.release(taken.template)

    def _connect(self) -> ReadOptions:
        self._check_usable()
        self._read_from(self._copy)
        return super()._connect()

    # Epochs

    def __iter__(self) -> Iterator[Any]:
        self._check_usable()
        # Persistent workers are seeded only once, but a DataPipe's shuffles are seeded for each epoch.
        draws_anew = self._shuffle or not self.persistent_workers or isinstance(self.dataset, IterDataPipe)
        follows_generator = draws_anew and not self._is_pipeline
        fresh_seed = self._seed.fresh_seed(self.generator) if follows_generator else None
        taken = self._take_copy()
        is_mid_epoch = self._restored is not None and self._restored.position > 0
        if self.generator is None and not self._is_pipeline and not is_mid_epoch:
            self._seed.draw_ahead(self.persistent_workers)
        return Batches(_Reading(self, taken, fresh_seed))

    def set_epoch(self, n: int) -> None:
        """Makes the next iterator run epoch `n`, and passes `n` on to a sampler that has `set_epoch`.

        Each iterator uses up an epoch by itself, so a loop need not call this. A position that `load_state_dict`
        has restored in epoch `n` stays.

        Examples:
            >>> import torch
            >>> loader = ds.DataLoader(torch.arange(8), batch_size=4, shuffle=True, num_workers=0)
            >>> peeked = next(iter(loader))
            >>> loader.set_epoch(0)  # the peek has used up epoch 0
            >>> torch.equal(next(iter(loader)), peeked)
            True

        Args:
            n: The epoch, from 0.

        Raises:
            InvalidArgument: `n` is negative.
        """
        super().set_epoch(n)
        self._peeks = 0
        if self._sampling is not None:
            self._sampling.set_epoch(n, even_blindly=True)

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run. After a resume, it may wait for the first batch to know."""
        if self._sampling is not None and (chosen := self._sampling.chosen_epoch()) is not None:
            self.set_epoch(chosen)
        is_fresh = self._epoch is None and not (self._is_pipeline or self._options.claiming)
        return 0 if is_fresh else super().epoch  # which would build the plan, and so draw the seed

    @property
    def _foresees_epochs(self) -> bool:
        """A fork may see shared values change before the next epoch, and an iterable may count its passes."""
        is_pickled = self._copy is not None and self._copy.template is None
        return self.persistent_workers and self._sampling is None and is_pickled and not self._iterable

    def _new_epoch(self, place: Place, options: ReadOptions) -> Epoch:
        if self._sampling is None:
            if self._history is not None:
                self._history.begin(place.drawn_as, is_resumed=place is self._restored)
            return super()._new_epoch(place, options)
        memo = self._loaded_memo
        is_resumed = place is self._restored and "shape" in memo
        if not is_resumed and self.generator is None and self._is_among_ranks:
            self._seed.draw_for_epoch(None, self.persistent_workers)
        self._sampling.workers = self._connector.executors if not self._connector.has_service else None
        with self._own_generators(place.drawn_as):
            if is_resumed:
                order = self._sampling.resume(memo, place.epoch)
            else:
                self._sampling.set_epoch(place.epoch)
                order, memo = self._sampling.begin(place.epoch, not self._has_own_order, self._draw_for_sampler)
        return SampledEpoch(self._plan(), place, self._job, options, order, memo)

    def _draw_for_sampler(self) -> None:
        """PyTorch draws its workers' seed first, and a random sampler gives the same order only after that."""
        if self.generator is not None or not self._is_among_ranks:
            self._seed.draw_for_epoch(self.generator, self.persistent_workers)
        elif not self._has_own_order:
            draw(None)  # from the generator that `_own_generators` has seeded

    @contextlib.contextmanager
    def _begin(self, place: Place, options: ReadOptions) -> Iterator[Epoch]:
        repeats = None if place.position else self._seed.repeated_epoch(self._fresh_seed, place.epoch)
        if repeats is not None:
            place = dataclasses.replace(place, repeats=repeats)
        if self._sampling is None and not self._is_pipeline and not place.position:
            self._seed.draw_for_epoch(self.generator, self.persistent_workers)
            if self._shuffle and self.generator is None:
                draw(None)  # as PyTorch's RandomSampler does
        with super()._begin(place, options) as run:
            try:
                yield run
            finally:
                if self._history is not None and run.finished:
                    self._history.finish()
                was_peek = run.rounds <= PEEK_ROUNDS and not (run.finished or place.position or self._epoch_was_set)
                if self._history is not None and was_peek:
                    self._peeks += 1

    @property
    def _has_own_order(self) -> bool:
        """Whether it is one of several ranks, each with its own sampler."""
        return current_world().size > 1 and not self._connector.settings.in_rounds

    @property
    def _is_among_ranks(self) -> bool:
        return self._has_own_order or self._options.share.consumers > 1

    @contextlib.contextmanager
    def _own_generators(self, epoch: int) -> Iterator[None]:
        """Among ranks a sampler's global generators are seeded by us, so that one state can restore every order."""
        assert self._sampling is not None
        if not self._is_among_ranks:
            yield
            return
        address = self._plan().address(epoch)
        if self._has_own_order and self._sampling.replicas is None:
            address = address._replace(copy=current_world().rank)
        elif self._has_own_order:  # a sampler that deals out the data itself must draw alike on every rank
            address = address._replace(seed=self._seed.given or 0)
        with seeding.generators_kept():
            seeding.seed_split(address, ENDLESS)
            yield

    def _check_ranks(self, plan: Plan, epoch: int) -> None:
        """PyTorch's loader gives every rank all of its data, and a script may rely on that."""
        if self._is_pipeline and self._may_overlap and (world := current_world()).size > 1 and not is_sharded(plan):
            self._may_overlap = False
            warn_of_same_data(world)

    def _check_steerable(self, method: str, needs_code: bool = False) -> None:
        raise FailedPrecondition(
            f"a DataLoader has no {method}(), since its sampler or dataset decides what comes next. "
            "Use Dataset.from_sequence(dataset).shuffle().batch(size).distribute()"
        )

    def _skip_failed_batch(self, run: Epoch) -> bool:
        """Makes the next iterator go on behind the batch that has raised. False if that was the epoch's last."""
        place = run.place_after_failure()
        if place is None:
            run.finished = True
            return False
        self._restore(place)
        self._prefetcher.restored_epoch(lambda: run.sibling(place))
        return True

    # State

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        self._follow_samplers()
        state = super().state_dict(unconsumed)
        memo: dict[str, Any] = {}
        if self._sampling is not None:
            runs = (self._run, self._run and self._run.before) if not state["after_end"] else ()
            run = next((run for run in runs if isinstance(run, SampledEpoch) and run.number == state["epoch"]), None)
            if run is not None:
                memo = run.memo_at(state["position"])
            else:
                memo = self._loaded_memo if state["position"] else self._sampling.memo_between_epochs()
        if self._history is not None:
            memo = {"shards": self._shard_count(), "peeks": self._peeks}
            if self._connector.inline or self.persistent_workers:
                memo["passes"] = self._history.runs_before(state["epoch"])
        seeds = {"seed": self._plan().options.seed} if self._is_pipeline else self._seed.memo()
        own = {name: value for name, value in memo.items() if name not in ("seed", "seeds", "repeated")}
        return state | {"sampler": json.dumps(own | seeds)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        memo = memo_of(state)
        self._follow_samplers()
        before = self._seed, self._built, self._shards
        self._seed = copy.copy(self._seed)
        self._seed.restore(memo)
        self._built = None
        if self._iterable and self._given_shards is None:
            self._shards = memo.get("shards", 1)
        try:
            super().load_state_dict(state)
        except BaseException:
            self._seed, self._built, self._shards = before
            raise
        self._seed.has_begun_epoch = False
        if self._history is not None:
            if (differing := self._history.load(memo.get("passes", []))) is not None:
                self._replica.step_back(differing)
            self._peeks = memo.get("peeks", 0)
        if self._sampling is not None and self._restored is not None:
            if self._has_own_order and not self._is_prepared:
                memo = self._sampling.with_own_generators(
                    memo, self._restored.epoch, self._read_sampler, self._draw_for_sampler
                )
            self._loaded_memo = memo
            self._sampling.restore_generators(self._loaded_memo)
            self._sampling.set_epoch(self._restored.epoch)
        self._seed.has_begun_epoch = bool(self._restored and (self._restored.epoch or self._restored.position))

    def _read_sampler(self, epoch: int) -> None:
        assert self._sampling is not None
        with self._own_generators(epoch):
            self._sampling.set_epoch(epoch)
            self._sampling.begin(epoch, False, self._draw_for_sampler)


class _Reading:
    """What a `Batches` needs of its loader."""

    def __init__(self, loader: TorchLoader, taken: DatasetCopy, fresh_seed: int | None) -> None:
        self._fresh_seed = fresh_seed
        self._loader = loader
        self._taken = taken
        self._run: Epoch | None = None
        self._has_begun = False

    def __len__(self) -> int:
        return len(self._loader)

    def batches(self) -> Generator[Any, None, None]:
        loader = self._loader
        loader._check_usable()
        self._taken = loader._read_from(self._taken)
        if self._has_begun:
            if self._run is None or not self._run.has_failed_batch:
                raise FailedPrecondition("this iterator has raised an error that it cannot go on from. Make another")
            if not loader._skip_failed_batch(self._run):
                raise StopIteration
        loader._fresh_seed = self._fresh_seed
        self._has_begun = True
        self._run = None
        return loader._start_epoch(self._note_run)

    def _note_run(self, run: Epoch) -> None:
        self._run = run

    def close(self) -> None:
        self._loader._release(self._taken)


def memo_of(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        return {}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        text = state["sampler"]
        return dict(json.loads(text.item() if hasattr(text, "item") else text))
    raise InvalidArgument("this is not what a DataLoader's state_dict() returned: its 'sampler' is missing or damaged")
