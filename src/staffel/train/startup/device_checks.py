"""Runs the node checks that need torch. They run in the starting ranks, which saves a second import and rendezvous."""

import os
import socket
import statistics
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from staffel.errors import HardwareError, InputError, NetworkError
from staffel.plan.network import TCP_REMEDY, needs_fast_network
from staffel.run import events
from staffel.train.telemetry.stopwatch import timed
from staffel.train.world import Rank

# The key is whether the device is a GPU. A CPU's cores are shared, so their speed says less.
_MATRIX_ROWS = {True: 4096, False: 256}
_SLOWDOWN = {True: 1.3, False: 4.0}
_REDUCED_NUMBERS = {True: 1 << 24, False: 1 << 14}
_PRODUCTS_A_ROUND = 20
_ROUNDS = 3
_TCP_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in Linux's struct tcp_info.


def check_devices(rank: Rank) -> None:
    """Check a matrix product and an all-reduce for their results and their speed, and record the speeds. Collective."""
    spec = rank.spec
    rank.heartbeat.enter("checks")
    figures: dict[str, Any] = {}
    if "matmul" not in spec.job.skip_checks:
        figures |= _matmul(rank, spec.on_gpus)
    if "all-reduce" not in spec.job.skip_checks and rank.world_size > 1:
        figures |= _all_reduce(rank, spec.on_gpus)
    if spec.on_gpus:
        torch.cuda.empty_cache()
    if rank.is_leader:
        rank.attempt.record(events.Probed(**figures))
    if figures.get("over_tcp") and needs_fast_network(spec):
        raise InputError(
            f"NCCL fell back to TCP, although the site has {spec.site.fabric}. {TCP_REMEDY} "
            "To train like this all the same, set job.skip_checks=[fast-network]."
        )


def _matmul(rank: Rank, on_gpu: bool) -> dict[str, float]:
    rows = _MATRIX_ROWS[on_gpu]
    signs = torch.randint(-1, 2, (rows, rows), device=rank.device).to(torch.float16 if on_gpu else torch.float32)
    _check_product(signs)
    own_seconds = float("inf")
    # A device may seem slow only while its clock ramps up or another process runs, so it gets further rounds.
    for _ in range(_ROUNDS):
        own_seconds = min(own_seconds, product_seconds(signs))
        all_seconds = rank.gather_numbers(own_seconds)
        median = statistics.median_low(all_seconds)
        if max(all_seconds) <= median * _SLOWDOWN[on_gpu]:
            break
    if own_seconds > median * _SLOWDOWN[on_gpu]:
        slowdown = own_seconds / median
        rank.heartbeat.report_slow(f"its matrix product takes {slowdown:.1f} times as long as the other ranks'")
    teraflops = 2 * rows**3 / 1e12
    return {"median_tflops": round(teraflops / median, 3), "slowest_tflops": round(teraflops / max(all_seconds), 3)}


def product_seconds(matrix: torch.Tensor) -> float:
    """Return the shortest time of several products of the matrix with itself."""
    clocks = [timed(lambda: matrix @ matrix, matrix.device)[1] for _ in range(_PRODUCTS_A_ROUND)]
    return min(seconds() for seconds in clocks)


def _check_product(signs: torch.Tensor) -> None:
    """Check the row sums of `signs @ signs`. Small integers multiply exactly in any precision."""
    found = (signs @ signs).sum(1, dtype=torch.float32)
    expected = (signs.float() * signs.sum(1, dtype=torch.float32)).sum(1)
    if not torch.equal(found, expected):
        raise HardwareError(f"Device {signs.device} gives a wrong matrix product. Report the node to the site.")


def _all_reduce(rank: Rank, on_gpu: bool) -> dict[str, float]:
    numbers = torch.empty(_REDUCED_NUMBERS[on_gpu], dtype=torch.int32, device=rank.device)
    # The first round sets up the connections.
    for _ in range(2):
        numbers.fill_(rank.number)
        received = tcp_bytes_received()
        _, seconds = timed(lambda: dist.all_reduce(numbers), rank.device)
        if not bool((numbers == rank.world_size * (rank.world_size - 1) // 2).all()):
            raise NetworkError("An all-reduce across the ranks gave a wrong sum.")
    bus_bytes = numbers.nbytes * 2 * (rank.world_size - 1) / rank.world_size
    # Sum over ranks: one may have got its data before it read its counter, but each node must receive the whole sum.
    over_tcp = sum(rank.gather_numbers(tcp_bytes_received() - received)) > numbers.nbytes / 2
    return {"all_reduce_gb_per_second": round(bus_bytes / seconds() / 1e9, 3), "over_tcp": over_tcp}


def tcp_bytes_received() -> int:
    """Return the bytes that this process has received over TCP. RDMA is not counted, so this shows NCCL using TCP."""
    by_socket = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError, struct.error):
            if (name := str(link.readlink())).startswith("socket:"):
                by_socket[name] = _socket_bytes_received(int(link.name))
    return sum(by_socket.values())


def _socket_bytes_received(descriptor: int) -> int:
    copy = os.dup(descriptor)
    try:
        # Wrap the copy as non-blocking, or Python's default timeout could change flags that the original socket shares.
        wrapped = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy)
    except OSError:
        os.close(copy)
        raise
    with wrapped:
        return _TCP_RECEIVED.unpack(wrapped.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_RECEIVED.size))[0]
