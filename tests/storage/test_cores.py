"""The default number of workers, in copies of the files that Linux shows."""

import os

import pytest

from steptally.storage.client.launch import default_workers

V1 = "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/\n"


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "files", "cores", "workers"),
    [
        (None, {}, 64, 4),
        (None, {}, 1, 0),
        ("0::/\n", {"cpu.max": "max 100000"}, 64, 4),
        ("0::/\n", {"cpu.max": "200000 100000"}, 64, 2),
        ("0::/\n", {"cpu.max": "125000 50000"}, 64, 3),
        ("0::/\n", {"cpu.max": "50000 100000"}, 64, 0),
        ("0::/\n", {"cpu.max": "800000 100000"}, 3, 3),
        ("0::/a/b:c\n", {"a/cpu.max": "200000 100000", "a/b:c/cpu.max": "300000 100000"}, 64, 2),
        ("0::/a\n", {"b/cpu.max": "200000 100000"}, 64, 4),
        (V1, v1("docker/abc", 300_000) | v1(".", -1), 64, 3),
        (V1, v1(".", 200_000), 64, 2),
        (V1, v1("other", 200_000) | v1(".", -1), 64, 4),
        ("nonsense", {}, 64, 4),
    ],
)
def test_the_cores_and_the_quota_bound_it(tmp_path, monkeypatch, groups, files, cores, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    texts = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_workers(tmp_path) == workers
