import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dataservice import errors
from dataservice.cluster.hostlist import MAX_HOSTS, expand_counts, expand_hosts


@st.composite
def ranges(draw):
    low, more = draw(st.sampled_from([0, 1, 8, 9, 98, 99, 999])), draw(st.integers(0, 3))
    first, last = (f"{number:0{draw(st.integers(1, 4))}}" for number in (low, low + more))
    return f"{first}-{last}" if more else first


NAMES = st.sampled_from(["n", "gpu-", "rack1.b", "x0", "c_07"])
BRACKETED = st.builds("{}[{}]".format, NAMES | st.just(""), st.lists(ranges(), min_size=1, max_size=2).map(",".join))
ENTRIES = NAMES | st.lists(BRACKETED, min_size=1, max_size=4).map("".join)
LISTS = st.builds(str.join, st.sampled_from([",", " ", ",,"]), st.lists(ENTRIES, min_size=1, max_size=4))


@pytest.fixture(scope="module")
def scontrol(tmp_path_factory):
    if not (program := shutil.which("scontrol")):
        pytest.skip("needs Slurm's scontrol")
    settings = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    settings.write_text("ClusterName=test\nSlurmctldHost=localhost\n")  # with a file, it asks no server
    return lambda text: subprocess.check_output(
        [program, "show", "hostnames", text], env={"SLURM_CONF": settings}, text=True
    ).split()


@given(LISTS)
@example("a[1-2]b[3-4]c[5-6]d[7-8]")
def test_host_lists_expand_as_in_scontrol(scontrol, text):
    assert expand_hosts(text) == scontrol(text)


def test_padding_repeats_and_endings_are_kept():
    assert expand_hosts("n[08-10,7],gpu,gpu,r[1-2]-ib") == ["n08", "n09", "n10", "n7", "gpu", "gpu", "r1-ib", "r2-ib"]
    assert expand_counts("3(x2),2,1") == [3, 3, 2, 1]
    assert len(expand_hosts(f"n[1-{MAX_HOSTS}]")) == MAX_HOSTS


@pytest.mark.parametrize(
    ("expand", "text", "words"),
    [
        (expand_hosts, "n[1-2", "partner"),
        (expand_hosts, "n[[1]]", "partner"),
        (expand_hosts, "n[3-1]", "'3-1'"),
        (expand_hosts, "n[1,]", "''"),
        (expand_hosts, "n[a-c]", "'a-c'"),
        (expand_hosts, f"m,n[1-{MAX_HOSTS}]", "more than 65,536"),
        (expand_hosts, "n[0-999999999999999999]", "more than 65,536"),
        (expand_hosts, "[0-9]" * 20, "more than 65,536"),
        (expand_hosts, "n" * 250 + "[9-1000]", "253 characters"),
        (expand_counts, "2(x999999999)", "more than 65,536"),
        (expand_counts, "2(3)", "in place of a count"),
    ],
)
def test_a_malformed_or_huge_list_is_refused(expand, text, words):
    with pytest.raises(errors.InvalidArgument, match=words):
        expand(text)
