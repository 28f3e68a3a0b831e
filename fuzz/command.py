"""Builds the modules, starts the process that parses, and saves the input that ends it."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzz import build, findings

_LIMITS = "max_allocation_size_mb=256:hard_rss_limit_mb=2048"


def main():
    parser = argparse.ArgumentParser(description="Feeds damaged input to dataservice's parsers.")
    parser.add_argument("targets", nargs="*", help="by default, all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each target's number of inputs")
    parser.add_argument("--guided", type=int, metavar="SECONDS", help="let atheris steer one target for so long")
    parser.add_argument("--replay", type=os.path.abspath, metavar="FILE", help="give one target this input")
    options = parser.parse_args()
    if (options.guided or options.replay) and len(options.targets) != 1:
        parser.error("--guided and --replay need exactly one target")

    folders = [] if options.guided else [build.sanitized()]
    status, last, _ = _parse(vars(options), folders)
    if last is not None:
        findings.report(*last, f"the process ended with status {status}")
    if status or options.targets:
        return int(bool(status))

    # A run of everything also shows that it could have failed.
    _, last, log = _parse({**vars(options), "targets": ["planes"]}, [build.planted(), *folders], subprocess.PIPE)
    if last is None or "AddressSanitizer: heap-buffer-overflow" not in log:
        sys.exit(f"{log}The planted off-by-one was missed, so this run proves nothing")
    print("The planted off-by-one was caught.")
    return 0


def _atheris_library():
    """gcc's AddressSanitizer would swallow the coverage. This one cannot load modules that were built for gcc's."""
    if (spec := importlib.util.find_spec("atheris")) is None:
        sys.exit("--guided needs atheris. Run: pip install atheris")
    return str(Path(spec.origin).parent.parent / "asan_with_fuzzer.so")


def _parse(options, folders, stderr=None):
    """The exit status, the target and input that were under way if it died, and what `stderr` caught."""
    with tempfile.TemporaryDirectory() as scratch:
        current = Path(scratch, "current")
        # Noting where each block was allocated is slow, so only a replay does it.
        stacks = 30 if options["replay"] else 0
        environment = {
            **os.environ,
            "LD_PRELOAD": _atheris_library() if options["guided"] else build.asan_library(),
            "ASAN_OPTIONS": f"detect_leaks=0:quarantine_size_mb=16:malloc_context_size={stacks}:{_LIMITS}",
            "UBSAN_OPTIONS": "print_stacktrace=1",
            "PYTHONMALLOC": "malloc",
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join([str(build.ROOT), str(build.ROOT / "tests"), *sys.path]),
            "OPENBLAS_NUM_THREADS": "1",
            "DATASERVICE_CACHE": scratch,
        }
        order = json.dumps({**options, "folders": list(map(str, folders)), "current": str(current)})
        command = [sys.executable, "-m", "fuzz.engine", order]
        done = subprocess.run(command, env=environment, cwd=scratch, stderr=stderr, text=True)
        return done.returncode, findings.Current.left_in(current) if done.returncode else None, done.stderr
