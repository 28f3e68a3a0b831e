"""Measures scale-out: python benchmarks/scale.py [workers] [dispatcher]

`workers` reads a workload that waits from 1 to 16 real workers of one executor each.

`dispatcher` has one real dispatcher serve a round-robin job of simulated workers and consumers. Each is a coroutine of
this process with a connection of its own, and makes the calls of a real one at a real one's rate, but computes and
moves nothing. Latency is timed at the callers, so it includes this process's own queue. Needs psutil.
"""

import argparse
import asyncio
import collections
import itertools
import random
import resource
import statistics
import subprocess
import sys
import time

import grpc
import psutil

import dataservice as ds
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.rpc import checksums, tokens
from dataservice.rpc.channel import METADATA
from dataservice.wire.pace import RUNS_PER_EXECUTOR

SAMPLE_SECONDS = 0.005
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def fetch(index):
    time.sleep(SAMPLE_SECONDS)
    return index


def workers(options):
    dataset = ds.Dataset.range(10**9).map(fetch).batch(32)
    print(f"{'workers':>8}{'samples/s':>12}{'of linear':>12}")
    with ds.LocalCluster(0, executors=1) as cluster:
        started, alone = 0, None
        for count in (1, 2, 4, 8, 16):
            for _ in range(count - started):
                cluster.add_worker()
            started = count
            with dataset.distribute(cluster) as loader:
                batches = iter(loader)
                collections.deque(itertools.islice(batches, 12 * count), maxlen=0)
                began = time.perf_counter()
                samples = sum(map(len, itertools.islice(batches, 36 * count)))
                rate = samples / (time.perf_counter() - began)
            alone = alone or rate
            print(f"{count:8}{rate:12,.0f}{rate / alone / count:12.0%}", flush=True)


class Peer:
    def __init__(self, address, latencies):
        self.channel, self._latencies = grpc.aio.insecure_channel(address, OWN_CONNECTION), latencies
        self._metadata = (*METADATA, ("authorization", f"Bearer {(tokens.explicit() or tokens.personal()).reveal()}"))

    async def call(self, name, request, response=pb.Empty):
        began = time.perf_counter()
        method = self.channel.unary_unary(f"/dataservice.v1.Dispatcher/{name}", checksums.serialize)
        data = await method(request, timeout=120, metadata=self._metadata)
        self._latencies[name].append(time.perf_counter() - began)
        return response.FromString(checksums.without_checksum(data, required=True))


class Worker(Peer):
    task = None
    splits = 0
    report_seconds = 1.0

    async def beat(self, number, executors, joined):
        address = f"10.0.{number // 250}.{number % 250}:5051"
        endpoints = types_pb2.Endpoints(grpc=address, tcp=address + "0", shm="dataservice-" + "0" * 32)
        info = pb.WorkerInfo(worker_id=number + 1, address=address, endpoints=endpoints, executors=executors)
        for wait in itertools.chain([0], itertools.repeat(4.0)):
            tasks = [self.task.task_id] if self.task else []
            request = pb.WorkerHeartbeatRequest(worker=info, current_tasks=tasks, wait_seconds=wait)
            news = await self.call("WorkerHeartbeat", request, pb.WorkerHeartbeatResponse)
            self.task = next(iter(news.new_tasks), self.task)
            self.report_seconds = news.report_seconds
            joined.set()

    async def compute(self, session, executors, split_seconds):
        lease = RUNS_PER_EXECUTOR * executors // 2
        await asyncio.sleep(random.random() * lease * split_seconds / executors)
        while self.task is None:
            await asyncio.sleep(0.1)
        request = pb.GetSplitRequest(
            job_id=self.task.job_id,
            task_id=self.task.task_id,
            session=session.session,
            start=session.start,
            address=types_pb2.Address(),
            max_splits=lease,
            split_seconds=split_seconds,
            wait_seconds=1,
        )
        while True:
            due = time.perf_counter() + lease * split_seconds / executors
            self.splits += sum(one.splits for one in (await self.call("GetSplit", request, pb.GetSplitResponse)).leases)
            await asyncio.sleep(due - time.perf_counter())

    async def report(self):
        await asyncio.sleep(random.random() * self.report_seconds)
        while True:
            await asyncio.sleep(self.report_seconds)
            progress = pb.TaskProgress(
                task_id=self.task.task_id, splits_computed=self.splits, step_seconds=dict.fromkeys(range(5), 1.0)
            )
            await self.call("WorkerUpdate", pb.WorkerUpdateRequest(tasks=[progress]))


class Consumer(Peer):
    async def join(self, creation):
        self.id = (await self.call("GetOrCreateJob", creation, pb.GetOrCreateJobResponse)).job_client_id
        request = pb.JoinSessionRequest(job_client_id=self.id, address=types_pb2.Address())
        return await self.call("JoinSession", request, pb.JoinSessionResponse)

    async def follow(self, index):
        request = pb.GetTasksRequest(job_client_id=self.id, wait_seconds=1, machine=str(index // 8))
        request.consumer.CopyFrom(pb.Consumer(index=index, reading=True))
        request.usage.running_seconds = 1
        while True:
            request.known_version = (await self.call("GetTasks", request, pb.GetTasksResponse)).version


async def simulate(address, process, dataset_id, options):
    latencies, loops = collections.defaultdict(list), []
    began, crew = time.perf_counter(), [Worker(address, latencies) for _ in range(options.workers)]
    for number, worker in enumerate(crew):
        loops.append(asyncio.create_task(worker.beat(number, options.executors, joined := asyncio.Event())))
        await joined.wait()
    creation = pb.GetOrCreateJobRequest(
        dataset_id=dataset_id,
        processing_mode=types_pb2.DISTRIBUTED_EPOCH,
        job_key=pb.JobKey(name="benchmark"),
        num_consumers=options.consumers,
        remainder="drop",
    )
    ranks = [Consumer(address, latencies) for _ in range(options.consumers)]
    for index, rank in enumerate(ranks):
        session = await rank.join(creation)
        loops.append(asyncio.create_task(rank.follow(index)))
    print(
        f"{len(crew):,} workers and {len(ranks)} consumers joined, one by one, in {time.perf_counter() - began:.1f} s"
    )
    for worker in crew:
        loops += map(asyncio.create_task, [worker.compute(session, options.executors, options.split), worker.report()])
    await asyncio.sleep(options.seconds / 3)
    latencies.clear()
    began, cpu, splits = time.perf_counter(), sum(process.cpu_times()[:2]), sum(worker.splits for worker in crew)
    failed, _ = await asyncio.wait(loops, timeout=options.seconds, return_when=asyncio.FIRST_EXCEPTION)
    seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu
    for task in failed:
        task.result()
    wanted = len(crew) * options.executors / options.split
    print(f"leased {(sum(worker.splits for worker in crew) - splits) / seconds:,.0f} splits/s of {wanted:,.0f} wanted")
    print(f"dispatcher: {cpu / seconds:.0%} of a core, {process.memory_info().rss / 1e6:.0f} MB")
    print(f"{'call':16}{'a second':>10}{'median ms':>11}{'99% ms':>9}")
    for name, times in sorted(latencies.items()):
        held = name in ("GetTasks", "WorkerHeartbeat")  # until there is news
        figures = f"{1000 * statistics.median(times):11.1f}{1000 * statistics.quantiles(times, n=100)[-1]:9.1f}"
        print(f"{name:16}{len(times) / seconds:10.0f}{'' if held else figures}")
    for task in loops:
        task.cancel()
    await asyncio.gather(*loops, return_exceptions=True)
    await asyncio.gather(*(peer.channel.close() for peer in crew + ranks))


def dispatcher(options):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = [sys.executable, "-m", "dataservice.dispatcher", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            dataset_id = ds.register_dataset(address, ds.Dataset.range(10**12).shuffle().map(fetch).batch(256))
            asyncio.run(simulate(address, psutil.Process(server.pid), dataset_id, options))
        finally:
            server.terminate()


if __name__ == "__main__":
    parts = {"workers": workers, "dispatcher": dispatcher}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts))
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--consumers", type=int, default=256)
    parser.add_argument("--executors", type=int, default=8, help="of each simulated worker")
    parser.add_argument("--split", type=float, default=1.0, help="the seconds that a simulated split takes")
    parser.add_argument("--seconds", type=float, default=20.0)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(parts)}")
    for part in arguments.parts:
        parts[part](arguments)
