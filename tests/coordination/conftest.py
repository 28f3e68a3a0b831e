import contextlib
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import Servers

from dataservice.coordination import Agent

# The servers that host the service. Each test that needs one runs against each.
HOSTS = ["dispatcher", "coordination"]


@pytest.fixture(scope="session", params=HOSTS)
def host(request):
    return request.param


@pytest.fixture(scope="session")
def shared_service(host):
    with Servers() as servers:
        yield servers.start(host, "--port", 0)


@pytest.fixture
def own_service(host, servers):
    """For tests that harm it."""
    return servers.start(host, "--port", 0)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def join(shared_service, request, pool):
    """Makes agents in this test's group. They leave before `pool` ends, which frees its threads."""
    with contextlib.ExitStack() as agents:

        def make(task, size, service=shared_service, group=request.node.name, **options):
            options = {"timeout": 60, "heartbeat_timeout": 60, **options}
            agent = Agent(service.address, group, task=task, num_tasks=size, **options)
            agents.callback(agent.reset)
            return agent

        yield make


@pytest.fixture
def launch():
    with contextlib.ExitStack() as processes:

        def start(*arguments):
            command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
            process = processes.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
            )
            processes.callback(process.kill)
            return process

        yield start


@pytest.fixture
def task_process(shared_service, request, launch):
    """Starts a process that joins this test's group as `agent`, and then runs `body`."""

    def start(task, size, body="input()", heartbeat_timeout=60):
        program = f"""
            from dataservice.coordination import Agent
            agent = Agent({shared_service.address!r}, {request.node.name!r}, task={task}, num_tasks={size},
                          heartbeat_timeout={heartbeat_timeout})
            print("joined", flush=True)
        """
        process = launch("-c", textwrap.dedent(program) + "\n" + textwrap.dedent(body))
        assert process.stdout.readline() == "joined\n", process.stderr.read()
        return process

    return start
