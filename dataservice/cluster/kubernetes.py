"""Finds the pods of a cluster through the Kubernetes API."""

import importlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dataservice import arguments, errors
from dataservice.cluster.resolver import DISPATCHER, DISPATCHER_PORT, WORKER, ClusterResolver
from dataservice.cluster.spec import ClusterSpec
from dataservice.rpc.addresses import join_address

PAGE_SIZE = 500
_TIMEOUT = 10.0
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def default_selector(job: str) -> str:
    return f"app.kubernetes.io/name=dataservice,app.kubernetes.io/component={job}"


class KubernetesClusterResolver(ClusterResolver):
    """A resolver that lists the IP addresses of the Ready pods in one Kubernetes namespace.

    It needs `pip install kubernetes`. In a pod it uses the service account, which must be allowed to list pods.
    Elsewhere it uses `KUBECONFIG` or `~/.kube/config`. A loader waits for a dispatcher that is not there yet. For a
    worker or a command, write `--dispatcher kubernetes` or `--dispatcher kubernetes://SELECTOR`.

    Pods are sorted by name, with "w-9" before "w-10", and those that are being deleted are left out. A pod that is
    replaced gets another IP address. A run that must outlive the dispatcher's pod should use the Service's address.

    `cluster_spec` reads 500 pods a request, and waits 10 seconds for each. It raises `Unavailable` if the API server
    cannot be reached, `FailedPrecondition` if the package, the credentials or the permission is missing, and
    `InvalidArgument` if the server refuses a selector.

    Examples:
        >>> from dataservice.cluster import KubernetesClusterResolver
        >>> resolver = KubernetesClusterResolver({"dispatcher": "app=my-dispatcher"}, namespace="training")
        >>> loader = Dataset.range(100).distribute(resolver)  # doctest: +SKIP

    Args:
        jobs: A label selector for each job's name. The default matches the "dispatcher" and "worker" of the manifests
            in `deploy/kubernetes`.
        namespace: The namespace of the pods. By default it is this pod's, or that of the kubeconfig's current context.
        port: The port of a pod that has no container port named "grpc".

    Raises:
        InvalidArgument: A selector is empty, or `namespace` is not a valid name.
    """

    _changes = True

    def __init__(
        self, jobs: Mapping[str, str] | None = None, *, namespace: str | None = None, port: int = DISPATCHER_PORT
    ) -> None:
        if jobs is None:
            jobs = {job: default_selector(job) for job in (DISPATCHER, WORKER)}
        if not isinstance(jobs, Mapping):
            raise TypeError(f"jobs must be a dict from names to label selectors, not {type(jobs).__name__}")
        for job, selector in jobs.items():
            arguments.text("a job's name", job)
            if not arguments.text(f"the selector of the job {job!r}", selector).strip():
                raise errors.InvalidArgument(f"the selector of the job {job!r} is empty, and would match every pod")
        if namespace is not None and not re.fullmatch("[a-z0-9-]{1,63}", arguments.text("namespace", namespace)):
            raise errors.InvalidArgument(f"{namespace!r:.100} is not the name of a Kubernetes namespace")
        self._jobs = dict(jobs)
        self._namespace = namespace
        self._port = arguments.integer("port", port, 1, 65535)

    def cluster_spec(self) -> ClusterSpec:
        client, default_namespace = _connect()
        cluster = {}
        with client:
            for job, selector in self._jobs.items():
                pods = filter(_is_ready, _pods(client, self._namespace or default_namespace, selector))
                cluster[job] = [self._address(pod) for pod in sorted(pods, key=_name_with_numbers)]
        return ClusterSpec(cluster)

    def _address(self, pod: Any) -> str:
        ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", ()))
        named = (port["containerPort"] for port in ports if port.get("name") == "grpc")
        return join_address(pod["status"]["podIP"], next(named, self._port))


def _is_ready(pod: Any) -> bool:
    status = pod.get("status", {})
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", ()))
    return ready and bool(status.get("podIP")) and not pod["metadata"].get("deletionTimestamp")


def _name_with_numbers(pod: Any) -> list[str | int]:
    """So that a StatefulSet's worker-10 comes after its worker-9."""
    return [int(part) if part.isdigit() else part for part in re.split("([0-9]+)", pod["metadata"]["name"])]


def _library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise errors.FailedPrecondition(
            "KubernetesClusterResolver needs kubernetes (the extra 'kubernetes'). Run: pip install kubernetes"
        ) from error


def _connect() -> tuple[Any, str]:
    """A client with the current credentials, since tokens rotate, and the namespace that goes with them."""
    client = _library("kubernetes.client")
    config = _library("kubernetes.config")
    settings = client.Configuration()
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    settings.retries = False
    try:
        if in_pod:
            config.load_incluster_config(client_configuration=settings)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            path = os.environ.get("KUBECONFIG") or "~/.kube/config"
            config.load_kube_config(path, client_configuration=settings)
            namespace = config.list_kube_config_contexts(path)[1]["context"].get("namespace", "default")
    except Exception as error:  # a damaged file gives whatever its parser raises
        source = "this pod's service account" if in_pod else "a kubeconfig file, and this is not a pod"
        raise errors.FailedPrecondition(f"cannot read Kubernetes credentials from {source}: {error}") from None
    return client.ApiClient(settings), namespace


def _pods(connection: Any, namespace: str, selector: str) -> Iterator[Any]:
    client = _library("kubernetes.client")
    urllib3 = _library("urllib3")
    server = f"the Kubernetes API server at {connection.configuration.host}"
    token = None
    while True:
        try:
            answer = client.CoreV1Api(connection).list_namespaced_pod(
                namespace,
                label_selector=selector,
                limit=PAGE_SIZE,
                _continue=token,
                _preload_content=False,  # its classes for a pod are many times slower than JSON
                _request_timeout=(_TIMEOUT, _TIMEOUT),
            )
            page = json.loads(answer.data)
        except client.ApiException as error:
            raise _refusal(error, f"{server} did not list the pods {selector!r} of {namespace!r}") from None
        except urllib3.exceptions.HTTPError as error:
            raise errors.Unavailable(f"cannot reach {server}: {error}") from None
        yield from page["items"]
        if not (token := page["metadata"].get("continue")):
            return


def _refusal(error: Any, what: str) -> errors.DataServiceError:
    try:
        reason = json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):
        reason = error.reason
    if error.status == 400:
        return errors.InvalidArgument(f"{what}: {reason}")
    if error.status == 403:
        return errors.FailedPrecondition(f"{what}: {reason}. Bind the account to a Role that may list pods")
    if error.status in (401, 404) or "CERTIFICATE_VERIFY_FAILED" in str(reason):
        return errors.FailedPrecondition(f"{what}: {reason}")
    return errors.Unavailable(f"{what}: {reason}")
