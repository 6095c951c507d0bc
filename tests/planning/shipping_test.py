"""Programs that leave the process: `jax.export`, and JAX's persistent compilation cache."""

import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import export

import jconv
import precision
from jconv import algorithms, testing
from tests import cases
from tests.planning import fakes, processes

SMALL = cases.depthwise((4, 14, 14, 64), (3, 3), padding="SAME", dtype="float16")
LARGE = cases.depthwise((4, 14, 14, 8), (13, 13), padding="SAME", dtype="float16")
DENSE = cases.Case((4, 7, 6, 3), (3, 2), 4, stride=2)
KERNELS = {"pallas_rows": SMALL, "pallas_banded": LARGE}
PORTABLE = [name for name in algorithms.NAMES if not algorithms.load(name).TRAITS.opaque]

LOADER = """
import json, pathlib, sys
import jax, numpy as np

for path in pathlib.Path(sys.argv[1]).glob("*.export"):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    y, pull_back = jax.vjp(exported.call, *np.load(path.with_suffix(".in.npz")).values())
    np.savez(path.with_suffix(".out.npz"), y, *pull_back(y))
print(json.dumps("jconv" in sys.modules))
"""

# The second run has another hash seed, and calls from other lines.
COMPILER = """
import hashlib, json, sys
import jax, numpy as np
import jconv, precision

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))

def loss(x, w):
    return (jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 64) ** 2).sum()

shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(4, 14, 14, 64), (3, 3, 1, 64)]]
step = jax.jit(jax.grad(precision.autocast(loss), (0, 1)))
step.lower(*shapes).compile()
with jconv.options(algorithm="pallas_rows"):
    for_gpu = step.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text().encode()
print(json.dumps([events.count("cache_hits"), events.count("cache_misses"), hashlib.sha1(for_gpu).hexdigest()]))
"""


def exported(case, algorithm=None, batch=None, **keywords):
    x, w = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in case.operands())
    x = x if batch is None else x.update(shape=export.symbolic_shape(f"{batch}, ...", like=x.shape))
    layer = lambda x, w: jconv.conv(x, w, **case.keywords, precision="highest", algorithm=algorithm)
    return export.export(jax.jit(layer), **keywords)(x, w)


def reloaded(program):
    return export.deserialize(program.serialize(vjp_order=1))


class ExportTest(fakes.CacheTestCase):
    def check_results(self, case, y, dx, dw):
        """The cotangent was `y` itself."""
        x, w = case.operands()
        self.assertEqual({y.dtype, dx.dtype, dw.dtype}, {x.dtype})
        self.assert_close(y, testing.conv(x, w, **case.keywords))
        self.assert_close(dx, testing.conv_input_grad(y, w, x.shape, **case.keywords))
        self.assert_close(dw, testing.conv_filter_grad(x, y, w.shape, **case.keywords))

    def check_elsewhere(self, programs):
        for name, (case, program) in programs.items():
            (self.folder / f"{name}.export").write_bytes(program.serialize(vjp_order=1))
            np.savez(self.folder / f"{name}.in.npz", *case.operands())
        self.assertEqual(processes.run_together(["-c", LOADER, self.folder]), [False])
        for name, (case, _) in programs.items():
            with self.subTest(name), np.load(self.folder / f"{name}.out.npz") as results:
                self.check_results(case, *results.values())

    def test_a_process_without_jconv_gets_the_results_and_gradients(self):
        self.check_elsewhere(
            {
                "dense": (DENSE, exported(DENSE)),
                "depthwise": (fakes.LAYER, exported(fakes.LAYER)),
                "symbolic": (SMALL, exported(SMALL, batch="b")),
            }
        )

    @unittest.skipUnless(cases.ON_GPU, "needs a GPU to run the kernels")
    def test_a_process_without_jconv_runs_the_kernels(self):
        programs = {name: (case, exported(case, name)) for name, case in KERNELS.items()}
        for _, program in programs.values():
            self.assertIn("mosaic_gpu", program.mlir_module())
        self.check_elsewhere(programs)

    @parameterized.parameters(list(KERNELS))
    def test_a_named_kernel_is_exported_without_a_card_but_not_with_a_symbolic_batch(self, name):
        program = reloaded(exported(KERNELS[name], name, platforms=["cuda"]))
        self.assertIn("mosaic_gpu", program.mlir_module())
        self.assertIn("mosaic_gpu", program.vjp().mlir_module())
        if not cases.ON_GPU:
            plan = jconv.plan(*KERNELS[name].operands(), **KERNELS[name].keywords, platform="cuda")
            self.assertIn("used only by name", plan.forward.rejected[name])
        with self.assertRaisesRegex(jconv.UnsupportedError, "concrete shapes"):
            exported(KERNELS[name], name, "b", platforms=["cuda"])

    @parameterized.parameters(PORTABLE)
    def test_a_symbolic_batch_takes_any_size(self, algorithm):
        case = cases.depthwise((1, 9, 4), (3,), 2, stride=2, padding="SAME")
        call = reloaded(exported(case, algorithm, "b")).call

        @jax.jit
        def passes(x, w):
            y, pull_back = jax.vjp(call, x, w)
            return y, *pull_back(y)

        for sized in (case, case.replace(x=(5, 9, 4))):
            self.check_results(sized, *passes(*sized.operands()))

    def test_one_export_serves_several_platforms(self):
        program = reloaded(exported(SMALL, platforms=["cpu", "cuda", "tpu"]))
        y, pull_back = jax.vjp(program.call, *SMALL.operands())
        self.check_results(SMALL, y, *pull_back(y))

    def test_autocast_with_a_symbolic_batch(self):
        def model(x, w):
            y = jax.lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4)
            return jnp.maximum(y, 0).mean(1)

        x, w = fakes.LAYER.operands()
        shape = jax.ShapeDtypeStruct(export.symbolic_shape("b, 6, 4"), x.dtype)
        program = reloaded(export.export(jax.jit(precision.autocast(model)))(shape, w))
        want = np.maximum(testing.conv(x, w, **fakes.LAYER.keywords), 0).mean(1)
        self.assert_close(program.call(x, w), want, rtol=2e-3)

    def test_explain_says_why_a_symbolic_batch_has_no_kernel(self):
        x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 14, 14, 64"), "float16")
        layer = lambda x, w: jconv.conv(x, w, **SMALL.keywords)
        (row,) = jconv.explain(layer, x, SMALL.operands()[1], platform="cuda")
        self.assertIn(row.algorithm, PORTABLE)
        self.assertIn("concrete shapes", row.rejected["pallas_rows"])


class CompilationCacheTest(fakes.CacheTestCase):
    def test_a_second_process_compiles_nothing(self):
        (first,) = processes.run_together(["-c", COMPILER, self.folder], PYTHONHASHSEED="1")
        (second,) = processes.run_together(["-c", "\n" + COMPILER, self.folder], PYTHONHASHSEED="2")
        self.assertEqual(first[:2], [0, 1])
        self.assertEqual(second, [1, 0, first[2]])


if __name__ == "__main__":
    absltest.main()
