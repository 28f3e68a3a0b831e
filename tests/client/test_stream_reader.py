"""The reader's answers to single events. `tests/simulation` tries their interleavings."""

import pytest
from support.fake_job import frame_of

from dataservice import Dataset, errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.client.read.core import commands
from dataservice.client.read.core.job_client import JobClient
from dataservice.client.read.core.reader import JobView, ReaderSettings, State, StreamReader, WorkerView
from dataservice.client.read.core.sequence_policies import RoundRobinPolicy, SolePolicy
from dataservice.dataset.dataset import plan_of
from dataservice.dataset.run.feeder import SkipLog
from dataservice.dataset.state.split_log import SplitLog
from dataservice.wire.messages import error_message

PLAN = plan_of(Dataset.range(8).map(abs).with_options(split_size=2))


def job_with(*connections):
    """A connection's first letter stands for its task."""
    return JobView([WorkerView(ord(connection[0]), 0, connection) for connection in connections])


def reader_of(policy, *arguments, is_early=False):
    log = SplitLog(PLAN, PLAN.address(0))
    settings = ReaderSettings(JobClient(id=1), SkipLog(), "auto", budget=0, one_worker_each=False, stuck_seconds=10)
    reader = StreamReader(policy(log, log.recorder(log.address), *arguments), settings, is_early)
    change_workers(reader, "a", "b")
    return reader


def change_workers(reader, *connections, retired=()):
    reader.on_workers_changed(job_with(*connections), retired, now=0)
    reader.tick(now=0)


def sent(reader, action):
    """Takes the commands, and gives the requests of one kind by connection."""
    sends = [command for command in reader.commands if isinstance(command, commands.Send)]
    reader.commands.clear()
    return {connection: request for connection, request in sends if request.HasField(action)}


def arrives(reader, connection, split, splits=1):
    reader.on_frame(connection, GetElementResponse(), frame_of(PLAN, split, splits))


def taken(reader):
    chunks = iter(lambda: reader.take(now=0), None)
    return [chunk.content[index] for chunk in chunks for index in range(chunk.count)]


def test_frames_are_taken_in_order_and_a_split_that_came_twice_is_taken_once():
    reader = reader_of(SolePolicy)
    arrives(reader, "b", 1, splits=2)
    assert taken(reader) == []
    arrives(reader, "a", 0, splits=2)
    assert taken(reader) == [0, 1, 2, 3, 4, 5]
    assert [command.connection for command in reader.commands if isinstance(command, commands.Ack)] == ["a", "b"]


def test_a_lost_connection_starts_a_new_session_at_the_lowest_missing_split():
    reader = reader_of(SolePolicy)
    former = sent(reader, "subscribe")["a"].session
    arrives(reader, "a", 0)
    arrives(reader, "a", 2)
    change_workers(reader, "a", "b2")
    subscriptions = sent(reader, "subscribe")
    assert subscriptions.keys() == {"a", "b2"}
    assert all(one.subscribe.first_split == 1 and one.session != former for one in subscriptions.values())
    assert taken(reader) == [0, 1]


def test_a_worker_that_says_goodbye_or_joins_does_not_end_the_session():
    reader = reader_of(SolePolicy)
    session = sent(reader, "subscribe")["a"].session
    change_workers(reader, "a", "c", retired=["b"])
    assert {key: request.session for key, request in sent(reader, "subscribe").items()} == {"c": session}


def test_an_error_that_a_new_session_would_not_mend_is_raised():
    reader = reader_of(SolePolicy)
    reader.on_message("a", GetElementResponse(error=error_message(errors.Unavailable("gone"))), None, now=0)
    assert reader.state is State.CONNECTING
    with pytest.raises(errors.InvalidArgument, match="wrong"):
        reader.on_message("a", GetElementResponse(error=error_message(errors.InvalidArgument("wrong"))), None, now=0)


def test_a_rank_subscribes_only_once_the_dispatcher_has_named_the_session():
    reader = reader_of(RoundRobinPolicy, 2, 1)
    (call,) = reader.commands
    assert (call.method, reader.state) == ("JoinSession", State.JOINING)
    call.receiver.on_answer(pb.JoinSessionResponse(session=42))
    reader.tick(now=0)
    subscribe = sent(reader, "subscribe")["a"].subscribe
    assert (subscribe.shared_session, subscribe.stride, subscribe.phase, reader.state) == (42, 2, 1, State.READING)


@pytest.mark.parametrize("answers", [True, False])
def test_early_work_counts_only_if_every_worker_confirms_it(answers):
    reader = reader_of(SolePolicy, is_early=True)
    reader.begin()
    assert sent(reader, "begun").keys() == {"a", "b"}
    reader.on_message("a", GetElementResponse(fresh=True), None, now=0)
    assert reader.is_confirming_early_work
    if answers:
        reader.on_message("b", GetElementResponse(fresh=True), None, now=0)
    change_workers(reader, "a", retired=["b"])
    assert not reader.is_confirming_early_work
    assert reader.has_lost_early_work != answers
    assert reader.state is (State.READING if answers else State.CLOSED)
