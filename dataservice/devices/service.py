"""Serves `Devices.GetStatus`: where this task's devices sit."""

import socket
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from dataservice._protos.devices_pb2 import DevicesStatus, GetDevicesRequest
from dataservice.devices.gpu import Gpu
from dataservice.errors import FailedPrecondition
from dataservice.rpc import checksums
from dataservice.rpc.channel import VERSION_KEY
from dataservice.wire.messages import check_version


def status_of(gpus: Sequence[Gpu]) -> DevicesStatus:
    status = DevicesStatus(host=socket.gethostname())
    status.devices.add(name="CPU:0")
    for gpu in gpus:
        device = status.devices.add(name=gpu.name, uuid=gpu.uuid, numa_node=gpu.numa_node, bus=gpu.bus)
        for other in sorted(gpus, key=gpu.distance_to):
            if other is not gpu:
                device.links.add(device=other.name, kind=gpu.link_to(other))
    return status


def handlers(gpus: Callable[[], Sequence[Gpu]]) -> list[Any]:
    """For a gRPC server's `add_generic_rpc_handlers`. `gpus` gives the task's own, like `GpuAllocator.allowed`."""

    def get_status(request: GetDevicesRequest, context: Any) -> DevicesStatus:
        try:
            check_version(dict(context.invocation_metadata()).get(VERSION_KEY))
        except FailedPrecondition as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return status_of(gpus())

    method: Any = grpc.unary_unary_rpc_method_handler(get_status, GetDevicesRequest.FromString, checksums.serialize)
    return [grpc.method_handlers_generic_handler("dataservice.v1.Devices", {"GetStatus": method})]
