"""Launches a norm's kernel: that of `positions` or that of `groups`."""

from collections.abc import Mapping
from typing import Any

import jax

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.norm import groups, positions
from jconv.algorithms.mosaic.norm.tiles import Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling, streamed
from jconv.norms import STATISTICS, VECTORS


def run(arrays: Mapping[str, jax.Array], tiling: Tiling, interpret: bool) -> dict[str, jax.Array]:
    norm, (images, rows, channels) = tiling.norm, tiling.shape

    def shape(name: str) -> tuple[int, ...]:
        if name in STATISTICS:
            return images, channels if norm.spec.groups else rows
        if name.removeprefix("d") in VECTORS:
            return (len(arrays[name]), channels) if name in VECTORS else tiling.shares_shape
        if name == "exchange":
            return 2, *tiling.shares_shape
        return tiling.shape

    read = [name for name in arrays if name != "residual" or name in streamed(norm)]
    written = [name for name in norm.results if name != "dresidual" or norm.activation]
    written += ["exchange"] * (tiling.config.cluster > 1)
    form = groups if norm.spec.groups else positions

    def body(*refs: Any, **scratch: Any) -> None:
        form.body(tiling, Tiles(tiling.config, interpret), dict(zip([*read, *written], refs)) | scratch)

    outputs = launch.run_kernel(
        body,
        [arrays[name].reshape(shape(name)) for name in read],
        out_type=[jax.ShapeDtypeStruct(shape(name), norm.dtype(name)) for name in written],
        interpret=interpret,
        auto_barriers=False,  # No thread reads what another wrote, but in sums, which have their own.
        kernel_name=norm.spec.kind + "_grads" * norm.is_backward,
        **form.launch_options(tiling, interpret),
    )
    results = dict(zip(written, outputs))
    shared = (1,) if norm.spec.is_modulated else (0, 1)
    sums = {name: results[name].sum(shared) for name in written if name.removeprefix("d") in VECTORS}
    return results | sums | ({"dresidual": results.get("dresidual", arrays["dy"])} if norm.is_backward else {})
