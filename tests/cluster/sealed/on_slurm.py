"""The batch script, on a controller and three nodes that each have their own name and address."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.isolation import add_hosts
from support.processes import is_gone, wait_until, write_script

from dataservice.cluster import SlurmClusterResolver

SCRIPT = Path(__file__).parents[3] / "deploy/slurm/train.sbatch"
NODES = {"gpu1": "192.0.2.1", "cpu09": "192.0.2.9", "cpu10": "192.0.2.10"}
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,batch_sched_delay=0
MessageTimeout=60
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
NodeName=gpu1 Port=7001 CPUs=8 Gres=gpu:1
NodeName=cpu09 Port=7009 CPUs=2
NodeName=cpu10 Port=7010 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""

TRAINER = """
import json, os, signal, sys, time
import psutil
import dataservice as ds
from dataservice.cluster import SlurmClusterResolver
from dataservice.cluster.resolve import dispatcher_address

address = dispatcher_address(SlurmClusterResolver())
with ds.DispatcherClient(address, timeout=120) as dispatcher:
    dispatcher.initialize()
    while len(workers := dispatcher.get_workers()) < 2:
        time.sleep(0.05)
commands = {process.pid: " ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])}
assert not any(os.environ["DATASERVICE_TOKEN"] in command for command in commands.values())
victim = next(pid for pid, line in commands.items() if line.startswith(f"{sys.executable} -m dataservice.worker --"))

data, seen = ds.Dataset.range(2000).shuffle().map(lambda x: x * x), []
for element in data.distribute(address, timeout=120):
    seen.append(element)
    if len(seen) == 100:
        os.kill(victim, signal.SIGKILL)
assert seen == list(data)
with open("report.json", "w") as file:
    hosts = sorted(worker.address.split(":")[0] for worker in workers)
    json.dump({"address": address, "hosts": hosts, "arguments": sys.argv[1:], "environment": dict(os.environ)}, file)
sys.exit(7)
"""


def output(*command):
    time.sleep(0.1)  # each question is a process
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    """Its daemons end with the namespace."""
    folder = tmp_path_factory.mktemp("slurm")
    add_hosts(folder, NODES)
    (folder / "slurm.conf").write_text(SETTINGS)
    (folder / "gres.conf").write_text("NodeName=gpu1 Name=gpu File=/dev/null\n")
    os.environ |= {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable}
    for name in ("munge", "state", *(f"spool-{node}" for node in NODES)):
        os.mkdir(f"/run/{name}")
    Path("/run/munge/key").write_bytes(os.urandom(128))
    files = [f"--{kind}-file=/run/munge/{kind}" for kind in ("key", "log", "pid", "seed")]
    subprocess.run(["munged", "--force", *files], check=True)
    subprocess.Popen(["slurmctld", "-D"])
    for node in NODES:
        subprocess.Popen(["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec slurmd -D -N "$0"', node])
    wait_until(lambda: output("sinfo", "--noheader", "--format=%D %t") == "3 idle", 120)


def submit(folder, *command):
    """With two small workers, and otherwise as the script asks."""
    sizes = [":", "--ntasks=2", "--ntasks-per-node=1", "--cpus-per-task=2"]
    arguments = ["sbatch", "--parsable", "--output=log", *sizes, SCRIPT, *command]
    return subprocess.check_output(arguments, cwd=folder, text=True).strip()


def servers():
    return [process for process in psutil.process_iter(["cmdline"]) if "dataservice." in str(process.info["cmdline"])]


def ending(job):
    wait_until(lambda: not output("squeue", "--noheader"), 150)
    wait_until(lambda: all(map(is_gone, servers())))
    return output("scontrol", "--oneliner", "show", "job", f"{job}+0")


def test_a_trainer_outlives_a_worker_and_ends_the_job_with_its_status(tmp_path, monkeypatch):
    job = submit(tmp_path, sys.executable, write_script(tmp_path, TRAINER), "two words", "$HOME")
    assert " ExitCode=7:0 " in ending(job), (tmp_path / "log").read_text()
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["address"] == f"gpu1:{20_000 + int(job)}"
    assert report["hosts"] == ["cpu09", "cpu10"]
    assert report["arguments"] == ["two words", "$HOME"]
    assert report["environment"]["DATASERVICE_TOKEN"] not in (tmp_path / "log").read_text()
    monkeypatch.setattr(os, "environ", report["environment"])
    assert SlurmClusterResolver({"trainer": 1, "worker": 2}).cluster_spec().as_dict() == {
        "dispatcher": [report["address"]],
        "trainer": ["gpu1:8888"],
        "worker": ["cpu09:8888", "cpu10:8888"],
    }


def test_the_job_fails_when_its_dispatcher_dies(tmp_path):
    job = submit(tmp_path, "sh", "-c", "touch started; exec sleep 600")
    wait_until((tmp_path / "started").exists, 120)
    wait_until(lambda: [one for one in servers() if "dataservice.dispatcher" in one.info["cmdline"]])[0].kill()
    assert " ExitCode=1:0 " in ending(job)
    assert "ended with status 137, so the trainer is stopped" in (tmp_path / "log").read_text()
