"""Heartbeat timeouts are 60 s unless a test says otherwise, so what happens within PROMPTLY did not wait for one."""

import queue
import signal

import psutil
import pytest
from support.processes import wait_until

from dataservice.coordination import GroupError, membership
from dataservice.errors import InvalidArgument, Unavailable

pytestmark = pytest.mark.long

PROMPTLY = 15


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    threads = psutil.Process(process.pid).threads()
    wait_until(lambda: all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads))


def test_a_killed_task_is_noticed_at_once_and_its_job_can_run_again(join, task_process, pool):
    waiting = pool.submit(join(0, 2).barrier, "step")
    task_process(1, 2).kill()
    error = waiting.exception(PROMPTLY)
    assert "task 1 closed its connection" in str(error)
    assert error.source == 1
    list(pool.map(lambda task: join(task, 2).shutdown(), range(2), timeout=PROMPTLY))


def test_a_program_that_ends_without_a_shutdown_exits_and_fails_its_group(join, task_process):
    other, process = join(0, 2), task_process(1, 2, "pass")
    assert process.communicate(timeout=PROMPTLY) == ("", "")
    assert process.returncode == 0
    with pytest.raises(GroupError, match="task 1 closed its connection"):
        other.barrier("step", timeout=PROMPTLY)


def test_a_frozen_task_is_noticed_by_its_heartbeat_timeout_and_told_when_it_wakes(join, task_process):
    other, frozen = join(0, 2), task_process(1, 2, "agent.get_key_value('never')", heartbeat_timeout=1)
    freeze(frozen)
    with pytest.raises(GroupError, match="task 1 sent no heartbeat for 1 s"):
        other.barrier("step", timeout=PROMPTLY)
    frozen.send_signal(signal.SIGCONT)
    assert "task 1 sent no heartbeat for 1 s" in frozen.communicate(timeout=PROMPTLY)[1]


def test_a_dead_task_delays_no_other(join, task_process, pool):
    freeze(task_process(0, 3))
    reporter, other, heard = join(1, 3), join(2, 3), queue.Queue()
    other.on_error(heard.put)
    pool.submit(reporter.report_error, "a bad step").result(PROMPTLY)
    assert heard.get(timeout=PROMPTLY).source == 1
    assert pool.submit(other.shutdown).exception(PROMPTLY).source == 1
    list(pool.map(lambda task: join(task, 3).shutdown(), range(3), timeout=PROMPTLY))


def test_ctrl_c_interrupts_a_wait_and_tells_the_others(join, task_process):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        with agent:
            agent.barrier("step")
    """
    other, process = join(0, 2), task_process(1, 2, body)

    def has_arrived():
        """A barrier for other tasks is refused once the process waits at its own."""
        try:
            other.barrier("step", tasks=[0])
        except InvalidArgument:
            return True

    wait_until(has_arrived)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PROMPTLY)[1].endswith("KeyboardInterrupt\n")
    with pytest.raises(GroupError, match="task 1 reported: KeyboardInterrupt"):
        other.get_key_value("never")


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_the_end_of_the_service_ends_a_shutdown_and_reaches_idle_tasks(join, own_service, pool, end):
    ending, idle, heard = join(0, 2, own_service), join(1, 2, own_service), queue.Queue()
    idle.on_error(heard.put)
    shutdown = pool.submit(ending.shutdown)
    wait_until(shutdown.running)
    idle.barrier("a round trip, for the shutdown to arrive", tasks=[1])
    own_service.send_signal(end)
    for error in (shutdown.exception(PROMPTLY), heard.get(timeout=PROMPTLY)):
        assert isinstance(error, Unavailable)
        assert "lost the coordination service" in str(error)
    assert own_service.wait(PROMPTLY) == (0 if end == signal.SIGTERM else -end)


def test_a_frozen_service_ends_a_shutdown_after_its_margin_and_a_wait_after_a_heartbeat(
    join, own_service, pool, monkeypatch
):
    ending = join(0, 2, own_service)
    waiting = pool.submit(join(0, 1, own_service, group="other", heartbeat_timeout=3).get_key_value, "never")
    freeze(own_service)
    monkeypatch.setattr(membership, "MARGIN", 0.1)
    for wait in (pool.submit(ending.shutdown, timeout=0.1), waiting):
        with pytest.raises(Unavailable, match="did not answer in time"):
            wait.result(PROMPTLY)


def test_after_a_restart_old_agents_fail_and_new_ones_work(join, own_service, servers, host):
    old = join(0, 1, own_service)
    own_service.kill()
    own_service.wait()
    restarted = servers.start(host, "--port", own_service.address.split(":")[1])
    with pytest.raises(Unavailable, match="start the tasks again"):
        old.barrier("step")
    join(0, 1, restarted).shutdown()
