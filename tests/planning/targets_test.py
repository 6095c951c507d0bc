"""Planning and exporting for a card that is absent, and finding the card on a machine with several."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import export
from jax.experimental.mosaic.gpu import core as mosaic_core

import jconv
import precision
from jconv import compat, store, testing
from jconv.algorithms import Device, protocol
from jconv.algorithms.mosaic import rows
from jconv.algorithms.mosaic.arch import Arch
from jconv.ir import tracing
from jconv.planning import targets
from tests import cases
from tests.planning import fakes

SMALL = cases.depthwise((2, 6, 128), (2,))
LARGE = cases.depthwise((16, 32, 32, 8), (31, 31), padding="SAME", dtype="float16")
T4, H100 = Device("cuda", "Tesla T4", (7, 5), 40), Device("cuda", "NVIDIA H100", (9, 0))


def layer(x, w, **keywords):
    return jconv.conv(x, w, **SMALL.keywords, precision="highest", **keywords)


def forward_plan(case=SMALL, **keywords):
    return jconv.plan(*case.operands(), **case.keywords, **keywords).forward


def lowered_for_cuda(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@contextlib.contextmanager
def machine(*cards):
    """Yields CPU devices that pass for these cards."""
    devices, described, local_devices = jax.devices("cpu")[1 : 1 + len(cards)], protocol._described, jax.local_devices

    def local(*args, backend=None):
        return devices if backend == "cuda" else local_devices(*args, backend=backend)[:1]

    with (
        mock.patch.object(protocol, "_described", lambda d: dict(zip(devices, cards)).get(d) or described(d)),
        mock.patch.object(jax, "local_devices", local),
    ):
        yield devices


@contextlib.contextmanager
def mosaics_archs():
    """Yields the compute capabilities that Mosaic has lowered a kernel for."""
    seen, lower = set(), mosaic_core._lower_as_gpu_kernel

    def spy(*args, **keywords):
        module, *_ = result = lower(*args, **keywords)
        seen.add(tuple(module.operation.attributes[f"mosaic_gpu.arch_{part}"].value for part in ("major", "minor")))
        return result

    with mock.patch.object(mosaic_core, "_lower_as_gpu_kernel", spy):
        yield seen


class PlanTest(fakes.CacheTestCase):
    @parameterized.parameters(
        ("sm_75", "shifts", "banded", "compute capability 7.5 lacks"),
        ("sm_80", "shifts" if compat.MOSAIC_NEEDS_HOPPER else "pallas_rows", "banded", "compute capability 8.0 lacks"),
        ("sm_90", "pallas_rows", "pallas_banded", None),
        ("sm_100", "pallas_rows", "banded", "compute capability 10.0 lacks"),
        ("portable", "shifts", "banded", "the target is 'portable'"),
    )
    def test_each_card_gets_what_it_can_run(self, target, small, large, why_not_bands):
        with jconv.options(target=target):
            self.assertEqual([forward_plan(case).algorithm for case in (SMALL, LARGE)], [small, large])
            if why_not_bands:
                self.assertIn(why_not_bands, forward_plan(LARGE).rejected["pallas_banded"])
                with self.assertRaisesRegex(jconv.UnsupportedError, why_not_bands):
                    forward_plan(LARGE, algorithm="pallas_banded")

    @parameterized.parameters(
        ("sm_90", ("conv", "bias", "relu")),
        ("sm_80", () if compat.MOSAIC_NEEDS_HOPPER else ("conv", "bias", "relu")),
        ("sm_75", ()),
    )
    def test_explain_shows_what_the_card_would_fuse(self, target, fused):
        @jconv.options(target=target)
        def block(x, w, bias):
            return jconv.fused_conv(x, w, bias, **SMALL.keywords, activation="relu")

        (row,) = jconv.explain(block, *SMALL.operands(), np.ones(128, "float32"))
        self.assertEqual(row.fused, fused)

    @parameterized.parameters(("sm_90", ("conv", "bias", "relu")), ("sm_100", ()), ("portable", ()))
    def test_only_hopper_fuses_a_dense_layer(self, target, fused):
        operands = (jax.ShapeDtypeStruct(shape, "float16") for shape in [(64, 56, 56, 64), (1, 1, 64, 256), (256,)])
        with jconv.options(target=target):
            (row,) = jconv.explain(lambda *arrays: jconv.fused_conv(*arrays, activation="relu"), *operands)
        self.assertEqual(row.fused, fused)

    @parameterized.product(
        is_fused=[False, True],
        case=[("sm_75", None, True), ("portable", None, True), ("sm_80", None, False), ("sm_75", "shifts", False)],
    )
    def test_autocast_gives_cudnn_a_depthwise_filter_in_half(self, is_fused, case):
        """On a card with kernels, they sum its gradient into float32 at no cost."""
        target, algorithm, is_half = case
        conv = lambda x, w: jconv.conv(x, w, groups=16, algorithm=algorithm)
        loss = lambda w, x: ((conv(jax.nn.relu(x @ dense), w) if is_fused else conv(x, w)) @ dense).sum()
        w, x, dense = (np.ones(shape, "float32") for shape in [(3, 3, 1, 16), (2, 9, 9, 16), (16, 16)])
        self.enter_context(mock.patch.object(compat, "MOSAIC_NEEDS_HOPPER", False))
        with mock.patch.object(Device, "of", return_value=H100), jconv.options(target=target):
            program = tracing.trace(precision.autocast(loss), [w, x]).program
        (layer,) = (op for op in program.walk() if op.name.startswith("jconv"))
        self.assertEqual((layer.name == "jconv_fused", layer.inputs[1].dtype.itemsize == 2), (is_fused, is_half))

    @parameterized.parameters(True, False)
    def test_the_row_kernel_has_plain_loads_where_copies_call_the_driver(self, they_do):
        with (
            machine(),
            jconv.options(target="sm_120"),
            mock.patch.object(compat, "COPIES_CALL_THE_DRIVER_ON_12", they_do),
        ):
            text = lowered_for_cuda(layer, *SMALL.operands())
        self.assertEqual(("ld.global.nc" in text, "cp.async" in text), (they_do, not they_do))

    @parameterized.parameters(("sm_91", ""), ("A100", "did you mean 'sm_80'"), (90, ""), (["sm_90"], ""))
    def test_an_unknown_name_lists_the_known_ones(self, target, hint):
        with self.assertRaisesRegex(ValueError, f"'sm_80', .*'sm_120', 'portable', .*{hint}"):
            self.enter_context(jconv.options(target=target))

    def test_only_the_card_that_is_here_can_be_tuned(self):
        with machine(H100), jconv.options(target="sm_80"), self.assertRaisesRegex(ValueError, "not the target 'sm_80'"):
            jconv.tune(layer, *SMALL.operands())

    def test_a_smaller_card_has_its_familys_limits_and_ratio(self):
        large, small = (Arch.of(Device("cuda", "", *card)) for card in [((12, 0), 170), ((12, 1), 48)])
        self.assertEqual((small.cores, small.core_smem_bytes, small.smem_bytes), (48, 100 * 1024, 99 * 1024))
        self.assertAlmostEqual(small.bytes_per_us / 48, large.bytes_per_us / 170)
        self.assertEqual(Arch.of(dataclasses.replace(H100, cores=114)), Arch(cores=114))


@pytest.mark.every_jax
class ProgramTest(fakes.CacheTestCase):
    def setUp(self):
        super().setUp()
        self.x, self.w = SMALL.operands()
        self.enter_context(mock.patch.object(store, "folder", return_value=None))

    def test_one_jitted_function_is_exported_for_each_target_with_its_gradients(self):
        step = jax.jit(layer)
        for target, archs in [("sm_100", {(10, 0)}), ("sm_75", set()), ("portable", set())]:
            with self.subTest(target), mosaics_archs() as seen:
                with jconv.options(target=target):
                    exported = export.export(step, platforms=["cpu", "cuda"])(self.x, self.w)
                program = export.deserialize(exported.serialize(vjp_order=1))
                self.assertEqual(["mosaic_gpu" in p.mlir_module() for p in (program, program.vjp())], [bool(archs)] * 2)
                self.assertEqual(seen, archs)
                with jax.default_device("cpu") if not cases.ON_GPU or archs else contextlib.nullcontext():
                    self.assert_close(program.call(self.x, self.w), testing.conv(self.x, self.w, **SMALL.keywords))

    def test_each_shard_of_an_export_gets_the_targets_kernel(self):
        mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
        with jax.set_mesh(mesh), jconv.options(target="sm_100"), mosaics_archs() as seen:
            operands = jax.device_put((self.x, self.w), (jax.P("data"), jax.P()))
            text = export.export(jax.jit(layer), platforms=["cuda"])(*operands).mlir_module()
        self.assertRegex(text, r"call @stored_kernel\w*\(.*tensor<1x6x128xf32>")
        self.assertEqual(seen, {(10, 0)})

    def test_an_export_says_that_its_kernels_never_ran_on_the_target(self):
        store.warn_once.cache_clear()
        with machine(), jconv.options(target="sm_100"), self.assertLogs("absl", "WARNING") as logs:
            export.export(jax.jit(layer), platforms=["cuda"])(self.x, self.w)
        self.assertIn("only compiled for 'sm_100'", logs.output[0])

    def test_an_export_for_a_card_must_name_its_platform(self):
        with jconv.options(target="sm_90"), self.assertRaisesRegex(ValueError, re.escape("platforms=['cuda']")):
            export.export(jax.jit(layer), platforms=["cpu"])(self.x, self.w)

    @parameterized.parameters("sm_80", "sm_100", "portable")
    def test_a_program_for_another_card_runs_here(self, target):
        with jconv.options(target=target):
            self.assert_close(jax.jit(layer)(self.x, self.w), testing.conv(self.x, self.w, **SMALL.keywords))

    def test_a_card_is_not_given_the_kernels_of_another(self):
        with machine(T4), jconv.options(target="sm_90"):
            self.assertNotIn("mosaic_gpu", lowered_for_cuda(layer, self.x, self.w))
            with self.assertRaisesRegex(jconv.UnsupportedError, "this card has 7.5"):
                lowered_for_cuda(lambda x, w: layer(x, w, algorithm="pallas_rows"), self.x, self.w)
            self.assertIn("mosaic_gpu", export.export(jax.jit(layer), platforms=["cuda"])(self.x, self.w).mlir_module())

    def test_a_host_with_too_little_shared_memory_says_what_to_do(self):
        self.enter_context(mosaic_core.artificial_shared_memory_limit(1024))
        with machine(T4), jconv.options(target="sm_90"), self.assertRaisesRegex(ValueError, "JAX_PLATFORMS=cpu"):
            export.export(jax.jit(layer), platforms=["cuda"])(self.x[:1], self.w)

    def test_the_store_keeps_a_kernel_for_each_target(self):
        store.folder.return_value = self.folder
        with machine(), mosaics_archs() as seen, mock.patch.object(rows, "run", wraps=rows.run) as run:
            for target in "sm_90", "sm_100", "sm_90", "sm_100":
                with jconv.options(target=target):
                    self.assertIn("mosaic_gpu", lowered_for_cuda(lambda x, w: layer(x, w), self.x, self.w))
        self.assertEqual((run.call_count, seen), (2, {(9, 0), (10, 0)}))

    def test_a_frozen_function_follows_the_target_of_its_call(self):
        with jconv.options(target="sm_90"):
            frozen = jconv.freeze(precision.autocast(lambda x: jconv.conv(x, self.w, **SMALL.keywords)), self.x)
        for target, has_kernel in [("portable", False), (None, True), ("sm_75", False)]:
            with jconv.options(target=target):
                text = export.export(jax.jit(frozen), platforms=["cuda"])(self.x).mlir_module()
            self.assertEqual("mosaic_gpu" in text, has_kernel, target)


class PlacementTest(fakes.CacheTestCase):
    def test_the_default_device_says_which_of_two_cards_runs_it(self):
        with machine(T4, H100) as (first, second):
            for device, has_kernel in [(second, True), (first, False)]:
                with jax.default_device(device):
                    self.assertEqual(forward_plan().algorithm == "pallas_rows", has_kernel)
                    self.assertEqual("mosaic_gpu" in lowered_for_cuda(layer, *SMALL.operands()), has_kernel)

    def test_a_mesh_says_so_too(self):
        for kind, card in [(H100.kind, H100), ("cpu", T4), ("absent", Device("cuda"))]:
            device = dataclasses.replace(jax.make_mesh((1,), ("a",)).abstract_mesh.abstract_device, device_kind=kind)
            mesh = jax.sharding.AbstractMesh((1,), ("a",), abstract_device=device)
            with machine(T4, H100):
                self.assertEqual(targets.device_for(T4, mesh, None), card)

    def test_no_kernel_runs_while_the_card_could_be_either(self):
        store.warn_once.cache_clear()
        with machine(H100, T4), self.assertLogs("absl", "WARNING"):
            self.assertIn("set jax.default_device", forward_plan(platform="cuda").rejected["pallas_rows"])
        with machine(H100, dataclasses.replace(H100, kind="NVIDIA H200")):
            self.assertEqual(forward_plan(platform="cuda").algorithm, "pallas_rows")


if __name__ == "__main__":
    absltest.main()
