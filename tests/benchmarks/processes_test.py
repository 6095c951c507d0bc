"""A race survives its contenders, and the benchmarks of networks run from end to end."""

import functools
import json
import math
import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import models, processes, trainers


def reference(network):
    return {"answer": np.array(42)}


class Contender:
    """Misbehaves as its name says. Those of PyTorch start only one process."""

    def __init__(self, job, references):
        self.name, self.references = job.contender.removeprefix("torch "), references
        if self.name == "fails once" and not (references / "failed").exists():
            (references / "failed").touch()
            raise MemoryError
        if self.name == "crashes":
            os._exit(1)
        time.sleep(600 * (self.name == "late"))

    def check(self):
        if self.name == "fails its check":
            raise ValueError("no")

    def time(self):
        return [{"name": self.name, "answer": int(processes.read_reference(self.references, "unet")["answer"])}]

    def profile(self):
        raise RuntimeError("no profiler")


@pytest.mark.long  # Each process takes seconds to import JAX.
class RaceTest(absltest.TestCase):
    def race(self, *names, deadline=math.inf):
        folder, saved = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())), []
        jobs = [processes.Job("unet", f"torch {name}", models.NETWORKS["unet"]) for name in names]
        keywords = dict(reference=reference, references=folder, cache=folder, workers=2, deadline=deadline)
        contender = functools.partial(Contender, references=folder)
        before = multiprocessing.active_children()
        rows = processes.race(contender, jobs, **keywords, save=saved.append, profiled=["torch sound"])
        self.assertContainsSubset(multiprocessing.active_children(), before)
        return rows, saved

    def test_those_that_fail_do_not_stop_the_rest(self):
        rows, saved = self.race("crashes", "fails its check", "sound", "fails once")
        self.assertEqual(rows, [{"name": "sound", "answer": 42}, {"name": "fails once", "answer": 42}])
        self.assertEqual(saved, [rows[:1], rows])

    def test_a_late_contender_is_dropped_and_killed(self):
        with self.assertLogs(level="ERROR") as logs:
            self.assertEqual(self.race("late", deadline=time.monotonic() + 1), ([], []))
        self.assertIn("unet under torch late: dropped", "".join(logs.output))


class GradErrorTest(parameterized.TestCase):
    @parameterized.parameters((0, 1), (2, 1), (1.25, 0.25), (math.nan, math.nan))
    def test_a_small_filter_is_not_hidden_by_a_large_one(self, factor, error):
        want = {"large/kernel": np.full(100, 1e3), "small/kernel": np.full(2, 1e-3), "small/bias": np.zeros(2)}
        got = want | {"small/kernel": factor * want["small/kernel"]}
        np.testing.assert_allclose(trainers.grad_error(got, want), error)


@pytest.mark.long
class CommandTest(parameterized.TestCase):
    @parameterized.parameters(("steps", 2), ("inference", 4), ("restart", 4))
    def test_every_row_is_right(self, benchmark, count):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "rows.json")
        flags = ["--small", "--models=efficientnet_b0", "--contenders=jconv,hand_cast", "--workers=2", f"--json={path}"]
        command = [sys.executable, "-m", f"benchmarks.{benchmark}", *flags]
        on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, check=True, cwd=pathlib.Path(__file__).parents[2], env=on_cpu)
        self.assertEqual([row["right"] for row in json.loads(path.read_text())[benchmark]], [True] * count)


if __name__ == "__main__":
    absltest.main()
