"""The sanitized process: gives each target its inputs, and judges what comes of them."""

import contextlib
import faulthandler
import importlib.util
import json
import random
import re
import signal
import sys
import traceback
import warnings
from pathlib import Path

from fuzz import findings
from fuzz.mutate import mutate

_CPU_SECONDS, _WALL_SECONDS = 10, 300  # for one input
_MAX_INPUT = 1 << 16
_VARYING = re.compile(r"[0-9]+|['\"].*['\"]", re.DOTALL)


class _Sanitized:
    """Finds a native module in the first of the folders that has it. The others are imported as usual."""

    def __init__(self, folders):
        self._folders = folders

    def find_spec(self, name, path, target=None):
        package, _, module = name.rpartition(".")
        for folder in self._folders if package == "dataservice._native" else ():
            if (file := Path(folder, f"{module}.so")).exists():
                return importlib.util.spec_from_file_location(name, file)
        return None


def _forbid_unpickling(event, _):
    if event == "pickle.find_class":
        raise SystemExit("a target began to unpickle its input")


class _Trial:
    def __init__(self, name, target, current):
        self.name, self.target, self._current = name, target, current
        self.accepted, self.faults = 0, set()

    def attempt(self, data):
        """What came of it, in words that similar inputs share. None if it was accepted."""
        self._current.set(self.name, data)
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        signal.alarm(_WALL_SECONDS)
        try:
            self.target.parse(data)
            self.accepted += 1
            outcome = None
        except Exception as error:
            outcome = _VARYING.sub("", str(error))[:100]
            if not self.target.is_clear(error):
                self._record(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        self._current.set()
        return outcome

    def _record(self, data, error):
        stack = traceback.extract_tb(error.__traceback__)
        fault = type(error), stack[-1].filename, stack[-1].lineno
        if fault not in self.faults:
            self.faults.add(fault)
            traceback.print_exception(error, limit=-4, chain=False)
            findings.report(self.name, data, f"{error!r:.200}")


def _seeded(trial, seed, scale):
    """An input with a new outcome is mutated further."""
    target, rng, outcomes = trial.target, random.Random(f"{trial.name} {seed}"), set()
    seeds, found, count = target.seeds(), [], round(target.inputs * scale)
    for data in seeds:
        # Or else the mutations would all stop at the first check.
        assert target.seal(data) == data, f"{trial.name} seals its inputs otherwise than its encoder"
        assert (outcome := trial.attempt(data)) is None, f"{trial.name} refuses a seed: {outcome}"
    for _ in range(count):
        data = mutate(rng, rng.choice(found if found and rng.random() < 0.3 else seeds), seeds, target.words)
        data = target.seal(data[:_MAX_INPUT]) if rng.random() < 0.95 else data
        if (outcome := trial.attempt(data)) not in outcomes:
            outcomes.add(outcome)
            found.append(data)
    accepted, refusals = trial.accepted - len(seeds), len(outcomes - {None})
    print(f"{trial.name:16} {count:7} inputs, {accepted:6} accepted, {refusals:3} kinds of refusal", flush=True)


def _guided(trial, seed, seconds):
    import atheris

    def attempt(data):
        trial.attempt(trial.target.seal(data))
        if trial.faults:
            raise SystemExit(1)

    for number, data in enumerate(trial.target.seeds()):
        Path("corpus").mkdir(exist_ok=True)
        Path("corpus", str(number)).write_bytes(data)
    flags = [f"-seed={seed + 1}", f"-max_total_time={seconds}", "-timeout=0", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup(["fuzz", "corpus", *flags], attempt)
    atheris.Fuzz()


def _instrumented():
    import atheris

    return atheris.instrument_imports(include=["dataservice"])


def main(targets, seed, scale, guided, replay, folders, current):
    sys.meta_path.insert(0, _Sanitized(folders))
    with _instrumented() if guided else contextlib.nullcontext():
        from fuzz.targets import TARGETS

    if unknown := set(targets) - set(TARGETS):
        sys.exit(f"There is no target {min(unknown)!r}. Choose from: {', '.join(TARGETS)}")
    sys.addaudithook(_forbid_unpickling)
    warnings.simplefilter("ignore")
    for limit in (signal.SIGPROF, signal.SIGALRM):  # either prints the stack and ends the process, also in native code
        faulthandler.register(limit, chain=True)
    trials = [_Trial(name, TARGETS[name], findings.Current(current)) for name in targets or TARGETS]
    for trial in trials:
        if replay:
            print(trial.attempt(Path(replay).read_bytes()) or "accepted")
        elif guided:
            _guided(trial, seed, guided)
        else:
            _seeded(trial, seed, scale)
    return any(trial.faults for trial in trials)


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
