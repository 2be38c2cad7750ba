"""Geometry is found on real layouts, and the plan follows from it and from the host's limits."""

import os

import pytest
from msgspec.structs import replace

from bbpipe.config import Io
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.cgroups import find_cgroup_limits
from bbpipe.pipeline.host.geometry import Geometry, find_geometry
from bbpipe.pipeline.host.limits import Core, Limits
from bbpipe.pipeline.quantities import GIB, KIB, MIB
from bbpipe.sizing.placement import choose_cpus
from bbpipe.sizing.tuning import choose_tuning
from harness.command import Running, bbpipe
from harness.images import loop_image
from harness.proof import verifybackup
from harness.relay import Relay

BIG_HOST = Limits(
    cores=tuple(Core({number, number + 16}) for number in range(16)),
    memory_bytes=256 * GIB,
    shm_free_bytes=128 * GIB,
)
ARRAY = Geometry(chunk_bytes=512 * KIB, stripe_bytes=6 * MIB, data_members=12)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def queue(minimum=512, optimal=0, logical=512):
    return {"queue/minimum_io_size": minimum, "queue/optimal_io_size": optimal, "queue/logical_block_size": logical}


def md(level, disks, members, chunk=512 * KIB, layout=0):
    attributes = {"md/level": level, "md/raid_disks": disks, "md/chunk_size": chunk, "md/layout": layout}
    return attributes | queue(chunk, chunk * members), [f"nvme{number}n1" for number in range(disks)]


LAYOUTS = {
    "raid0": ({"md0": md("raid0", 4, 4)}, (4, 2 * MIB)),
    "raid6": ({"md0": md("raid6", 8, 6, 64 * KIB)}, (6, 384 * KIB)),
    "raid10, two near copies": ({"md0": md("raid10", 4, 2, layout=0x102)}, (2, MIB)),
    "mirror": ({"md0": md("raid1", 2, 0, 0)}, (1, 0)),
    "LVM stripe": ({"dm-0": (queue(64 * KIB, 192 * KIB), ["nvme0n1", "nvme1n1", "nvme2n1"])}, (3, 192 * KIB)),
    "LVM over two disks in a row": ({"dm-0": (queue(), ["nvme0n1", "nvme1n1"])}, (1, 0)),
    "LUKS on LVM on raid0": (
        {
            "dm-1": (queue(512 * KIB, 2 * MIB), ["dm-0"]),
            "dm-0": (queue(512 * KIB, 2 * MIB), ["md0"]),
            "md0": md("raid0", 4, 4),
        },
        (4, 2 * MIB),
    ),
    "RAID controller": ({"sda": (queue(256 * KIB, 1280 * KIB), [])}, (5, 1280 * KIB)),
    "USB bridge": ({"sda": (queue(512, 33553920), [])}, (1, 0)),
    "one NVMe drive with hints": ({"nvme9n1": (queue(128 * KIB, 512 * KIB, 4096), [])}, (1, 0)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_geometry_from_sysfs(name, workdir):
    devices, expected = LAYOUTS[name]
    block = workdir / "devices/block"
    for device, (attributes, lower) in devices.items():
        write_files(block / device, attributes)
        (block / device / "slaves").mkdir()
        for each in lower:
            (block / device / "slaves" / each).symlink_to(block / each)
            if each not in devices:
                write_files(block / each, queue())
    number = workdir.stat().st_dev
    (workdir / "dev/block").mkdir(parents=True)
    (workdir / f"dev/block/{os.major(number)}:{os.minor(number)}").symlink_to(block / next(iter(devices)))
    geometry = find_geometry(workdir / "not/yet", sysfs=workdir)
    assert (geometry.data_members, geometry.stripe_bytes) == expected


@pytest.mark.root
@pytest.mark.parametrize("filesystem", ["ext4", "xfs"])
def test_striped_image_gets_whole_stripes(filesystem, postgres, primary):
    with loop_image(filesystem, size_bytes=2 * GIB, chunk_bytes=256 * KIB, members=6) as image:
        plan = "\n".join(bbpipe("clone", primary.dsn, image.path / "copy", "--json").report["plan"])
        verifybackup(postgres, image.path / "copy")
    assert "6 data disks with chunks of 256 KiB" in plan
    assert "write size: 3 MiB (whole stripes of 1.5 MiB)" in plan


def test_wide_array_gets_more_writers_and_memory_unless_the_host_is_small():
    tuning = choose_tuning(Io(), [ARRAY], BIG_HOST)
    assert (tuning.writers, tuning.write_bytes) == (4, 6 * MIB)
    assert tuning.writer_slots * tuning.write_bytes >= 12 * 8 * MIB * 0.9
    confined = choose_tuning(Io(), [ARRAY], replace(BIG_HOST, cpu_quota=2.0, shm_free_bytes=64 * MIB))
    assert (confined.writers, confined.memory_bytes) == (1, 48 * MIB)


def test_settings_override_or_are_refused():
    tuning = choose_tuning(Io(writers=2, write_size=MIB, queue_depth=9, memory=GIB), [ARRAY], BIG_HOST)
    assert (tuning.writers, tuning.write_bytes, tuning.queue_depth, tuning.memory_bytes) == (2, MIB, 9, GIB)
    with pytest.raises(UsageError, match="/dev/shm"):
        choose_tuning(Io(memory=GIB), [], replace(BIG_HOST, shm_free_bytes=64 * MIB))


def test_tightest_limits_of_a_containers_groups_count(workdir):
    write_files(
        workdir,
        {
            "proc/self/cgroup": "0::/pod/box",
            "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
            "sys/fs/cgroup/pod/memory.max": "max",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/box/memory.max": GIB,
        },
    )
    limits = find_cgroup_limits(workdir)
    assert (limits.cpu_quota, limits.memory_bytes) == (1.5, GIB)


def test_writers_stay_off_the_receivers_core_on_a_large_host():
    names = {"receive": Role.RECEIVE, "parse": Role.PARSE, "write-1": Role.WRITE, "write-2": Role.WRITE}
    cpus = choose_cpus(names, {}, BIG_HOST, home_cpu=3)
    assert cpus["receive"] == {3, 19}
    assert cpus["write-1"] == cpus["write-2"] == BIG_HOST.cpus - {3, 19}
    assert choose_cpus(names, {}, replace(BIG_HOST, cores=BIG_HOST.cores[:2]), home_cpu=0) == {}


def test_stages_run_where_they_are_pinned(primary, workdir):
    cpu = max(os.sched_getaffinity(0))
    with (
        Relay(primary.port, only="BASE_BACKUP", stall_after_bytes=0) as relay,
        Running("clone", relay.dsn, workdir / "copy", "--set=io.writers=2", f"--set=io.cpus.write={cpu}") as running,
    ):
        assert relay.stalled.wait(30)
        pids = running.stage_pids()
        assert os.sched_getaffinity(pids["write-1"]) == os.sched_getaffinity(pids["write-2"]) == {cpu}
        assert os.sched_getaffinity(pids["parse"]) == os.sched_getaffinity(0)
