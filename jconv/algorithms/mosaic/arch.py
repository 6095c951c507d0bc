"""What a kernel's tiling must know of a card."""

import dataclasses

from jconv.algorithms.protocol import Device


@dataclasses.dataclass(frozen=True)
class Arch:
    """The defaults are an H100's, the one card on which they were measured."""

    cores: int = 132  # Streaming multiprocessors.
    smem_bytes: int = 227 * 1024  # For one block, and near enough for a multiprocessor.
    register_file: int = 2**16  # Of a multiprocessor.
    cycles_per_us: float = 1900
    bytes_per_us: float = 2.9e6  # Of a copy, read and written.
    launch_us: float = 1.0  # The least that one more kernel adds to a CUDA graph.
    has_copy_engine: bool = True  # TMA.
    has_wgmma: bool = True  # Hopper's tensor-core instructions.

    @classmethod
    def of(cls, device: Device) -> "Arch":
        """A card that is absent is taken for a Hopper one."""
        major, _ = device.compute_capability or (9, 0)
        return dataclasses.replace(_BY_MAJOR[max(key for key in _BY_MAJOR if key <= major)], cores=device.cores)


_BY_MAJOR = {
    0: Arch(smem_bytes=99 * 1024, has_copy_engine=False, has_wgmma=False),
    9: Arch(),
    10: Arch(has_wgmma=False),
    12: Arch(smem_bytes=99 * 1024, has_wgmma=False),
}
"""By the compute capability from which each holds."""
