import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import run_python

from dataservice import errors
from dataservice.cluster import ClusterDef, ClusterResolver, ClusterSpec, SimpleClusterResolver, UnionClusterResolver

ADDRESSES = st.text("abc:1", min_size=1, max_size=3)
DENSE = st.lists(ADDRESSES, max_size=4)
JOBS = st.dictionaries(st.sampled_from("xyz"), DENSE | st.dictionaries(st.integers(0, 9), ADDRESSES, max_size=4))


def union(*clusters):
    return UnionClusterResolver(*(SimpleClusterResolver(ClusterSpec(cluster)) for cluster in clusters))


@given(JOBS)
def test_a_spec_survives_each_of_its_forms(jobs):
    spec = ClusterSpec(jobs)
    definition = ClusterDef.FromString(spec.as_cluster_def().SerializeToString())
    for copy in (
        ClusterSpec(spec),
        ClusterSpec(spec.as_dict()),
        ClusterSpec(definition),
        pickle.loads(pickle.dumps(spec)),
    ):
        assert copy == spec
        assert hash(copy) == hash(spec)
    for name, tasks in jobs.items():
        expected = sorted(tasks.items()) if isinstance(tasks, dict) else list(enumerate(tasks))
        assert [(index, spec.task_address(name, index)) for index in spec.task_indices(name)] == expected
        assert spec.num_tasks(name) == len(tasks)


def test_a_dense_job_is_a_list_and_a_sparse_one_a_dict():
    spec = ClusterSpec({"worker": {1: "b:1", 0: "a:1"}, "ps": {2: "c:1"}, "none": {}})
    assert spec.as_dict() == {"worker": ["a:1", "b:1"], "ps": {2: "c:1"}, "none": []}
    assert [job.name for job in spec.as_cluster_def().job] == ["none", "ps", "worker"]
    assert spec != ClusterSpec({"worker": ["b:1", "a:1"], "ps": {2: "c:1"}, "none": []})
    assert spec
    assert not ClusterSpec({})


def test_a_spec_shares_nothing_with_its_caller():
    jobs = {"ps": {2: "c:1"}}
    spec = ClusterSpec(jobs)
    jobs["ps"].clear()
    spec.as_dict()["ps"].clear()
    assert spec.as_dict() == {"ps": {2: "c:1"}}


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: ClusterSpec(["a:1"]), TypeError, "not list"),
        (lambda: ClusterSpec({"worker": "a:1"}), TypeError, "job 'worker' must be a list or a dict"),
        (lambda: ClusterSpec({"worker": [5]}), TypeError, "task 0 of the job 'worker'"),
        (lambda: ClusterSpec({"worker": {"0": "a:1"}}), TypeError, "index of the job 'worker'"),
        (lambda: ClusterSpec({"worker": {-1: "a:1"}}), errors.InvalidArgument, "at least 0"),
        (lambda: ClusterSpec({3: []}), TypeError, "name"),
        (lambda: ClusterSpec(ClusterDef(job=[{"name": "a"}] * 2)), errors.InvalidArgument, "two jobs named 'a'"),
        (lambda: ClusterSpec({"a": []}).num_tasks("b"), errors.NotFound, r"no job 'b'.*\['a'\]"),
        (lambda: ClusterSpec({"a": []}).task_address("a", 0), errors.NotFound, "no task 0"),
        (lambda: SimpleClusterResolver({"a": []}), TypeError, "not dict"),
        (lambda: UnionClusterResolver(union({}), ClusterSpec({})), TypeError, "argument 2"),
        (UnionClusterResolver, ValueError, "at least one"),
        (ClusterResolver, TypeError, "abstract"),
    ],
)
def test_a_bad_argument_is_named(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


@given(st.lists(st.dictionaries(st.sampled_from("xyz"), DENSE), min_size=1, max_size=4))
def test_a_union_concatenates_jobs_that_are_lists_everywhere(clusters):
    names = {name for cluster in clusters for name in cluster}
    expected = {name: [task for cluster in clusters for task in cluster.get(name, [])] for name in names}
    assert union(*clusters).cluster_spec().as_dict() == expected


def test_a_union_merges_by_index_once_a_job_is_a_dict_anywhere():
    merged = union({"w": ["a", "b"], "ps": ["p"]}, {"w": {5: "f", 3: "d"}, "ps": ["q"]}).cluster_spec()
    assert merged.as_dict() == {"w": {0: "a", 1: "b", 3: "d", 5: "f"}, "ps": ["p", "q"]}
    with pytest.raises(KeyError, match="task 1 of the job 'w' is both b and c"):
        union({"w": ["a", "b"]}, {"w": {1: "c"}}).cluster_spec()
    with pytest.raises(KeyError, match="task 0"):
        union({"w": ["a"]}, {"w": ["b"]}, {"w": {7: "c"}}).cluster_spec()


def test_a_union_asks_its_resolvers_each_time():
    class Changing(ClusterResolver):
        answers = iter([ClusterSpec({"w": ["a"]}), ClusterSpec({"w": ["b"]}), {"w": ["c"]}])

        def cluster_spec(self):
            return next(self.answers)

    resolver = UnionClusterResolver(Changing())
    assert [resolver.cluster_spec().task_address("w", 0) for _ in range(2)] == ["a", "b"]
    with pytest.raises(TypeError, match=r"Changing.cluster_spec\(\) returned dict"):
        resolver.cluster_spec()


@pytest.mark.again_with_frameworks
def test_resolvers_load_neither_grpc_nor_a_schedulers_client():
    program = """
import sys, dataservice.cluster as cluster, dataservice.cluster.resolve
assert all(getattr(cluster, name).__name__ == name for name in cluster.__all__ if name != "RayCluster")
print({"grpc", "ray", "kubernetes"} & set(sys.modules))"""
    assert run_python("-c", program).stdout == "set()\n"
