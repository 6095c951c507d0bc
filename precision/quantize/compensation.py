"""Rounds a filter so that the errors of input channels which rise and fall together cancel.

Channels are rounded in turn, and those still to come make up for each one's error, as in Frantar et al., "GPTQ", 2022.
Each tap is treated alone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jconv.spec import ConvSpec
from jconv.transforms.freeze.constants import Constants
from precision.quantize import int8
from precision.quantize.calibration import Calibrated, Observations
from precision.quantize.int8 import Plan
from precision.quantize.network import Network

_BLOCK = 512  # Channels that make up for each other. The time for each weight grows with it.
_RUN = 64  # Channels for each call of BLAS, whose threads wait long for each other on a busy machine.
_DAMPING = 0.1  # Ten times the paper's, since a few batches show the correlations only roughly.


def compensated(network: Network, args: Sequence[Any], plan: Plan, batches: Sequence[Observations]) -> Plan:
    """`plan`, with offsets for its filters."""
    layers = {number: network.layers[number] for number in plan}
    operands = [v for layer in layers.values() for v in layer.operands if v in network.weights]

    def fold(arrays: list[Any]) -> dict[int, Any]:
        return {number: layer.folded(dict(zip(operands, arrays)))[0] for number, layer in layers.items()}

    filters = Constants(network.program, dict(zip(network.program.inputs, args))).compute(operands, fold)
    found = {}
    for number, each in plan.items():
        rows = np.concatenate([batch[number, "x"].rows for batch in batches])
        found[number] = each._replace(offsets=_offsets(layers[number].spec, np.asarray(filters[number]), rows, each))
    return found


def _offsets(spec: ConvSpec, w: np.ndarray, rows: np.ndarray, calibrated: Calibrated) -> np.ndarray:
    grid = calibrated.x
    rows = np.clip(rows / grid.scale.astype(np.float64), -128 - grid.zero_point, 127 - grid.zero_point)
    w = (w * int8.by_input(spec, grid.scale)).transpose(spec.layout.w)
    peaks = np.abs(w).max(tuple(range(1, w.ndim)), keepdims=True)
    # With the input channels first, and then the groups.
    steps = (w / np.where(peaks > 0, peaks, 1) * 127).swapaxes(0, 1).reshape(w.shape[1], spec.groups, -1)
    rows, offsets = rows.reshape(len(rows), spec.groups, -1), np.empty(steps.shape, np.float16)
    for group in range(spec.groups):
        for block in (slice(start, start + _BLOCK) for start in range(0, len(steps), _BLOCK)):
            offsets[block, group] = _rounded(steps[block, group], rows[:, group, block]) - steps[block, group]
    return offsets.reshape(w.swapaxes(0, 1).shape).swapaxes(0, 1).transpose(np.argsort(spec.layout.w))


def _rounded(steps: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Integers near `steps` (channels, n), for which `rows @ (integers - steps)` varies little."""
    order = np.argsort(-rows.var(0), kind="stable")
    rows = (rows - rows.mean(0))[:, order]  # The bias makes up for the mean.
    covariance = rows.T @ rows / len(rows)
    variances = covariance.diagonal() + covariance.diagonal().mean() / 10 + 1 / 12  # The last is their own rounding's.
    # With `covariance = factor @ factor.T`, column i says how much of each earlier error channel i can undo.
    factor = np.linalg.cholesky((covariance + np.diag(_DAMPING * variances))[::-1, ::-1])[::-1, ::-1]
    undoes = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    integers, errors = np.empty_like(steps), np.empty(steps.shape, np.float32)
    for start in range(0, len(order), _RUN):
        channels = order[start : start + _RUN]
        aims = steps[channels] + undoes[start : start + _RUN, :start] @ errors[:start]
        for i, (channel, aim) in enumerate(zip(channels, aims), start):
            integers[channel] = np.rint(aim + np.einsum("i,ij", undoes[i, start:i], errors[start:i])).clip(-127, 127)
            errors[i] = steps[channel] - integers[channel]
    return integers
