"""Drives the state machine with a fake clock, in the way that the server does with a real one."""

import itertools

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination.call import Call
from dataservice.coordination.core import Coordinator


class Simulation:
    def __init__(self):
        self.now, self.calls = 0.0, []
        self.core = Coordinator(lambda: self.now)
        self._incarnations = itertools.count(1)

    def send(self, request):
        """Returns the call, whose `outcome` is None while it waits."""

        def deliver(outcome):
            assert call.outcome is None
            call.outcome = outcome

        call = Call(deliver)
        call.outcome, call.request, call.sent_at = None, request, self.now
        self.calls.append(call)
        self.core.receive(request, call)
        return call

    def waiting(self):
        return [call for call in self.calls if call.outcome is None]

    def advance(self, seconds):
        self.now += seconds
        timed = [call for call in self.waiting() if call.timeout is not None]
        for call in sorted(timed, key=lambda call: call.sent_at + call.timeout):
            if call.sent_at + call.timeout <= self.now:
                call.time_out()
        self.core.collect()

    def join(self, task, size, group="job", timeout=60, heartbeat_timeout=10):
        request = pb.RegisterTaskRequest(
            group=group, task=task, num_tasks=size, timeout=timeout, heartbeat_timeout=heartbeat_timeout
        )
        return Task(self, next(self._incarnations), request)

    def group(self, size, name="job"):
        return [self.join(task, size, name) for task in range(size)]


class Task:
    def __init__(self, simulation, incarnation, registration):
        self._simulation, self.incarnation = simulation, incarnation
        self.registration = self.send(registration)
        if self.registration.outcome == pb.CoordinationReply():
            self.beat()

    def send(self, request):
        request.incarnation = self.incarnation
        return self._simulation.send(request)

    def beat(self, knows_error=False):
        self.heartbeat = self.send(pb.TaskHeartbeatRequest(knows_error=knows_error))
        return self.heartbeat

    def kill(self):
        for call in self._simulation.waiting():
            if call.request.incarnation == self.incarnation:
                call.hang_up()

    def meet(self, *devices, timeout=5):
        return self.send(pb.WaitForAllTasksRequest(devices=pb.GroupTaskDevices(names=devices), timeout=timeout))

    def barrier(self, name="step", tasks=(), timeout=5):
        return self.send(pb.BarrierRequest(name=name, tasks=tasks, timeout=timeout))

    def cancel(self, name="step", tasks=()):
        return self.send(pb.CancelBarrierRequest(name=name, tasks=tasks))

    def insert(self, key, data=b"", overwrite=False):
        return self.send(pb.InsertKeyValueRequest(key=key, value=pb.StoredValue(data=data), overwrite=overwrite))

    def get(self, key, timeout=5):
        return self.send(pb.GetKeyValueRequest(key=key, timeout=timeout))

    def delete(self, key):
        return self.send(pb.DeleteKeyValueRequest(key=key))

    def report(self, message="out of memory"):
        return self.send(pb.ReportErrorToServiceRequest(message=message))

    def shutdown(self, timeout=5):
        return self.send(pb.ShutdownTaskRequest(timeout=timeout))

    def reset(self):
        return self.send(pb.ResetTaskRequest())


def passed(*calls):
    return all(isinstance(call.outcome, pb.CoordinationReply) for call in calls)


def waits(*calls):
    return all(call.outcome is None for call in calls)


def failed(call, kind, text=""):
    return isinstance(call.outcome, kind) and text in str(call.outcome)
