"""A stand-in kernel and a scripted clock, so that the planner can be tested without a GPU and without timing."""

import dataclasses
import json
import pathlib
import shutil
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jconv
from jconv import algorithms, testing
from jconv.planning import heuristic
from jconv.planning.tuning import stopwatch
from tests import cases

KERNEL = "pallas_fake"
LAYER = cases.depthwise((4, 6, 4), (3,), padding="SAME")


def layer(x, w):
    return jconv.conv(x, w, **LAYER.keywords, precision="highest")


def loss(x, w):
    return (layer(x, w) ** 2).sum() / 2


def gradients(x, w):
    return jax.grad(loss, (0, 1))(x, w)


def true_gradients(x, w, case=LAYER):
    """Of `loss`, in float64."""
    y = testing.conv(x, w, **case.keywords)
    return (
        testing.conv_input_grad(y, w, x.shape, **case.keywords),
        testing.conv_filter_grad(x, y, w.shape, **case.keywords),
    )


@dataclasses.dataclass(frozen=True)
class Tile:
    size: int


class Kernel:
    """Computes in a NumPy callback, which is as opaque to XLA as a real kernel, and logs each launch."""

    TRAITS = algorithms.Traits(fuses=True, opaque=True)

    def __init__(self):
        self.sizes = [1, 2]
        self.fused_sizes = []  # For a forward pass with a bias.
        self.faults = {}  # By tile size.
        self.fuses = False  # Whether it takes both gradients at once.
        self.launches = []  # (pass, tile size, batch)

    def why_not(self, problem):
        if problem.spec.is_symbolic:
            return "kernels need concrete shapes"
        return None if self.configs(problem) else "it takes no such work"

    def configs(self, problem):
        if problem.work.is_fused:
            return [
                Tile(size)
                for size in self.fused_sizes
                if problem.work.steps == ["conv", "bias"] and "y" in problem.work.results
            ]
        return [Tile(size) for size in self.sizes] if problem.is_one_pass else [None] * self.fuses

    def workspace_bytes(self, problem, config):
        return config.size if problem.work.is_fused else 1000 // (config or Tile(1)).size

    def run(self, problem, config, *operands):
        size, name = config and config.size, problem.pass_name if config else "both_grads"
        fault = self.faults.get(size)
        if fault == "compile":
            raise RuntimeError("too many registers")
        if fault == "memory":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

        def launch(arrays):
            self.launches.append((name, size, problem.spec.batch))
            results = [_reference(each, *map(arrays.get, each.work.operands)) for each in problem.passes]
            out = results[0]
            out += np.asarray(arrays.get("bias", 0))
            if fault in ("one wrong cell", "nan"):
                out.flat[-1] += np.abs(out).max() / 50 if fault == "one wrong cell" else np.nan
            return results

        types = [jax.ShapeDtypeStruct(each.out_shape, each.out_dtype) for each in problem.passes]
        return jax.pure_callback(launch, types, dict(zip(problem.work.operands, operands)))


def _reference(problem, a, b):
    spec = problem.spec
    keywords = {name: getattr(spec, name) for name in ("stride", "padding", "dilation", "groups", "flip")}
    function = {"forward": testing.conv, "input_grad": testing.conv_input_grad, "filter_grad": testing.conv_filter_grad}
    shape = () if problem.pass_name == "forward" else (problem.out_shape,)
    return function[problem.pass_name](np.asarray(a), np.asarray(b), *shape, **keywords).astype(problem.out_dtype)


class CacheTestCase(cases.ConvTestCase):
    """Gives each test an empty cache, in `self.folder`."""

    def setUp(self):
        super().setUp()
        self.folder = self.new_folder()
        # The folder is among the options, so no test meets a program that jit cached for another.
        self.enter_context(jconv.options(cache_dir=self.folder))

    def new_folder(self):
        folder = pathlib.Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def entries(self):
        return {path: json.loads(path.read_text()) for path in self.folder.glob("*.json")}


class FakeKernelTestCase(CacheTestCase):
    """The heuristic prefers `self.kernel`, then `xla`, then `shifts`. Candidates take the times in `self.times`."""

    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        self.kernel, self.timed = Kernel(), []
        self.times = {}  # By algorithm, tile size, "joint" or "unfused xla". The rest take 100.
        self.x, self.w = map(jnp.asarray, LAYER.operands())
        names, load = (KERNEL, "xla", "shifts"), algorithms.load
        self.enter_context(mock.patch.object(algorithms, "NAMES", names))
        self.enter_context(mock.patch.object(algorithms, "load", lambda n, *_: self.kernel if n == KERNEL else load(n)))
        self.enter_context(mock.patch.object(heuristic, "ranking", lambda problem: list(names)))
        self.enter_context(mock.patch.object(stopwatch, "for_platform", lambda platform: self._clock))

    def _clock(self, run, calls, kept):
        (plan,) = run.args
        self.timed.append(plan)
        key = "joint" if len(plan.problem.passes) > 1 else getattr(plan.kernels[0].config, "size", plan.name)
        key = key if plan.is_whole else f"unfused {plan.name}"
        return float(self.times.get(key, 100))

    def launches(self, f, *args):
        """What the kernel did in one call of `f`."""
        self.kernel.launches.clear()
        jax.block_until_ready(f(*args))
        return sorted(self.kernel.launches)

    def forward_plan(self):
        return jconv.plan(self.x, self.w, **LAYER.keywords, precision="highest").forward
