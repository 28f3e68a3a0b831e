"""Lets a `cache()` notice user code that asks for something which differs between epochs.

That is `ds.context()`, or a draw within a threaded call. The threads of a `map` inherit the watch of their caller.
"""

import contextvars


class Watch:
    """Within `with`, it is told of such requests. So are the watches around it."""

    def __init__(self) -> None:
        self.has_varied = False
        self._outer: Watch | None = None

    def __enter__(self) -> None:
        self._outer = _current.get()
        _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.set(self._outer)


_current: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("dataservice variation", default=None)


def note() -> None:
    watch = _current.get()
    while watch is not None:
        watch.has_varied = True
        watch = watch._outer
