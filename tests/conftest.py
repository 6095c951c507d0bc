import jax
import pytest

# These are about what XLA makes of the algorithms, where it has been wrong only with its optimisations on.
FULLY_OPTIMISED = ("portable_test.py", "conv_test.py", "general_test.py", "quantized_test.py", "shipping_test.py")

# These lean on what differs between versions of JAX, as do the tests that carry the mark `every_jax` themselves.
EVERY_JAX = (
    "algorithms/pallas_pointwise_test.py::LoweringTest",
    "algorithms/pallas_rows_fused_test.py::LoweringTest",
    "algorithms/pallas_rows_test.py::LoweringTest",
    "algorithms/races_test.py",
    "planning/plan_test.py::AgreementTest",
    "planning/shipping_test.py",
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
    if item.nodeid.removeprefix("tests/").startswith(EVERY_JAX):
        item.add_marker("every_jax")


@pytest.fixture(autouse=True, scope="module")
def quick_compiles(request):
    """The tests compile thousands of tiny programs, and on a CPU LLVM's optimiser would take a third of their time."""
    before = jax.config.read("jax_disable_most_optimizations")
    quick = jax.default_backend() == "cpu" and request.path.name not in FULLY_OPTIMISED
    jax.config.update("jax_disable_most_optimizations", before or quick)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
