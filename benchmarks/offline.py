"""The environment and the namespaces that keep Ray, JAX and cloud clients from calling out. The tests use them too."""

import functools
import os
import subprocess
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


def sealed(private_folder: str = "/run") -> list[str]:
    """The command prefix that runs a program with only loopback, and with its own processes and host name.

    `private_folder` is an empty file system in there. The kernel ends every process inside when the program ends.
    """
    set_up = f"ip link set lo up && hostname localhost && mount -t tmpfs tmpfs {private_folder}"
    return [
        *("setpriv", "--pdeathsig", "KILL", "unshare"),
        *(["--map-root-user"] if os.geteuid() else []),
        *("--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"),
        *("sh", "-c", f'{set_up} && "$@"; exit $?', "sh"),
    ]


@functools.cache
def can_seal() -> bool:
    """It takes root or user namespaces, util-linux and iproute2."""
    try:
        return subprocess.run([*sealed(), "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
