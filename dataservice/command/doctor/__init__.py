"""`dataservice doctor` prints what a bug report needs, and what makes loaders slow on this machine."""

import argparse
import sys
from collections.abc import Callable, Iterator

from dataservice import redaction
from dataservice.command.doctor import machine, software, trial
from dataservice.command.doctor.finding import Finding
from dataservice.command.terminal import tame

_Section = Callable[[], Iterator[Finding]]

_SECTIONS: dict[str, _Section] = {
    "Versions": software.versions,
    "Settings": software.settings,
    "Fast paths": software.fast_paths,
    "Cores and limits": machine.cores_and_limits,
    "Cache": machine.cache,
    "GPUs": machine.gpus,
    "Trial": trial.run,
}
_FAILED = "failed"


def _findings(section: _Section) -> Iterator[Finding]:
    """The report matters most on a broken machine, so an error becomes a finding."""
    try:
        yield from section()
    except Exception as error:
        yield Finding(_FAILED, f"{type(error).__name__}: {error}")


def _print(line: str) -> None:
    print(tame(redaction.redact(line)), flush=True)


def main() -> None:
    argparse.ArgumentParser(
        "dataservice doctor",
        description="Prints what a bug report needs, and what makes loaders slow on this machine. It also runs a "
        "small pipeline on workers of its own. The report holds no secret. The exit status is 1 if a check failed.",
    ).parse_args()
    findings = []
    for title, section in _SECTIONS.items():
        _print(title)
        for finding in _findings(section):
            _print(f"  {finding.label:26} {finding.value}")
            findings.append(finding)
        _print("")
    advice = [finding.advice for finding in findings if finding.advice]
    _print("Advice" if advice else "Nothing was found that makes loaders slow.")
    for line in advice:
        _print(f"  - {line}")
    if any(finding.label == _FAILED for finding in findings):
        sys.exit("dataservice doctor: a check failed. See above")
