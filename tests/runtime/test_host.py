"""The limits of control groups, and counts of threads."""

import os

import numpy as np
import psutil
import pytest

import collage
from collage.runtime import host

V1 = """{root} {mount}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
{root} {mount}/memory rw - cgroup cgroup rw,memory
/ {mount}/unified rw - cgroup2 cgroup2 rw"""
IN_V1 = "4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n1:name=systemd:/a:b\n0::/"
GIB = 1 << 30


def quota(folder, cpus):
    period = {f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 1000}
    return period | {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": int(cpus * 1000) or -1}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One whose control groups are folders of the test's own."""

    def make(groups, mounts, root, files):
        lines = mounts.format(root=root, mount=tmp_path).splitlines()
        files |= {"cgroup": groups, "mountinfo": "\n".join(f"36 27 0:32 {x}" for x in lines)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    return make


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files"),
    [
        (IN_V1, V1, "/pod/job", quota(".", 0.5) | {"memory/memory.limit_in_bytes": GIB}),
        (
            IN_V1,
            V1,
            "/",
            quota(".", 0)
            | quota("pod", 0.5)
            | quota("pod/job", 8)
            | {"memory/memory.limit_in_bytes": 2**63 - 4096}
            | {"memory/pod/job/memory.limit_in_bytes": GIB},
        ),
        (
            "0::/pod/job",
            "/ {mount} rw - cgroup2 cgroup2 rw",
            "/",
            {"pod/cpu.max": "500 1000", "pod/job/cpu.max": "max 1000"}
            | {"pod/memory.max": "max", "pod/job/memory.max": GIB},
        ),
    ],
    ids=["v1 in a container", "v1 on the host", "v2"],
)
def test_the_tightest_limit_of_any_group_above_the_process_counts(
    machine, groups, mounts, root, files
):
    machine(groups, mounts, root, dict(files))
    assert (host.cores(), host.memory_bytes()) == (1, GIB)
    with pytest.warns(UserWarning, match="threads=999 is more than the 1 "):
        assert host.thread_count(999) == 1


def test_with_no_limit_every_core_counts(machine):
    machine(IN_V1, V1, "/", quota("pod/job", 0))
    cpus = len(os.sched_getaffinity(0))
    assert host.thread_count(np.int64(cpus)) == cpus
    if cpus == os.cpu_count():
        assert host.cores() == psutil.cpu_count(logical=False)


@pytest.mark.parametrize("threads", [0, -1, True, 1.5, "two"])
def test_a_count_that_is_none_is_refused(threads):
    with pytest.raises(collage.OptionError, match="whole number of 1 or more"):
        host.thread_count(threads)
