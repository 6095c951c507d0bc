"""The epilogue of a `QuantizedWork`, with the bits of its reference in a few instructions.

Compilers merge a product into the next sum, and divide slowly or roughly, so those two are PTX. The interpreter cannot
run that, and computes what it means.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jconv.algorithms.mosaic import activations
from jconv.quantized_work import QuantizedWork, unwrapped
from jconv.rounding import divide, settled
from jconv.work import ROLE_OF, Arrays

_SPAN = np.float32(256)  # More steps from the zero point than int8 has.
_ROUNDER = np.float32(1.5 * 2**23)  # A sum with it has no fraction.

# With the nearest reciprocal, one correction by the remainder rounds a quotient as IEEE does (Markstein). Saturating
# to [0, 1] is free, and turns a NaN into 0.
_FRACTION = """{ .reg .f32 q, r;
mul.rn.sat.f32 q, $1, $3; neg.f32 r, q; fma.rn.f32 r, r, $2, $1; fma.rn.sat.f32 $0, r, $3, q; }"""
# The assembler makes one instruction of these.
_PAIR = """{ .reg .s32 a, b;
cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.pack.sat.s8.s32.b32 a, b, a, 0; cvt.u16.u32 $0, a; }"""
# A dot product picks a byte, extends its sign and adds, in one instruction for three.
_BYTE = "{ .reg .b32 a; cvt.u32.u16 a, $1; dp4a.s32.s32 $0, a, %d, $2; }"


def prepared(arrays: Arrays) -> dict[str, jax.Array]:
    """What the steps read beside the residual, from a work's operands."""
    found = {name: array for name, array in arrays.items() if name not in ROLE_OF}
    if "out_scale" in found:
        span, zero_point = found.pop("out_scale") * _SPAN, found.pop("out_zero_point").astype(jnp.float32)
        found |= {"span": span, "reciprocal": divide(jnp.ones_like(span), span), "shift": zero_point - _ROUNDER}
    return found


@dataclasses.dataclass(frozen=True)
class QuantizedSteps:
    work: QuantizedWork
    read: Callable[[str], jax.Array]  # The residual, or something `prepared`, for the same cells as the sums.
    layout: Any
    interpret: bool

    def leave(self, sums: jax.Array, may_wrap: jax.Array | None = None) -> jax.Array:
        """`sums` have the bias in them. `may_wrap` says whether that is so large that they need a second look."""
        given, read = self.work.operands, self.read
        plain, careful = lambda: sums.astype(jnp.float32), lambda: unwrapped(sums, read("bias_steps"))
        scale, converted = read("scale"), careful if "bias_steps" in given else plain
        real = self.product(converted() if may_wrap is None else lax.cond(may_wrap, converted, plain), scale)
        real = real + read("bias_rest") if "bias_rest" in given else real
        if "residual_scale" in given:
            steps = self.centred(read("residual"), read("residual_zero_point"))
            real += self.product(steps.astype(jnp.float32), read("residual_scale"))
        elif "residual" in given:
            real += read("residual").astype(jnp.float32)
        if "out_scale" in given:
            return self.quantized(real)
        return activations.of(self.work.activation, np.dtype("float32")).apply(real).astype(self.work.out_dtype)

    def quantized(self, real: jax.Array) -> jax.Array:
        """`fraction` is a ReLU already. The zero point comes after the rounding, or an odd one would move the ties."""
        if self.work.activation is None:
            steps = self.fraction(lax.abs(real)) * jnp.where(real < 0, -_SPAN, _SPAN)
        else:
            steps = self.fraction(lax.min(real, np.float32(6)) if self.work.activation == "relu6" else real) * _SPAN
        return self.saturated(steps + _ROUNDER + self.read("shift"))

    def centred(self, values: jax.Array, zero_point: jax.Array) -> jax.Array:
        """`values - zero_point` in int32."""
        if self.interpret or values.dtype != jnp.int8:
            return values.astype(jnp.int32) - zero_point

        def widened(register: Any, addends: Any) -> Any:
            (pair,) = _lanes(vector.bitcast(ir.VectorType.get([1], ir.IntegerType.get_signless(16)), register))
            one = lambda i, addend: llvm.inline_asm(addend.type, [pair, addend], _BYTE % 256**i, "=r,h,r")
            return _joined(list(itertools.starmap(one, enumerate(_lanes(addends)))))

        addends = plgpu.layout_cast(jnp.broadcast_to(-zero_point, values.shape), self.layout)
        return self.by_register(widened, jnp.int32, values, addends)

    def product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return settled(a * b) if self.interpret else self.each("mul.rn.f32 $0, $1, $2;", a, b)

    def fraction(self, real: jax.Array) -> jax.Array:
        """`real / span`, within [0, 1]."""
        if self.interpret:
            return jnp.clip(jnp.nan_to_num(divide(real, self.read("span"))), 0, 1)
        return self.each(_FRACTION, real, self.read("span"), self.read("reciprocal"))

    def saturated(self, whole: jax.Array) -> jax.Array:
        if self.interpret:
            return jnp.clip(whole, -128, 127).astype(jnp.int8)

        def packed(register: Any) -> Any:
            lanes, i8, i16 = _lanes(register), ir.IntegerType.get_signless(8), ir.IntegerType.get_signless(16)
            pairs = [llvm.inline_asm(i16, pair, _PAIR, "=h,f,f") for pair in zip(lanes[::2], lanes[1::2])]
            return vector.bitcast(ir.VectorType.get([len(lanes)], i8), _joined(pairs))

        return self.by_register(packed, jnp.int8, whole)

    def each(self, ptx: str, *arrays: jax.Array) -> jax.Array:
        """Elementwise, from float32 to float32."""
        one = lambda *lanes: llvm.inline_asm(ir.F32Type.get(), lanes, ptx, "=f" + ",f" * len(lanes))
        return self.by_register(lambda *held: _joined(list(map(one, *map(_lanes, held)))), jnp.float32, *arrays)

    def by_register(self, f: Callable[..., Any], dtype: Any, *arrays: jax.Array) -> jax.Array:
        result = plgpu.ShapeDtypeStruct(arrays[0].shape, np.dtype(dtype), self.layout)

        @plgpu.inline_mgpu(arg_types=(self.layout,) * len(arrays), return_type=result)
        def inlined(_: Any, *values: Any) -> Any:
            registers = np.frompyfunc(f, len(values), 1)(*(value.registers for value in values))
            is_signed = None if dtype == jnp.float32 else True
            return mgpu.FragmentedArray(_registers=registers, _layout=values[0].layout, _is_signed=is_signed)

        return inlined(*arrays)


def _lanes(register: Any) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def _joined(lanes: list[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get([len(lanes)], lanes[0].type), lanes)
