"""The environment that keeps Ray, JAX and the cloud clients from calling out. The tests use it too."""

import os
from pathlib import Path

_SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray probes for its own address
    "RAY_USAGE_STATS_ENABLED": "0",
}
_FOREIGN = ("AWS_", "HF_", "KUBE", "RAY_", "SLURM_")


def offline_environment(home: str | Path, dropped: tuple[str, ...] = ()) -> dict[str, str]:
    """This process's, with an empty folder as its home, and without the variables that start with `dropped`."""
    # Where this file exists, Ray's head does not ask the clouds' metadata addresses where it is.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(_FOREIGN + dropped) or name.lower().endswith("_proxy"))
    }
    return kept | _SETTINGS | {"HOME": str(home)}
