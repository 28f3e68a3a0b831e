from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

def redirect_builtins(
    random: Callable[[], float], getrandbits: Callable[[int], int], variable: ContextVar[Any]
) -> None: ...
def replace_function(method: Callable[..., Any], function: Callable[..., Any]) -> None: ...
