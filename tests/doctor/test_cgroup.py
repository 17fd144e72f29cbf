import os

import pytest

from relight.util.cgroup import Memory, allotted_cores, memory

NO_LIMIT = "9223372036854771712"


def tree(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return root


def test_v2_takes_an_ancestors_tighter_limit_with_that_ancestors_use(tmp_path):
    files = {
        "job/memory.max": "1000",
        "job/memory.current": "900",
        "job/memory.stat": "anon 300\nfile 600\nshmem 100",
        "job/step/memory.max": "max",
        "job/step/memory.current": "50",
        "job/step/memory.events": "oom 5\noom_kill 2",
    }
    found = memory(tree(tmp_path, "0::/job/step", files))
    assert found == Memory(limit_bytes=1000, used_bytes=400, cache_bytes=500, oom_kills=2)


@pytest.mark.parametrize(
    ("folder", "limit", "expected"), [("memory/docker/ab", NO_LIMIT, None), ("memory", "800", 800)]
)
def test_v1_on_a_hybrid_host_and_in_a_container_that_sees_only_its_own_cgroup(tmp_path, folder, limit, expected):
    files = {
        f"{folder}/memory.limit_in_bytes": limit,
        f"{folder}/memory.usage_in_bytes": "700",
        f"{folder}/memory.stat": "cache 1\ntotal_cache 450\ntotal_shmem 50",
        f"{folder}/memory.oom_control": "oom_kill_disable 0\noom_kill 1",
    }
    found = memory(tree(tmp_path, "4:memory:/docker/ab\n0::/", files))
    assert found == Memory(limit_bytes=expected, used_bytes=300, cache_bytes=400, oom_kills=1)


def test_without_cgroups_nothing_is_known(tmp_path):
    assert memory(tmp_path) == Memory(limit_bytes=None, used_bytes=None, cache_bytes=None, oom_kills=None)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("garbage", {"cpu.max": "x y"}, 16),
    ],
)
def test_cores_are_the_smaller_of_quota_and_affinity(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    assert allotted_cores(tree(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.current": "700", "memory.stat": "slab_reclaimable 500\nslab_unreclaimable 20"}),
        ("4:memory:/", {"memory/memory.usage_in_bytes": "700", "memory/memory.kmem.usage_in_bytes": "500"}),
    ],
)
def test_the_kernels_caches_of_file_names_are_not_counted_as_used(tmp_path, membership, files):
    assert memory(tree(tmp_path, membership, files)).used_bytes == 200


@pytest.mark.parametrize(("high", "limit", "used"), [("800", 800, 50), ("max", 1000, 60), ("2000", 1000, 60)])
def test_the_level_at_which_v2_throttles_is_a_limit_too(tmp_path, high, limit, used):
    files = {"a/memory.max": "1000", "a/memory.current": "60", "a/b/memory.high": high, "a/b/memory.current": "50"}
    found = memory(tree(tmp_path, "0::/a/b", files))
    assert (found.limit_bytes, found.used_bytes) == (limit, used)
