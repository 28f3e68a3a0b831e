"""The base of the classes that each give Dataset the methods of one topic.

Dataset imports those classes, so they cannot name it in their annotations. A method that keeps the element's type
returns `Same`. A method with a fixed element type returns one of the `DatasetOf...` variables, which Dataset fills in
where it lists its bases. A method whose element type follows from an argument is defined in Dataset itself.
"""

import functools
from typing import Any, TypeVar

from dataservice import arguments
from dataservice.dataset.building import dividing, spreading, stray_rows
from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.steps.boundary import positional
from dataservice.dataset.steps.chain import Chain
from dataservice.dataset.steps.step import Step, name_of

MAX_SEED = 2**64 - 1

Same = TypeVar("Same", bound="DatasetBase")
DatasetOfAny = TypeVar("DatasetOfAny")
DatasetOfArrays = TypeVar("DatasetOfArrays")
DatasetOfBytes = TypeVar("DatasetOfBytes")
DatasetOfDicts = TypeVar("DatasetOfDicts")
DatasetOfEncodedImages = TypeVar("DatasetOfEncodedImages")
DatasetOfImages = TypeVar("DatasetOfImages")
DatasetOfStr = TypeVar("DatasetOfStr")
DatasetOfStrDicts = TypeVar("DatasetOfStrDicts")


class DatasetBase:
    """Holds a pipeline's last step and its options, and makes the datasets that extend the pipeline."""

    def __init__(self, last: Step | Chain, options: Options) -> None:
        self._last = last
        self._options = options

    @property
    def _step(self) -> Step:
        if isinstance(self._last, Chain):
            self._last = self._last.build()
        return self._last

    @functools.cached_property
    def _plan(self) -> Plan:
        stray_rows.check(self._step)
        plan = Plan.of(spreading.with_spread_maps(self._step), self._options)
        dividing.check_seeds(self._step, plan)
        return plan

    @classmethod
    def _with(cls: type[Same], step: Step, options: Options) -> Same:
        """A new Dataset."""
        raise NotImplementedError

    @classmethod
    def _from_source(cls: type[Same], step: Step) -> Same:
        return cls._with(step, Options())

    def _ending_in(self: Same, step: Step) -> Same:
        """A dataset with the same options."""
        return self._with(step, self._options)

    def _then(self: Same, kind: type[Step], /, **fields: Any) -> Same:
        """Adds a step."""
        return self._ending_in(kind(inputs=(self._step,), **fields))

    def _index(self: Same, kind: type[Step], /, **fields: Any) -> Same:
        """Adds a step that needs the position of each element."""
        return self._ending_in(kind(inputs=(positional(self._step),), **fields))


def checked_name(argument: str, function: Any) -> str:
    """The function's name, for plans and errors. Raises if the argument is not callable."""
    arguments.function(argument, function)
    return name_of(function)
