"""A forward convolution with the steps that patterns have given it so far."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jconv import primitives
from jconv.ir.program import Op, Value
from jconv.ops import lax_conv
from jconv.planning import options
from jconv.planning.options import Options
from jconv.primitives.requests import takes_steps
from jconv.rounding import round_operand
from jconv.transforms.fusion import affine
from jconv.transforms.fusion.graph import Dtypes, Fused, fits_float32
from jconv.transforms.fusion.moments import Moment
from jconv.transforms.fusion.steps import Channels, Step, operands_of
from jconv.work import Work

ROOTS = ("conv_general_dilated", primitives.forward_p.name, primitives.fused_p.name, "fused")


@dataclasses.dataclass(eq=False)
class FusedLayer(Fused):
    layer: Layer = dataclasses.field(kw_only=True)

    def rounds(self, value: Value, dtype: np.dtype) -> bool:
        """Whether all that it does with `value` is to convolve it in `dtype`."""
        layer = self.layer
        others = [*layer.op.inputs[1:], *operands_of(layer.epilogue)]
        return (
            value is layer.x and value not in others and not layer.prologue and layer.work.spec.compute_dtype == dtype
        )


@dataclasses.dataclass(frozen=True)
class Layer:
    op: Op  # As it was written.
    work: Work  # What that op computes, in the dtype that it will run in.
    options: Options
    prologue: Sequence[Step] = ()
    epilogue: Sequence[Step] = ()
    moments: Sequence[Moment] = ()
    unpadded: Value | None = None  # Its input, if `work` has taken over the pad that `op` reads.

    @classmethod
    def of(cls, op: Op, dtypes: Dtypes) -> Layer | str | None:
        """None unless `op` is a forward convolution, and a reason if it is one that no pattern may touch."""
        if isinstance(op, Fused):
            return op.layer if isinstance(op, FusedLayer) else None
        if op.name == "conv_general_dilated":
            x, w = (value.aval for value in op.inputs)
            found = lax_conv.recognise(x.shape, w.shape, op.params, x.dtype)
            if found is None or found.pass_name != "forward" or op.is_backward:
                return None
            if max(found.stuffing) > 1 or op.params.get("out_sharding") is not None:
                return "it dilates its input, or shards its output"
            work = Work.of(found.spec, "forward")
        else:
            work = op.params.get("work") or Work.of(op.params["spec"], "forward")
        if (dtype := dtypes.computed(op, work.spec.compute_dtype)) != work.spec.compute_dtype:
            work = work.replace(spec=work.spec.replace(compute_dtype=dtype, precision=lax.Precision.DEFAULT))
        if dtypes.is_pinned(op):
            return "it is pinned"
        if not fits_float32(dtype) or dtypes.stored(op.outputs[0]) != dtype:
            return "it does not compute and give one of float16, bfloat16 and float32"
        if work.spec.is_empty or work.spec.replace(batch=1).is_symbolic:
            return "it is empty, or its size is symbolic"
        if work.results != ("y",) or op.inputs[0] in op.inputs[1:]:
            return "it gives more than its output, or reads its input twice"
        return cls(op, work, op.params.get("options") or options.current())

    def why_no_kernel(self, step: str) -> str | None:
        """For patterns that need one to put their steps in. `step`, an operand's name, stands for them all."""
        gains = self.prologue or takes_steps(self.work.spec, self.options, step)
        return None if gains else "no kernel for this card gains by its steps"

    @property
    def x(self) -> Value:
        return self.prologue[0].source if self.prologue else self.unpadded or self.op.inputs[0]

    @property
    def y(self) -> Value:
        return self.epilogue[-1].result if self.epilogue else self.op.outputs[0]

    @property
    def x_channels(self) -> Channels:
        return Channels.of(self.work.spec.x_shape, self.work.spec.layout.x[1])

    @property
    def y_channels(self) -> Channels:
        return Channels.of(self.work.spec.y_shape, self.work.spec.layout.y[1])

    def extended(self, dtypes: Dtypes, **changes: Any) -> FusedLayer:
        """This layer with more steps, as one op."""
        new = dataclasses.replace(self, **changes)
        inputs = list(dict.fromkeys([new.x, *self.op.inputs[1:], *operands_of([*new.prologue, *new.epilogue])]))
        outputs = [new.y, *(moment.op.outputs[0] for moment in new.moments)]
        compute = functools.partial(new._compute, dtypes)
        return FusedLayer(self.op.eqn, inputs, self.op.parent, outputs=outputs, compute=compute, layer=new)

    def convolved(self, dtypes: Dtypes, arrays: dict[Value, Any]) -> tuple[Any, Any]:
        """The two operands of its product, with the prologue left to XLA."""
        operands = self._operands(dtypes, arrays)
        work = self.work.replace(operands=tuple(operands), input_activation=_activation(self.prologue))
        return work.prologue(operands), operands["w"]

    def _operands(self, dtypes: Dtypes, arrays: dict[Value, Any]) -> dict[str, Any]:
        work, spec = self.work, self.work.spec
        operands = {name: arrays[value] for name, value in zip(work.operands[1:], self.op.inputs[1:])}
        operands["x"] = jnp.asarray(arrays[self.x], spec.compute_dtype).reshape(spec.x_shape)
        if self.prologue:
            folded = affine.fold(self.prologue, arrays, spec.in_channels)
            first = next(step for step in self.prologue if step.computes)
            if folded.centre is not None and dtypes.stored(first.result) != first.result.dtype:
                # `autocast` would round the centre as it has `x`, and a channel that equals it would then give zero.
                folded = folded._replace(centre=round_operand(folded.centre, spec.compute_dtype, jnp.float32))
            operands |= {f"input_{name}": vector for name, vector in folded._asdict().items() if vector is not None}
        for step in self.epilogue:
            if step.kind == "shift":
                operands["bias"] = affine.fold([step], arrays, spec.out_channels).bias
            elif step.kind == "residual":
                operands["residual"] = jnp.reshape(arrays[operands_of([step])[0]], spec.y_shape)
        return operands

    def _compute(self, dtypes: Dtypes, arrays: dict[Value, Any]) -> list[Any]:
        work, spec, operands = self.work, self.work.spec, self._operands(dtypes, arrays)
        if not (work.is_fused or self.prologue or self.epilogue or self.moments):
            x, w = operands["x"], operands["w"]
            return [primitives.convolve("forward", x, w, spec=spec, out_dtype=x.dtype, options=self.options)]
        y, *sums = primitives.convolve_fused(
            **operands,
            spec=spec,
            options=self.options,
            input_activation=_activation(self.prologue) or work.input_activation,
            activation=_activation(self.epilogue) or work.activation,
            moments=bool(self.moments),
        )
        moments = (each.read(sums, y, spec.layout.y[1]) for each in self.moments)
        return [y.reshape(self.y.aval.shape).astype(dtypes.stored(self.y)), *moments]


def _activation(steps: Sequence[Step]) -> str | None:
    return next((step.name for step in steps if step.kind == "activation"), None)
