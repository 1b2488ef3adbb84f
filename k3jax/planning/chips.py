"""Accelerators, by their makers' published figures. Rates are per device, and those of links for one direction."""

import re
from dataclasses import dataclass, replace

GIB = 2**30
MAX_DEVICES = 2**16
USABLE = 0.9  # of the memory; the rest is for the driver, collectives and fragmentation


@dataclass(frozen=True)
class Chip:
    kind: str  # as JAX reports it
    platform: str
    flops: float  # dense, in bfloat16
    memory: int
    memory_rate: float
    island: int  # devices that the fast links join: NVLink or ICI
    fast_link_rate: float
    network_rate: float
    cores: int = 1
    capability: int = 0  # of a GPU


# A TPU's fast rate is that of one axis of its torus, both ways round. A device of a 7x is half a chip.
# fmt: off
CHIPS = {  #     kind                     platform flops   memory     its rate island fast   network cores
    "a100": Chip("NVIDIA A100-SXM4-80GB", "gpu", 312e12,  80 * GIB,  2.04e12, 8,     300e9, 25e9,    108, 80),
    "h100": Chip("NVIDIA H100 80GB HBM3", "gpu", 989e12,  80 * GIB,  3.35e12, 8,     450e9, 50e9,    132, 90),
    "h200": Chip("NVIDIA H200",           "gpu", 989e12,  140 * GIB, 4.80e12, 8,     450e9, 50e9,    132, 90),
    "b200": Chip("NVIDIA B200",           "gpu", 2250e12, 179 * GIB, 8.00e12, 8,     900e9, 50e9,    148, 100),
    "v4":   Chip("TPU v4",                "tpu", 275e12,  32 * GIB,  1.23e12, 4096,  90e9,  6.25e9,  2),
    "v5e":  Chip("TPU v5 lite",           "tpu", 197e12,  16 * GIB,  0.82e12, 256,   90e9,  3.125e9, 1),
    "v5p":  Chip("TPU v5",                "tpu", 459e12,  95 * GIB,  2.46e12, 8960,  180e9, 6.25e9,  2),
    "v6e":  Chip("TPU v6 lite",           "tpu", 920e12,  32 * GIB,  1.64e12, 256,   180e9, 12.5e9,  1),
    "7x":   Chip("TPU7x",                 "tpu", 1155e12, 96 * GIB,  3.70e12, 18432, 90e9,  6.25e9,  1),
}
# fmt: on
CPU = Chip("cpu", "cpu", 7e10, 0, 1e10, 2**16, 2e9, 1e9)  # a rough guess


def find_chip(device_kind: str) -> Chip | None:
    """A variant, such as an H100 NVL or a GH200, counts as the chip in its name. An RTX A1000 is no A100."""
    for name, chip in CHIPS.items():
        if chip.kind == device_kind or re.search(rf"{name}(?!\d)", device_kind.lower()):
            return chip
    return None


@dataclass(frozen=True)
class Cluster:
    chip: Chip
    devices: int
    memory: float  # that a program may use on one device
    slices: int = 1  # of TPUs
    offload_memory: float = 32 * GIB  # of the host's, for each device

    @classmethod
    def of(cls, chip: Chip, devices: int) -> "Cluster":
        slices = next(n for n in range(1, devices + 1) if devices % n == 0 and devices // n <= chip.island)
        return cls(chip, devices, USABLE * chip.memory, slices if chip.platform == "tpu" else 1)

    def doubled(self) -> "Cluster":
        return replace(Cluster.of(self.chip, 2 * self.devices), memory=self.memory, offload_memory=self.offload_memory)
