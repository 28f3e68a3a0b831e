"""The resolvers for launchers that describe the cluster in one environment variable."""

import json
import os
from typing import Any

from dataservice import arguments
from dataservice.cluster.resolver import DISPATCHER, DISPATCHER_PORT, ClusterResolver
from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.rpc.addresses import join_address


def variable(name: str, remedy: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise FailedPrecondition(f"the environment variable {name} is not set. {remedy}")
    return value


class TFConfigClusterResolver(ClusterResolver):
    """A resolver that reads the jobs from the key "cluster" of the JSON in the variable `TF_CONFIG`.

    For a worker or a command, write `--dispatcher tf-config`. `cluster_spec` raises `FailedPrecondition` if the
    variable is not set, and `InvalidArgument` if it has another form.

    Examples:
        >>> import os
        >>> from dataservice.cluster import TFConfigClusterResolver
        >>> os.environ["TF_CONFIG"] = '{"cluster": {"dispatcher": ["head:5050"]}}'  # as the launcher does
        >>> TFConfigClusterResolver().cluster_spec()
        ClusterSpec({'dispatcher': ['head:5050']})
    """

    def cluster_spec(self) -> ClusterSpec:
        example = '{"cluster": {"dispatcher": ["head:5050"]}}'
        text = variable("TF_CONFIG", f"Set it to JSON such as {example}")
        try:
            config = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"TF_CONFIG is not JSON: {error}") from None
        cluster = config.get("cluster", {}) if isinstance(config, dict) else None
        if not isinstance(cluster, dict):
            raise InvalidArgument(f"TF_CONFIG must have the form {example}, not {text!r:.200}")
        try:
            return ClusterSpec({job: _with_indices(job, tasks) for job, tasks in cluster.items()})
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"in TF_CONFIG, {error}") from None


def _with_indices(job: str, tasks: Any) -> Any:
    """JSON writes the indices of a sparse job as strings."""
    if not isinstance(tasks, dict):
        return tasks
    for key in tasks:
        if not (key.isascii() and key.isdigit()):
            raise InvalidArgument(f"the job {job!r} has the task index {key!r:.50}, which is not a whole number")
    return {int(key): address for key, address in tasks.items()}


class TorchrunClusterResolver(ClusterResolver):
    """A resolver for a dispatcher on the host of rank 0, which torchrun gives in the variable `MASTER_ADDR`.

    For a worker or a command, write `--dispatcher torchrun` or `--dispatcher torchrun://PORT`. `cluster_spec` raises
    `FailedPrecondition` if the variable is not set.

    Examples:
        >>> import os
        >>> from dataservice.cluster import TorchrunClusterResolver
        >>> os.environ["MASTER_ADDR"] = "node0"  # as torchrun does
        >>> TorchrunClusterResolver().cluster_spec()
        ClusterSpec({'dispatcher': ['node0:5050']})

    Args:
        port: The dispatcher's port.
    """

    def __init__(self, *, port: int = DISPATCHER_PORT) -> None:
        self._port = arguments.integer("port", port, 1, 65535)

    def cluster_spec(self) -> ClusterSpec:
        host = variable("MASTER_ADDR", "Start this program with torchrun, or set it to the host of rank 0")
        return ClusterSpec({DISPATCHER: [join_address(host.strip("[]"), self._port)]})
