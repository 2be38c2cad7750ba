"""Finds the shape of the storage under a path: its alignment, and its stripe if it is an array."""

import os
from pathlib import Path

import msgspec

from bbpipe.pipeline.errors import failing_to
from bbpipe.pipeline.host.attributes import read_number
from bbpipe.pipeline.host.filesystem import AnyPath, Mount, find_mount, nearest_existing
from bbpipe.pipeline.host.stripes import Stripe, hinted_stripe, optimal_io_bytes, stacked_stripe, whole_device
from bbpipe.pipeline.host.superblock import filesystem_stripe
from bbpipe.pipeline.quantities import format_bytes

SYSFS = Path("/sys")
# These filesystems serialise or buffer a direct write of part of a block, so writes are aligned to their block size.
# Others, such as NFS and ZFS, report a transfer size as their block size, which says nothing about alignment.
_BLOCK_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs"}


class Geometry(msgspec.Struct, frozen=True, kw_only=True):
    """`chunk_bytes` and `stripe_bytes` are 0 unless the storage is striped. The defaults are a plain disk."""

    path: str = ""
    device: str | None = None
    filesystem: str = "unknown"
    logical_block_bytes: int = 512
    alignment_bytes: int = 4096
    alignment_source: str = "assumed"
    chunk_bytes: int = 0
    stripe_bytes: int = 0
    data_members: int = 1
    stripe_source: str = "no stripe found"

    def describe(self) -> str:
        stripe = self.stripe_source
        if self.stripe_bytes:
            stripe = f"{self.data_members} data disks with chunks of {format_bytes(self.chunk_bytes)} ({stripe})"
        where = f"{self.filesystem} on {self.device}" if self.device else self.filesystem
        return f"{where}, aligned to {format_bytes(self.alignment_bytes)} ({self.alignment_source}), {stripe}"


def find_geometry(path: AnyPath, sysfs: Path = SYSFS) -> Geometry:
    """The geometry at a path, or at its nearest parent if it does not exist yet. This needs no privileges."""
    existing = nearest_existing(path)
    with failing_to("examine", str(existing)):
        mount = find_mount(existing)
        if mount.type == "overlay" and _is_visible(upper := mount.option("upperdir")):
            existing, mount = Path(upper), find_mount(upper)
        device_number, block_bytes = os.stat(existing).st_dev, os.statvfs(existing).f_bsize
    shown_path = os.fsdecode(path)
    device = _find_device(device_number, mount, sysfs)
    if device is None:
        return Geometry(path=shown_path, filesystem=mount.type, stripe_source="no block device in sight")

    disk = whole_device(device)
    logical_block_bytes = read_number(disk / "queue/logical_block_size") or 512
    alignment_bytes, alignment_source = logical_block_bytes, f"logical block of {disk.name}"
    if mount.type in _BLOCK_FILESYSTEMS and block_bytes > alignment_bytes:
        alignment_bytes, alignment_source = block_bytes, f"{mount.type} block size"
    geometry = Geometry(
        path=shown_path,
        device=device.name,
        filesystem=mount.type,
        logical_block_bytes=logical_block_bytes,
        alignment_bytes=alignment_bytes,
        alignment_source=alignment_source,
    )
    stripe = _choose_stripe(disk, filesystem_stripe(mount, device.name, block_bytes))
    if stripe is None:
        return geometry
    return msgspec.structs.replace(
        geometry,
        chunk_bytes=stripe.chunk_bytes,
        stripe_bytes=stripe.stripe_bytes,
        data_members=stripe.members,
        stripe_source=stripe.source,
    )


def _is_visible(upper_directory: str) -> bool:
    """Whether an overlay's upper directory can be reached from here. In a container it is a path on the host."""
    return os.path.isabs(upper_directory) and os.path.isdir(upper_directory)


def _find_device(device_number: int, mount: Mount, sysfs: Path) -> Path | None:
    links = [sysfs / f"dev/block/{os.major(device_number)}:{os.minor(device_number)}"]
    if mount.source.startswith("/dev/"):
        # btrfs gives its files a made-up device number, so also look for the device by the name in the mount.
        links.append(sysfs / "class/block" / os.path.basename(os.path.realpath(mount.source)))
    return next((Path(os.path.realpath(link)) for link in links if os.path.exists(link)), None)


def _choose_stripe(disk: Path, of_filesystem: Stripe | None) -> Stripe | None:
    """Choose the stripe to trust: first a software array's, then the filesystem's, and last the device's hints.

    An array knows its present shape, while a filesystem knows only the shape that it was made on.
    """
    if of_array := stacked_stripe(disk):
        return of_array
    # mkfs copies the device's hints even if they are bogus, so a stripe that equals them adds nothing. One that
    # differs was set on purpose, by someone who knew the hardware.
    if of_filesystem and of_filesystem.stripe_bytes != optimal_io_bytes(disk):
        return of_filesystem
    return hinted_stripe(disk)
