"""A job without threads or sockets. The test plays the workers, so it decides what happens in which order."""

from types import SimpleNamespace

from dataservice import pickling
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.memory import Arena
from dataservice._protos.dispatcher_pb2 import TaskInfo
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.client.read.core.job_client import JobClient
from dataservice.client.read.core.reader import WorkerView
from dataservice.client.read.links import Links
from dataservice.client.read.meter import Meter
from dataservice.dataset.primitives.inputs import Inputs
from dataservice.dataset.primitives.scope import Scope
from dataservice.rpc.connection import Reply
from dataservice.wire.messages import notes_message

TASK = 7


def frame_of(plan, split, splits=1):
    """Of the plan's first stage, in epoch 0."""
    stage = plan.stages[0]
    address = plan.address(0)._replace(stage=0)
    arena = Arena()
    writer = FrameWriter(arena, address, split, pickling.dumps)
    outcome = stage.run(range(split, split + splits), stage.head.length, Scope(address, Inputs()), writer, bool)
    writer.finish(notes_message(outcome).SerializeToString())
    return Frame(bytes(arena.view()))


class FakeConnection:
    transport = "tcp"
    retired = False

    def __init__(self):
        self.requests = []

    def send(self, request):
        self.requests.append(request)

    def post(self, message, is_action):
        self.send(GetElementRequest.FromString(message))

    def flush(self):
        """`post` keeps nothing back."""

    @property
    def acked(self):
        return [request.ack_split for request in self.requests if request.HasField("ack_split")]


class FakeJob:
    """It has one worker."""

    trouble = None

    def __init__(self, plan):
        self.plan = plan
        self.client = JobClient(id=1)
        self.meter = Meter()
        self.connection = FakeConnection()
        self.links = Links(None, "auto", None)
        view = WorkerView(TASK, 0, self.connection)
        self.links.by_task[TASK] = SimpleNamespace(task=TaskInfo(task_id=TASK, executors=1), view=lambda: view)

    def receive_frame(self, split):
        """Does what a receiving thread does."""
        response = GetElementResponse(task_id=TASK, session=self.connection.requests[0].session)
        self.links.route(self.connection, Reply(response, frame_of(self.plan, split)))
