"""The base of the classes that give Dataset its file sources."""

from typing import TypeVar

from dataservice.dataset.steps.step import Step

Source = TypeVar("Source", bound="SourceMethods")


class SourceMethods:
    @classmethod
    def _from_source(cls: type[Source], step: Step) -> Source:
        raise NotImplementedError
