"""What is kept beside JAX's compilation cache, for a quick restart."""

import concurrent.futures
import errno
import functools
import gzip
import inspect
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jconv
from jconv import store
from jconv.algorithms import Device
from jconv.algorithms.mosaic.arch import Arch
from jconv.algorithms.mosaic.pointwise import search as pointwise_search
from jconv.algorithms.mosaic.windows import search as windows_search
from jconv.ops.shared.checks import check_call
from jconv.primitives import ahead, stored
from jconv.work import Work
from tests import cases
from tests.planning.targets_test import lowered_for_cuda
from tests.project.files import ROOT

# Prints the lowered program, how many kernels and searches went into it, and on a GPU its error.
START = """
import hashlib, sys
from unittest import mock
import jax, jconv, numpy as np
from jconv.algorithms.mosaic import rows

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
x, w = np.random.default_rng(0).normal(size=(2, 2, 6, 128)).astype("float32")
w = w[:, :1]
spy = lambda module, name: mock.patch.object(module, name, wraps=getattr(module, name))
with spy(rows, "run") as run, spy(rows.search, "ranked") as search:
    layer = jax.jit(lambda x, w: jconv.conv(x, w, groups=128, algorithm="pallas_rows"))
    lowered = layer.trace(x, w).lower(lowering_platforms=("cuda",))
assert "mosaic_gpu" in lowered.as_text()
print(hashlib.sha256(lowered.as_text().encode()).hexdigest(), run.call_count, search.call_count)
if jax.default_backend() == "gpu":
    jconv.testing.assert_close(lowered.compile()(x, w), jconv.testing.conv(x, w, groups=128), 1e-5)
"""


class StoreTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.cache = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.usual_cache = jax.config.jax_compilation_cache_dir
        self.configure("jax_compilation_cache_dir", str(self.cache))
        self.configure("jax_enable_compilation_cache", True)
        self.derive = mock.Mock(return_value=["lowered", 1])

    def configure(self, name, value):
        self.addCleanup(jax.config.update, name, getattr(jax.config, name))
        jax.config.update(name, value)

    def files(self):
        return [path for path in self.cache.rglob("*") if path.is_file()]

    @pytest.mark.every_jax
    def test_a_restart_lowers_no_kernel_and_gives_the_same_program(self):
        command, env = (
            [sys.executable, "-c", START, self.cache],
            os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )
        cold, warm = (subprocess.check_output(command, cwd=ROOT, env=env, text=True).split() for _ in range(2))
        self.assertEqual(cold[1:], ["1", "1"])
        self.assertEqual(warm, [cold[0], "0", "0"])

    @pytest.mark.every_jax
    def test_a_stored_kernel_is_lowered_inside_each_shard(self):
        case = cases.depthwise((4, 6, 128), (2,))
        layer = jax.jit(lambda x, w: jconv.conv(x, w, **case.keywords, algorithm="pallas_rows"))
        with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
            operands = jax.device_put(case.operands(), (jax.P("data"), jax.P()))
            text = layer.trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        self.assertRegex(text, r"call @stored_kernel\w*\(.*tensor<2x6x128xf32>")

    def lowered_twice(self):
        """The kernels of a program of two, cold and warm, and a function that lists those compiled apart from it."""
        case, card = cases.depthwise((4, 6, 128), (2,)), mock.Mock(id=0)
        layer = lambda x, w: jconv.conv(x, w, **case.keywords, algorithm="pallas_rows")
        layers = lambda x, w: layer(layer(x, w), w)
        pool = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self.enter_context(mock.patch.object(ahead, "_COMPILERS", pool))
        with (
            mock.patch.object(Device, "local", return_value={Device("cuda", "NVIDIA H100", (9, 0), 132): card}),
            mock.patch.object(stored, "_FEW", 1),
        ):
            cold, warm = (lowered_for_cuda(functools.partial(layers), *case.operands()) for _ in range(2))
        self.configure("jax_compilation_cache_dir", self.usual_cache)  # JAX keeps to the first that it compiles with.
        hashes = lambda text: re.findall(r'kernel_hash = "(.*?)", ', text)

        def compiled_ahead():
            pool.submit(int).result()
            return [each for call in card.client.compile_and_load.call_args_list for each in hashes(call.args[0])]

        self.assertLen(hashes(cold), 2)
        self.assertEqual(hashes(warm), hashes(cold))
        return hashes(cold), compiled_ahead

    @pytest.mark.every_jax
    def test_new_kernels_are_compiled_ahead_and_stored_ones_not_if_their_program_is_soon_ready(self):
        kernels, compiled_ahead = self.lowered_twice()
        with mock.patch.object(ahead, "_LOADING_S", 600):
            jax.jit(lambda: 1)()
        self.assertEqual(compiled_ahead(), kernels[1:])
        self.assertEmpty(ahead._next.kernels)

    @pytest.mark.every_jax
    def test_stored_kernels_are_compiled_ahead_of_a_program_that_takes_its_time(self):
        kernels, compiled_ahead = self.lowered_twice()
        wait_for_them = lambda *_, **__: compiled_ahead()  # Inside the compilation.
        jax.monitoring.register_scalar_listener(wait_for_them)
        self.addCleanup(jax.monitoring.unregister_scalar_listener, wait_for_them)
        with mock.patch.object(ahead, "_LOADING_S", 0):
            jax.jit(lambda: 1)()
        self.assertEqual(compiled_ahead(), 2 * kernels[1:])

    def test_a_restart_finds_the_tilings_that_the_search_did(self):
        half, arch = np.dtype("float16"), Arch()
        layer = lambda taps: check_call((8, 14, 14, 64), (taps, taps, 64, 128), (half, half)).spec
        for search, args in [
            (pointwise_search.ranked, (Work.of(layer(1), "input_grad", "filter_grad"), half, arch)),
            (windows_search.products, (Work.of(layer(3), "forward"), half, arch)),
            (windows_search.filter_grads, (layer(3), arch)),
        ]:
            in_a_new_process, want = search.__wrapped__, inspect.unwrap(search)(*args)
            self.assertEqual(in_a_new_process(*args), want)
            with mock.patch.object(store, "write_whole", side_effect=AssertionError):
                self.assertEqual(in_a_new_process(*args), want)
        self.assertLen(self.files(), 3)

    def test_the_first_writer_wins(self):
        slower = lambda: [store.remembered(1, self.derive), "and more"]
        self.assertEqual(store.remembered(1, slower), ["lowered", 1])

    def test_an_entry_serves_only_its_own_key_and_source(self):
        for key in 1, 1, 2:
            self.assertEqual(store.remembered(key, self.derive), ["lowered", 1])
        self.assertEqual(self.derive.call_count, 2)
        with mock.patch.object(store, "versions", return_value=("edited",)):
            store.remembered(1, self.derive)
        self.assertEqual(self.derive.call_count, 3)

    @parameterized.parameters(
        ("jax_compilation_cache_dir", None),
        ("jax_compilation_cache_dir", "gs://bucket"),
        ("jax_enable_compilation_cache", False),
    )
    def test_nothing_is_kept_without_jaxs_cache_on_a_disk(self, name, value):
        self.configure(name, value)
        store.remembered(1, self.derive), store.remembered(1, self.derive)
        self.assertEqual((self.derive.call_count, self.files()), (2, []))

    @parameterized.parameters(
        lambda _: b"",
        lambda content: content[:-9],
        lambda content: content[:30] + bytes([content[30] ^ 4]) + content[31:],
        lambda _: gzip.compress(b'{"another": 1}'),
        lambda _: gzip.compress(b"[]"),
    )
    def test_a_damaged_entry_is_replaced_with_a_warning(self, damage):
        store.remembered(1, self.derive)
        (path,) = self.files()
        path.write_bytes(damage(path.read_bytes()))
        with self.assertLogs("absl", "WARNING"):
            self.assertEqual(store.remembered(1, self.derive), ["lowered", 1])
        store.remembered(1, self.derive)
        self.assertEqual(self.derive.call_count, 2)

    def test_a_read_only_folder_costs_only_time(self):
        with mock.patch.object(os, "replace", side_effect=OSError(errno.EROFS, "Read-only")), self.assertLogs("absl"):
            self.assertEqual(store.remembered(1, self.derive), ["lowered", 1])
        self.assertEmpty(self.files())

    def test_writers_at_once_leave_whole_entries(self):
        value = list(range(10_000))
        with concurrent.futures.ThreadPoolExecutor(8) as pool, self.assertNoLogs("absl"):
            found = list(pool.map(lambda i: store.remembered(i // 8, lambda: value), range(64)))
        self.assertEqual(found, [value] * 64)
        self.assertLen(self.files(), 8)


if __name__ == "__main__":
    absltest.main()
