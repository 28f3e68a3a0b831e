"""The methods of Dataset that describe a pipeline and its elements."""

from typing import Any

from dataservice.dataset.base import DatasetBase
from dataservice.dataset.building import printing
from dataservice.dataset.run import element_spec
from dataservice.dataset.snapshot.building import without_snapshots
from dataservice.dataset.steps.files import ReadIndexedFiles


class InspectionMethods(DatasetBase):
    """Only `element_spec` runs user code."""

    @property
    def element_spec(self) -> Any:
        """The structure of an element, with the `type`, `shape` and `dtype` of each leaf.

        The first use computes the first four elements in this process, and the last element if the dataset is indexed.
        An axis is None if those elements differ in it. Other elements may still have other shapes.

        Examples:
            >>> batches = Dataset.from_arrays({"x": [1.0, 2.0, 3.0], "name": ["a", "b", "c"]}).batch(2)
            >>> batches.element_spec
            {'x': float64[None], 'name': list[None]}
            >>> batches.element_spec["x"].shape
            (None,)

        Raises:
            FailedPrecondition: The dataset is empty.
        """
        if self._plan not in printing.known_specs:
            printing.known_specs[self._plan] = element_spec.examine(self._plan)
        return printing.known_specs[self._plan]

    @property
    def classes(self) -> list[str]:
        """The class of each label, for a dataset that is made from one `from_image_folder`.

        Examples:
            >>> Dataset.from_image_folder("pets").shuffle().classes
            ['cat', 'dog']

        Raises:
            AttributeError: The dataset has another source, or several sources.
        """
        step = without_snapshots(self._step)
        while len(step.inputs) == 1:
            step = step.input
        if not (isinstance(step, ReadIndexedFiles) and hasattr(step.code, "classes")):
            raise AttributeError("only a dataset that is made from one from_image_folder() has classes")
        return list(step.code.classes)

    def explain(self) -> str:
        """Describes how the pipeline will run. No element is computed.

        Examples:
            >>> print(Dataset.range(1000).shuffle().filter(bool).batch(4).explain())
            an unknown number of elements, seed 0, sequence version 2
            stage 0, on workers: 32 splits of 32 samples
              range(1000) -> shuffle() -> filter(bool)
            stage 1, in the client
              stage 0 -> batch(4)

        Returns:
            Text that lists each stage with its steps, where it runs, and the size of its splits.
        """
        return self._plan.explain()

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> printing.Summary:
        spec = printing.known_specs.get(self._plan) if "_plan" in vars(self) else None
        return printing.Summary("Dataset", self._step, self._options, spec)
