"""The public Loader: an iterable that runs one epoch after another."""

import atexit
import contextlib
import dataclasses
import logging
import os
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from dataservice import arguments
from dataservice.client.connector import Connector
from dataservice.client.epoch import MAX_UNCONSUMED, Epoch
from dataservice.client.history import History, Leg, replay_step
from dataservice.client.job import LAST_REPORT_SECONDS, Job
from dataservice.client.prefetch.prefetcher import Prefetcher
from dataservice.client.read.options import ReadOptions
from dataservice.client.same_data import SameDataCheck, is_sharded
from dataservice.client.stats import Stats
from dataservice.client.waiter import Waiter
from dataservice.dataset.building import indexing, printing, weighting
from dataservice.dataset.plan import last_round
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.tagged_stage import CannotExclude, TaggedStage
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.run.element_spec import spec_of_batch
from dataservice.dataset.run.replay import Replayed
from dataservice.dataset.snapshot.by_shard import SnapshotShards
from dataservice.dataset.state import steering
from dataservice.dataset.state.resume import Place, place_of, state_of
from dataservice.dataset.state.samples import Sample, named, records_of
from dataservice.element_types import T
from dataservice.errors import Cancelled, FailedPrecondition, InvalidArgument
from dataservice.integrations import lightning_hook
from dataservice.integrations.world import current_world
from dataservice.rpc.modes import COPY_BITS

logger = logging.getLogger("dataservice")

PEEK_ROUNDS = 10
_MAX_CLAIMED_EPOCH = 1 << 40

Value = TypeVar("Value")
Same = TypeVar("Same", bound="Loader")

_iterators: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    """Later, the modules that their clean-up needs may be gone."""
    for iterator in list(_iterators):
        with contextlib.suppress(ValueError):  # it is running in another thread
            iterator.close()


def _close(prefetcher: Prefetcher, connector: Connector) -> None:
    prefetcher.close()
    connector.close()


class Loader(lightning_hook.ResumedByLightning, Generic[T]):
    """Gives a training loop the elements of a dataset, of type `T`, one epoch after another.

    `Dataset.distribute` and `from_dataset_id` make loaders.

    | Expression | Result |
    |---|---|
    | `for batch in loader` | Runs the next epoch. Each loop has a new shuffle and new random draws. |
    | `len(loader)` | The number of steps that this rank takes in a whole epoch. |
    | `with loader` | Closes the loader at the end of the block. |
    | `print(loader)` | Shows the length, the steps and the fields of the first batch. It computes nothing. |

    An epoch begins at the iterator's first `next()`. Leaving a loop early drops the rest of that epoch, and the next
    loop gets a whole new epoch. To go on in mid-epoch, use `state_dict` and `load_state_dict`. Near the end of an
    epoch, the workers already start on the next epoch.

    `len()` raises `TypeError` if the dataset has no length, under `"parallel_epochs"`, and with a `job_name` alone. A
    loader has no indices, but `replay` computes the batch of any step. A loader cannot be pickled, or used in a forked
    child.

    A batch belongs to the caller. It is writable, and stays valid for as long as it is referenced, also after
    `close()`.

    An exception in your code reaches the loop at its element's place, after the batches before it, and ends the epoch.
    The exception keeps its type and attributes. Its message or a note names the step and the sample, and its
    `__cause__` holds the worker's traceback. The loader recovers from lost workers and connections by itself. The
    service's own errors are in `dataservice.errors`.

    Examples:
        >>> with Dataset.range(6).shuffle().batch(3).distribute(executors=1) as loader:
        ...     print(len(loader), "steps")
        ...     for epoch in range(2):
        ...         print([batch.tolist() for batch in loader])
        2 steps
        [[1, 5, 3], [0, 2, 4]]
        [[3, 5, 0], [4, 1, 2]]
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._meter = connector.meter
        self._epoch: int | None = None
        self._epoch_was_set = False
        self._restored: Place | None = None
        self._run: Epoch | None = None
        """The one that the loop is in."""
        self._steering: dict[str, Any] = {}
        """The weights and exclusions for each epoch that begins."""
        self._legs = History()
        self._filler: Loader | None = None
        """The one that fills a snapshot for this one."""
        self._closed = False
        self._spec: Any = None
        """That of the first batch, for the printed form."""
        self._may_overlap = not connector.settings.chose_share
        """Whether other ranks may get the same data without the program's having asked for that."""
        self._same_data: SameDataCheck | None = None
        self._prefetcher = Prefetcher(connector.settings.converter, connector.meter)
        self._finalizer = weakref.finalize(self, _close, self._prefetcher, connector)
        lightning_hook.install()

    @property
    def _job(self) -> Job | None:
        return self._connector.job

    @property
    def _options(self) -> ReadOptions:
        return self._connector.options()

    def _connect(self) -> ReadOptions:
        self._check_usable()
        return self._connector.connect()

    def _with_remainder(self, options: ReadOptions) -> ReadOptions:
        """Decides what `remainder="auto"` means for this loader."""
        share = options.share
        if share.remainder != "auto":
            return options
        remainder = "drop" if share.consumers == 1 or self._drops_by_default() else "cut"
        return dataclasses.replace(options, share=dataclasses.replace(share, remainder=remainder))

    def _drops_by_default(self) -> bool:
        return last_round.drops_by_default(self._plan())

    def _new_epoch(self, place: Place, options: ReadOptions) -> Epoch:
        self._fill_snapshots()
        return Epoch(self._plan(), place, self._job, options)

    def _fill_snapshots(self) -> None:
        """A snapshot that is read by shard is filled first. A job of its own spreads that over all executors."""

        def run(plan: Plan) -> Generator[Any, None, None]:
            with Loader(self._connector.beside(plan)) as self._filler:
                self._check_usable()
                yield from self._filler

        for step in self._plan().steps:
            if isinstance(step, SnapshotShards) and step.code is not None and self._job is not None:
                step.fill(run, self._check_usable)

    @property
    def _foresees_epochs(self) -> bool:
        """Whether an epoch is fixed by its number, before it begins."""
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run.

        After `load_state_dict`, reading this property may wait for one batch, to learn whether the saved epoch had
        ended.

        Examples:
            >>> loader = Dataset.range(4).distribute(executors=0)
            >>> loader.epoch
            0
            >>> list(loader)
            [0, 1, 2, 3]
            >>> loader.epoch
            1
        """
        if self._restored is not None and self._restored.position and not self._epoch_was_set:
            self._pass_finished_epoch(self._restored)
        if self._epoch is not None:
            return self._epoch
        if self._options.claiming and self._connect() and (job := self._job):  # a newcomer joins the open one
            return self._await(job, lambda: job.client.member.epoch if job.client.member else None) >> COPY_BITS
        return self._plan().options.epoch or 0

    def _pass_finished_epoch(self, restored: Place) -> None:
        """A state does not say whether its batch was the last, where only the next one would show that."""
        run = self._prefetcher.restored_epoch(lambda: self._new_epoch(restored, self._with_remainder(self._connect())))
        plan = self._plan()
        if not plan.indexed and plan.length != ENDLESS:
            run.count_round()
        if run.is_over:
            self._restore(Place(restored.epoch + 1, after_end=True))

    def _restore(self, place: Place | None) -> None:
        self._prefetcher.forget_restored_epoch()
        self._restored = place
        if place is not None:
            self._epoch = place.epoch
            self._epoch_was_set = False
            self._run = None

    def set_epoch(self, n: int) -> None:
        """Makes the next iterator run epoch `n`.

        A loader counts its epochs by itself, so a plain training loop need not call this method. Among ranks, call it
        on every rank after only some of them have peeked at a batch.

        A position that was restored within epoch `n` is kept. If the restored state was saved after the last batch of
        epoch `n`, the next iterator is empty, so that nothing is repeated.

        Examples:
            >>> numbers = Dataset.range(100).shuffle()
            >>> loader = numbers.distribute(executors=0)
            >>> loader.set_epoch(5)
            >>> list(loader) == list(numbers.with_options(epoch=5))
            True

        Args:
            n: The epoch, counted from 0.
        """
        highest = _MAX_CLAIMED_EPOCH if self._options.claiming else arguments.MAX_COUNT
        self._epoch = arguments.integer("the epoch", n, 0, highest)
        self._epoch_was_set = True

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        """Returns the position after the latest batch that the loop has received, for a checkpoint.

        Prefetched batches do not count. The call never waits for a batch, and another thread or a signal handler may
        make it. With several iterators open, the position is that of the iterator which the loop used last. A peek such
        as `next(iter(loader))` within a loop does not change the position.

        Examples:
            >>> batches = Dataset.range(6).batch(2)
            >>> loader = batches.distribute(executors=0)
            >>> next(iter(loader))
            array([0, 1])
            >>> state = loader.state_dict()
            >>> state["epoch"], state["position"]
            (0, 1)

        Args:
            unconsumed: The number of batches to step back over, for a loop that holds batches which it has not trained
                on. It is at most 1,024. It reaches back to the start of the previous epoch, but not past a resume or a
                call of `skip`, `exclude` or `set_weights`.

        Returns:
            A small, flat dict of numbers and strings, which JSON and `torch.save` can store. It is the same on every
                rank after the same step. docs/formats/stored.md describes its keys.

        Raises:
            FailedPrecondition: The batches come in no fixed order, as with `ordered=False`, `"parallel_epochs"` or a
                `job_name` alone.
            InvalidArgument: `unconsumed` reaches back too far.
        """
        self._check_ordered()
        steps = arguments.integer("unconsumed", unconsumed, 0, MAX_UNCONSUMED)
        run = self._run
        if run is not None and run.successor is not None and unconsumed:
            raise InvalidArgument(f"unconsumed={unconsumed}, but a state cannot step back to before the last steering")
        while run is not None and steps > run.rounds:
            steps = steps - run.rounds
            run = run.before
        if run is None and unconsumed:
            raise InvalidArgument(
                f"unconsumed={unconsumed}, but only the last {unconsumed - steps} batches can be stepped back over"
            )
        place = None if run is None else run.place(steps)
        moved = self._epoch_was_set and not unconsumed and not (run and run.open)
        if place is None or (moved and not (place.after_end and place.epoch == self._epoch)):
            place = self._next_place()
        if not place.position:
            place = dataclasses.replace(place, changes="", steering=self._steering)
        return state_of(self._plan_in_state(), place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from a saved position, with the same batches as the saved run.

        The state may come from another process or cluster, with other numbers of workers and ranks. A state from
        mid-epoch runs the rest of that epoch, and `len()` still counts a whole epoch. A state from after an epoch's
        last batch runs the next epoch. The state's exclusions and weights replace this loader's.

        The pipeline must have the same steps, seed and sources. The size of the final batch and the weights or members
        of a named `mix` may differ, and a source may have gained files. docs/details/resume.md has the rules.

        Examples:
            >>> batches = Dataset.range(6).batch(2)
            >>> loader = batches.distribute(executors=0)
            >>> next(iter(loader))
            array([0, 1])
            >>> resumed = batches.distribute(executors=0)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [array([2, 3]), array([4, 5])]

        Args:
            state: What `state_dict` has returned, on any rank.

        Raises:
            FailedPrecondition: The state comes from another pipeline or a later release, or the batches come in no
                fixed order. The message names the difference. The first `next()` raises this error if a partly used
                split no longer keeps the same samples.
            InvalidArgument: The state was edited or damaged.
        """
        self._check_ordered()
        place = place_of(state, self._plan_in_state(), self._connector.settings.in_rounds)
        self._restore(place)
        self._steering = place.steering
        self._legs.forget_unless_leading_to(place)

    def get_state(self) -> dict[str, Any]:
        """Returns `state_dict()`, under the name that JAX's loaders use.

        Examples:
            >>> loader = Dataset.range(6).distribute(executors=0)
            >>> loader.get_state() == loader.state_dict()
            True

        Returns:
            The position after the latest batch that the loop has received.

        Raises:
            FailedPrecondition: The batches come in no fixed order.
        """
        return self.state_dict()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Calls `load_state_dict(state)`, under the name that JAX's loaders use.

        Examples:
            >>> loader = Dataset.range(3).distribute(executors=0)
            >>> next(iter(loader))
            0
            >>> resumed = Dataset.range(3).distribute(executors=0)
            >>> resumed.set_state(loader.get_state())
            >>> list(resumed)
            [1, 2]

        Args:
            state: What `get_state` or `state_dict` has returned.

        Raises:
            FailedPrecondition: The state does not fit this loader, as for `load_state_dict`.
            InvalidArgument: The state was edited or damaged.
        """
        self.load_state_dict(state)

    # Lineage and steering

    @property
    def next_step(self) -> int:
        """The number of the step that the loop gets next.

        A step is one `next()` of this rank. Steps count from 0 in each epoch, and keep their numbers across a resume or
        a `skip`. After a resume on another number of ranks, steps count as if the whole epoch had had that number.

        Examples:
            >>> loader = Dataset.from_sequence("abcd").distribute(executors=0)
            >>> loader.skip(2)
            >>> list(enumerate(loader, loader.next_step))
            [(2, 'c'), (3, 'd')]

        Raises:
            FailedPrecondition: The batches come in no fixed order.
        """
        self._check_ordered()
        place, run = self._place_to_steer()
        if run is not None and not run.open:  # the loop has left that epoch, and the next loop starts another
            place = self._next_place()
        return place.position // self._options.share.consumers

    def samples(self, step: int, *, epoch: int | None = None) -> list[Sample]:
        """Names the source records in this rank's batch of a past or coming step.

        The call runs in this process, and does not affect the running loop. An indexed pipeline runs no user code for
        it. Any other pipeline computes some splits again, as docs/details/steering.md lists.

        Examples:
            >>> loader = Dataset.range(10).filter(lambda x: x % 2).batch(2).distribute(executors=0)
            >>> [sample.index for sample in loader.samples(1)]
            [5, 7]

        Args:
            step: One `next()` of this rank, counted from 0 in its epoch.
            epoch: The step's epoch. The default is the epoch that the loop is in, or has just left.

        Returns:
            A `Sample` for each record, in the batch's order and without repeats. A sample has the record's `source`,
                `index`, `shard`, `file` and `offset`.

        Raises:
            InvalidArgument: The epoch has no such step, or the run was steered after that step and before a resume.
            FailedPrecondition: The batches come in no fixed order, or the loader is a `DataLoader` or comes from
                `from_dataset_id`.
        """
        plan, replayed = self._replay(step, epoch, with_element=False)
        return named(plan, replayed.records)

    def replay(self, step: int, *, epoch: int | None = None) -> T:
        """Computes this rank's batch of a past or coming step again, bit for bit.

        The call runs in this process, and does not affect the running loop. An indexed pipeline computes one split for
        it. Any other pipeline may compute more, as docs/details/steering.md lists.

        Examples:
            >>> Dataset.range(10).batch(2).distribute(executors=0).replay(3)
            array([6, 7])

        Args:
            step: One `next()` of this rank, counted from 0 in its epoch.
            epoch: The step's epoch. The default is the epoch that the loop is in, or has just left.

        Returns:
            The batch, in the loader's `framework` and on its `device`.

        Raises:
            InvalidArgument: The epoch has no such step, or the run was steered after that step and before a resume.
            FailedPrecondition: The batches come in no fixed order, or the loader is a `DataLoader` or comes from
                `from_dataset_id`.
        """
        element = self._replay(step, epoch, with_element=True)[1].element
        converter = self._connector.settings.converter
        if self._run is None:
            converter.begin()
        batch: T = converter.maker()([element], 0)
        return batch

    def skip(self, steps: int) -> None:
        """Leaves out the next steps of this epoch.

        Call this method on every rank, at the same step. It also works within a running loop, and saved states include
        the skip. After a `break` and a `skip`, the next iterator goes on in the same epoch. An indexed pipeline jumps
        at once. The workers compute any other pipeline up to the new position before the call returns.

        Examples:
            >>> loader = Dataset.range(10).batch(2).distribute(executors=0)
            >>> loader.skip(3)
            >>> next(iter(loader))
            array([6, 7])

        Args:
            steps: How many steps to leave out.

        Raises:
            InvalidArgument: The epoch has fewer steps left. Nothing is skipped then.
            FailedPrecondition: The batches come in no fixed order, or the loader is a `DataLoader`.
        """
        steps = arguments.integer("steps", steps)
        self._check_steerable("skip")
        if not steps:
            return
        place, run = self._place_to_steer()
        in_loop = run if run is not None and run.open else None
        has_ended = in_loop is not None and place.epoch != in_loop.number
        with contextlib.closing(self._epoch_beside(place)) as own:
            if has_ended or not own.pass_over(steps):
                raise InvalidArgument(f"cannot skip {steps:,} steps, since the epoch has fewer left")
            place = own.place()
        if in_loop is None:
            self._restore(place)
        else:
            in_loop.successor = place

    def exclude(
        self, samples_or_files: Sample | str | os.PathLike[str] | Iterable[Sample | str | os.PathLike[str]]
    ) -> None:
        """Leaves records or files out of all batches from the next batch on, in this epoch and in later epochs.

        Call this method on every rank, at the same step and with the same records. The ranks do not tell each other, so
        gather the samples first. Saved states keep the exclusion. A call that raises changes nothing.

        No other record is lost or repeated, and batches stay full. A pair of `zip` or a `window` is left out if any of
        its records is. Random draws may differ from those of a run without the exclusion. `len()` still counts the
        excluded records, and an excluded file must stay where it is. docs/details/steering.md has the details.

        Examples:
            >>> loader = Dataset.range(6).batch(2).distribute(executors=0)
            >>> loader.exclude(loader.samples(0)[1])
            >>> [batch.tolist() for batch in loader]
            [[0, 2], [3, 4], [5]]

        Args:
            samples_or_files: A `Sample` that `samples` has returned, the path of a whole file, or a list of both kinds.
                A loader can exclude at most 10,000 separate records or files. Use `filter` for more.

        Raises:
            NotFound: The pipeline reads no such file, or has no such source.
            InvalidArgument: A sample is no record of its source, or comes from a run with another list of files.
            FailedPrecondition: The record cannot leave the pipeline at this point, as when a step other than a map
                follows its `batch`. Or the batches come in no fixed order, or the loader is a `DataLoader` or comes
                from `from_dataset_id`.
        """
        self._check_steerable("exclude", needs_code=True)
        plan = self._plan()
        former, run = self._place_to_steer()
        place, added = steering.with_lasting_exclusion(plan, former, records_of(plan, samples_or_files))
        if not added:
            return
        if place.position:
            with contextlib.ExitStack() as stack:
                reading = run
                if reading is None or reading.successor is not None or not reading.rounds:
                    reading = stack.enter_context(contextlib.closing(self._epoch_beside(former)))
                place = steering.with_exclusion(plan, place, added, reading.log_at_position())
            self._check_excludable(place)
        self._steer(place, run)

    def set_weights(self, weights: weighting.Weights) -> None:
        """Gives a `Dataset.mix` of a dict new weights, for the rest of this epoch and for later epochs.

        Call this method on every rank, at the same step and with the same weights. Saved states keep the weights,
        unless the resumed program builds the mix with other weights than before. A call that raises changes nothing.

        The weights hold from the next batch on. But if a later `shuffle`, `filter`, `pack` or exclusion has used part
        of a stretch of the mix, the new weights follow that stretch, and no weight can become 0 there.

        Examples:
            >>> mixed = Dataset.mix({"low": Dataset.range(9), "high": Dataset.range(100, 109)})
            >>> loader = mixed.batch(4).distribute(executors=0)
            >>> loader.set_weights({"low": 3, "high": 1})
            >>> next(iter(loader)).tolist()
            [0, 1, 2, 100]

        Args:
            weights: One number for each member of the mix, by name or in order. A member with the weight 0 pauses, and
                later goes on where it was.

        Raises:
            InvalidArgument: The weights do not name all members of exactly one mix, or are all 0.
            FailedPrecondition: The pipeline has no mix of a dict, the mix has a `schedule`, the batches come in no
                fixed order, or the loader is a `DataLoader`.
        """
        self._check_steerable("set_weights")
        plan = self._plan()
        mix = steering.mix_to_steer(plan, weights if isinstance(weights, Mapping) else None)
        if isinstance(weights, Mapping):
            weights = {str(name): weight for name, weight in weights.items()}
        place, run = self._place_to_steer()
        self._steer(steering.with_weights(plan, place, mix, weighting.weights_of(mix.names, weights)), run)

    def _check_steerable(self, method: str, needs_code: bool = False) -> None:
        self._check_usable()
        self._check_ordered()
        if needs_code and any(step.code is None and step.has_code for step in self._plan().steps):
            raise FailedPrecondition(
                f"{method} needs the dataset's code, which from_dataset_id does not load. Use distribute()"
            )

    def _steered(self, place: Place) -> Place:
        """A place at an epoch's start gets the weights and exclusions that hold now."""
        if place.position or not self._steering:
            return place
        return dataclasses.replace(place, changes=steering.changes_from_start(self._steering), steering=self._steering)

    def _place_to_steer(self) -> tuple[Place, Epoch | None]:
        """The place that a state would have now, and the epoch that has come there."""
        run = self._run
        if run is None or run.finished or (self._epoch_was_set and not run.open):
            if self._restored is not None and self._restored.position and not self._epoch_was_set:
                self._pass_finished_epoch(self._restored)
            return self._steered(self._next_place()), None
        return self._steered(run.place()), run

    def _epoch_beside(self, place: Place) -> Epoch:
        """A reading of its own, which the loop does not see."""
        return self._new_epoch(place, self._with_remainder(self._connect()))

    def _check_excludable(self, place: Place) -> None:
        stages = self._plan().variant(place.changes).stages
        if any(isinstance(stage, TaggedStage) and stage.obstacle for stage in stages):
            with contextlib.closing(self._epoch_beside(place)) as own:
                if isinstance(error := own.find_next_error(), CannotExclude):
                    raise error

    def _steer(self, place: Place, run: Epoch | None) -> None:
        """Makes the loop go on from the place: in `run`, or else with its next iterator."""
        self._steering = place.steering
        if run is not None:
            run.successor = place
        elif place.position:
            self._restore(place)

    def _replay(self, step: int, epoch: int | None, with_element: bool) -> tuple[Plan, Replayed]:
        step = arguments.integer("step", step)
        self._check_steerable("replay" if with_element else "samples", needs_code=True)
        plan = self._plan()
        run = self._run
        is_in_run = run is not None and (run.open or not self._epoch_was_set)
        if run is not None and run.successor is None and not run.finished:
            upcoming = run.leg
        else:
            place = self._next_place() if run is None or run.successor is None else run.successor
            upcoming = Leg.planned(plan, self._steered(place), self._with_remainder(self._options).share)
        if epoch is None:
            epoch = run.number if run is not None and is_in_run else self._next_place().epoch
        leg = self._legs.leg_of(plan, arguments.integer("epoch", epoch), step, upcoming)
        reached = min(run.position, run.counted) if run is not None and run.leg is leg else 0
        return replay_step(plan, leg, step, reached, with_element)

    def __len__(self) -> int:
        """The number of steps that this rank takes in a whole epoch. Raises TypeError if that is not known."""
        lightning_hook.install()
        if self._options.claiming:
            raise TypeError("with a job_name alone, a client's share of an epoch depends on how fast the others read")
        if self._options.parallel and not self._connector.inline:
            raise TypeError("in parallel_epochs, an epoch's length depends on how many workers join it")
        return self._with_remainder(self._options).share.steps(self._length())

    def _length(self) -> int:
        return indexing.length_of(self._plan().steps[-1])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        """An iterator that runs the next epoch, from its first `next()` on."""
        self._check_usable()
        return self._start_epoch()

    def _start_epoch(self, on_begin: Callable[[Epoch], object] | None = None) -> Generator[Any, None, None]:
        iterator = self._run_epoch(on_begin)
        _iterators.add(iterator)
        return iterator

    def stats(self) -> dict[str, Any]:
        """Reports where the time has gone, and what limits the loop's speed.

        The figures cover the loader's whole life, and are still available after `close()`. The workers' figures are up
        to 1 s old, or 1 s for each 100 workers, so read for some seconds first. In a shared job, they cover the work
        for all its loaders since this loader joined. After the dispatcher was away or the program was suspended,
        `verdict`, `bottleneck`, `step_seconds`, `workers_needed` and `executors_needed` cover only the time since then.

        | Key | Meaning |
        |---|---|
        | `verdict` | A few sentences on what limits the speed, and what to do. |
        | `bottleneck` | The name of that limit, or None if too little has been measured. |
        | `seconds` | The time within epochs, without the wait for the very first element. |
        | `startup_seconds` | The wait for the very first element. |
        | `wait_share` | The share of `seconds` in which the loop waited for an element. |
        | `elements` | How many elements the loop has received. After `batch`, these are batches. |
        | `bytes` | The size of the data received from workers. |
        | `network_bytes` | The part of `bytes` that came over TCP or gRPC. |
        | `step_seconds` | The executors' time by step, the costliest step first. |
        | `workers`, `executors` | How many the job has at present. |
        | `workers_needed`, `executors_needed` | How many would keep up with the loop, with 10% to spare. |
        | `skipped` | How many elements `ignore_errors` has skipped in this epoch. |

        `bottleneck` is `"trainer"`, `"workers"`, `"network"`, `"prefetch"`, `"dispatcher"`, or a step such as
        `"map(decode)"`. docs/details/statistics.md explains each. In `step_seconds`, `"handing over"` is the time to
        fetch inputs and write results, and steps that run in the training process are missing. The needed numbers are
        None if they are not known, or if the loop does nothing but read.

        Examples:
            >>> with Dataset.range(100).batch(10).distribute(executors=0) as loader:
            ...     batches = list(loader)
            >>> loader.stats()["elements"]
            10

        Returns:
            A dict with the keys above.
        """
        job = self._job
        meter = self._meter
        if job is not None and not self._closed and (idle := meter.between_epochs_for) is not None:
            time.sleep(max(0.0, LAST_REPORT_SECONDS - idle))
        usage = meter.usage()
        budgeted = self._options.prefetch_bytes is not None
        startup = usage.waited_seconds if meter.startup_seconds is None else meter.startup_seconds
        work = self._connector.work()
        stats = Stats(self._connector.plan, usage, startup, work, budgeted, meter.interruption, meter.outage)
        return stats.as_dict() | {"skipped": self._run.skips.total if self._run else 0}

    def close(self) -> None:
        """Ends the loader's job, and frees what the workers hold for it.

        The end of a `with` block closes the loader too, and so does dropping the last reference to it. Batches stay
        valid. An open iterator raises `Cancelled`, also if it waits in another thread. A second call does nothing.

        Examples:
            >>> loader = Dataset.range(4).distribute(executors=0)
            >>> loader.close()
            >>> list(loader)
            Traceback (most recent call last):
            dataservice.errors.Cancelled: the loader was closed
        """
        self._closed = True
        if self._filler is not None:
            self._filler.close()
        self._finalizer()

    def __enter__(self: Same) -> Same:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        summary = self._summary()
        return object.__repr__(self) if summary is None else summary.text()

    def _repr_html_(self) -> str | None:
        summary = self._summary()
        return None if summary is None else summary.html()

    def _summary(self) -> printing.Summary | None:
        """None while the pipeline is unknown. It waits for nothing, and computes no batch."""
        connector = getattr(self, "_connector", None)  # a debugger may ask while the loader is being built
        if connector is None or (plan := connector.plan) is None:
            return None
        notes = ["divided among ranks"] if connector.settings.in_rounds else []
        notes += ["closed"] if self._closed else []
        spec = printing.known_specs.get(plan) if self._spec is None else self._spec
        return printing.Summary(type(self).__name__, plan.steps[-1], plan.options, spec, tuple(notes))

    def __reduce__(self) -> Any:
        raise TypeError("a Loader cannot be pickled or copied. Pass the Dataset, and call distribute() there")

    def _check_usable(self) -> None:
        if self._closed:
            raise Cancelled("the loader was closed")
        if self._connector.is_forked:
            raise FailedPrecondition("a Loader cannot be used in a forked process. Call distribute() after the fork")

    def _check_ordered(self) -> None:
        if (option := self._options.unordered_by) is not None:
            raise FailedPrecondition(
                f"with {option}, batches come in no fixed order, so there is no position to save or restore"
            )

    def _await(self, job: Job, known: Callable[[], Value | None]) -> Value:
        with contextlib.closing(Waiter(job, self._options.timeout)) as waiter:
            return waiter.until(known)

    def _plan(self) -> Plan:
        if self._connector.plan is not None:
            return self._connector.plan
        if self._job is None:
            self._connect()
        assert self._job is not None
        return self._await(self._job, lambda: self._connector.plan)

    def _plan_in_state(self) -> Plan:
        return self._plan()

    def _next_place(self) -> Place:
        """A loop that sets the epoch in which its state was saved, after the last batch, must not get that again."""
        restored = self._restored
        epoch = self.epoch if self._epoch is None else self._epoch
        if restored is not None and epoch in (restored.epoch, restored.epoch - restored.after_end):
            return restored
        return Place(epoch)

    def _run_epoch(self, on_begin: Callable[[Epoch], object] | None) -> Generator[Any, None, None]:
        options = self._with_remainder(self._connect())
        plan = self._plan()
        epoch = self.epoch
        stride = options.share.consumers
        if (place := self._next_place()).epoch != epoch:
            logger.info("epoch %d had been read to its end when the state was saved", epoch)
            self._restore(place)
            return
        self._check_ranks(plan, epoch)
        plan.variant(place.changes).check_fresh()
        member = self._job.client.member if self._job else None
        came_late = member is not None and member.came_late and self._epoch is None
        while True:  # once more after each steering
            with (
                self._begin(place, options) as run,
                self._meter.following(run),
                self._prefetcher.reading(run, partial(self._may_open_next, run)) as (take, make),
            ):
                if on_begin is not None:
                    on_begin(run)
                claims = run.undelivered
                while (ready := take()) is not None:
                    content, indices, made = ready
                    if self._spec is None and indices:
                        if not made:
                            made.append(make(content, indices[0]))
                        self._spec = spec_of_batch(made[0])
                    for index in indices:
                        if not made:  # a variable would keep the element alive while this generator is suspended
                            made.append(make(content, index))
                        run.position += stride
                        if claims is not None and claims.is_released:
                            claims.check_delivery()
                        yield made.popleft()
                        self._run = run
                        if self._closed:
                            self._check_usable()
                        if run.successor is not None:
                            break
                    del ready, content, made  # or the frame's memory would stay lent during the wait for the next
                    if run.successor is not None:
                        break
                if run.successor is not None and run.successor.epoch == run.number:
                    place = run.successor
                    continue
                run.finished = True
                if self._may_open_next(run):
                    self._prefetcher.open_next(run)
                # Lightning names an epoch once it has begun it. That is no move for the state to record.
                if self._epoch == run.number:
                    self._epoch_was_set = False
            break
        if came_late and not run.rounds:
            yield from self._run_epoch(on_begin)
        elif run.successor is None:
            self._report(plan, run, options)

    def _may_open_next(self, run: Epoch) -> bool:
        is_foreseeable = self._foresees_epochs and not (run.options.claiming or run.options.parallel)
        return (
            is_foreseeable
            and not self._steering
            and self._job is not None
            and run is self._run
            and run.is_for(self._job, run.options)
        )

    def _check_ranks(self, plan: Plan, epoch: int) -> None:
        """Among ranks, a loader that was not told what each is to get must not give them all the same."""
        if not self._may_overlap or (world := current_world()).size == 1 or is_sharded(plan):
            return
        if self._same_data is None:
            self._same_data = SameDataCheck(
                world, self._connector.birthplace, plan, epoch, self._connector.registered_id
            )
        self._same_data.check()

    @contextlib.contextmanager
    def _begin(self, place: Place, options: ReadOptions) -> Iterator[Epoch]:
        place = self._steered(place)
        former = self._run
        ranks = self._job.ranks if self._job else None
        run = self._prefetcher.take_upcoming(place, self._job, options) or self._new_epoch(place, options)
        self._connector.close_unread_jobs()
        self._legs.add(run.leg)
        if former is not None and (former.finished or former.is_over):
            run.before = former
            former.before = None
        if former is None or former.successor is not place:  # steering does not undo a set_epoch
            self._epoch = place.epoch + 1
            self._epoch_was_set = False
        self._run = run
        self._restore(None)
        former = former if former is not None and former.open else None
        if ranks is not None:
            ranks.begin(place.epoch)
        try:
            yield run
        finally:
            run.close()
            if former is not None and former.open and run.rounds < former.rounds and self._run is run:
                self._run = former  # this was a peek from within that loop
            if ranks is not None:
                ranks.end(place.epoch, was_peek=not run.finished and run.rounds <= PEEK_ROUNDS)

    def _report(self, plan: Plan, run: Epoch, options: ReadOptions) -> None:
        epoch = run.origin.epoch
        if options.claiming and not run.rounds and plan.length != 0:
            logger.warning("the job's other clients had claimed all of epoch %d, so this one got none of it", epoch)
        is_whole = not (options.parallel or options.claiming or run.origin.changes)
        added_by_cut = options.share.consumers - 1 if options.share.remainder == "cut" else 0
        if (
            is_whole
            and plan.length not in (None, ENDLESS)
            and not 0 <= run.counted - (plan.length or 0) <= added_by_cut
        ):
            plan.check_count(run.counted)
            logger.warning("epoch %d had %d elements, but len() says %d", epoch, run.counted, plan.length)
        if self._options.share.remainder == "drop" and run.counted > run.position and not run.reshuffles:
            warnings.warn(
                f'remainder="drop" leaves out the same last {run.counted - run.position} of every epoch, since the '
                'data is not shuffled. Leave remainder out, or use "uneven" or "pad"',
                stacklevel=3,
            )
