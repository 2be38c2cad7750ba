"""What the kernel has counted on a TCP connection, as its receiver."""

import socket
import struct

import msgspec

# From struct tcp_info: rcv_mss, rcv_ssthresh, bytes_received, min_rtt, data_segs_in, rcv_ooopack.
_TCP_INFO = struct.Struct("=20xI40xI60xQ12xII68xI")


class TcpCounters(msgspec.Struct, frozen=True, kw_only=True):
    """With MPTCP, these are the first subflow's."""

    received_bytes: int
    segments: int
    """Those that carried data. The kernel's counter wraps at 2**32."""
    out_of_order_segments: int
    full_segment_bytes: int
    window_bytes: int
    round_trip_seconds: float
    """The shortest seen."""


def read_tcp_counters(sock: socket.socket) -> TcpCounters | None:
    """None for a Unix socket, or where the kernel does not tell."""
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        full_bytes, window_bytes, received, round_trip_microseconds, segments, late = _TCP_INFO.unpack(info)
    except (OSError, struct.error):
        return None
    return TcpCounters(
        received_bytes=received,
        segments=segments,
        out_of_order_segments=late,
        full_segment_bytes=full_bytes,
        window_bytes=window_bytes,
        round_trip_seconds=round_trip_microseconds / 1e6,
    )
