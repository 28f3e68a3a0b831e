"""Searches files and errors for a planted value."""

import traceback
from pathlib import Path

from dataservice import pickling
from dataservice.dataset.primitives.failure import Failure


def files_holding(folder, value):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    assert files, f"{folder} is empty, so a search in it shows nothing"
    return [str(path.relative_to(folder)) for path in files if value.encode() in path.read_bytes()]


def everything_in(error):
    """All that can be learnt from an error: also from its hidden context, and from the form in which it is sent."""
    parts = []
    pending = [error]
    while pending:
        one = pending.pop()
        parts += [repr(one), repr(vars(one)), *traceback.format_exception(one)]
        parts.append(pickling.dumps(Failure(one, "")).decode("latin-1"))
        pending += [linked for linked in (one.__cause__, one.__context__) if linked is not None]
    return "\n".join(parts)
