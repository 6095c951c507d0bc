"""Runs a model on its batches, and builds and measures int8 forms of it."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jconv
from jconv.ir import calls, source, tracing
from jconv.ir.program import Op, Program, Value
from jconv.transforms.products import factors
from precision.cast.autocast import autocast
from precision.cast.painting import paint
from precision.pins import Pins
from precision.policy import Policy
from precision.quantize import calibration, checks, compensation, flow, int8, measuring, naming, simulation
from precision.quantize.int8 import Plan
from precision.quantize.network import Network, Outline
from precision.quantize.report import LayerReport

_EXAMPLES_FOR_SHARES = 8  # Each layer's share costs a pass over them.


class Study:
    """A model that has been run on its batches. `plan` has every layer that may be in int8."""

    def __init__(self, f: Callable[[Any], Any], batches: Sequence[Any], keep: Sequence[str]) -> None:
        self._f, self._batches = f, batches
        with tracing.suspended(suspension := tracing.Suspension()):
            self._calls = list(_traced(f, batches))
        self._network = network = self._calls[0][0]
        kept = naming.kept(network, keep)
        self.policy: Policy = next(iter(suspension.settings), Policy())
        self._dtypes, held = _without_int8(*self._calls[0], self.policy)
        self._in_half = [number for number, dtype in enumerate(self._dtypes) if dtype == self.policy.dtype]
        chosen, reasons = network.choose()
        self._outline = Outline.of(network, {n: layer for n, layer in chosen.items() if n not in held})
        for each in dict(self._calls):
            each.follow(self._outline)

        self._simulation = simulation.Simulation(self.policy.dtype, len(batches))
        self._references, seen = zip(*(self._simulation.observe(*call) for call in self._calls))
        _check_finite(self._references, seen)
        calibrated = calibration.calibrate(network, seen)
        self.calibrated = compensation.compensated(*self._calls[0], calibrated, seen)
        self.plan = self._plan_of(calibrated.keys() - kept)
        self._reasons = dict.fromkeys(network.layers.keys() - calibrated, "its input was zero in every batch")
        self._reasons |= dict.fromkeys(calibrated.keys() - self.plan, flow.STRANDED)
        self._reasons |= {number: f"kept by {pin}" for number, pin in kept.items()} | reasons | held
        self._built: dict[frozenset[int], tuple[Callable[[Any], Any], float]] = {}
        self._own_error = functools.cache(self._error_of_one)

    def frozen(self, plan: Plan, example: Any) -> Callable[[Any], Any]:
        return jconv.freeze(autocast(_Quantized(self._f, plan, self._outline), self.policy), example)

    def error(self, frozen: Callable[[Any], Any]) -> float:
        """On the batches."""
        outputs = (filter(calls.is_array, jax.tree.leaves(frozen(batch))) for batch in self._batches)
        return measuring.output_error(map(list, outputs), self._references)

    def build(self, plan: Plan) -> tuple[Callable[[Any], Any], float]:
        """The function frozen for the first batch, and its error."""
        if (key := frozenset(plan)) not in self._built:
            self._built[key] = (frozen := self.frozen(plan, self._batches[0])), self.error(frozen)
        return self._built[key]

    def plan_within(self, max_error: float) -> Plan:
        """The simulation guesses how many of the worst layers must go, and real programs settle it."""
        errors = self._own_errors(self.plan)
        order = sorted(self.plan, key=lambda number: -errors[number])
        without = lambda count: self._plan_of(order[count:])
        simulated = lambda count: self._simulated(self._modes(without(count)), len(self._calls)) <= max_error
        guess = bisect.bisect_left(range(len(order)), True, key=simulated)
        count = measuring.least(lambda count: self.build(without(count))[1] <= max_error, guess, len(order))
        if count is None:
            raise ValueError(
                f"max_error={max_error:g} is out of reach: with no layer in int8, {self.policy.dtype.name} alone "
                f"gives an error of {self.build({})[1]:.1e}; raise max_error"
            )
        return without(count)

    def layer_reports(self, plan: Plan) -> tuple[LayerReport, ...]:
        squares = np.square(np.minimum(self._own_errors(plan), np.finfo(np.float32).max))
        shares = squares / squares.sum() if squares.any() else np.full_like(squares, 1) / len(squares)
        return tuple(
            LayerReport(
                name,
                source.shorten(op.source),
                np.dtype(np.int8) if number in plan else self._dtypes[number],
                float(shares[number]),
                "" if number in plan else self._reasons.get(number, "kept to meet max_error"),
            )
            for number, (name, op) in enumerate(zip(naming.names(self._network), self._network.products))
        )

    def _plan_of(self, numbers: Iterable[int]) -> Plan:
        layers = {number: self._network.layers[number] for number in sorted(numbers)}
        return {number: self.calibrated[number] for number in flow.unstranded(self._network.graph, layers)}

    def _modes(self, plan: Plan) -> np.ndarray:
        return simulation.modes(self._network, plan, self._in_half)

    def _own_errors(self, plan: Plan) -> list[float]:
        return [self._own_error(number, mode) for number, mode in enumerate(self._modes(plan))]

    def _error_of_one(self, number: int, mode: int) -> float:
        """With only this product rounded, on the first few examples."""
        examples = np.cumsum([max(math.prod(v.aval.shape[:1]) for v in network.batch) for network, _ in self._calls])
        modes = mode * (np.arange(len(self._dtypes)) == number)
        return self._simulated(modes, bisect.bisect_left(examples, _EXAMPLES_FOR_SHARES) + 1)

    def _simulated(self, modes: np.ndarray, count: int) -> float:
        outputs = (self._simulation.run(network, self.calibrated, modes, args) for network, args in self._calls[:count])
        return measuring.output_error(outputs, self._references[:count])


class _Quantized:
    """`f` under the int8 pass. Any `autocast` inside it is switched off, as it was for calibration."""

    def __init__(self, f: Callable[[Any], Any], plan: Plan, outline: Outline) -> None:
        def run(program: Program, arrays: Sequence[Any], call: calls.Call) -> list[Any]:
            network = Network(program, call)
            network.follow(outline)
            return int8.run(network, plan, [*arrays, *network.closed_over])

        self.__name__, self._rewritten = tracing.name_of(f), tracing.rewritten(f, run)

    def __call__(self, batch: Any) -> Any:
        with tracing.suspended(tracing.Suspension()):
            return self._rewritten(batch)


def _traced(f: Callable[[Any], Any], batches: Sequence[Any]) -> Iterator[tuple[Network, list[Any]]]:
    """Each batch's network, and the arguments for its program. Batches of one kind share a trace."""
    networks: dict[Any, Network] = {}
    copies: dict[int, tuple[Any, jax.Array]] = {}

    def copy(array: Any) -> jax.Array:
        """The report is made later, when a weight may have been written to, or donated."""
        if id(array) not in copies:
            own = array if isinstance(array, jax.Array) else np.array(array)
            copies[id(array)] = array, jax.device_put(own, may_alias=False)
        return copies[id(array)][1]

    for batch in batches:
        call = calls.Call(f, [batch], {})
        kind = None if call.skeleton.unhashable else call.skeleton, *map(jax.typeof, call.arrays)
        if kind not in networks:
            with checks.explaining_errors(batch):
                traced = tracing.trace(f, [batch])
            checks.check_writes_no_state(traced)
            networks[kind] = network = Network(traced.program, call)
            checks.check_does_not_train(network)
        yield networks[kind], list(map(copy, [*call.arrays, *networks[kind].closed_over]))


def _without_int8(network: Network, args: Sequence[Any], policy: Policy) -> tuple[list[np.dtype], dict[int, str]]:
    """Each product's dtype under `autocast`, and why that holds some in float32. int8 must leave those alone too."""
    known = {v: Value(v.aval, arg) for v, arg in zip(network.program.inputs, args) if v not in network.batch}
    program = network.program.substituted(known)
    painting = paint(program, policy, Pins(program).kept(policy))
    choices = {op: painting.choices.get(twin) for op, twin in zip(network.program.walk(), program.walk())}
    dtypes, reasons = [], {}
    for number, op in enumerate(network.products):
        choice = choices[op]
        dtypes.append(policy.dtype if choice and choice.half else _own_dtype(op))
        if dtypes[-1] == jnp.float32:
            reasons[number] = choice.reason if choice else "held in float32"
    return dtypes, reasons


def _own_dtype(op: Op) -> np.dtype:
    return op.params["spec"].compute_dtype if "spec" in op.params else jnp.result_type(*(v.dtype for v in factors(op)))


def _check_finite(references: Sequence[Sequence[Any]], seen: Sequence[calibration.Observations]) -> None:
    for index, (outputs, observations) in enumerate(zip(references, seen)):
        is_finite = all(np.isfinite(array).all() for array in jax.tree.leaves(observations))
        if not is_finite or any(jnp.issubdtype(y.dtype, jnp.floating) and np.isnan(y).any() for y in outputs):
            raise ValueError(f"f computes a NaN or an infinity from batch {index}, even in float32; check its weights")
