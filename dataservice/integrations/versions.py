"""The oldest version of each framework that works. `.ci/oldest` tests these."""

import re
import sys

from dataservice.errors import FailedPrecondition

OLDEST = {
    "accelerate": "1.3.0",
    "lightning": "2.5.3",
    "pytorch_lightning": "2.5.3",
    "torch": "2.4.0",
    "transformers": "4.52.1",
}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_imported(*modules: str) -> None:
    """Raises if the program has imported one of these modules, and its package is too old."""
    for module in modules:
        package = module.partition(".")[0]
        version = str(getattr(sys.modules[package], "__version__", "")) if module in sys.modules else ""
        if version and _numbers(version) < _numbers(OLDEST[package]):
            raise FailedPrecondition(
                f"this program has imported {package} {version}, and dataservice's loaders need {OLDEST[package]} or "
                f"later. Upgrade it: pip install -U {package}"
            )
