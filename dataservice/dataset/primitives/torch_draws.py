"""Notices when the current thread draws from one of torch's global generators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch


class _Watch(dispatch.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, on_draw: Callable[[str], None]) -> None:
        super().__init__()
        self._on_draw = on_draw

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation would import the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if _may_draw(func) and _draws_globally(func, args, kwargs):
            self._on_draw(str(func.overloadpacket))
        return func(*args, **kwargs)


@functools.cache
def _may_draw(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())


def _draws_globally(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Dropout, attention and recurrent layers draw only in training, and only with a rate above 0."""
    parameters = operation._schema.arguments
    given = {parameter.name: parameter.default_value for parameter in parameters}
    given.update(zip(list(given), args, strict=False))
    given.update(kwargs)
    generator = given.get("generator")
    if generator is not None and generator._cdata != torch.default_generator._cdata:
        return False
    if given.get("train") is False or given.get("training") is False:
        return False
    rates = ("p",) if "dropout" in operation.name() else ("dropout", "dropout_p")
    return not any(given.get(rate) == 0 for rate in rates)


def watch_draws(on_draw: Callable[[str], None]) -> Callable[[], object]:
    """Calls `on_draw` with the operation's name before each draw, until the returned function is called."""
    # Not `with`, which also sets flags of the whole process, and so would turn off the program's torch.compile.
    mode = _Watch(on_draw)
    dispatch._push_mode(mode)
    return functools.partial(_leave, mode)


def _leave(mode: _Watch) -> None:
    """Holds `mode` while it is popped. If torch's stack holds the last reference, the pop can crash the process."""
    dispatch._pop_mode()
