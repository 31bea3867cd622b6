"""Writes stand-ins for the /sys of real nodes, from their centres' published topologies."""

from staffel.spec.notation import format_indices


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def node(root, *, domains, cores, sockets, gpus, adapters=(), vendor="0x10de", interfaces=()):
    """Write the /sys of a node with two threads a core, and return its CPUs.

    `gpus` are (bus, NUMA domain), and `adapters` are (name, the GPU on the same PCIe switch).
    """
    domain_cores, system = cores // domains, root / "devices/system"
    _write(system / "cpu/online", f"0-{2 * cores - 1}")
    for cpu in range(2 * cores):
        _write(system / f"cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % cores},{cpu % cores + cores}")
    for name in ("online", "has_memory"):
        _write(system / "node" / name, f"0-{domains - 1}")
    socket = [domain * sockets // domains for domain in range(domains)]
    for domain in range(domains):
        own = [thread * cores + domain * domain_cores + core for thread in (0, 1) for core in range(domain_cores)]
        _write(system / f"node/node{domain}/cpulist", format_indices(own))
        distances = [
            10 if other == domain else 12 if socket[other] == socket[domain] else 32 for other in range(domains)
        ]
        _write(system / f"node/node{domain}/distance", " ".join(map(str, distances)))

    def device(bus, slot, numa, vendor, kind):
        path = root / f"devices/pci0000:{bus}/0000:{bus}:{slot}.0"
        for name, text in {"numa_node": numa, "vendor": vendor, "class": kind}.items():
            _write(path / name, text)
        (link := root / "bus/pci/devices" / path.name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
        return path

    device("01", "00", 0, "0x1a03", "0x030000")  # The management board's graphics.
    for bus, numa in gpus:
        device(bus, "00", numa, vendor, "0x030200" if vendor == "0x10de" else "0x038000")
    for name, gpu in adapters:
        adapter = root / "class/infiniband" / name
        for file, text in {"state": "4: ACTIVE", "rate": "200 Gb/sec (4X HDR)", "link_layer": "InfiniBand"}.items():
            _write(adapter / "ports/1" / file, text)
        (adapter / "device").symlink_to(device(gpus[gpu][0], "01", gpus[gpu][1], "0x15b3", "0x020700"))
    for name, kind in interfaces:
        _write(root / "class/net" / name / "type", kind)
        _write(root / "class/net" / name / "operstate", "up")
    return set(range(2 * cores))


def juwels_booster(root):
    """Write a node by JSC's documentation, and return a job's CPUs. Buses, NUMA distances and driver are made up."""
    gpus = [("03", 3), ("44", 1), ("84", 7), ("c4", 5)]
    adapters, interfaces = (
        [(f"mlx5_{gpu}", gpu) for gpu in range(4)],
        [("enp1", 1), ("ib", 32), ("ib0", 32), ("ib1", 32)],
    )
    _write(root / "module/nvidia/version", "570.133.20")
    return node(root, domains=8, cores=48, sockets=2, gpus=gpus, adapters=adapters, interfaces=interfaces)


def lumi_g(root):
    """Write a node by LUMI's training materials, and return a job's CPUs. The NUMA distances are made up."""
    gpus = list(zip(("c1", "c6", "c9", "ce", "d1", "d6", "d9", "de"), (3, 3, 1, 1, 0, 0, 2, 2), strict=True))
    interfaces = [("bond0", 1), ("hsn0", 1), ("hsn1", 1)]
    cpus = node(root, domains=4, cores=64, sockets=1, gpus=gpus, vendor="0x1002", interfaces=interfaces)
    return {cpu for cpu in cpus if cpu % 8}
