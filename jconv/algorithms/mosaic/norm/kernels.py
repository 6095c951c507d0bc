"""Launches a norm's kernel: that of `positions`, `groups` or `squeeze`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jconv.algorithms.mosaic import launch
from jconv.algorithms.mosaic.norm import groups, positions, squeeze
from jconv.algorithms.mosaic.norm.tiles import Tiles
from jconv.algorithms.mosaic.norm.tiling import Tiling, streamed, summed
from jconv.norms import STATISTICS, VECTORS, Norm
from jconv.squeezes import Squeeze


def run(arrays: Mapping[str, jax.Array], tiling: Tiling, interpret: bool) -> dict[str, jax.Array]:
    norm, (images, rows, channels) = tiling.norm, tiling.shape
    if (joined := channels // norm.spec.channels) > 1:  # The positions in a row. Stacked, the vectors take one launch.
        stacked = jnp.tile(jnp.concatenate([arrays[name] for name in VECTORS]), joined)
        arrays = {name: array for name, array in arrays.items() if name not in VECTORS} | {"vectors": stacked}

    def shape(name: str) -> tuple[int, ...]:
        if name in STATISTICS:
            return images, channels if norm.spec.groups else rows
        if name in (*VECTORS, "vectors"):
            return len(arrays[name]), channels
        if name == "exchange":
            return 2, *tiling.shares_shape
        return tiling.shares_shape if name in summed(norm) else tiling.shape

    unread = {"residual", *norm.addends * (norm.has_branch and norm.is_backward)}.difference(streamed(norm))
    read = [name for name in arrays if name not in unread]
    copies = _copies(norm)
    written = [name for name in norm.results if name not in copies]
    written += ["exchange"] * (tiling.config.cluster > 1)
    form = squeeze if isinstance(norm, Squeeze) else groups if norm.spec.groups else positions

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
    shares = [results[name].reshape(norm.shape(name)[0], -1, norm.spec.channels) for name in summed(norm)]
    sums = dict(zip(summed(norm), launch.added(shares, 1)))
    return results | sums | {name: {**arrays, **results}[original] for name, original in copies.items()}


def _copies(norm: Norm) -> dict[str, str]:
    """The results that need no store, since another array has their values."""
    is_plain_sum = norm.gain == 1 and norm.dtype("branch") == norm.dtype("x")
    found = [("dresidual", "dy")] * (norm.activation is None) + [("dbranch", "dx")] * is_plain_sum
    return {name: original for name, original in found if name in norm.results}
