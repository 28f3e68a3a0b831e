"""The step that keeps what a pipeline was in sequence version 1, where no rule can derive that from today's steps."""

from dataclasses import dataclass

from dataservice.dataset.steps.index import IndexStep


@dataclass(eq=False, kw_only=True, repr=False)
class Revised(IndexStep):
    """Passes its input on unchanged. A state of sequence version 1 finishes its epoch with `former` in its place.

    `code` is the code of the former steps.
    """

    former: str
    """An outline."""

    unsigned = ("former",)
    known_by_arguments = True

    @property
    def label(self) -> str:
        return self.input.label
