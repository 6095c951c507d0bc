"""Many devices: results equal one device's, and with a sharded batch each device works on its own shard."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jconv
from jconv import algorithms, compat, testing
from tests import cases
from tests.planning import fakes
from tests.planning.fakes import KERNEL, gradients, loss

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
CASES = {
    "dense": cases.Case((4, 8, 4), (3,), 8, padding="SAME"),
    "grouped": cases.Case((4, 8, 8), (3,), 4, groups=2, stride=2),
    "depthwise": cases.depthwise((4, 8, 4), (3,), 2, stride=2, padding="SAME"),
}
SHARDINGS = {
    "batch": (P("a"), P()),
    "space": (P(None, "a"), P()),
    "channel": (P(None, None, "a"), P()),
    "filters": (P(), P(None, None, "a")),
    "batch_and_filters": (P("a"), P(None, None, "a")),
    "nothing": (P(), P()),
}


def make_mesh(*types, shape=None):
    shape = shape or {1: (4,), 2: (2, 2)}[len(types)]
    return jax.make_mesh(shape, tuple("ab"[: len(types)]), types, devices=jax.devices("cpu")[: np.prod(shape)])


def place(mesh, arrays, specs):
    return [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs)]


class Checks:
    def check_gradients(self, f, operands, case=fakes.LAYER, gathers=False):
        compiled = jax.jit(f).lower(*operands).compile()
        grads = compiled(*operands)
        for got, want in zip(grads, fakes.true_gradients(*map(np.asarray, operands), case), strict=True):
            self.assert_close(got, want)
        if not gathers:
            self.assertEmpty(re.findall("all-gather|all-to-all", compiled.as_text()))
        return grads


class ResultsTest(cases.ConvTestCase, Checks):
    @parameterized.parameters(
        cases.sample(cases.grid(kind=[AUTO, EXPLICIT], layer=list(CASES), split=list(SHARDINGS)), 10)
    )
    def test_any_sharding_gives_the_reference_gradients(self, kind, layer, split):
        case, mesh = CASES[layer], make_mesh(kind)
        operands = place(mesh, case.operands(), SHARDINGS[split])
        f = jax.grad(lambda x, w: (jconv.conv(x, w, **case.keywords) ** 2).sum() / 2, (0, 1))
        with jax.set_mesh(mesh):
            grads = self.check_gradients(f, operands, case, gathers=split != "batch")
        if kind == EXPLICIT:
            self.assertEqual(jax.tree.map(jax.typeof, list(grads)), jax.tree.map(jax.typeof, operands))

    @parameterized.product(
        algorithm=[name for name in algorithms.NAMES if not name.startswith("pallas_")], mesh_is=["visible", "hidden"]
    )
    def test_no_portable_algorithm_gathers_a_sharded_batch(self, algorithm, mesh_is):
        case, mesh = cases.depthwise((8, 2**11, 16), (3,), padding="SAME"), make_mesh(AUTO)
        if mesh_is == "hidden" and algorithms.load(algorithm).TRAITS.gathers_batch:  # There it runs only by name.
            x, w = place(make_mesh(AUTO, AUTO), case.operands(), SHARDINGS["batch"])
            with jconv.options(approximate=True):
                self.assertIn("gather the whole batch", jconv.plan(x, w, **case.keywords).forward.rejected[algorithm])
            return
        f = lambda x, w: jax.vjp(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm=algorithm), x, w)[1](x)
        if mesh_is == "visible":
            lowered = jax.jit(f).lower(*place(mesh, case.operands(), SHARDINGS["batch"]))
        else:
            shardings = [NamedSharding(mesh, spec) for spec in SHARDINGS["batch"]]
            lowered = jax.jit(f, in_shardings=shardings).lower(*case.operands())
        self.assertEmpty(re.findall("all-gather", lowered.compile().as_text()))

    @parameterized.product(
        [
            dict(layer="depthwise", split="batch"),
            dict(layer="grouped", split="space"),
            dict(layer="dense", split="batch"),
            dict(layer="dense", split="space_and_taps"),
        ],
        mesh_is=["visible", "hidden"],
    )
    def test_replicas_are_not_added_up(self, layer, split, mesh_is):
        """lax doubles most of these gradients, up to JAX 0.11."""
        case, mesh = CASES[layer].replace(taps=(4,), stride=1, padding="SAME"), make_mesh(AUTO, AUTO)
        specs = SHARDINGS.get(split, (P(None, "a"), P("a")))
        f = jax.grad(lambda x, w: (jconv.conv(x, w, **case.keywords, algorithm="xla") ** 2).sum() / 2, (0, 1))
        operands = place(mesh, case.operands(), specs)
        if mesh_is == "hidden":
            f, operands = jax.jit(f, in_shardings=[a.sharding for a in operands]), case.operands()
        self.check_gradients(f, operands, case, gathers=(layer, split) != ("dense", "batch"))

    @parameterized.product(kind=[AUTO, EXPLICIT], order=["inside", "outside"], split=["batch", "batch_and_filters"])
    def test_accelerate_keeps_shardings(self, kind, order, split):
        case, mesh = CASES["depthwise"], make_mesh(kind)
        out = NamedSharding(mesh, P("a")) if kind == EXPLICIT else None

        def f(x, w):
            y = lax.conv_general_dilated(x, w, (2,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4, out_sharding=out)
            return (y**2).sum() / 2

        f = jax.grad(jconv.accelerate(f), (0, 1)) if order == "inside" else jconv.accelerate(jax.grad(f, (0, 1)))
        operands = place(mesh, case.operands(), SHARDINGS[split])
        with jax.set_mesh(mesh):
            grads = self.check_gradients(f, operands, case, gathers=split != "batch")
        if kind == EXPLICIT:
            self.assertEqual(jax.tree.map(jax.typeof, list(grads)), jax.tree.map(jax.typeof, operands))

    @parameterized.parameters(
        ((AUTO,), (4,), P("a")),
        ((EXPLICIT,), (4,), P("a")),
        ((EXPLICIT,), (4,), P()),
        ((EXPLICIT, AUTO), (2, 2), P("a")),
    )
    def test_per_sample_filters_stay_on_their_shards(self, types, shape, filters):
        mesh, x, w = make_mesh(*types, shape=shape), cases.random((8, 6, 4)), cases.random((8, 3, 4, 2), seed=1)
        f = jax.grad(lambda x, w: (jconv.per_sample_conv(x, w, precision="highest") ** 2).sum() / 2, (0, 1))
        one = cases.Case((1, 6, 4), (3,), 2)
        dx, dw = zip(*(fakes.true_gradients(image[None], its_filter, one) for image, its_filter in zip(x, w)))
        operands = place(mesh, (x, w), (P("a"), filters))
        with jax.set_mesh(mesh):
            compiled = jax.jit(f).lower(*operands).compile()
            self.assert_close(jconv.per_sample_conv(*operands), testing.per_sample_conv(x, w))
        for got, want in zip(compiled(*operands), (np.concatenate(dx), np.stack(dw))):
            self.assert_close(got, want)
        if filters == P("a"):
            self.assertEmpty(re.findall("all-gather|all-to-all|all-reduce", compiled.as_text()))

    def test_a_bias_alone_may_split_the_channels(self):
        mesh, (x, w) = make_mesh(EXPLICIT), fakes.LAYER.operands()
        f = lambda x, w, bias: (jconv.conv(x, w, bias, **fakes.LAYER.keywords) ** 2).sum() / 2
        operands = place(mesh, (x, w, np.zeros(4, "float32")), (P(), P(), P("a")))
        with jax.set_mesh(mesh):
            self.assertEqual(jconv.plan(*operands, **fakes.LAYER.keywords).filter_grad.algorithm, "shifts")
            for argnums in (0, 1), (0, 1, 2):
                grads = jax.jit(jax.grad(f, argnums))(*operands)
                for got, want in zip(grads, fakes.true_gradients(x, w)):
                    self.assert_close(got, want)

    def test_out_sharding_is_laxs(self):
        mesh = make_mesh(EXPLICIT)
        x, w = place(mesh, (np.ones((4, 4, 8), "float32"), np.ones((4, 4, 3), "float32")), SHARDINGS["batch"])
        with jax.set_mesh(mesh):
            y = jconv.conv_general_dilated(x, w, (1,), "SAME", out_sharding=P(None, "a"))
        self.assertEqual(y.sharding.spec, P(None, "a", None))

    @parameterized.parameters(
        ((0, None), "dense", None, "batch"),
        ((0, None), "depthwise", "b", "batch"),
        ((None, 0), "grouped", "b", "nothing"),
        ((None, 0), "dense", None, "filters"),
        ((0, 0), "depthwise", None, "channel"),
        ((0, 0), "dense", "b", "batch"),
    )
    def test_vmap_and_second_derivatives_under_explicit_axes(self, axes, layer, mapped, split):
        case, mesh = CASES[layer], make_mesh(EXPLICIT, EXPLICIT)
        inner = jax.grad(lambda x, w: jnp.sin(jconv.conv(x, w, **case.keywords)).sum(), (0, 1))
        f = jax.jit(jax.vmap(jax.grad(lambda x, w: sum((g**2).sum() for g in inner(x, w)), (0, 1)), axes))
        operands = [a if axis is None else np.stack([a, -a, a / 2, a / 3]) for a, axis in zip(case.operands(), axes)]
        specs = [spec if axis is None else P(mapped, *spec) for spec, axis in zip(SHARDINGS[split], axes)]
        with jax.default_device(jax.devices("cpu")[0]), jconv.options(algorithm="xla"):
            wanted = f(*operands)
        with jax.set_mesh(mesh), jconv.options(algorithm="xla"):
            for got, want in zip(f(*place(mesh, operands, specs)), wanted):
                self.assert_close(got, want, rtol=1e-4)

    @parameterized.parameters(AUTO, EXPLICIT)
    def test_shards_of_a_half_filter_gradient_are_added_before_rounding(self, kind):
        mesh = make_mesh(kind)
        x = np.array([200, 200, -200, -199], "float16").reshape(4, 1, 1) * np.ones((4, 2, 2), "float16")
        operands = place(mesh, (x, np.full_like(x, 256)), (P("a"), P("a")))  # Each shard's sum overflows float16.
        for algorithm in ("shifts", "xla"):
            with jax.set_mesh(mesh):
                dw = jconv.conv_filter_grad(*operands, (1, 1, 2), groups=2, algorithm=algorithm)
            self.assertEqual((dw.dtype, np.ravel(dw).tolist()), (jnp.float16, [512, 512]))

    @parameterized.parameters(AUTO, EXPLICIT)
    def test_bias_reflection_and_channels_first(self, kind):
        mesh, keywords = make_mesh(kind), dict(layout="NCW", padding=1, groups=4)
        x, w, bias = cases.random((4, 4, 8)), cases.random((4, 1, 3)), cases.random((4,))
        with jax.set_mesh(mesh):
            y = jconv.conv(*place(mesh, (x, w, bias), (P("a"), P(), P())), **keywords, padding_mode="reflect")
        padded = np.pad(x, ((0, 0), (0, 0), (1, 1)), "reflect")
        self.assert_close(y, testing.conv(padded, w, layout="NCW", groups=4) + bias[:, None])

    @parameterized.parameters(AUTO, EXPLICIT)
    def test_an_empty_batch(self, kind):
        mesh = make_mesh(kind)
        with jax.set_mesh(mesh):
            dx, dw = jax.jit(gradients)(*place(mesh, (np.ones((0, 6, 4)), np.ones((3, 1, 4))), SHARDINGS["batch"]))
        self.assertEqual((dx.shape, np.asarray(dw).any()), ((0, 6, 4), False))


class KernelTest(fakes.FakeKernelTestCase, Checks):
    def check_kernel(self, f, operands, batch):
        """The kernel runs on `batch` images at a time, or with None not at all, and `explain` agrees."""
        self.kernel.fuses = True
        self.check_gradients(f, operands, gathers=batch is None)
        launched = {("forward", 1, batch), ("both_grads", None, batch)} if batch else set()
        self.assertEqual(set(self.kernel.launches), launched)
        rows = jconv.explain(f, *operands)
        self.assertEqual({row.algorithm for row in rows}, {KERNEL if batch else "xla"})
        return rows[0].reason

    @parameterized.product(kind=[AUTO, EXPLICIT], mesh_is_set=[True, False])
    def test_runs_on_its_shard_of_the_batch(self, kind, mesh_is_set):
        mesh = make_mesh(kind)
        with jax.set_mesh(mesh) if mesh_is_set else contextlib.nullcontext():
            reason = self.check_kernel(gradients, place(mesh, (self.x, self.w), SHARDINGS["batch"]), 1)
        self.assertIn("a batch of 1 on each device", reason)

    @parameterized.parameters(
        ((EXPLICIT, EXPLICIT), None, P(("a", "b")), 1),
        ((EXPLICIT, EXPLICIT), None, P("b"), 2),
        ((EXPLICIT, AUTO), None, P("a"), 2),
        ((AUTO, AUTO), (1, 4), P("b"), 1),
        ((EXPLICIT,), None, P(), 4),
        ((EXPLICIT,), (1,), P("a"), 4),
    )
    def test_other_meshes(self, types, shape, spec, batch):
        mesh = make_mesh(*types, shape=shape)
        with jax.set_mesh(mesh):
            self.check_kernel(gradients, place(mesh, (self.x, self.w), (spec, P())), batch)

    @parameterized.product(differentiated=["inside", "outside"], check_vma=[True, False], types=[(AUTO,), (AUTO, AUTO)])
    def test_inside_shard_map(self, differentiated, check_vma, types):
        mesh = make_mesh(*types)
        mapped = jax.shard_map(in_specs=SHARDINGS["batch"], out_specs=(P("a"), P()), mesh=mesh, check_vma=check_vma)

        def inside(x, w):
            dx, dw = gradients(x, w)
            return dx, dw if check_vma else lax.psum(dw, "a")

        outside = jax.grad(lambda x, w: mapped(lambda x, w: (loss(x, w)[None], w))(x, w)[0].sum(), (0, 1))
        f = mapped(inside) if differentiated == "inside" else outside
        self.check_kernel(f, place(mesh, (self.x, self.w), SHARDINGS["batch"]), 4 // mesh.shape["a"])

    @parameterized.parameters(
        ((EXPLICIT,), None, P(None, None, "a"), "sharded by channel or by space"),
        ((EXPLICIT,), (2,), P(None, "a"), "sharded by channel or by space"),
        ((AUTO, AUTO), None, P("a"), "hides which of the mesh axes"),
        ((AUTO,), (3,), P(None, "a"), "no mesh axis divides the batch of 4"),
    )
    def test_a_portable_algorithm_takes_over_and_explain_says_why(self, types, shape, spec, why):
        mesh = make_mesh(*types, shape=shape)
        operands = place(mesh, (self.x, self.w), (spec, P()))
        with jax.set_mesh(mesh):
            self.assertIn(why, self.check_kernel(gradients, operands, None))
            self.assertIn(why, jconv.plan(*operands, **fakes.LAYER.keywords).forward.rejected[KERNEL])
            with self.assertRaisesRegex(jconv.UnsupportedError, why), jconv.options(algorithm=KERNEL):
                jax.jit(gradients)(*operands)

    def test_a_mesh_that_in_shardings_hides(self):
        f = jax.jit(gradients, in_shardings=[NamedSharding(make_mesh(AUTO), spec) for spec in SHARDINGS["batch"]])
        self.assertIn("jax.set_mesh", self.check_kernel(f, fakes.LAYER.operands(), None))

    def test_tuning_measures_the_shard(self):
        mesh, self.times = make_mesh(EXPLICIT), {2: 50}
        operands = place(mesh, (self.x, self.w), SHARDINGS["batch"])
        with jax.set_mesh(mesh), jconv.options(tuning="profile"):
            compiled = jax.jit(fakes.layer).lower(*operands).compile()
            self.assertEqual(self.launches(compiled, *operands), [("forward", 2, 1)] * 4)
        self.assertEqual({candidate.problem.spec.batch for candidate in self.timed}, {1})


class RealKernelTest(cases.ConvTestCase):
    CASE = cases.depthwise((8, 6, 8), (3,), padding="SAME")

    def gradients_on(self, mesh, how):
        layer = lambda x, w: jconv.conv(x, w, **self.CASE.keywords, algorithm="pallas_rows")
        f = jax.grad(lambda x, w: (layer(x, w) ** 2).sum() / 2, (0, 1))
        specs = SHARDINGS["batch"]
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs) if how == "shard_map" else f
        return jax.jit(f), place(mesh, self.CASE.operands(), specs)

    @parameterized.parameters((AUTO, "jit"), (EXPLICIT, "jit"), (AUTO, "shard_map"))
    def test_each_of_four_cards_would_launch_on_its_shard(self, kind, how):
        f, operands = self.gradients_on(make_mesh(kind), how)
        text = f.trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        launches = re.findall(r"@mosaic_gpu.* : \(tensor<(\d+)x", text)
        self.assertEqual(set(launches), {"2"})

    @parameterized.parameters((EXPLICIT, "jit"), (AUTO, "shard_map"))
    def test_results_on_every_card_or_interpreted_on_two_devices(self, kind, how):
        if not (cases.ON_GPU or compat.HAS_GPU_INTERPRETER):
            self.skipTest("needs a GPU or its interpreter")
        devices = jax.devices()[:2]
        f, operands = self.gradients_on(jax.make_mesh((len(devices),), ("a",), (kind,), devices=devices), how)
        with jconv.options(interpret=not cases.ON_GPU):
            for got, want in zip(f(*operands), fakes.true_gradients(*self.CASE.operands(), self.CASE)):
                self.assert_close(got, want)


if __name__ == "__main__":
    absltest.main()
