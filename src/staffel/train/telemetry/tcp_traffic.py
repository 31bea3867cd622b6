"""Counts what this process has received over TCP. RDMA goes past the kernel, so this shows a fall-back."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

# tcpi_bytes_received, in Linux's struct tcp_info.
_RECEIVED = struct.Struct("128xQ")


def tcp_bytes_received() -> int:
    by_socket = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError, struct.error):
            if (name := str(link.readlink())).startswith("socket:"):
                by_socket[name] = _received(int(link.name))
    return sum(by_socket.values())


def _received(descriptor: int) -> int:
    copy = os.dup(descriptor)
    try:
        # As non-blocking, so that Python's default timeout cannot change the flags that the copy shares.
        wrapped = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy)
    except OSError:
        os.close(copy)
        raise
    with wrapped:
        return _RECEIVED.unpack(wrapped.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size))[0]
