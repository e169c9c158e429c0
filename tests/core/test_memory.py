"""Memory limits, from mock cgroup trees and devices."""

from types import SimpleNamespace

import psutil
import pytest

from fhjax._core import memory
from fhjax.execution.devices import get_memory_limit
from tests.support.helpers import make_walk_trial, sweep

HOST_BYTES = 10**10


@pytest.fixture(autouse=True)
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))

    def write_files(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


CGROUP_TREES = {
    "no cgroups": ({}, HOST_BYTES),
    "no limit": ({"cgroup": "0::/", "memory.max": "max", "memory.current": 5}, HOST_BYTES),
    "v2 with a limit on the parent": (
        {
            "cgroup": "0::/job/step",
            "job/step/memory.max": "max",
            "job/memory.max": 1000,
            "job/memory.current": 700,
            "job/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
        },
        600,
    ),
    "v1 in a container": (
        {
            "cgroup": "5:cpu,cpuacct:/docker/id\n4:memory:/docker/id\n0::/",
            "memory/memory.limit_in_bytes": 1000,
            "memory/memory.usage_in_bytes": 700,
            "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
        },
        350,
    ),
    "usage above the limit": ({"cgroup": "0::/", "memory.max": 10, "memory.current": 11}, 0),
}


@pytest.mark.parametrize("name", CGROUP_TREES)
def test_available_memory_respects_cgroup_limits(write_cgroup_files, name):
    contents, expected = CGROUP_TREES[name]
    write_cgroup_files(contents)
    assert memory.get_available_memory() == expected
    assert get_memory_limit((SimpleNamespace(platform="cpu"),) * 2) == expected // 2


def test_a_result_above_the_cgroup_limit_raises(write_cgroup_files):
    write_cgroup_files({"cgroup": "0::/", "memory.max": 10**8, "memory.current": 0})
    with pytest.raises(ValueError, match=r"0\.1 GB is free"):
        sweep(make_walk_trial, seeds=10**6, episodes=100)


@pytest.mark.parametrize("statistics", [None, {}, {"bytes_limit": 0}])
def test_a_device_that_reports_no_limit_shares_the_host_memory(statistics):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: statistics)
    assert get_memory_limit((device, device)) == HOST_BYTES // 2
