"""In a notebook's kernel, an interrupt leaves a loader usable, and an edited module is picked up."""

import time
from pathlib import Path

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(startup_timeout=120)


def reply_to(request):
    while (reply := client.get_shell_msg(timeout=120))["parent_header"].get("msg_id") != request:
        pass
    return reply["content"]


def run(cell):
    reply = reply_to(client.execute(cell))
    assert reply["status"] == "ok", "\n".join(reply.get("traceback", ()))


def interrupt(cell):
    Path("hold").touch()
    request, deadline = client.execute(cell, stop_on_error=False), time.monotonic() + 120
    while not Path("reached").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    manager.interrupt_kernel()
    assert reply_to(request)["ename"] == "KeyboardInterrupt"
    Path("hold").unlink()
    Path("reached").unlink()


try:
    Path("steps.py").write_text("def scale(x):\n    return x\n")
    run("""
import os, psutil, time
import dataservice as ds
import steps

def hold(x):
    if x == 0 and os.path.exists("hold"):
        open("reached", "w").close()
        while os.path.exists("hold"):
            time.sleep(0.01)
    return x

def worker():
    return next(iter(ds.Dataset.range(1).map(lambda _: psutil.Process().parents()[2].pid).distribute(executors=1)))

before = worker()
numbers = ds.Dataset.range(64).map(steps.scale)
held = numbers.map(lambda x: x if ds.context().epoch else hold(x))  # not in an epoch that is computed early
loader, plain = held.distribute(executors=1), numbers.distribute(executors=1)
""")
    interrupt("for x in loader: pass")  # while it waits for the workers
    run("assert list(loader) == list(range(64))")
    interrupt("for x in plain: hold(x)")  # in the loop's body
    run("assert list(plain) == list(range(64))")
    run("assert worker() == before, 'the interrupt reached the servers'")
    Path("steps.py").write_text("def scale(x):\n    return 10 * x\n")
    run("assert list(ds.Dataset.range(3).map(steps.scale).distribute(executors=1)) == [0, 10, 20]")
    failed = reply_to(client.execute("list(numbers.map(lambda x: 1 // x).distribute(executors=1))"))
    assert failed["ename"] == "ZeroDivisionError"
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
