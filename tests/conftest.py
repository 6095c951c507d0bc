import gc
import os

import jax

import tests

# These are about what XLA makes of the algorithms, where it has been wrong only with its optimisations on.
OPTIMISED = (
    "algorithms/meaning_test.py",
    "algorithms/portable_test.py",
    "ops/conv_test.py",
    "ops/general_test.py",
    "ops/quantized_test.py",
    "planning/shipping_test.py::ExportTest",
    "transforms/statistics_test.py",
)

# These lean on what differs between versions of JAX, as do the tests that carry the mark `every_jax` themselves.
EVERY_JAX = (
    "algorithms/pallas_pointwise_test.py::LoweringTest",
    "algorithms/pallas_rows_fused_test.py::LoweringTest",
    "algorithms/pallas_rows_test.py::LoweringTest",
    "algorithms/pallas_windows_test.py::LoweringTest",
    "algorithms/races_test.py",
    "algorithms/traced_activations_test.py",
    "planning/plan_test.py::AgreementTest",
    "planning/shipping_test.py",
    "planning/targets_test.py::PlanTest",
    "precision/autocast_test.py::ReachTest",
    "precision/special_test.py",
    "primitives/fused_test.py",
    "primitives/sharding_test.py::ResultsTest",
    "primitives/transforms_test.py",
    "project/import_test.py",
    "transforms/accelerate_test.py",
    "transforms/fusion_models_test.py::LibraryTest",
)


def pytest_itemcollected(item):
    for mark, prefixes in ("optimised", OPTIMISED), ("every_jax", EVERY_JAX):
        if item.nodeid.removeprefix("tests/").startswith(prefixes):
            item.add_marker(mark)


def pytest_configure():
    if not tests.OPTIMISED and jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
    gc.set_threshold(100_000)


def pytest_runtest_logstart():
    """What outlives a test is mostly JAX's caches, which each full collection would search again, for seconds."""
    gc.collect()
    gc.freeze()
