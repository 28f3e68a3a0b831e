"""Lets each member of a named mix go on from its own cursor, when the mix has other weights or members."""

import copy
from typing import Any

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.signature import Signature, signature_of
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import Shuffle
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition


class Remix:
    """Rewrites a cursor for the new plan. It adds to `carried`, and brings the mixes in `extra` up to date."""

    def __init__(
        self,
        plan: Plan,
        theirs: Signature,
        carried: dict[str, Any],
        extra: dict[str, Any],
        dormant: dict[str, Any],
        checks: dict[str, int],
        with_all_files: Signature,
    ) -> None:
        self._plan = plan
        self._theirs = theirs
        self._carried = carried
        self._ours = signature_of(plan)
        self._with_all_files = with_all_files
        """It differs from `plan`'s if this epoch leaves out files that were added to a source."""
        self._spans = extra.get("mixes", {})
        self._draws = extra.get("draws", {})
        self.dormant = copy.deepcopy(dormant)
        self.checks = dict(checks)
        self._changed = {
            path
            for path, shares in self._ours.mixes.items()
            if list(shares.items()) != list(theirs.mixes.get(path, shares).items())
        }

    def apply(self, cursor: Any) -> Any:
        return self._stream(self._plan.steps[-1], cursor)

    def _holds_change(self, step: Step) -> bool:
        return self._plan.paths[step.number] in self._changed or any(map(self._holds_change, step.inputs))

    def _stream(self, last: Step, cursor: Any) -> Any:
        if not self._holds_change(last):
            return cursor
        while not last.counted:
            last = last.input
        inner = self._step(last, cursor and cursor[3])
        return cursor and [*cursor[:3], inner]

    def _step(self, step: Step, cursor: Any) -> Any:
        if not self._holds_change(step):
            return cursor
        if isinstance(step, Mix) and step.may_change:
            return self._mix(step, cursor)
        if isinstance(step, Boundary):
            return self._stream(step.input, cursor)
        whole_shuffle = isinstance(step, Shuffle) and step.window is None
        if (
            len(step.inputs) > 1
            or isinstance(step, Mix)
            or whole_shuffle
            or step.number not in self._plan.over_named_mix
        ):
            raise FailedPrecondition(
                f"a mix cannot change in mid-epoch under {step.label}, which would repeat or lose samples. "
                "Apply that step to the members instead, or change the mix between epochs"
            )
        return self._step(step.input, cursor)

    def _mix(self, mix: Mix, cursor: Any) -> Any:
        if cursor is None:  # nothing has been taken from it
            return None
        path = self._plan.paths[mix.number]
        (start, members) = cursor
        before = self._theirs.mixes[path]
        low, high, exhausted, offsets = self._spans[path]
        after = {} if exhausted else mix.shares
        for name, source in zip(mix.names, mix.inputs, strict=True):
            if name in members:
                members[name][1] = self._step(source, members[name][1])
        if low == high:
            members = self._regroup(mix, path, {name: [offsets[name], own] for name, (_, own) in members.items()})
            start = low
            members = {} if exhausted else members
            phases = [[low, after]]
            self._spans[path][3] = {name: offset for name, (offset, _) in members.items()}
        else:
            self._check_replayable(mix, path, high - low)
            phases = self._carried.get(path, {"phases": [[0, before]]})["phases"]
            phases = [*(phase for phase in phases if phase[0] < high), [high, after]]
        self._carried[path] = {"first": [start, {name: at for name, (at, _) in members.items()}], "phases": phases}
        return [start, members]

    def _check_replayable(self, mix: Mix, path: str, pending: int) -> None:
        """What a later step holds of the mix is made again as it was, and the change follows that."""
        before = self._theirs.mixes[path]
        lost = [name for name in before if name not in mix.shares]
        returned = [name for name in mix.shares if name not in before and f"{path}{name!r}" in self.dormant]
        if lost or returned:
            raise FailedPrecondition(
                f"the dataset {(lost or returned)[0]!r} cannot {'leave' if lost else 'come back to'} its mix here, "
                f"since a later step had used only part of {pending} of the mix's elements. Give it a tiny weight "
                "instead, or shuffle, filter and pack the members rather than the mix"
            )

    def _regroup(self, mix: Mix, path: str, members: dict[str, Any]) -> dict[str, Any]:
        """A member that has ended has no entry, and stays ended."""
        before = self._theirs.mixes[path]
        for name in before.keys() - mix.shares.keys():
            branch = f"{path}{name!r}"
            self.dormant[branch] = {"member": members.get(name), "steps": _within(self._theirs.steps, branch)}
            for topic, table in self._tables().items():
                self.dormant[branch][topic] = own = _within(table, branch)
                for key in own:
                    del table[key]
        going_on = {}
        for name in mix.shares:
            member = members.get(name) if name in before else self._revive(f"{path}{name!r}")
            if member is not None:
                going_on[name] = member
        return going_on

    def _tables(self) -> dict[str, dict[str, Any]]:
        tables = {"draws": self._draws, "checks": self.checks, "carried": self._carried, "spans": self._spans}
        return tables | {"mixes": self._theirs.mixes}

    def _revive(self, branch: str) -> Any:
        kept = self.dormant.pop(branch, None)
        if kept is None:
            return [0, None]
        own_steps = [_within(signature.steps, branch) for signature in (self._ours, self._with_all_files)]
        if kept["steps"] not in own_steps or kept["mixes"] != _within(self._ours.mixes, branch):
            raise FailedPrecondition(
                f"the member {branch[branch.index(branch[-1]) :]} is not the dataset that left the mix under that "
                "name earlier in this epoch. Give it a new name, and it starts from its beginning"
            )
        for topic, table in self._tables().items():
            table.update(kept[topic])
        return kept["member"]


def _within(table: dict[str, Any], branch: str) -> dict[str, Any]:
    return {path: value for path, value in table.items() if path.startswith(branch)}
