"""How to tell whether a rewriter has changed what a random program means."""

import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jconv
import precision
from jconv.transforms.fusion import driver
from tests.transforms.random_programs import BLOCKS, SHAPE, VALUES

_DRAWS = 5
_SLACK = 6


def _unfused_autocast(f):
    def run(*args):
        with mock.patch.object(driver, "PATTERNS", ()):
            return precision.autocast(f)(*args)

    return run


class Rewriter(NamedTuple):
    """`wrap(f)` should be about as accurate as `baseline(f)`. One that `freezes` closes over the weights."""

    wrap: Callable
    baseline: Callable = lambda f: f
    dtype: type = jnp.float32
    freezes: bool = False


_X = jax.ShapeDtypeStruct(SHAPE, jnp.float32)
REWRITERS = {
    "accelerate": Rewriter(jconv.accelerate),
    "autocast": Rewriter(precision.autocast, _unfused_autocast, jnp.float16),
    "freeze": Rewriter(lambda f: jconv.freeze(f, _X), freezes=True),
    "freeze of autocast": Rewriter(
        lambda f: jconv.freeze(precision.autocast(f), _X), _unfused_autocast, jnp.float16, True
    ),
}


def _with_derivatives(f, count):
    """`f` of the first `count` arguments, its gradient, and the derivatives of both along a direction."""

    # XLA would skip some roundings, and so make one of two programs look better than it is.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def run(args, direction, cotangent):
        def first(*args):
            y, pull_back = jax.vjp(f, *args)
            return {"value": y, "gradient": pull_back(cotangent)}

        results, moved = jax.jvp(first, args[:count], direction[:count])
        results["value alone"] = f(*args[:count])  # Some patterns take another form where nothing is differentiated.
        return results | {"tangent": moved["value"], "second derivative": moved["gradient"]}

    def named(*args):
        leaves = jax.tree.leaves_with_path(run(*args))
        return {jax.tree_util.keystr(path, simple=True, separator=" "): np.float64(leaf) for path, leaf in leaves}

    return named


def faults(program, rewriter, values=None):
    """Yields a line for each result that `rewriter` makes much less accurate, for these `values` or for all.

    An error is the largest in an array, against the program in float64. Rounding is a matter of luck, and may carry a
    value across a ReLU's corner, so the rewriter's median error over several inputs must meet the baseline's worst.
    """
    rewriter, kinds, f = REWRITERS[rewriter], [values] if values else list(VALUES), lambda *args: program(*args)
    if rewriter.freezes:  # Each set of weights is a compilation, so there is one, and inputs to suit it.
        kinds = [kinds[program.seed // len(BLOCKS) % len(kinds)]]
        f = lambda x: program(x, jax.tree.map(lambda w: jnp.asarray(w, x.dtype), program.weights(kinds[0])))
    with program.card():
        exact, baseline, rewritten = (
            _with_derivatives(g, 1 if rewriter.freezes else 2) for g in (f, rewriter.baseline(f), rewriter.wrap(f))
        )
    by_hand = any(name == "cast by hand" for name, *_ in program.blocks)
    eps = float(jnp.finfo(jnp.bfloat16 if by_hand else rewriter.dtype).eps)
    for values in kinds:
        inputs = [program.arguments(values, draw) for draw in range(_DRAWS)]
        with jax.enable_x64():
            wanted = [exact(*jax.tree.map(np.float64, args)) for args in inputs]
        with program.card():
            runs = [(want, baseline(*args), rewritten(*args)) for want, args in zip(wanted, inputs)]
        for name in wanted[0]:
            errors, allowed = zip(*(_errors(*(results[name] for results in run), eps, name) for run in runs))
            if np.median(errors) > _SLACK * max(allowed):
                yield f"{program}, {values}: {name} is off by {np.median(errors):.2g}, against {max(allowed):.2g}"


def _errors(want, baseline, got, eps, name):
    """The largest errors of `got` and of `baseline`, where the latter is finite. It counts as rounded at least once."""
    known = np.isfinite(want) & np.isfinite(baseline)
    largest = lambda array: np.nan_to_num(np.abs(array), nan=np.inf, posinf=np.inf).max(initial=0)
    hides_a_nan = name.startswith("value") and np.isfinite(got[np.isnan(want) & np.isnan(baseline)]).any()
    want, baseline, got = want[known], baseline[known], got[known]
    return np.inf if hides_a_nan else largest(got - want), largest(baseline - want) + eps * largest(want)
