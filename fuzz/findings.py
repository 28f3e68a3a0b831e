"""Keeps the inputs that made a parser fail."""

import hashlib
import os
import shlex
import struct
import sys

from fuzz.build import FOLDER, ROOT

_HEAD = struct.Struct("<32sI")


class Current:
    """The input under way, in a file that outlives a crash."""

    def __init__(self, path):
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)

    def set(self, target="", data=b""):
        os.pwrite(self._descriptor, _HEAD.pack(target.encode(), len(data)) + data, 0)

    @staticmethod
    def left_in(path):
        if not path.exists() or not (stored := path.read_bytes()).strip(b"\0"):
            return None
        name, size = _HEAD.unpack_from(stored)
        return (name.rstrip(b"\0").decode(), stored[_HEAD.size :][:size]) if name[0] else None


def report(target, data, fault):
    path = FOLDER / "failures" / f"{target}-{hashlib.sha256(data).hexdigest()[:12]}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    command = shlex.join([sys.executable, str(ROOT / "fuzz" / "run"), target, "--replay", str(path)])
    print(f"FAILED {target}: {fault}\n  Replay: {command}", flush=True)
