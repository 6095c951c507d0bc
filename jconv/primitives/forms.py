"""A kernel lowered apart from its program, for its own card. That form is text, which any process can make or keep."""

import contextlib
import dataclasses
import importlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jconv import compat, promotion, store
from jconv.algorithms import Device
from jconv.algorithms.mosaic.arch import HOPPER, Arch
from jconv.errors import UnsupportedError
from jconv.planning.plans import Kernel

Form = tuple[str, Sequence[tuple[Sequence[int], str]]]
"""A module, and the shape and the dtype of each of its results."""

_SETTINGS = re.compile("pallas|mosaic|jax_enable_x64|jax_hlo_source_file|jax_.*_in_locations", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Order:
    """All that a form depends on."""

    kernel: Kernel
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]
    for_export: bool
    names_card: bool  # Left alone, Mosaic lowers for the default card, and without one for Hopper.
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Kernel, operands: Sequence[Any], for_export: bool) -> "Order | None":
        """None if the kernel is simply part of its program."""
        device = kernel.problem.device
        if not kernel.traits.opaque or kernel.problem.interpret or device.platform != "cuda":
            return None
        names_card = not {card.compute_capability for card in (device, *Device.local("cuda"))} <= {None, HOPPER}
        if for_export and not names_card:
            return None
        types = tuple((operand.shape, operand.dtype) for operand in operands)
        return cls(kernel, types, for_export, names_card, _settings())

    @promotion.standard()
    def lower(self) -> Form:
        device = self.kernel.problem.device
        card = compat.abstract_card(device.compute_capability or HOPPER, device.cores) if self.names_card else None
        jitted, types = jax.jit(self.kernel.run, keep_unused=True), [jax.ShapeDtypeStruct(*t) for t in self.types]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)), _hinting(device):
            if self.for_export:  # That is a form which later versions of JAX can load.
                exported = jax.export.export(jitted, platforms=["cuda"])(*types)
                text, results = exported.mlir_module(), exported.out_avals
            else:
                lowered = jitted.trace(*types).lower(lowering_platforms=("cuda",))
                text, results = lowered.as_text(), lowered.out_info
        return text, [(out.shape, out.dtype.name) for out in results]


def lower_for_another(order: Order, versions: tuple[str, ...]) -> Form | None:
    """In a worker. It refuses if the code has changed since the other process read it."""
    for name, value in set(order.settings).difference(_settings()):
        jax.config.update(name, value)
    return order.lower() if store.versions() == versions else None


def _settings() -> tuple[tuple[str, Any], ...]:
    """Those that can change what a kernel is lowered to."""
    # Importing it defines Mosaic's settings, and tells XLA where the kernels' runtime is.
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    named = {**os.environ, **jax.config.values}
    return tuple(sorted(item for item in named.items() if _SETTINGS.search(item[0])))


@contextlib.contextmanager
def _hinting(device: Device) -> Iterator[None]:
    """Mosaic holds every kernel to the shared memory of this machine's first card, whichever it is meant for."""
    try:
        yield
    except ValueError as error:
        first = next(iter(Device.local("cuda")), device)
        if Arch.of(first).smem_bytes >= Arch.of(device).smem_bytes:
            raise
        raise UnsupportedError(
            f"JAX cannot lower this kernel for a card with more shared memory than this machine's first, the "
            f"{first.kind}; hide that card, with CUDA_VISIBLE_DEVICES or, to export, with JAX_PLATFORMS=cpu"
        ) from error
