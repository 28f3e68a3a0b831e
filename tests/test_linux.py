import math

import pytest

from dataservice import cgroups, linux

PERIOD = {"cpu/a/cpu.cfs_period_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b:c", {"a/b:c/cpu.max": "800000 100000\n", "a/cpu.max": "300000 100000\n"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "50000 100000\n", "other/cpu.max": "1000 100000\n"}, 0.5),
        ("3:cpuset:/\n2:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "200000\n"} | PERIOD, 2),
        (
            "3:cpuset:/a\n2:cpu:/",
            {"cpu/a/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_quota_us": "-1\n"} | PERIOD,
            math.inf,
        ),
        ("2:cpu,cpuacct:/docker/f00", {"cpu/cpu.cfs_quota_us": "400000\n"} | PERIOD, 4),
    ],
)
def test_the_quota_is_the_lowest_of_the_process_s_groups(tmp_path, groups, files, cores):
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.cpu_quota(tmp_path) == cores


def test_a_part_of_a_core_counts_as_one(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 0.2)
    assert linux.usable_cores() == 1
