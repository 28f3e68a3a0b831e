"""Times a barrier of many simulated tasks over real gRPC: python benchmarks/coordination.py [--tasks 1000]

The service runs in a process of its own. The tasks are coroutines of this one, each with its own connection and
its own heartbeats, as an agent has. A barrier's time runs from the first call to the last answer, so it includes
this process's work for all tasks. The service's share is printed beside it, and so is the time of as many calls
that wait for nothing. Needs psutil.
"""

import argparse
import asyncio
import resource
import statistics
import subprocess
import sys
import time

import grpc
import psutil

from dataservice._protos import coordination_pb2 as pb
from dataservice.rpc import tokens
from dataservice.rpc.channel import VERSION_KEY
from dataservice.wire.messages import PROTOCOL_VERSION

TIMEOUT = 120.0
HEARTBEAT_TIMEOUT = 10.0
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class SimulatedTask:
    def __init__(self, address, task):
        self.task, self.channel = task, grpc.aio.insecure_channel(address, OWN_CONNECTION)
        token = tokens.explicit() or tokens.personal()
        self.metadata = (VERSION_KEY, str(PROTOCOL_VERSION)), ("authorization", f"Bearer {token.reveal()}")

    def begin(self, name, request):
        request.incarnation = self.task + 1
        method = self.channel.unary_unary(
            f"/dataservice.v1.Coordination/{name}", type(request).SerializeToString, pb.CoordinationReply.FromString
        )
        return method(request, timeout=TIMEOUT + 5, metadata=self.metadata)

    async def call(self, name, request):
        reply = await self.begin(name, request)
        if failure := reply.error.message or reply.group_error.message:
            raise RuntimeError(f"{name} of task {self.task}: {failure}")

    async def join(self, size):
        request = pb.RegisterTaskRequest(
            group="benchmark", task=self.task, num_tasks=size, heartbeat_timeout=HEARTBEAT_TIMEOUT, timeout=TIMEOUT
        )
        await self.call("RegisterTask", request)
        self.beating = asyncio.create_task(self.beat(phase=self.task / size))

    async def beat(self, phase):
        self.held = self.begin("Heartbeat", pb.TaskHeartbeatRequest())
        await asyncio.sleep(phase * HEARTBEAT_TIMEOUT / 3)
        while True:
            earlier, self.held = self.held, self.begin("Heartbeat", pb.TaskHeartbeatRequest())
            await asyncio.shield(earlier)  # cancelling a heartbeat would report this task as dead
            await asyncio.sleep(HEARTBEAT_TIMEOUT / 3)


async def measure(address, service, size, rounds):
    tasks = [SimulatedTask(address, task) for task in range(size)]

    async def report(title, act, repeats=1):
        times, cpu_before = [], sum(service.cpu_times()[:2])
        for _ in range(repeats):
            began = time.perf_counter()
            await asyncio.gather(*map(act, tasks))
            times.append(1000 * (time.perf_counter() - began))
        cpu = 1000 * (sum(service.cpu_times()[:2]) - cpu_before) / repeats
        print(f"{title:24}{statistics.median(times):12.1f}{min(times):10.1f}{max(times):10.1f}{cpu:18.1f}")

    def calling(method, message, **fields):
        return lambda task: task.call(method, message(**fields))

    print(f"{f'{size} tasks':24}{'median ms':>12}{'least':>10}{'most':>10}{'service CPU ms':>18}")
    devices = pb.GroupTaskDevices(names=["gpu:0"])
    await report("connect and register", lambda task: task.join(size))
    await report("meet", calling("WaitForAllTasks", pb.WaitForAllTasksRequest, devices=devices, timeout=TIMEOUT))
    await report("barrier", calling("Barrier", pb.BarrierRequest, name="step", timeout=TIMEOUT), rounds)
    await report("calls that do not wait", calling("DeleteKeyValue", pb.DeleteKeyValueRequest, key="none"), rounds)
    await report("shutdown", calling("ShutdownTask", pb.ShutdownTaskRequest, timeout=TIMEOUT))
    for task in tasks:
        task.beating.cancel()
    await asyncio.gather(*(task.channel.close(grace=5) for task in tasks))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = [sys.executable, "-m", "dataservice.coordination", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            address = service.stdout.readline().split()[-1]
            asyncio.run(measure(address, psutil.Process(service.pid), options.tasks, options.rounds))
        finally:
            service.terminate()


if __name__ == "__main__":
    main()
