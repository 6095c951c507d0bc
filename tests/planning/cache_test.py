"""The tuning cache: where it is, its format, and what it survives."""

import concurrent.futures
import errno
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jconv
from jconv import store, versions
from jconv.algorithms import Device, Problem
from jconv.planning import candidates, options, planner
from jconv.planning.tuning import cache
from jconv.reports import sites
from tests.planning import fakes
from tests.planning.fakes import Tile

ROOT = pathlib.Path(__file__).parents[2]
SAMPLES = pathlib.Path(__file__).with_name("cache_v1")

# Tunes an entry that both processes share and one of its own. Then it tunes again, and is killed as it writes.
WRITER = """
import os, signal, sys
import numpy as np
import numpy as np
from absl.testing import parameterized
import jconv
from jconv.planning import candidates, candidates, planner
from jconv.reports import sites

def tune(batch):
    jconv.tune(jconv.conv, np.ones((batch, 4, 2), "float32"), np.ones((3, 2, 2), "float32"))

def die_with_half_written(descriptor):
    os.ftruncate(descriptor, 100)
    os.kill(os.getpid(), signal.SIGKILL)

tune(1)
tune(int(sys.argv[1]))
os.fsync = die_with_half_written
tune(1)
"""


def edited(**changes):
    return lambda entry: json.dumps(entry | changes).encode()


def with_time(time_us):
    return edited(timings=[{"algorithm": "xla", "config": None, "time_us": time_us}])


def upgraded_from(entry):
    """The libraries that it was written with, and this jconv."""
    libraries = entry["key"]["versions"] | {"jconv": jconv.__version__}
    return mock.patch.object(versions, "of_libraries", return_value=libraries)


class ReleasedEntriesTest(parameterized.TestCase):
    """jconv 0.1.0 wrote these for an H100. Their times are made up, so that the third tiling of each layer wins."""

    @parameterized.parameters(False, True)
    def test_bare_joint_and_fused_entries_keep_their_meaning(self, is_fused):
        folder = SAMPLES.with_name("cache_v1_h100")
        entries = [json.loads(path.read_text()) for path in folder.iterdir()]
        fastest = {tuple(e["key"]["results"]): e["timings"][0] for e in entries if ("fusion" in e["key"]) == is_fused}
        self.enter_context(
            mock.patch.object(Device, "of", return_value=Device("cuda", "NVIDIA H100 80GB HBM3", (9, 0)))
        )
        self.enter_context(upgraded_from(entries[0]))
        steps = dict(input_scale=np.ones(64), input_bias=np.ones(64), input_activation="relu6") if is_fused else {}

        def passes(x, w, vectors):
            layer = lambda x, w, vectors: jconv.fused_conv(x, w, groups=64, padding=1, **steps | vectors)
            y, pull_back = jax.vjp(layer, x, w, vectors)
            return y, pull_back(y)

        x, w = np.ones((32, 28, 28, 64), "float16"), np.ones((3, 3, 1, 64), "float16")
        vectors = {name: np.ones(64, "float32") for name in steps.keys() - {"input_activation"}}
        with jconv.options(cache_dir=folder):
            choices = [planner.decide(site.request) for site in sites.of_call(passes, (x, w, vectors))[1]]
        self.assertLen(choices, 2)
        for choice in choices:
            (got,) = cache.encode({choice.plan.label: choice.time_us})
            self.assertEqual(got, fastest[choice.plan.problem.work.passes])
            self.assertEqual(choice.time_us, 20)
            stored = cache.read(choice.plan.problem, choice.request.options)
            self.assertEqual(stored[candidates.guess(choice.request).label], 30)


class CacheTest(fakes.FakeKernelTestCase):
    def tune(self):
        self.times = {2: 50}
        jconv.tune(fakes.layer, self.x, self.w)

    def test_the_folder_is_the_option_or_the_variable_or_the_users(self):
        folder = lambda: jconv.build_info()["cache_dir"]
        with mock.patch.dict(os.environ, JCONV_CACHE_DIR="/from/variable", XDG_CACHE_HOME="/users"):
            self.assertEqual(folder(), str(self.folder))
            with jconv.options(cache_dir=None):
                self.assertEqual(folder(), "/from/variable")
                del os.environ["JCONV_CACHE_DIR"]
                self.assertEqual(folder(), "/users/jconv")

    def test_a_copy_serves_equal_hardware_and_versions_only(self):
        self.tune()
        with jconv.options(cache_dir=shutil.copytree(self.folder, self.new_folder() / "copy")):
            self.assertEqual(self.forward_plan().config, Tile(2))
            with mock.patch.object(versions, "__version__", "99.0"):
                self.assertEqual(self.forward_plan().config, Tile(2))
            with mock.patch.object(jax, "__version__", "99.0"):
                self.assertEqual(self.forward_plan().config, Tile(1))
            with mock.patch.object(Device, "of", return_value=Device("cpu", "another")):
                self.assertEqual(self.forward_plan().config, Tile(1))
            self.x = self.x[:2]
            self.assertEqual(self.forward_plan().config, Tile(1))

    def test_the_sample_of_format_1_is_still_read(self):
        (path,) = SAMPLES.iterdir()
        with jconv.options(cache_dir=SAMPLES), upgraded_from(json.loads(path.read_text())):
            self.assertEqual(self.forward_plan().reason, "tuned: 50.0 µs")
            self.assertEqual(self.forward_plan().config, Tile(2))

    def test_a_damaged_entrys_warning_is_one_short_line(self):
        self.tune()
        (path,) = self.entries()
        path.write_bytes(np.random.default_rng(0).bytes(2048))
        with self.assertLogs("absl", "WARNING") as logs:
            self.forward_plan()
        (message,) = logs.output
        self.assertNotIn("\n", message)
        self.assertLess(len(message) - len(str(path)), 250)

    def test_an_editors_changes_do_no_harm(self):
        self.tune()
        ((path, entry),) = self.entries().items()
        path.write_bytes(json.dumps(entry, sort_keys=True, indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
        self.assertEqual(self.forward_plan().config, Tile(2))

    def test_a_damaged_entry_is_ignored_with_a_warning_and_then_replaced(self):
        self.tune()
        ((path, entry),) = self.entries().items()
        damages = {
            "empty": lambda _: b"",
            "cut short": lambda entry: json.dumps(entry).encode()[:200],
            "binary": lambda _: bytes(range(128, 256)),
            "a list": lambda _: b"[]",
            "nested": lambda _: b"[" * 100_000,
            "newer": edited(format=2),
            "another problem": edited(key={}),
            "no timings": edited(timings=None),
            "odd timings": edited(timings=[7]),
            "odd algorithm": edited(timings=[{"algorithm": [], "config": None, "time_us": 1}]),
            **{f"time {value}": with_time(value) for value in (-1, float("nan"), None, "fast", 10**400)},
        }
        for name, damage in damages.items():
            store.warn_once.cache_clear()
            path.write_bytes(damage(entry))
            with self.subTest(name), self.assertLogs("absl", "WARNING") as logs:
                self.assertEqual(self.forward_plan().config, Tile(1))
            self.assertIn(str(path), logs.output[0])
        self.tune()
        self.assertEqual(self.entries(), {path: entry})

    @parameterized.parameters(("gone", None), (fakes.KERNEL, {"size": 99}))
    def test_only_what_an_algorithm_offers_can_run(self, algorithm, config):
        self.tune()
        ((path, entry),) = self.entries().items()
        entry["timings"].append({"algorithm": algorithm, "config": config, "time_us": 1})
        path.write_text(json.dumps(entry))
        self.assertEqual(self.launches(fakes.layer, self.x, self.w), [("forward", 2, 4)])

    def test_a_folder_that_refuses_writes_keeps_its_entries_and_the_process_its_results(self):
        self.tune()
        before, self.times = self.entries(), {"xla": 10}
        # File modes do not stop root, who may be running this.
        refusal = mock.patch.object(os, "replace", side_effect=OSError(errno.EROFS, "Read-only file system"))
        with refusal, self.assertLogs("absl", "WARNING") as logs:
            jconv.tune(fakes.layer, self.x, self.w)
        self.assertRegex(logs.output[0], "Read-only.*JCONV_CACHE_DIR")
        self.assertEqual(self.forward_plan().algorithm, "xla")
        self.assertEqual(self.entries(), before)
        self.assertCountEqual(self.folder.iterdir(), before)

    def test_two_writers_of_one_entry_keep_each_others_times(self):
        spec = jax.make_jaxpr(fakes.layer)(self.x, self.w).eqns[0].params["spec"]
        problem, settings = Problem.of("forward", spec, spec.compute_dtype, Device.of("cpu")), options.current()
        write = lambda size: cache.write(problem, settings, {(fakes.KERNEL, str(size)): 1.0})
        with concurrent.futures.ThreadPoolExecutor(4) as pool:  # As processes would: `write` has no lock for threads.
            list(pool.map(write, range(40)))
        self.assertLen(cache.read(problem, settings), 40)

    def test_a_file_in_place_of_the_folder(self):
        (self.folder / "file").touch()
        with jconv.options(cache_dir=self.folder / "file"), self.assertLogs("absl", "WARNING"):
            self.tune()
            self.assertEqual(self.forward_plan().config, Tile(2))

    def test_processes_that_tune_at_once_and_are_killed_mid_write_lose_nothing(self):
        environment = os.environ | {"JCONV_CACHE_DIR": str(self.folder), "JAX_PLATFORMS": "cpu"}
        commands = [[sys.executable, "-c", WRITER, batch] for batch in "23"]
        writers = [subprocess.Popen(command, env=environment, cwd=ROOT) for command in commands]
        self.assertEqual([writer.wait(300) for writer in writers], [-signal.SIGKILL] * 2)
        self.assertCountEqual([entry["key"]["convolution"]["batch"] for entry in self.entries().values()], [1, 2, 3])
        for entry in self.entries().values():
            self.assertContainsSubset({"xla", "matmul"}, {record["algorithm"] for record in entry["timings"]})


if __name__ == "__main__":
    absltest.main()
