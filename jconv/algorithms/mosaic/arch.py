"""What a kernel's tiling must know of a card."""

import dataclasses
from typing import Any

from jconv.algorithms.protocol import Device

AMPERE = (8, 0)
"""The first compute capability for which Mosaic compiles kernels."""

HOPPER = (9, 0)
"""The one compute capability on which the kernels were run, and their models fitted."""


def is_untried(device: Device) -> bool:
    return device.compute_capability not in (None, HOPPER)


_COPY_SHARE = 2.9e6 / 3350  # Bytes per microsecond that a copy moves on an H100, for each GB/s of its data sheet.


@dataclasses.dataclass(frozen=True)
class Arch:
    """The defaults are an H100's, the one card whose rates were measured."""

    cores: int = 132  # Streaming multiprocessors.
    core_smem_bytes: int = 228 * 1024  # Of a multiprocessor.
    smem_bytes: int = 227 * 1024  # The most for one block.
    register_file: int = 2**16  # Of a multiprocessor.
    cycles_per_us: float = 1900
    cycles_per_product: int = 1  # Of a warp in float32: 2 where a multiprocessor has 64 such units, not 128.
    bytes_per_us: float = 2.9e6  # Of a copy, read and written.
    launch_us: float = 1.0  # The least that one more kernel adds to a CUDA graph.
    has_copy_engine: bool = True  # TMA.
    has_wgmma: bool = True  # Hopper's tensor-core instructions.

    @classmethod
    def of(cls, device: Device) -> "Arch":
        """A card that is unknown is taken for a Hopper one, and any other for the nearest before it in `CARDS`."""
        capability = device.compute_capability or HOPPER
        card = CARDS[max((key for key in CARDS if key <= capability), default=min(CARDS))]
        if capability == HOPPER:
            return dataclasses.replace(card, cores=device.cores)
        # The smaller cards of a family have less of both, so its ratio of arithmetic to bandwidth is kept.
        return dataclasses.replace(card, cores=device.cores, bytes_per_us=card.bytes_per_us * device.cores / card.cores)

    @property
    def pooled_smem_bytes(self) -> int:
        """What the blocks on a multiprocessor divide. CUDA keeps 1 KiB for each: all but one must count their own."""
        return self.core_smem_bytes - 1024


def _published(cores: int, core_kib: int, block_kib: int, mhz: int, gb_per_s: int, **others: Any) -> Arch:
    return Arch(
        cores=cores,
        core_smem_bytes=core_kib * 1024,
        smem_bytes=block_kib * 1024,
        cycles_per_us=mhz,
        bytes_per_us=gb_per_s * _COPY_SHARE,
        has_wgmma=False,
        **others,
    )


CARDS = {
    (7, 5): _published(40, 64, 64, 1590, 320, cycles_per_product=2, has_copy_engine=False),  # T4
    (8, 0): _published(108, 164, 163, 1410, 2039, cycles_per_product=2, has_copy_engine=False),  # A100 80GB SXM
    (8, 6): _published(82, 100, 99, 1695, 936, has_copy_engine=False),  # RTX 3090
    (8, 9): _published(128, 100, 99, 2520, 1008, has_copy_engine=False),  # RTX 4090
    HOPPER: Arch(),  # H100 SXM
    (10, 0): _published(148, 228, 227, 1965, 7700),  # B200
    (12, 0): _published(170, 100, 99, 2407, 1792),  # RTX 5090
}
"""The card that stands for each compute capability, by NVIDIA's figures: its boost clock, and its peak bandwidth."""
