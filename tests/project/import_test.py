"""Importing is cheap, and leaves JAX free to be configured."""

import subprocess
import sys

from absl.testing import absltest

from tests.project.files import ROOT

PROGRAM = """
import sys
import jax

before = set(sys.modules)
import jconv, precision

print(*set(sys.modules) - before)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once any back end has started.
assert len(jax.devices("cpu")) == 3
"""
# `jax.extend`, which any primitive needs, loads some of the core of Pallas. Its language and back ends must wait.
HEAVY = (
    "jax.experimental.pallas",
    "jax.experimental.mosaic",
    "flax",
    "equinox",
    "keras",
    "optax",
    "matplotlib",
    "rich",
)


class ImportTest(absltest.TestCase):
    def test_import_starts_no_back_end_and_loads_nothing_heavy(self):
        done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        added = done.stdout.split()
        self.assertContainsSubset(["jconv", "precision"], added)
        self.assertEmpty([name for name in added if name.startswith(HEAVY)])


if __name__ == "__main__":
    absltest.main()
