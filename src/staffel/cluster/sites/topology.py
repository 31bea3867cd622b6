"""Reads a node's hardware from /sys. `site detect` sends this file to a node, so it imports nothing of Staffel."""

import dataclasses
import fcntl
import json
import os
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd"}
# VGA, 3D and other display controllers, and accelerators. NVSwitches are bridges.
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
_IP_OVER_INFINIBAND = "32"
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Device:
    name: str  # A GPU's vendor, or an adapter's name.
    path: str  # The sysfs path, which lists the PCI bridges above the device.
    numa: int  # -1 where the firmware does not say.
    gigabits: float = 0.0


@dataclass(frozen=True)
class NumaDomain:
    number: int
    cores: list[int]  # The first thread of each core that this process may use.
    has_memory: bool
    distances: list[int]  # To each domain that has an entry in `Topology.domains`, in that order.


@dataclass(frozen=True)
class Topology:
    domains: list[NumaDomain]
    reserved_cores: list[int]
    threads_per_core: int
    gpus: list[Device]  # In PCI order.
    adapters: list[Device]  # Those with an active InfiniBand port.
    interfaces: list[str]  # Those that are up and have an address, the fastest kind first.
    nvidia_driver: str = ""  # The kernel module's version, such as 535.274.02.

    @property
    def cores(self) -> list[int]:
        return [core for domain in self.domains for core in domain.cores]

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Topology":
        kinds: dict[str, Any] = {"domains": NumaDomain, "gpus": Device, "adapters": Device}
        typed: dict[str, Any] = {name: [kind(**fields) for fields in found[name]] for name, kind in kinds.items()}
        return cls(**found | typed)


def has_address(interface: str) -> bool:
    with socket.socket() as any_socket:
        try:
            fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            return False
    return True


def read_topology(
    allowed: set[int], root: Path = Path("/sys"), is_usable: Callable[[str], bool] = has_address
) -> Topology:
    """Return the node's topology. Cores outside `allowed` count as reserved by the site."""
    cpus = root / "devices/system/cpu"
    online = _indices(cpus / "online") or sorted(allowed)
    siblings = {tuple(_indices(cpus / f"cpu{cpu}/topology/thread_siblings_list") or [cpu]) for cpu in online}
    usable = sorted(min(allowed & {*threads}) for threads in siblings if allowed & {*threads})
    return Topology(
        domains=_domains(root / "devices/system/node", usable),
        reserved_cores=sorted(threads[0] for threads in siblings if not allowed & {*threads}),
        threads_per_core=max(map(len, siblings)),
        gpus=[
            _device(_VENDORS[_text(path / "vendor")], path)
            for path in sorted(root.glob("bus/pci/devices/*"))
            if _text(path / "vendor") in _VENDORS and _text(path / "class").startswith(_GPU_CLASSES)
        ],
        adapters=[
            _device(path.name, path / "device", float(_text(path / "ports/1/rate").partition(" ")[0] or 0))
            for path in sorted(root.glob("class/infiniband/*"))
            if _text(path / "ports/1/link_layer") == "InfiniBand" and _text(path / "ports/1/state").endswith(": ACTIVE")
        ],
        interfaces=list(filter(is_usable, _interfaces(root / "class/net"))),
        nvidia_driver=_text(root / "module/nvidia/version"),
    )


def _domains(directory: Path, cores: list[int]) -> list[NumaDomain]:
    numbers = _indices(directory / "online")
    with_memory = _indices(directory / "has_memory")
    domains = [
        NumaDomain(
            number,
            sorted({*cores} & {*_indices(directory / f"node{number}/cpulist")}),
            number in with_memory,
            [int(distance) for distance in _text(directory / f"node{number}/distance").split()],
        )
        for number in numbers
    ]
    return domains or [NumaDomain(0, cores, False, [10])]


def _device(name: str, link: Path, gigabits: float = 0.0) -> Device:
    return Device(name, str(link.resolve()).partition("/devices/")[2], int(_text(link / "numa_node") or -1), gigabits)


def _interfaces(directory: Path) -> list[str]:
    def slowness(path: Path) -> tuple[bool, bool, str]:
        is_fast = _text(path / "type") == _IP_OVER_INFINIBAND or path.name.startswith("hsn")
        return not is_fast, not (path / "device").exists(), path.name

    up = [path for path in directory.glob("*") if _text(path / "operstate") == "up"]
    return [path.name for path in sorted(up, key=slowness)]


def _indices(path: Path) -> list[int]:
    spans = [span.split("-") for span in _text(path).split(",") if span]
    return [index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)]


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(read_topology(os.sched_getaffinity(0)))))
