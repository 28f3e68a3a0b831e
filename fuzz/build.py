"""Compiles the native parsers with sanitizers, into a folder of their own."""

import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "fuzz"
MODULES = (
    "decode",
    "example",
    "frame",
    "jpeg",
    "lines",
    "link",
    "memory",
    "planes",
    "resize",
    "routing",
    "rows",
    "tfrecord",
)

_SOURCES, _GENERATED = ROOT / "_native", ROOT / "build" / "cython" / "_native"
# All of UBSan would take half as long again to compile.
_SANITIZERS = "address,bounds,shift,signed-integer-overflow,integer-divide-by-zero"
_FLAGS = ["-O0", "-g1", "-w", "-shared", "-fPIC", f"-fsanitize={_SANITIZERS}", "-fno-sanitize-recover=all"]


def asan_library():
    path = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(path):
        sys.exit("This gcc has no AddressSanitizer. Install its libasan and libubsan packages")
    return path


def sanitized():
    """The folder of the modules."""
    # Whatever its command, setup.py runs Cython on the sources that have changed.
    generate = [sys.executable, "setup.py", "-q", "--version"]
    if not all(map(_is_generated, MODULES)) and subprocess.call(generate, cwd=ROOT, stdout=subprocess.DEVNULL):
        sys.exit("The C in build/cython is missing or old, and Cython failed. Run: pip install -e .")
    for module in MODULES:
        _compile(module, FOLDER / "native", _headers())
    return FOLDER / "native"


def planted():
    """A folder with a copy of the byte shuffle that goes one item too far."""
    headers = _headers()
    if "item < count" not in headers["planes.h"]:
        sys.exit("_native/planes.h no longer has the loop in which fuzz/build.py plants a fault")
    headers["planes.h"] = headers["planes.h"].replace("item < count", "item <= count")
    _compile("planes", FOLDER / "planted", headers)
    return FOLDER / "planted"


def _headers():
    return {path.name: path.read_text() for path in sorted(_SOURCES.glob("*.h"))}


def _is_generated(module):
    code = _GENERATED / f"{module}.c"
    sources = [_SOURCES / f"{module}.pyx", *_SOURCES.glob("*.pxd"), *(ROOT / "dataservice" / "_native").glob("*.pxd")]
    return code.exists() and code.stat().st_mtime >= max(source.stat().st_mtime for source in sources)


def _compile(module, folder, headers):
    files = {f"{module}.c": (_GENERATED / f"{module}.c").read_text(), **headers}
    flags = [*_FLAGS, f"-I{numpy.get_include()}", f"-I{sysconfig.get_path('include')}"]
    flags.append("-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION")
    digest, stamp = hashlib.sha256(repr((files, flags)).encode()).hexdigest(), folder / f"{module}.digest"
    if stamp.exists() and stamp.read_text() == digest:
        return
    folder.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    subprocess.run(["gcc", *flags, f"{module}.c", "-o", f"{module}.so"], cwd=folder, check=True)
    stamp.write_text(digest)
