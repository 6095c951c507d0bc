"""What must be set before any test starts JAX's back end, under pytest or in a test file that is run alone."""

import atexit
import os
import pathlib
import shutil
import tempfile

import jax

jax.config.update("jax_num_cpu_devices", 4)

# The test processes share one card, so none may claim most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# What the developer has tuned must not steer the tests. Nothing is written here: tests that tune name a folder.
os.environ["JCONV_CACHE_DIR"] = os.devnull

# Keras reads its settings from a folder in the user's home, and writes them there when it is first imported.
os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=tempfile.mkdtemp(prefix="keras"))
atexit.register(shutil.rmtree, os.environ["KERAS_HOME"], ignore_errors=True)

# Most of the tests' time goes to compiling thousands of tiny programs, so on a CPU they take XLA's older, quicker code
# generator, and `conftest.py` switches LLVM's optimiser off. With JCONV_OPTIMISED_TESTS=1 they compile as users do.
OPTIMISED = os.environ.get("JCONV_OPTIMISED_TESTS") == "1"
_QUICKER = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true --xla_cpu_parallel_codegen_split_count=1"
)
if not OPTIMISED and _QUICKER not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_QUICKER}"

# Compiled programs are shared between workers and between runs. The variable moves them; empty, it turns that off.
if _compiled := os.environ.get("JCONV_TEST_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / ".jax_cache")):
    jax.config.update("jax_compilation_cache_dir", _compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
