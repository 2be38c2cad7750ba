"""Asks a filesystem for the stripe that it was made or mounted for."""

import os

from bbpipe.pipeline.host.attributes import read_text
from bbpipe.pipeline.host.filesystem import Mount
from bbpipe.pipeline.host.stripes import Stripe, plausible_stripe

# The superblock starts at byte 1024. Its field s_raid_stride has 16 bits, and gives the chunk size in blocks.
_EXT4_STRIDE_OFFSET = 1024 + 0x164
# These chunk sizes are tried in turn where only the stripe's width is known. mdadm's default comes first.
_USUAL_CHUNKS_BYTES = (512 << 10, 256 << 10, 128 << 10, 64 << 10, 1 << 20)


def filesystem_stripe(mount: Mount, device_name: str, block_bytes: int) -> Stripe | None:
    if mount.type == "xfs":
        unit_sectors, width_sectors = int(mount.option("sunit") or 0), int(mount.option("swidth") or 0)
        return plausible_stripe(unit_sectors * 512, width_sectors * 512, "XFS stripe unit and width")
    if mount.type == "ext4":
        return _ext4_stripe(device_name, block_bytes)
    return None


def _ext4_stripe(device_name: str, block_bytes: int) -> Stripe | None:
    # Unlike mountinfo, this file also lists the options that are the filesystem's defaults.
    options = dict(line.partition("=")[::2] for line in read_text(f"/proc/fs/ext4/{device_name}/options").split())
    stripe_bytes = int(options.get("stripe", 0)) * block_bytes
    if not stripe_bytes:
        return None
    if stride_bytes := _ext4_stride_blocks(device_name) * block_bytes:
        return plausible_stripe(stride_bytes, stripe_bytes, "ext4 stride and stripe width")
    source = "ext4 stripe width; the chunk is a guess"
    guesses = (plausible_stripe(chunk_bytes, stripe_bytes, source) for chunk_bytes in _USUAL_CHUNKS_BYTES)
    return next(filter(None, guesses), None)


def _ext4_stride_blocks(device_name: str) -> int:
    """The stride in the superblock, or 0 if it is not set or this user may not read the device."""
    try:
        with open(f"/dev/{device_name}", "rb", buffering=0) as device:
            return int.from_bytes(os.pread(device.fileno(), 2, _EXT4_STRIDE_OFFSET), "little")
    except OSError:
        return 0
