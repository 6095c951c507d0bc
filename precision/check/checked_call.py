"""A call that is being checked, as a flat function to its outputs and gradients."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jconv import compat
from jconv.ir import calls, names, tracing
from jconv.ir.interpreter import Interpreter
from jconv.ir.program import Op, Program
from jconv.transforms.unfuse import unfused
from precision.check.lifting import is_half, product_dtypes
from precision.pins import Pins

# On a CPU, LLVM's optimiser takes 8 ms for an op, and saves 10 ns for each element in each of a few dozen runs.
_ELEMENTS_WORTH_OPTIMISING = 100_000


class CheckedCall:
    """`f(*args)`, and the gradients that training would take of it.

    Attributes:
      program: `f`, traced.
      in_float32: the same, without the work of any `autocast` inside `f`.
      inner_policies: the policy of each such `autocast`.
      own_dtypes: the half dtypes of the products in `f` as it is written.
      inputs: the arrays among the arguments, then a cotangent for each differentiated output.
      paths: the name of each result: the outputs, then the gradients.
      is_gradient, is_float, is_bfloat16: which results are.
    """

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], argnums: int | Sequence[int] | None, has_aux: bool
    ) -> None:
        call, program, skeleton = tracing.trace(f, args)
        self.program = unfused(program)
        if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in call.arrays):
            raise TypeError("verify and search run f, so they need real arrays; call them outside jit, on a real batch")
        self.in_float32, suspension = self.program, tracing.Suspension()
        if any(is_half(value.aval) for op in self.program.walk() for value in op.outputs):
            with tracing.suspended(suspension):
                self.in_float32 = unfused(tracing.trace(f, args).program)
        self.inner_policies = list(dict.fromkeys(suspension.settings))
        self.own_dtypes = product_dtypes(self.program)
        self.arguments = call.leaves()
        self.pins = Pins(self.program, [leaf.path for leaf in self.arguments])
        outputs = _output_paths(skeleton, len(self.program.outputs), has_aux)
        self._moving = [] if argnums is None else _differentiated(self.arguments, call.arrays, argnums, len(args))
        self._seeded = [
            i
            for i, (path, value) in enumerate(zip(outputs, self.program.outputs))
            if self._moving and path.startswith("output") and _is_float(value.aval)
        ]
        if not outputs or (self._moving and not self._seeded):
            lack = "no float array to differentiate; pass argnums=None" if outputs else "no array to check"
            raise TypeError(f"f returns {lack}")
        self.paths = [*outputs, *(f"grad/{self.arguments[i].path}" for i in self._moving)]
        self.is_gradient = np.arange(len(self.paths)) >= len(outputs)
        avals = [value.aval for value in (*self.program.outputs, *(self.program.inputs[i] for i in self._moving))]
        self.is_float = np.array(list(map(_is_float, avals)))
        self.is_bfloat16 = np.array([aval.dtype == jnp.bfloat16 for aval in avals])
        self._refs = [isinstance(array, jax.Ref) for array in call.arrays]
        rng = np.random.default_rng(0)
        cotangents = [_cotangent(rng, self.program.outputs[i].aval) for i in self._seeded]
        self.inputs = [array[...] if is_ref else array for array, is_ref in zip(call.arrays, self._refs)] + cotangents

    @functools.cached_property
    def layers(self) -> dict[Op, str]:
        """The layer of each op of `program`."""
        return names.layer_names(self.program, [leaf.path for leaf in self.arguments])

    @functools.cached_property
    def plain(self) -> Program:
        """`in_float32` and its backward pass."""
        return self.staged(Interpreter(), self.in_float32)

    def differentiate(self, interpreter: Interpreter, program: Program) -> Callable[..., list[Any]]:
        """A function from `inputs` and a loss scale to the results. The gradients are still scaled."""

        @jax.jit
        def forward(moving: Sequence[Any], arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            moved = dict(zip(self._moving, moving))
            arrays = [moved.get(i, jax.new_ref(a) if self._refs[i] else a) for i, a in enumerate(arrays)]
            outputs = interpreter.run(program, arrays)
            return [outputs[i] for i in self._seeded], outputs

        def results(*inputs: Any) -> list[Any]:
            arrays, cotangents, scale = inputs[: len(self._refs)], inputs[len(self._refs) : -1], inputs[-1]
            if not self._moving:
                return forward([], arrays)[1]
            try:
                moving = [arrays[i] for i in self._moving]
                seeded, pull_back, outputs = jax.vjp(lambda moving: forward(moving, arrays), moving, has_aux=True)
                return outputs + pull_back([_like(y, ct * scale) for y, ct in zip(seeded, cotangents)])[0]
            except (ValueError, TypeError, NotImplementedError) as error:
                error.add_note("This arose in taking f's gradient. To check its outputs alone, pass argnums=None.")
                raise

        return results

    def staged(self, interpreter: Interpreter, program: Program) -> Program:
        """`differentiate`'s function as a program, in which the backward pass is ops like any others."""
        jaxpr = jax.make_jaxpr(self.differentiate(interpreter, program))(*self.inputs, np.float32(1))
        return Program.from_jaxpr(compat.without_dead_code(jaxpr))

    def fetch(self, results: Sequence[Any], scale: float) -> list[np.ndarray]:
        """The results in NumPy, with half floats widened and the gradients unscaled."""
        fetched = []
        for result, is_gradient in zip(results, self.is_gradient):
            is_key = jnp.issubdtype(result.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(result) if is_key else result)
            if array.dtype == jax.dtypes.float0:
                array = np.zeros(array.shape, np.float32)
            if _is_float(array) and array.itemsize < 4:
                array = array.astype(np.float32)
            fetched.append(array / array.dtype.type(scale) if is_gradient and scale != 1 else array)
        return fetched


def jit_for_a_few_runs(f: Callable[..., Any], program: Program) -> Callable[..., Any]:
    """`jit` of a function that runs `program`, compiled only as well as that is worth."""
    sizes = [getattr(value.aval, "size", 0) for op in program.walk() for value in op.outputs]
    is_small = jax.default_backend() == "cpu" and sum(sizes) < _ELEMENTS_WORTH_OPTIMISING * len(sizes)
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0} if is_small else None)


def _is_float(array: Any) -> bool:
    return not isinstance(array, jax.Ref) and jnp.issubdtype(array.dtype, jnp.inexact)


def _like(y: Any, cotangent: Any) -> Any:
    """With explicit mesh axes, a cotangent must be sharded as its output is."""
    return jnp.zeros_like(y) + cotangent.astype(y.dtype)


def _cotangent(rng: np.random.Generator, aval: Any) -> np.ndarray:
    return rng.standard_normal(aval.shape, np.float32) if aval.shape else np.ones((), np.float32)


def _differentiated(leaves: Sequence[calls.Argument], arrays: Sequence[Any], argnums: Any, count: int) -> list[int]:
    wanted = calls.positions(argnums, count, f"f was given {count} arguments; pass argnums=None for no gradients")
    found = [i for i, leaf in enumerate(leaves) if leaf.position in wanted and not leaf.is_state]
    if not (found := [i for i in found if _is_float(arrays[i])]):
        raise TypeError(
            f"the arguments at argnums={argnums} hold no float array to differentiate; name others, "
            "or pass argnums=None to check the outputs alone"
        )
    return found


@dataclasses.dataclass
class _Mark:
    """Stands for an array in a pytree of outputs."""


def _output_paths(skeleton: calls.Skeleton, count: int, has_aux: bool) -> list[str]:
    output, *updates = skeleton.fill([_Mark()] * count)
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError("with has_aux=True, f must return a pair (output, aux)")
    parts = [*zip(("output", "aux"), output if has_aux else [output]), *(("state", each) for each in updates)]
    return [
        "/".join(filter(None, [name, calls.path_name(path)]))
        for name, part in parts
        for path, leaf in jax.tree.leaves_with_path(part)
        if isinstance(leaf, _Mark)
    ]
