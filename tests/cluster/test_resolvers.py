import json
import os
import sys

import pytest

from dataservice import errors
from dataservice.cluster import (
    ClusterResolver,
    ClusterSpec,
    KubernetesClusterResolver,
    RayCluster,
    RayClusterResolver,
    SimpleClusterResolver,
    SlurmClusterResolver,
    TFConfigClusterResolver,
    UnionClusterResolver,
)
from dataservice.cluster.resolve import await_dispatcher, dispatcher_address, resolve_dispatcher, resolver_named

SLURM = {"SLURM_JOB_ID": "31234", "SLURM_JOB_NODELIST": "n[08-10]", "SLURM_TASKS_PER_NODE": "2(x2),1"}


@pytest.fixture(autouse=True)
def use(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TF_CONFIG", "MASTER_ADDR")):
            monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


def test_tf_config_is_read_anew_each_time(use):
    resolver = TFConfigClusterResolver()
    use({"TF_CONFIG": json.dumps({"cluster": {"worker": ["a:1"], "ps": {3: "b:1"}}, "task": {"index": 0}})})
    assert resolver.cluster_spec().as_dict() == {"worker": ["a:1"], "ps": {3: "b:1"}}
    use({"TF_CONFIG": "{}"})
    assert not resolver.cluster_spec()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{'cluster': {}}", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[]", "must have the form"),
        ('{"cluster": {"worker": "a:1"}}', "job 'worker' must be a list"),
        ('{"cluster": {"worker": {"one": "a:1"}}}', "index 'one'"),
    ],
)
def test_a_bad_tf_config_is_named(use, text, words):
    use({"TF_CONFIG": text})
    with pytest.raises(errors.InvalidArgument, match=f"TF_CONFIG.*{words}"):
        TFConfigClusterResolver().cluster_spec()


def test_slurms_tasks_are_dealt_to_jobs_in_order(use):
    use(SLURM)
    assert SlurmClusterResolver({"trainer": 1, "worker": 4}, task_port=70).cluster_spec().as_dict() == {
        "dispatcher": ["n08:21234"],
        "trainer": ["n08:70"],
        "worker": ["n08:71", "n09:70", "n09:71", "n10:70"],
    }
    with pytest.raises(errors.InvalidArgument, match="asks for 6 tasks, and Slurm gave 5"):
        SlurmClusterResolver({"trainer": 2, "worker": 4}).cluster_spec()


@pytest.mark.parametrize(
    ("name", "value"),
    [("SLURM_JOB_ID", "x"), ("SLURM_JOB_NODELIST", "n[1-"), ("SLURM_JOB_NODELIST", ","), ("SLURM_TASKS_PER_NODE", "2")],
)
def test_a_bad_slurm_variable_is_named(use, name, value):
    use({**SLURM, name: value})
    with pytest.raises(errors.InvalidArgument, match=name):
        SlurmClusterResolver({"worker": 1}).cluster_spec()


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("head:5050", "head:5050"),
        ("grpc://[::1]:7", "[::1]:7"),
        ("ray:5050", "ray:5050"),
        ("slurm", "n08:21234"),
        (" Slurm://99 ", "n08:99"),
        ("torchrun", "[fd00::1]:5050"),
        ("torchrun://99", "[fd00::1]:99"),
        ("tf-config", "tf:1"),
        ("TF_CONFIG", "tf:1"),
    ],
)
def test_a_workers_dispatcher_is_an_address_or_names_a_resolver(use, text, address):
    use({**SLURM, "MASTER_ADDR": "fd00::1", "TF_CONFIG": '{"cluster": {"dispatcher": ["tf:1", "tf:2"]}}'})
    assert resolve_dispatcher(text) == address


@pytest.mark.parametrize("text", ["", "head", "slurn", "slurm://n1", "slurm://0", "tf-config://x", "ray://head:10001"])
def test_other_text_is_refused(text):
    with pytest.raises(errors.InvalidArgument):
        resolver_named(text)


@pytest.mark.parametrize(("text", "name"), [("slurm", "SLURM_JOB_NODELIST"), ("torchrun", "MASTER_ADDR")])
def test_a_resolver_outside_its_scheduler_fails_at_once(text, name):
    with pytest.raises(errors.FailedPrecondition, match=f"{name} is not set"):
        resolve_dispatcher(text, pause=pytest.fail)


def test_a_spec_that_will_never_have_a_dispatcher_fails_at_once():
    with pytest.raises(errors.NotFound, match=r"SimpleClusterResolver gives no task 0.*1 in 'dispatcher', 2 in 'w'"):
        await_dispatcher(
            SimpleClusterResolver(ClusterSpec({"dispatcher": {1: "a:1"}, "w": ["b", "c"]})), 1, pytest.fail
        )
    with pytest.raises(errors.InvalidArgument, match="gives a dispatcher, but 'head' is not an address"):
        dispatcher_address(SimpleClusterResolver(ClusterSpec({"dispatcher": ["head"]})))


class Late(ClusterResolver):
    _changes, now = True, 0.0

    def pause(self, seconds):
        self.now += seconds

    def cluster_spec(self):
        if self.now < 20:
            raise errors.Unavailable("the scheduler is down")
        return ClusterSpec({"dispatcher": ["head:1"] * (self.now >= 50)})


def test_the_wait_for_a_dispatcher_is_audible_and_ends_at_its_timeout(caplog):
    late = Late()
    assert await_dispatcher(UnionClusterResolver(late), None, late.pause, lambda: late.now) == "head:1"
    first, second = caplog.messages
    assert "the scheduler is down" in first
    assert "0 in 'dispatcher'" in second
    late.now = 0
    with pytest.raises(errors.DeadlineExceeded, match="within 7 s: the scheduler is down"):
        await_dispatcher(late, 7, late.pause, lambda: late.now)
    assert late.now == 7


@pytest.fixture
def without_clients(monkeypatch):
    for module in ("ray", "kubernetes", "kubernetes.client", "kubernetes.config"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.usefixtures("without_clients")
@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: SlurmClusterResolver(["worker"]), TypeError, "jobs"),
        (lambda: SlurmClusterResolver({"dispatcher": 1}), errors.InvalidArgument, "first node"),
        (lambda: KubernetesClusterResolver("app=x"), TypeError, "jobs"),
        (lambda: KubernetesClusterResolver({"worker": " "}), errors.InvalidArgument, "every pod"),
        (lambda: KubernetesClusterResolver(namespace="a/b"), errors.InvalidArgument, "'a/b'"),
        (lambda: KubernetesClusterResolver().cluster_spec(), errors.FailedPrecondition, "pip install kubernetes"),
        (lambda: RayClusterResolver().cluster_spec(), errors.FailedPrecondition, "pip install ray"),
        (lambda: RayCluster(0), errors.InvalidArgument, "workers must be at least 1"),
        (lambda: RayCluster(3, max_workers=2), errors.InvalidArgument, "max_workers must be at least 3"),
        (lambda: RayCluster(window=float("nan")), errors.InvalidArgument, "window"),
        (lambda: RayCluster(worker_options={"name": "x"}), errors.InvalidArgument, "cannot set 'name'"),
    ],
)
def test_a_bad_argument_or_a_missing_extra_is_named(make, kind, words):
    with pytest.raises(kind, match=words):
        make()
