"""Warnings that many threads may have cause for at the same moment."""

import logging

logger = logging.getLogger("dataservice")

_first_callers: dict[str, object] = {}


def warn_once(message: str) -> None:
    """Logs each distinct message once in a process."""
    caller = object()
    if _first_callers.setdefault(message, caller) is caller:
        logger.warning("%s", message)
