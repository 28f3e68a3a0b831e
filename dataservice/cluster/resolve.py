"""Turns a resolver, or the text that names one, into a dispatcher's address."""

import logging
import os
import time
from collections.abc import Callable

from dataservice.cluster.kubernetes import KubernetesClusterResolver, default_selector
from dataservice.cluster.launchers import TFConfigClusterResolver, TorchrunClusterResolver
from dataservice.cluster.ray_resolver import RayClusterResolver
from dataservice.cluster.resolver import DISPATCHER, ClusterResolver, SimpleClusterResolver, spec_of
from dataservice.cluster.slurm import SlurmClusterResolver
from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import DeadlineExceeded, InvalidArgument, NotFound, Unavailable
from dataservice.rpc.addresses import TLS_CA_VARIABLE, join_address, split_address, uses_tls

logger = logging.getLogger("dataservice")

FORMS = "HOST:PORT, slurm[://PORT], torchrun[://PORT], tf-config, ray[://NAME] or kubernetes[://SELECTOR]"
_REPORT_SECONDS = 30.0
_MAX_PAUSE = 5.0


def dispatcher_address(resolver: ClusterResolver) -> str:
    """Task 0 of the job `dispatcher`, as it is now."""
    spec = spec_of(resolver)
    source = type(resolver).__name__
    if DISPATCHER not in spec.jobs or 0 not in spec.task_indices(DISPATCHER):
        sizes = ", ".join(f"{spec.num_tasks(job)} in {job!r}" for job in spec.jobs) or "none"
        raise NotFound(f"{source} gives no task 0 of a job {DISPATCHER!r}. The tasks that it gives are: {sizes}")
    address = spec.task_address(DISPATCHER, 0)
    secure = uses_tls(address) or bool(os.environ.get(TLS_CA_VARIABLE) and not resolver._gives_protocol)
    try:
        return join_address(*split_address(address), secure)
    except InvalidArgument as error:
        raise InvalidArgument(f"{source} gives a dispatcher, but {error}") from None


def await_dispatcher(
    resolver: ClusterResolver,
    timeout: float | None = None,
    pause: Callable[[float], object] = time.sleep,
    clock: Callable[[], float] = time.monotonic,
) -> str:
    """Waits, with warnings, for a dispatcher that a scheduler may yet start. `pause` may raise to end the wait."""
    began = clock()
    report_at = 0.0
    seconds = 0.25
    while True:
        try:
            return dispatcher_address(resolver)
        except (NotFound, Unavailable) as error:
            if isinstance(error, NotFound) and not resolver._changes:
                raise
            waited = clock() - began
            if timeout is not None and waited >= timeout:
                raise DeadlineExceeded(f"no dispatcher was found within {timeout:g} s: {error}") from None
            if waited >= report_at:
                logger.warning("waiting for a dispatcher (%.0f s so far): %s", waited, error)
                report_at = waited + _REPORT_SECONDS
        pause(seconds if timeout is None else min(seconds, timeout - waited))
        seconds = min(2 * seconds, _MAX_PAUSE)


def resolver_named(text: str) -> ClusterResolver:
    """Reads one of `FORMS`, and asks nobody yet."""
    kind, _, detail = text.strip().partition("://")
    match kind.lower().replace("_", "-"), detail:
        case "slurm", _:
            return SlurmClusterResolver(port=_port(text, detail) if detail else None)
        case "torchrun", _:
            return TorchrunClusterResolver(port=_port(text, detail)) if detail else TorchrunClusterResolver()
        case "tf-config", "":
            return TFConfigClusterResolver()
        case "ray", _:
            return RayClusterResolver(detail) if detail else RayClusterResolver()
        case "kubernetes", _:
            return KubernetesClusterResolver({DISPATCHER: detail or default_selector(DISPATCHER)})
    try:
        return SimpleClusterResolver(ClusterSpec({DISPATCHER: [join_address(*split_address(text), uses_tls(text))]}))
    except InvalidArgument:
        raise InvalidArgument(f"{text!r:.200} is not an address or a resolver. Give {FORMS}") from None


def _port(text: str, detail: str) -> int:
    if not (detail.isascii() and detail.isdigit() and len(detail) <= 5):
        raise InvalidArgument(f"in {text!r:.200}, only a port may follow ://")
    return int(detail)


def resolve_dispatcher(text: str, pause: Callable[[float], object] = time.sleep) -> str:
    """The address that a worker's `--dispatcher` stands for."""
    return await_dispatcher(resolver_named(text), pause=pause)
