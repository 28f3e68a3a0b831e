"""The steps that call user code for each element."""

import collections
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dataservice._native import loops
from dataservice._native.keys import derive
from dataservice._native.loops import Mapped
from dataservice.dataset.primitives import call_draws, executor_hook, file_reads, seeding
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.concurrency import MOST_CALLS
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.primitives.threads import AutoThreads, Call, Threads
from dataservice.dataset.steps.boundary import own_steps
from dataservice.dataset.steps.step import Step

AUTO_THREADS = 0

_CALLS_AHEAD_PER_THREAD = 4
_SLOW_CALL_SECONDS = 0.1

_prepared: "weakref.WeakKeyDictionary[Callable[[], Any], Any]" = weakref.WeakKeyDictionary()
_preparing = threading.RLock()


def _run_once(setup: Callable[[], Any]) -> Any:
    """Pipelines that share a `setup` function in one process share its result."""
    if any(watcher.reruns_setup for watcher in file_reads.active()):
        return setup()
    with _preparing:
        try:
            known = setup in _prepared
            weakref.ref(setup)
        except TypeError:  # it has no hash, or takes no weak reference
            return setup()
        if not known:
            _prepared[setup] = setup()
        return _prepared[setup]


def _deferred(function: Callable[..., Any], *arguments: Any) -> Call:
    return Call((function, *arguments))


@dataclass(eq=False, kw_only=True, repr=False)
class CallStep(Step):
    name: str

    elementwise = True

    @property
    def has_code(self) -> bool:
        return True


@dataclass(eq=False, kw_only=True, repr=False)
class Map(CallStep):
    """`code` is (function, setup or None)."""

    threads: int
    random: bool
    has_setup: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.maps += 1
        if self.random:
            self._take_rank("random_map")
        self._extra: tuple[Any, ...] | None = None
        self._pools: dict[int, Threads | AutoThreads] = {}

    @property
    def is_threaded(self) -> bool:
        return self.threads != 1

    @property
    def works_by_split(self) -> bool:
        return self.is_threaded

    @property
    def label(self) -> str:
        threads = f", threads={self.threads or 'auto'}" if self.is_threaded else ""
        return f"{'random_map' if self.random else 'map'}({self.name}{threads})"

    @property
    def may_draw(self) -> bool:
        """Under threads, each call has generators of its own."""
        return self.threads == 1

    @property
    def reads_ahead(self) -> bool:
        return self.is_threaded and any(step.may_draw for step in own_steps(self.input))

    def prepare(self) -> None:
        if self._extra is None:
            self._extra = () if self.code[1] is None else (loops.call(_run_once, self.code[1]),)

    @property
    def made_by_setup(self) -> tuple[Any, ...]:
        return self._extra or ()

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        if type(self).transform is Map.transform and self.threads == 1 and not self.random:
            elements = self.input.read(positions, scope)
            extra = self._extra or ()

            def fail(error: BaseException, position: int) -> Failure:
                return self.fail(error, [position], scope)

            return Mapped(self.code[0], extra, positions, elements, Failure, USER_ERRORS, fail)
        items = zip(positions.tolist(), self.input.read(positions, scope), strict=True)
        return map(operator.itemgetter(1), self.transform(items, scope))

    def _transform(self, items: Items, scope: Scope) -> Items:
        if self.threads == 1:
            return self._call(items, scope, self._arguments(scope) if self.random else None)
        call_draws.install()
        return self._call_in_threads(items, scope)

    def _threaded_arguments(self, scope: Scope) -> Callable[[int], tuple[Any, ...]]:
        """Gives what follows the element in each call of `_call_with_draws`."""
        _, _, *draw = scope.address
        key = derive(seeding.CALL, self.maps, self._ranks.get("snapshot", 0), *draw)
        arguments = self._arguments(scope)
        seen = self._occurrences()
        return lambda position: (call_draws.CallDraws(key, position, next(seen[position])), *arguments(position))

    def _occurrences(self) -> dict[int, Iterator[int]]:
        """Numbers the elements of each position. After flat_map, several come from one.

        In a counted step a position that comes again, as before `sample`, is the same element again.
        """
        first = itertools.repeat(0)
        return collections.defaultdict(lambda: first) if self.counted else collections.defaultdict(itertools.count)

    def _call_with_draws(self, element: Any, draws: call_draws.CallDraws, *extra: Any) -> Any:
        return draws.call(self.code[0], element, *extra)

    def fail(self, error: BaseException, positions: list[int], scope: Scope) -> Failure:
        failure = super().fail(error, positions, scope)
        failure.final = isinstance(error, call_draws.TorchDrawError)
        return failure

    def _arguments(self, scope: Scope) -> Callable[[int], tuple[Any, ...]]:
        """Gives what follows the element in each call."""
        extra = self._extra or ()
        if not self.random:
            return lambda position: extra
        _, _, *draw = scope.address
        key = derive(seeding.ELEMENT, self.rank, *draw)
        seen = self._occurrences()
        return lambda position: (seeding.element_generator(derive(key, position, next(seen[position]))), *extra)

    def _call(self, items: Items, scope: Scope, arguments: Callable[[int], tuple[Any, ...]] | None) -> Items:
        function = self.code[0]
        extra = self._extra or ()
        for position, element in items:
            if type(element) is not Failure:
                try:
                    more = extra if arguments is None else arguments(position)
                    element = loops.call_with(function, (element, *more)) if more else loops.call(function, element)
                except USER_ERRORS as error:
                    element = self.fail(error, [position], scope)
            yield position, element

    def _call_in_threads(self, items: Items, scope: Scope) -> Items:
        if os.getpid() not in self._pools:  # a forked child needs its own
            self._pools = {os.getpid(): AutoThreads() if self.threads == AUTO_THREADS else Threads(self.threads)}
        function = self._call_with_draws
        arguments = self._threaded_arguments(scope)
        # After a crash, calls run one at a time. The input is still read as far ahead, since it may draw.
        one_by_one = executor_hook.installed().one_by_one
        submit = _deferred if one_by_one else self._pools[os.getpid()].submit
        calls: collections.deque[tuple[int, Call | Failure]] = collections.deque()
        # The steps around this one may draw, so the distance must not depend on the threads that "auto" has chosen.
        ahead = (self.threads or MOST_CALLS) * _CALLS_AHEAD_PER_THREAD
        try:
            while True:
                for position, element in itertools.islice(items, ahead - len(calls)):
                    failed = type(element) is Failure
                    calls.append((position, element if failed else submit(function, element, *arguments(position))))
                if not calls:
                    return
                position, call = calls.popleft()
                if isinstance(call, Failure):
                    yield position, call
                else:
                    if one_by_one:
                        executor_hook.installed().note_sample(self.samples_behind([position], scope)[0])
                        call.run()
                    if not call.wait(_SLOW_CALL_SECONDS):  # the samples read since then are not the cause
                        executor_hook.installed().note_sample(self.samples_behind([position], scope)[0])
                        call.wait()
                    yield position, call.result if call.error is None else self.fail(call.error, [position], scope)
        finally:
            for _, call in calls:
                if isinstance(call, Call):
                    call.cancelled = True


class Filter(CallStep):
    keeps_count = False

    @property
    def label(self) -> str:
        return f"filter({self.name})"

    def _transform(self, items: Items, scope: Scope) -> Items:
        keep = self.code
        for position, element in items:
            try:
                if type(element) is not Failure and not loops.call(keep, element):
                    continue
            except USER_ERRORS as error:
                element = self.fail(error, [position], scope)
            yield position, element


class FlatMap(CallStep):
    keeps_count = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = 1

    @property
    def label(self) -> str:
        return f"flat_map({self.name})"

    def _expand(self, element: Any) -> Any:
        return self.code(element)

    def _transform(self, items: Items, scope: Scope) -> Items:
        for position, element in items:
            if type(element) is Failure:
                yield position, element
                continue
            try:
                for part in loops.Guarded(loops.call(self._expand, element)):
                    yield position, part
            except USER_ERRORS as error:
                yield position, self.fail(error, [position], scope)


@dataclass(eq=False, kw_only=True, repr=False)
class IgnoreErrors(CallStep):
    """`code` is the exception types. The reader of the stage counts the skips against `limit`, in order."""

    limit: int | None

    keeps_count = False
    catches_failures = True

    @property
    def label(self) -> str:
        return f"ignore_errors({self.name}{'' if self.limit is None else f', limit={self.limit}'})"

    def _transform(self, items: Items, scope: Scope) -> Items:
        for position, element in items:
            open_failure = type(element) is Failure and element.skipped_by is None and not element.final
            if open_failure and isinstance(element.error, self.code):
                element = Failure(element.error, element.place, element.remote_traceback, self.number)
            yield position, element
