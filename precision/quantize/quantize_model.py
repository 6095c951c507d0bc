"""`quantize_model`."""

from __future__ import annotations

import functools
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
    f: Callable[[Any], Any],
    batches: Iterable[Any],
    *,
    keep: str | Iterable[str] = (),
    max_error: float | None = None,
    example: Any = None,
) -> Int8Model:
    """`f` as a frozen int8 function, calibrated on `batches`. Its inputs and outputs keep their dtypes.

    Norms are folded into the weights. Each convolution or `Dense` layer that int8 would speed up becomes one
    `jconv.quantized_conv`, with its bias, residual and ReLU, and hands int8 to the next. On Hopper that is one kernel.
    The rest runs as under `autocast`.

    Args:
      f: a float32 model in inference mode, as a function of one batch. It holds its weights as for `jconv.freeze`.
      batches: a few arguments for `f`, of real data.
      keep: layers to leave in half: names from the report, or pins as in a `Policy`.
      max_error: the most that the report's `error` may be. The layers with the largest shares of it are left in half,
        as few as will do.
      example: the batch that the result is prepared for, as arrays or `jax.ShapeDtypeStruct`s; by default the first of
        `batches`. With it, the result is not tried on `batches` until its `.report` is read.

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
    checks.check_example(example)
    keep = Policy(keep=keep).keep
    study = Study(f, checks.checked_batches(batches), keep)
    plan = study.plan if max_error is None else study.plan_within(max_error)
    frozen = study.build(plan)[0] if example is None else study.frozen(plan, example)

    @functools.cache
    def error() -> float:
        found = study.build(plan)[1] if example is None or max_error is not None else study.error(frozen)
        _check_error(found, study.policy, warns=bool(plan) and max_error is None)
        return found

    if example is None:
        error()
    if not plan:
        errors.warn("no layer of f is in int8; the result's .report says why")
    return Int8Model(frozen, lambda: QuantizationReport(error(), study.layer_reports(plan)))


def _check_error(error: float, policy: Policy, *, warns: bool) -> None:
    if math.isinf(error):
        raise ValueError(
            f"the output is not finite once the other layers are in {policy.dtype.name}; pass "
            "autocast(f, dtype=jnp.bfloat16) as f, or let precision.verify find the op that overflows"
        )
    if warns and error > _LARGE_ERROR:
        errors.warn(
            f"the int8 model's output is {error:.0%} off on the calibration batches; its .report shows which layers "
            "cause that, and max_error leaves them in half"
        )


class Int8Model:
    """A frozen function, and its report."""

    def __init__(
        self, frozen: Callable[[Any], Any], report: QuantizationReport | Callable[[], QuantizationReport]
    ) -> None:
        self._frozen, self._report = frozen, report

    @property
    def report(self) -> QuantizationReport:
        """Measured when first read. Until then, the model holds on to the batches."""
        if not isinstance(self._report, QuantizationReport):
            with jax.core.eval_context():
                self._report = self._report()
        return self._report

    def __reduce__(self) -> tuple[Any, ...]:
        return Int8Model, (self._frozen, self.report)

    def __call__(self, batch: Any, /) -> Any:
        return self._frozen(batch)
