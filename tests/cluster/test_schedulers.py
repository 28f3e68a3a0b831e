"""Each file in sealed/ starts one real scheduler, and runs in namespaces where only loopback exists."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from support.isolation import run_sealed

HERE = Path(__file__).parent


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scheduler", "modules", "programs"),
    [
        ("ray", ["ray"], []),
        ("slurm", [], ["munged", "sbatch", "slurmctld", "slurmd"]),
        ("kubernetes", ["kubernetes"], ["etcd", "kube-apiserver", "kubectl", "openssl"]),
    ],
    ids=["ray", "slurm", "kubernetes"],
)
def test_on_a_real_scheduler(scheduler, modules, programs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{HERE.parents[1] / 'build/programs/bin'}:{os.environ['PATH']}:/usr/sbin")
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    if missing := missing + [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    run_sealed(tmp_path, HERE / "sealed" / f"on_{scheduler}.py")
