"""`quantize_model`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jconv import errors
from jconv.ir import tracing
from precision.policy import Policy
from precision.quantize import checks
from precision.quantize.report import QuantizationReport
from precision.quantize.study import Study

_LARGE_ERROR = 0.2


def quantize_model(
    f: Callable[[Any], Any], batches: Iterable[Any], *, keep: str | Iterable[str] = (), max_error: float | None = None
) -> Int8Model:
    """`f` as a frozen int8 function, calibrated on `batches`. Its inputs and outputs keep their dtypes.

    Norms are folded into the weights. Each dense, 1x1, grouped or `Dense` layer with a multiple of 16 input
    channels, and at least 16 outputs, becomes one `jconv.quantized_conv`, with its bias, residual and activation, and
    hands int8 to the next. On Hopper that is one kernel. The rest runs as under `autocast`.

    Args:
      f: a float32 model in inference mode, as a function of one batch. It holds its weights as for `jconv.freeze`.
      batches: a few arguments for `f`, of real data.
      keep: layers to leave in half: names from the report, or pins as in a `Policy`.
      max_error: the most that the report's `error` may be. The layers with the largest shares of it are left in half,
        as few as will do.

    Returns:
      A function that takes batches of any size, and can be jitted and exported. Its `.report` has the output's
      `.error`, and `.layers`, each with its `.name`, `.dtype` and `.share` of that error.

    Examples:
      >>> w, x = jnp.sin(jnp.arange(256.0)).reshape(16, 16), jnp.cos(jnp.arange(128.0)).reshape(8, 16)
      >>> small = precision.quantize_model(lambda x: jax.nn.relu(x @ w), [x])
      >>> small(x[:3]).shape, small.report.layers[0].dtype.name, small.report.error < 0.02
      ((3, 16), 'int8', True)
    """
    tracing.check_callable(f)
    if max_error is not None and not (isinstance(max_error, numbers.Real | jax.Array) and max_error > 0):
        raise ValueError(f"max_error must be a positive number, such as 0.02 for 2%, but is {max_error!r}")
    keep = Policy(keep=keep).keep
    study = Study(f, checks.checked_batches(batches), keep)
    plan = study.plan if max_error is None else study.plan_within(max_error)
    frozen, error = study.build(plan)
    if math.isinf(error):
        raise ValueError(
            f"the output is not finite once the other layers are in {study.policy.dtype.name}; pass "
            "autocast(f, dtype=jnp.bfloat16) as f, or let precision.verify find the op that overflows"
        )
    report = QuantizationReport(error, study.layer_reports(plan))
    if not plan:
        errors.warn("no layer of f is in int8; the result's .report says why")
    elif max_error is None and error > _LARGE_ERROR:
        errors.warn(
            f"the int8 model's output is {error:.0%} off on the calibration batches; its .report shows which layers "
            "cause that, and max_error leaves them in half"
        )
    return Int8Model(frozen, report)


class Int8Model:
    """A frozen function, and its report."""

    def __init__(self, frozen: Callable[[Any], Any], report: QuantizationReport) -> None:
        self._frozen, self.report = frozen, report

    def __call__(self, batch: Any, /) -> Any:
        return self._frozen(batch)
