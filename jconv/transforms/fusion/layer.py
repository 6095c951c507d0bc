"""A forward convolution or a `Dense` layer, with the steps that patterns have given it so far."""

from __future__ import annotations

import dataclasses
import functools
import itertools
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
from jconv.primitives.requests import is_left_to_cudnn, may_take_steps, takes_steps
from jconv.rounding import round_operand
from jconv.transforms.fusion import affine, dense
from jconv.transforms.fusion.graph import Dtypes, Fused, Graph, Rewrite, fits_float32
from jconv.transforms.fusion.moments import Moment, moments_of
from jconv.transforms.fusion.steps import Channels, Step, after, operands_of, ops_of
from jconv.transforms.fusion.sums import Sum
from jconv.work import SQUEEZE, Work

CONVOLUTIONS = ("conv_general_dilated", primitives.forward_p.name, primitives.fused_p.name, "fused")
ROOTS = (*CONVOLUTIONS, "dot_general")

# The operand that each kind of step becomes.
_BEFORE = {"shift": "input_bias", "scale": "input_scale", "residual": "input_residual", "factor": "input_factor"}
_BEFORE["excitation"] = "excitation"
_AFTER = {"shift": "bias", "scale": "gain", "residual": "residual"}

_NO_GAIN = "no kernel for this card gains by its steps"


@dataclasses.dataclass(eq=False)
class FusedLayer(Fused):
    layer: Layer = dataclasses.field(kw_only=True)

    def rounds(self, value: Value, dtype: np.dtype) -> bool:
        """Whether all that it does with `value` is to convolve it in `dtype`, and it is best given in that."""
        layer, spec = self.layer, self.layer.work.spec
        uses = [layer.x, *layer.inputs[1:], *layer.step_operands]
        if uses.count(value) != 1 or spec.compute_dtype != dtype:
            return False
        return not layer.prologue if value is layer.x else value is uses[1] and is_left_to_cudnn(spec, layer.options)


@dataclasses.dataclass(frozen=True)
class Layer:
    op: Op  # As it was written.
    work: Work  # What that op computes, in the dtype that it will run in.
    options: Options
    inputs: Sequence[Value]  # The operands of `work`.
    output: Value
    absorbed: Sequence[Op] = ()  # The pad or the transposes that `work` has taken over.
    prologue: Sequence[Step] = ()
    epilogue: Sequence[Step] = ()
    moments: Sequence[Moment] = ()
    given: Sequence[Value] = ()  # The forms of the prologue's result that other ops read too.
    squeeze: Sequence[Step] = ()  # What its output goes through on the way to `pooled`.
    pooled: Sum | None = None  # Over each image.

    @classmethod
    def of(cls, op: Op, graph: Graph) -> Layer | str | None:
        """None unless `op` is such a layer, and a reason if it is one that no pattern may touch."""
        if isinstance(op, Fused):
            return op.layer if isinstance(op, FusedLayer) else None
        dtypes, inputs, output, absorbed = graph.dtypes, op.inputs, op.outputs[0], list[Op]()
        if op.name == "dot_general":
            is_half = dtypes.computed(op, inputs[0].dtype).itemsize == 2  # No kernel takes any other.
            if not isinstance(product := dense.recognise(graph, op) if is_half else None, dense.Dense):
                return product
            work, inputs, output = Work.of(product.spec, "forward"), [product.x, product.w], product.y
            absorbed += product.transposes
        elif op.name == "conv_general_dilated":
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
        if not fits_float32(dtype) or dtypes.stored(output) != dtype:
            return "it does not compute and give one of float16, bfloat16 and float32"
        if work.spec.is_empty or work.spec.replace(batch=1).is_symbolic:
            return "it is empty, or its size is symbolic"
        if work.results != ("y",) or inputs[0] in inputs[1:]:
            return "it gives more than its output, or reads its input twice"
        return cls(op, work, op.params.get("options") or options.current(), inputs, output, absorbed)

    def coming_moments(self, graph: Graph) -> list[Moment]:
        """Those of its output, or of that with a bias, which its epilogue may take."""
        y = self.y
        for step in itertools.takewhile(lambda step: step.kind in ("shift", "cast"), after(graph, y, self.y_channels)):
            y = step.result if step.computes else y
        return moments_of(graph, y, self.y_channels)

    def why_no_kernel_at_all(self, graph: Graph) -> str | None:
        has_moments = self.work.spec.is_dense and bool(self.coming_moments(graph))
        return None if may_take_steps(self.work.spec, self.options, has_moments) else _NO_GAIN

    def why_no_kernel(self, **changes: Any) -> str | None:
        """For the steps that it would have once `extended`."""
        new = dataclasses.replace(self, **changes)
        names = [_BEFORE.get(step.kind) for step in new.prologue] + [_AFTER.get(step.kind) for step in new.epilogue]
        operands = tuple(dict.fromkeys(filter(None, [*new.work.operands, *names, *SQUEEZE * bool(new.squeeze)])))
        work = primitives.forward_work(new.work.spec, **new._settings).replace(operands=operands)
        return None if takes_steps(work, self.options) else _NO_GAIN

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "input_activation": _activation(self.prologue) or self.work.input_activation,
            "activation": _activation(self.epilogue) or self.work.activation,
            "squeeze_activation": _activation(self.squeeze),
            "moments": bool(self.moments),
            "gives_input": bool(self.given),
            "pools": bool(self.pooled),
        }

    @property
    def step_operands(self) -> list[Value]:
        return operands_of([*self.prologue, *self.epilogue, *self.squeeze])

    @property
    def x(self) -> Value:
        return self.prologue[0].source if self.prologue else self.inputs[0]

    @property
    def y(self) -> Value:
        return self.epilogue[-1].result if self.epilogue else self.output

    @property
    def x_channels(self) -> Channels:
        return Channels.of(self.work.spec.x_shape, self.work.spec.layout.x[1])

    @property
    def y_channels(self) -> Channels:
        return Channels.of(self.work.spec.y_shape, self.work.spec.layout.y[1])

    def extended(self, graph: Graph, op: Op, **changes: Any) -> Rewrite:
        """One op in place of `op`, which is this layer, and of its new steps."""
        new = dataclasses.replace(self, **changes)
        inputs = list(dict.fromkeys([new.x, *new.inputs[1:], *new.step_operands]))
        outputs = [new.y, *(moment.op.outputs[0] for moment in new.moments), *new.given]
        outputs += [new.pooled.result.value] if new.pooled else []
        compute = functools.partial(new._compute, graph.dtypes)
        fused = FusedLayer(self.op.eqn, inputs, self.op.parent, outputs=outputs, compute=compute, layer=new)
        fused.unrounded = ops_of([step for step in new.prologue if step.computes][:-1])
        ops = [each for each in (op, *new.absorbed, *ops_of([*new.prologue, *new.epilogue])) if each in graph]
        return Rewrite(fused, [*ops, *(moment.op for moment in new.moments if moment.op in graph)], ops)

    def _operands(self, dtypes: Dtypes, arrays: dict[Value, Any]) -> dict[str, Any]:
        work, spec = self.work, self.work.spec
        operands = {name: arrays[value] for name, value in zip(work.operands[1:], self.inputs[1:])}
        like_x = lambda value: jnp.asarray(arrays[value], spec.compute_dtype).reshape(spec.x_shape)
        operands |= {"x": like_x(self.x), "w": jnp.reshape(operands["w"], spec.w_shape)}
        if self.prologue:
            folded = affine.fold(self.prologue, arrays, spec.in_channels)
            first = next(step for step in self.prologue if step.computes)
            if folded.centre is not None and dtypes.stored(first.result) != first.result.dtype:
                # `autocast` would round the centre as it has `x`, and a channel that equals it would then give zero.
                folded = folded._replace(centre=round_operand(folded.centre, spec.compute_dtype, jnp.float32))
            if any(step.kind == "excitation" for step in self.prologue) and any(each is not None for each in folded):
                # Those of the squeeze, so that XLA computes the slope once for both.
                folded = affine.Affine(*affine.with_a_fixed_centre(folded))
            operands |= {f"input_{name}": vector for name, vector in folded._asdict().items() if vector is not None}
        for step in self.prologue:
            if step.kind in ("residual", "factor"):
                operands[_BEFORE[step.kind]] = like_x(step.operand)
            elif step.kind == "excitation":
                operands["excitation"] = jnp.asarray(arrays[operands_of([step])[0]], spec.sum_dtype)
        if scales := [step for step in self.epilogue if step.kind == "scale"]:
            operands["gain"] = affine.fold(scales, arrays, spec.out_channels).scale
        for step in self.epilogue:
            if step.kind == "shift":
                operands["bias"] = affine.fold([step], arrays, spec.out_channels).bias
            elif step.kind == "residual":
                operands["residual"] = jnp.reshape(arrays[operands_of([step])[0]], spec.y_shape)
        if self.squeeze:
            operands.update(
                zip(SQUEEZE, affine.with_a_fixed_centre(affine.fold(self.squeeze, arrays, spec.out_channels)))
            )
        return operands

    def _compute(self, dtypes: Dtypes, arrays: dict[Value, Any]) -> list[Any]:
        work, spec, operands = self.work, self.work.spec, self._operands(dtypes, arrays)
        if not (work.is_fused or self.prologue or self.epilogue or self.moments or self.pooled):
            x, w = operands["x"], operands["w"]
            return [primitives.convolve("forward", x, w, spec=spec, out_dtype=x.dtype, options=self.options)]
        y, *rest = primitives.convolve_fused(**operands, **self._settings, spec=spec, options=self.options)
        as_value = lambda array, value: array.reshape(value.aval.shape).astype(dtypes.stored(value))
        moments = (each.read(rest[:2], y, spec.layout.y[1]) for each in self.moments)
        pooled = [self.pooled.finish(rest[-1], dtypes.stored(self.pooled.result.value))] if self.pooled else []
        return [as_value(y, self.y), *moments, *(as_value(rest[-1], value) for value in self.given), *pooled]


def _activation(steps: Sequence[Step]) -> str | None:
    return next((step.name for step in steps if step.kind == "activation"), None)
