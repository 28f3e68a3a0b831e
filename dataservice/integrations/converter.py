"""What becomes of an element between its frame and the loop: its leaves' framework, and its device."""

import operator
from collections.abc import Callable
from typing import Any

from dataservice import nest


class Converter:
    sends_ahead = False
    """Whether `send` is worth running ahead of the loop, in a thread."""

    def __init__(self, convert: Callable[[Any], Any] | None = None) -> None:
        self._convert = convert

    @property
    def suits_any_thread(self) -> bool:
        """Devices are chosen by each thread's own settings."""
        return type(self) is Converter

    def maker(self) -> Callable[[Any, int], Any]:
        """What takes an element from a container, and both sends and receives it."""
        if not self.suits_any_thread:
            return lambda content, index: self.receive(self.send(content[index]))
        if (convert := self._convert) is None:
            return operator.getitem
        return lambda content, index: nest.map_leaves(convert, content[index])

    def begin(self) -> None:
        """In the loop's thread, before each epoch."""

    def begin_sending(self) -> None:
        """In the thread that runs `send` ahead of the loop, when that starts."""

    def send(self, element: Any) -> Any:
        return element if self._convert is None else nest.map_leaves(self._convert, element)

    def receive(self, sent: Any) -> Any:
        """In the loop's thread."""
        return sent
