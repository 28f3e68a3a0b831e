import queue
import sys
import threading
from types import SimpleNamespace

import pytest
from support.processes import free_port, run_python

from dataservice import errors
from dataservice.coordination import Agent, GroupError
from dataservice.rpc import channel


def test_tasks_meet_share_values_and_end_together_twice(join, pool):
    def run(task):
        with join(task, 3) as agent:
            devices = agent.wait_for_all_tasks([f"gpu:{task}"])
            agent.insert_key_value(f"from/{task}", ["", b"", b"\xff"][task])
            values = [agent.get_key_value(f"from/{other}") for other in range(3)]
            for _ in range(5):
                agent.barrier("step")
            agent.on_error(failures.append)
        return devices, values

    failures = []
    for _ in range(2):
        assert list(pool.map(run, range(3))) == [([["gpu:0"], ["gpu:1"], ["gpu:2"]], ["", b"", b"\xff"])] * 3
    assert not failures
    assert "dataservice-heartbeat" not in [thread.name for thread in threading.enumerate()]


def test_threads_share_an_agent(join, pool):
    agent = join(0, 1)
    waiting = [pool.submit(agent.get_key_value, f"key/{number}") for number in range(6)]
    for number in range(6):
        agent.insert_key_value(f"key/{number}", str(number))
    assert [wait.result() for wait in waiting] == list("012345")


def test_a_calls_own_error_leaves_the_group_running(join):
    a, b = join(0, 2), join(1, 2)
    with pytest.raises(errors.DeadlineExceeded, match="task 1 did not arrive"):
        a.barrier("step", timeout=0.05)
    b.cancel_barrier("other", tasks=[0, 1])
    with pytest.raises(errors.Cancelled, match="cancelled by task 1"):
        a.barrier("other")
    a.insert_key_value("a/b", "1")
    with pytest.raises(errors.FailedPrecondition, match="already has the key"):
        b.insert_key_value("a/b", "2")
    b.delete_key_value("a")
    with pytest.raises(errors.DeadlineExceeded, match="inserted the key 'a/b'"):
        a.get_key_value("a/b", timeout=0.05)
    a.barrier("alone", tasks=[0])


def test_an_exception_in_one_task_reaches_the_others_waits_checks_and_callbacks(join, pool):
    waiter, trainer, heard = join(0, 3), join(1, 3), queue.Queue()
    trainer.on_error(lambda error: 1 / 0)
    trainer.on_error(heard.put)
    waiting = pool.submit(waiter.barrier, "step")
    with pytest.raises(MemoryError), join(2, 3):
        raise MemoryError("no room")
    for error in (waiting.exception(), heard.get(timeout=30)):
        assert isinstance(error, GroupError)
        assert error.source == 2
    with pytest.raises(GroupError, match="task 2 reported: MemoryError: no room"):
        trainer.check()
    trainer.on_error(heard.put)
    assert heard.qsize() == 1
    with pytest.raises(GroupError), trainer:
        pass


def test_a_clean_exit_is_a_shutdown(join, pool):
    other = pool.submit(join(1, 2).shutdown)
    with pytest.raises(SystemExit), join(0, 2):
        sys.exit(0)
    other.result()


def test_survivors_join_again_after_an_error_even_from_a_callback(join, pool):
    a, b, again = join(0, 2), join(1, 2), queue.Queue()
    a.on_error(lambda error: (a.reset(), again.put(join(0, 2))))
    b.report_error("a bad step")
    b.reset()
    assert list(pool.map(Agent.wait_for_all_tasks, [join(1, 2), again.get(timeout=30)])) == [[[], []]] * 2


def test_a_reset_ends_the_agents_waits_and_frees_its_place(join, pool):
    stays, leaves = join(0, 2), join(1, 2)
    waiting = pool.submit(leaves.get_key_value, "key")
    leaves.reset()
    with pytest.raises(errors.Cancelled, match="has left"):
        waiting.result()
    join(1, 2).insert_key_value("key", "value")
    assert stays.get_key_value("key") == "value"


def test_a_straggler_is_told_of_the_failed_shutdown(join):
    early, straggler, heard = join(0, 2), join(1, 2), queue.Queue()
    straggler.on_error(heard.put)
    with pytest.raises(GroupError, match=r"shutdown barrier timed out after 0\.05 s: task 1 did not arrive"):
        early.shutdown(timeout=0.05)
    assert heard.get(timeout=30).source == 1


def test_heartbeats_show_a_second_job_that_the_name_is_taken(join):
    running = join(0, 1, heartbeat_timeout=6)
    with pytest.raises(errors.FailedPrecondition, match="already running"):
        join(0, 1)
    running.shutdown()


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda agent: agent.barrier("step", timeout=0), errors.InvalidArgument),
        (lambda agent: agent.barrier("step", tasks=[]), errors.InvalidArgument),
        (lambda agent: agent.barrier("step", tasks=[-1]), errors.InvalidArgument),
        (lambda agent: agent.shutdown(timeout=float("inf")), errors.InvalidArgument),
        (lambda agent: agent.get_key_value("\udc80"), errors.InvalidArgument),
        (lambda agent: agent.insert_key_value("key", 1), TypeError),
        (lambda agent: agent.insert_key_value("key", bytes(2**20 + 1)), errors.ResourceExhausted),
        (lambda agent: agent.wait_for_all_tasks("gpu:0"), TypeError),
    ],
)
def test_a_bad_argument_is_refused_and_harms_nothing(join, call, kind):
    with join(0, 1) as agent:
        with pytest.raises(kind):
            call(agent)
        agent.barrier("step")


def test_another_protocol_version_is_refused(join, monkeypatch):
    monkeypatch.setattr(channel, "METADATA", ((channel.VERSION_KEY, "0"),))
    with pytest.raises(errors.FailedPrecondition, match="version 0"):
        join(0, 1)


def test_an_agent_waits_for_its_service_but_not_for_ever(join, pool, servers, host):
    port = free_port()
    service = SimpleNamespace(address=f"127.0.0.1:{port}")
    joining = pool.submit(join, 0, 1, service)
    with pytest.raises(errors.Unavailable, match=f"within 0.2 s: cannot reach the coordination service at .*{port}"):
        join(0, 1, service, timeout=0.2)
    servers.start(host, "--port", port)
    joining.result().shutdown()


def test_the_package_does_not_load_coordination():
    program = "import sys, dataservice; print({'grpc', 'dataservice.coordination'} & {*sys.modules})"
    assert run_python("-c", program).stdout == "set()\n"
