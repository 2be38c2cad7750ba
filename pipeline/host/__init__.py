"""What the host has: its filesystems, the disks under them, and the limits on this process."""
