"""Cuts a pipeline into stages, and describes it without the user's code."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataservice.dataset.plan.former_sources import added_records, leave_out_added
from dataservice.dataset.plan.lineage import sources_of
from dataservice.dataset.plan.stage import BoundaryWithOwnStage, Stage
from dataservice.dataset.plan.tagged_stage import Exclusion, TaggedStage
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.dataset.steps.boundary import Boundary, Spread
from dataservice.dataset.steps.exclusion import AfterExclusion, DropExcluded, step_before_drop
from dataservice.dataset.steps.file_order import InterleaveIndexedFiles
from dataservice.dataset.steps.files import StreamFiles, as_one_huggingface_shard, reads_huggingface_shards
from dataservice.dataset.steps.former_files import InOnePart
from dataservice.dataset.steps.index import DeclareLength, Shuffle
from dataservice.dataset.steps.merge import Repeat
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.revised import Revised
from dataservice.dataset.steps.sampled import Fetch
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import KINDS, MAX_STEPS, Step
from dataservice.errors import FailedPrecondition, InvalidArgument

SEQUENCE_VERSION = 2
NO_CHANGES = '{"floor":0,"carried":{},"draws":{}}'

_KEPT_VARIANTS = 3
_PASSED_OVER: dict[type[Step], str] = {DropExcluded: "-", AfterExclusion: "|", InOnePart: "~"}
"""The ends of the paths of steps that only a variant has. All other steps keep their paths there."""
_NEW_IN_VERSION_2 = (Fetch, InterleaveIndexedFiles, Revised, Spread)


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int | None = None
    epoch: int | None = None
    split_size: int | None = None


class Plan:
    """Its steps are its own copies, one for each place where the pipeline uses one."""

    def __init__(
        self,
        description: list[dict[str, Any]],
        options: Options,
        code: Sequence[Any] | None,
        carried: Mapping[int, Any] = {},
        sequence: int = SEQUENCE_VERSION,
        stage_class: type[Stage] = Stage,
    ) -> None:
        self._description = description
        self._stage_class = stage_class
        self.options = options
        self.sequence = sequence
        """The sequence version. An earlier one comes only from stored data."""
        self.changes = ""
        self._variants: dict[str, Plan] = {}
        self.steps: list[Step] = []
        self.stages: list[Stage] = []
        self._stages_without_seed = 0
        for number, entry in enumerate(description):
            inputs = tuple(self.steps[source] for source in entry["inputs"])
            own = code[number] if code else None
            step = KINDS[entry["kind"]](inputs=inputs, code=own, carried=carried.get(number), **entry["arguments"])
            step.number = number
            self.steps.append(step)
            if isinstance(step, Boundary):
                own_stage = step.own_stage(self.stages) if isinstance(step, BoundaryWithOwnStage) else None
                step.stage = self._add_stage(step.input, own_stage)
                self.stages[step.stage].is_before_spread = isinstance(step, Spread)
                step.splits_read = self.stages[step.stage].split_count or 0
            else:
                step.splits_read = sum(source.splits_read for source in inputs)
        self.last = self.stages[self._add_stage(self.steps[-1])]
        self._has_shorter_splits = sequence > 1 and self.last.split_length > 1 and self.last.may_split_by_batch
        """Than in sequence version 1."""
        if self._has_shorter_splits:
            self.last.split_length = 1
        for step in reversed(self.steps):
            for source in step.inputs:
                source.tolerant = (step.tolerant and not step.stops_failures) or step.catches_failures
        self.length = self.steps[-1].length
        # Shards are too many for a client to follow one by one, so workers interleave them.
        needs_worker = any(step.has_code or isinstance(step, Interleave) for step in self.last.steps)
        self.ends_in_client = bool(self.last.boundaries) and not needs_worker
        self.indexed = self.steps[-1].indexed
        """Whether every position is known by arithmetic alone."""
        self.over_named_mix: set[int] = set()
        """The named mixes, and the steps that read them other than by `repeat`."""
        for step in self.steps:
            reads_one = not isinstance(step, Repeat) and any(one.number in self.over_named_mix for one in step.inputs)
            if reads_one or (isinstance(step, Mix) and step.named):
                self.over_named_mix.add(step.number)

    def _add_stage(self, last: Step, stage: Stage | None = None) -> int:
        stage = stage or self._stage_class(len(self.stages), last, self.options.split_size)
        if self.sequence > 1 and any(isinstance(step, Fetch) for step in stage.steps):
            stage.split_length = 1  # a DataLoader's split is one batch
        self.stages.append(stage)
        stage.seed_number = last.seed_number(stage.number - self._stages_without_seed)
        self._stages_without_seed += self.sequence > 1 and _may_get_index(last)
        return stage.number

    @classmethod
    def of(cls, last: Step, options: Options, sequence: int = SEQUENCE_VERSION) -> "Plan":
        description: list[dict[str, Any]] = []
        code: list[Any] = []

        def describe(step: Step) -> int:
            inputs = [describe(source) for source in step.inputs]
            description.append({"kind": type(step).__name__, "inputs": inputs, "arguments": step.arguments})
            code.append(step.code)
            return len(description) - 1

        describe(last)
        return cls(description, options, code, sequence=sequence)

    @property
    def outline(self) -> str:
        """JSON that holds the steps, their plain arguments and their functions' names."""
        return self._outline_in(self.sequence)

    @property
    def lasting_outline(self) -> str:
        """`outline`, under the first sequence version that has these steps. A snapshot's key may include it."""
        return self._outline_in(self.sequence if self._has_steps_of_version_2 else 1)

    def _outline_in(self, sequence: int) -> str:
        options = dataclasses.asdict(self.options)
        return json.dumps({"version": sequence, "options": options, "steps": self._description})

    @property
    def _has_steps_of_version_2(self) -> bool:
        return any(
            isinstance(step, _NEW_IN_VERSION_2) or _may_get_index(step) or reads_huggingface_shards(step)
            for step in self.steps
        )

    @classmethod
    def from_outline(cls, outline: str, code: Sequence[Any] | None = None) -> "Plan":
        """Without `code`, the plan can do arithmetic on positions, and run a stage that has no code."""
        try:
            parts = json.loads(outline)
            sequence = parts["version"]
            is_known = sequence in range(1, SEQUENCE_VERSION + 1)
            if not is_known or not {step["kind"] for step in parts["steps"]} <= KINDS.keys():
                raise FailedPrecondition("the dataset was built by another release of dataservice than this process's")
            sources = [source for step in parts["steps"] for source in step["inputs"]]
            if len(parts["steps"]) > MAX_STEPS or sorted(sources) != list(range(len(parts["steps"]) - 1)):
                raise ValueError("its steps do not form a tree")
            return cls(parts["steps"], Options(**parts["options"]), code, sequence=sequence)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InvalidArgument(f"the dataset's outline is damaged: {error!r}") from error

    @functools.cached_property
    def paths(self) -> dict[int, str]:
        """By number, a name for each step that stays the same when a mix gains or loses members."""
        found = {}
        pending = [(self.steps[-1], "", 0)]
        while pending:
            step, branch, depth = pending.pop()
            found[step.number] = path = f"{branch}{depth}"
            if isinstance(step, Mix) or len(step.inputs) > 1:
                names = step.names if isinstance(step, Mix) and step.named else map(str, range(len(step.inputs)))
                pending += [(one, f"{path}{name!r}", 0) for one, name in zip(step.inputs, names, strict=True)]
            elif type(step) in _PASSED_OVER or isinstance(step, DeclareLength):
                found[step.number] += _PASSED_OVER.get(type(step), "=")
                pending.append((step.input, branch, depth))
            elif step.inputs:
                pending.append((step.input, branch, depth + 1))
        return found

    def variant(self, changes: str) -> "Plan":
        """The plan for the rest of an epoch that was resumed with a change, which `resume.py` describes as JSON."""
        if not changes:
            return self
        if changes not in self._variants:
            try:
                varied = self._vary(**json.loads(changes))
            except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
                raise InvalidArgument(f"the changes of a resumed epoch are damaged: {error!r}") from error
            varied.changes = changes
            self._variants = {**dict(list(self._variants.items())[-_KEPT_VARIANTS:]), changes: varied}
        return self._variants[changes]

    def naming_records(self, changes: str) -> "Plan":
        """A new copy of the variant, whose stages note the source records of their elements."""
        varied = self._vary(**json.loads(changes or NO_CHANGES), names_records=True)
        varied.changes = changes
        return varied

    def in_sequence(self, sequence: int) -> "Plan":
        """The variant that gives the order of that sequence version. The plan itself if its order is the same."""
        if sequence >= self.sequence or not (self._has_steps_of_version_2 or self._has_shorter_splits):
            return self
        return self.variant(json.dumps({"floor": 0, "carried": {}, "draws": {}, "sequence": sequence}))

    def _vary(
        self,
        floor: int,
        carried: dict[str, Any],
        draws: dict[str, int],
        sequence: int = SEQUENCE_VERSION,
        weights: dict[str, dict[str, int]] | None = None,
        excluded: dict[str, Any] | None = None,
        added: dict[str, Any] | None = None,
        names_records: bool = False,
    ) -> "Plan":
        """`weights` has new ones by the path of a mix.

        `state/steering.py` describes `excluded`, and `former_sources.py` describes `added`.
        """
        if sequence < self.sequence:
            former = Plan.of(in_version_1(self.steps[-1]), self.options, sequence)
            return former._vary(floor, carried, draws, names_records=names_records)
        description = self._with_weights(weights or {})
        code = [step.code for step in self.steps]
        own = {number: carried[path] for number, path in self.paths.items() if path in carried}
        grown = self.grown_sources(added or {})
        for source, entry in grown.items():
            leave_out_added(entry, source, self.steps_after(source), description, code)
            own[source.number] = entry
        if excluded:
            after = step_before_drop(self.steps[-1]).number + 1
            description = _with_drop(description, after)
            code[after:after] = [None, None]
            own = {(number + 2 if number >= after else number): value for number, value in own.items()}
        stage_class = TaggedStage if excluded or names_records else Stage
        plan = Plan(description, self.options, code, own, self.sequence, stage_class)
        plan.last.floor = floor
        plan.last.seed_number = draws.get("", plan.last.seed_number)
        for varied in plan.stages:  # with an exclusion, two stages divide the steps of the last
            varied.held = self.stages[min(varied.number, self.last.number)].held
        for step in plan.steps:
            if isinstance(step, Boundary):
                stage = plan.stages[step.stage]
                stage.seed_number = draws.get(plan.paths[step.number], stage.seed_number)
            else:
                step.rank = draws.get(plan.paths[step.number], step.rank)
        if excluded:
            plan._finish_dropping_stage(excluded["floor"])
        if stage_class is TaggedStage:
            plan._follow_records(excluded["calls"] if excluded else [], names_records, self)
        return plan

    def grown_sources(self, added: dict[str, Any]) -> dict[Step, dict[str, Any]]:
        """The entries of a variant's "added", by the sources of this plan that they hold for."""
        entries = ((step, added.get(self.paths[step.number])) for step in self.steps)
        return {step: entry for step, entry in entries if entry and entry["today"] == getattr(step, "listing", None)}

    def _finish_dropping_stage(self, floor: int) -> None:
        """Its time, and that of the stage after it, goes to the accounts of the job's plan (`run/stopwatch.py`)."""
        dropping = self.stages[-2]
        dropping.floor = floor
        drop = dropping.last.number
        renumbered = dict.fromkeys((drop, drop + 1, ~self.last.number), ~dropping.number)
        renumbered |= {step.number: step.number - 2 for step in self.steps[drop + 2 :]}
        dropping.renumbered = self.last.renumbered = renumbered

    def _with_weights(self, weights: dict[str, dict[str, int]]) -> list[dict[str, Any]]:
        description = list(self._description)
        for step in self.steps:
            if isinstance(step, Mix) and (shares := weights.get(self.paths[step.number])):
                entry = description[step.number]
                arguments = entry["arguments"] | {"weights": [shares[name] for name in step.names]}
                description[step.number] = entry | {"arguments": arguments}
        return description

    def _follow_records(self, calls: list[dict[str, Any]], names_records: bool, whole: "Plan") -> None:
        """The calls name records as `whole` does, which is the plan that this one is a variant of."""
        numbers = {whole.source_key(source): source.number for source in sources_of(whole.steps[-1])}
        exclusions = []
        for call in calls:
            edges = {}
            for key in call["records"].keys() & numbers.keys():
                gaps = added_records(self.steps[numbers[key]])
                edges[numbers[key]] = np.array(gaps.former_edges(call["records"][key]), np.int64)
            exclusions.append(Exclusion(edges, call["touched"], call["since"]))
        for stage in self.stages:
            if isinstance(stage, TaggedStage):
                own = exclusions if stage is not self.last else []
                stage.follow(self.paths[stage.head.number], self.steps_after(stage.last), own, names_records)

    def source_key(self, source: Step) -> str:
        """Names a source by its place and its contents. The name stays when a mix gains or loses members."""
        return f"{self.paths[source.number]} {getattr(source, 'listing', None) or source.length}"

    @functools.cached_property
    def _readers(self) -> dict[int, Step]:
        return {source.number: step for step in self.steps for source in step.inputs}

    def steps_after(self, step: Step) -> list[Step]:
        """The step that reads this one, and so on to the last."""
        later = []
        while step.number in self._readers:
            step = self._readers[step.number]
            later.append(step)
        return later

    @property
    def reshuffles(self) -> bool:
        shuffles = (step for step in self.steps if isinstance(step, Shuffle) or getattr(step, "shuffled", False))
        return any(step.arguments["reshuffle"] for step in shuffles)

    @property
    def draws(self) -> dict[str, int]:
        """By path, the numbers that go into seeds and that depend on the rest of the pipeline."""
        found = {"": self.last.seed_number}
        for step in self.steps:
            if isinstance(step, Boundary):
                found[self.paths[step.number]] = self.stages[step.stage].seed_number
            elif step.rank:
                found[self.paths[step.number]] = step.rank
        return found

    @property
    def has_declared_length(self) -> bool:
        return any(isinstance(step, DeclareLength) for step in self.steps)

    def find_generators(self) -> None:
        """Before a fork, so that each executor need not look."""
        for stage in self.stages:
            stage.held.find()

    def check_fresh(self) -> None:
        for step in self.steps:
            step.check_fresh()

    def check_count(self, count: int) -> None:
        """At the end of a whole epoch. `len()` takes an endless repeat to be endless, which it is not if empty."""
        if self.length not in (None, ENDLESS, count) and not self.has_declared_length:
            raise FailedPrecondition(
                f"the dataset ended after {count:,} elements, but its len() is {self.length:,}. The steps before a "
                "repeat() gave no element: look for a filter that drops everything, or for empty files"
            )

    def address(self, epoch: int, copy: int = 0) -> Address:
        """The stream that holds the dataset's elements."""
        return Address(self.last.number, 0, epoch, self.options.seed or 0, copy)

    def explain(self) -> str:
        size = "an unknown number of" if self.length is None else f"{self.length:,}"
        size = "endless" if self.length == ENDLESS else f"{size} elements"
        lines = [f"{size}, seed {self.options.seed or 0}, sequence version {self.sequence}"]
        for stage in self.stages:
            lines.append(f"stage {stage.number}, {self._placement(stage)}")
            lines.append(f"  {chain_of(stage.last)}")
        return _Text("\n".join(lines))

    def _placement(self, stage: Stage) -> str:
        if stage is self.last and self.ends_in_client:
            return "in the client"
        count = "" if stage.split_count is None else f"{stage.split_count:,} "
        samples = stage.split_length * stage.head.weight
        where = f"on workers, with {gpus} GPU{'s' if gpus > 1 else ''} each" if (gpus := stage.gpus) else "on workers"
        return f"{where}: {count}splits of {samples:,} sample{'s' if samples > 1 else ''}"


def _with_drop(description: list[dict[str, Any]], number: int) -> list[dict[str, Any]]:
    """With the steps that leave out excluded elements before the step of this number. From there on it is a chain."""
    added = [{"kind": kind.__name__, "arguments": {}} for kind in (DropExcluded, AfterExclusion)]
    chain = [*added, *description[number:]]
    return description[:number] + [entry | {"inputs": [own - 1]} for own, entry in enumerate(chain, number)]


def _may_get_index(step: Step) -> bool:
    return isinstance(step, StreamFiles) and step.may_get_index


def with_seeds_of_streams(step: Step) -> Step:
    """The same steps, with each stream of files counted in the seeds of later stages. Snapshots are stored so."""
    if isinstance(step, StreamFiles) and step.may_get_index:
        return dataclasses.replace(step, may_get_index=False)
    inputs = tuple(map(with_seeds_of_streams, step.inputs))
    return step if inputs == step.inputs else dataclasses.replace(step, inputs=inputs)


class _Text(str):
    """Shows as lines at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def revised(step: Step, former: Step) -> Step:
    """`step`, for a pipeline that ended in `former` under sequence version 1."""
    plan = Plan.of(former, Options(), sequence=1)
    return Revised(inputs=(step,), former=plan.outline, code=[one.code for one in plan.steps])


def in_version_1(step: Step) -> Step:
    """The steps that the same calls built under sequence version 1. The step itself if they are the same."""
    if isinstance(step, Revised):
        return Plan.from_outline(step.former, step.code).steps[-1]
    if reads_huggingface_shards(step):
        return as_one_huggingface_shard(step)
    inputs = tuple(map(in_version_1, step.inputs))
    if isinstance(step, (InterleaveIndexedFiles, Spread)):
        return inputs[0]
    return step if inputs == step.inputs else dataclasses.replace(step, inputs=inputs)


def chain_of(step: Step) -> str:
    if isinstance(step, Revised):
        return chain_of(step.input)
    if isinstance(step, Boundary) or not step.inputs:
        return step.explanation
    if len(step.inputs) == 1:
        return f"{chain_of(step.input)} -> {step.label}"
    return f"[{' | '.join(map(chain_of, step.inputs))}] -> {step.label}"
