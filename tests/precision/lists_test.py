"""The op lists and the table of calls, against all the primitives of the installed JAX."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import hijax

import precision
from jconv import compat
from jconv.ir import call_primitives
from jconv.transforms.products import PRODUCTS
from precision.policy import LISTS, list_of
from tests.planning import processes
from tests.transforms.programs import normal, ops, relative_error, with_derivative

pytestmark = pytest.mark.every_jax

# A primitive that is new to JAX fails the first test until it is put in a list, in the table of calls, or here.
STAY_FLOAT32 = """
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt cosh cospi digamma
    exp2m1 fma fmuladd igamma igamma_grad_a igammac lgamma log2 log2p1 one_minus_square polygamma polynomial
    regularized_incomplete_beta sinh sinpi tan tanpi zeta
    ceil floor nextafter reduce_precision rem round sign bitcast_convert_type convert_element_type
    cholesky cholesky_update eig eigh fft geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    symmetric_product triangular_solve tridiagonal tridiagonal_solve complex conj imag real
    reduce reduce_window scatter-max scatter-min scatter-mul scatter-sub select_and_gather_add select_and_scatter
    select_and_scatter_add
    pbroadcast pbroadcast_dynamic pmax_scatter pmin_scatter precv preduced psend psum psum_invariant pvary
    ragged_all_to_all reduce_scatter all_gather_reduced reduced_vary_cast vary_unreduced_cast reduced_vary_cast_p
    vary_unreduced_cast_p
"""
HAVE_NO_FLOAT_OPERANDS = """
    and clz mulhi not or population_count pxor reduce_and reduce_or reduce_xor shift_left shift_right_arithmetic
    shift_right_logical xor lu_pivots_to_permutation after_all create_token axis_index dim_as_value dimension_size
    empty empty2 iota iota_2x32_shape platform_index raw_bits shape_assertion from_edtype to_edtype
"""
STATE_AND_FOREIGN_CODE = """
    accum_grad_in_ref addupdate broadcast_to create_linear empty_ref free_ref freeze get new_ref pin swap unpin
    box_get box_set new_box log_extend log_read new_log with_memory_space_constraint
    buffer_callback check dce_sink debug_callback debug_print ffi_call inspect_sharding io_callback pure_callback
    scaled_dot scaled_matmul scaled_matmul_wrapper stage tie unreachable zeros_like
    call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin
"""
FAMILIES = r"(random|rng|unreduced|dot_product_attention)_\w+|(philox|threefry)\w+|\w+_(start|done)"
# These hold a program that cannot be rewritten, and get a warning if there is a product in it.
SEALED = (
    "call_exported call_hi_primitive core_map cudnn_fusion custom_partitioning fused_call pallas_call program_order"
)
# Objects under `call_hi_primitive` that are sealed too, or hold no product.
OTHER_OBJECTS = """
    CheckpointNameFwd CustomRemat Einshape Einsum Frexp Fusible Ldexp Nonzero PrimalLeftTangentRight Scan3 SearchSorted
    VmapOf
"""
NOT_ON_EVERY_VERSION = {"call", "closed_call", "dot_general_ext", "relayout"}


@functools.cache
def census():
    (found,) = processes.run_together(["-m", "tests.precision.census"])
    return {kind: set(names) for kind, names in found.items()}


class CensusTest(absltest.TestCase):
    def test_every_primitive_has_been_considered(self):
        considered = {
            *call_primitives.TABLE,
            *f"{STAY_FLOAT32} {HAVE_NO_FLOAT_OPERANDS} {STATE_AND_FOREIGN_CODE} {SEALED}".split(),
        }
        unlisted = {name for name in census()["proper"] if not list_of(precision.Policy(), name)}
        self.assertGreater(len(census()["proper"]), 250)
        self.assertEmpty({name for name in unlisted - considered if not re.fullmatch(FAMILIES, name)})

    def test_every_name_that_we_use_is_a_primitive(self):
        used = set(call_primitives.TABLE).union(*(getattr(precision.Policy(), name) for name in LISTS))
        self.assertEmpty(used - census()["all"] - NOT_ON_EVERY_VERSION)

    def test_every_product_is_known(self):
        self.assertContainsSubset({"dot_general", "conv_general_dilated"}, census()["products"])
        self.assertEmpty(census()["products"] - PRODUCTS)

    def test_every_object_that_stands_for_a_primitive_has_been_considered(self):
        base = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive
        names = {each.__name__ for each in base.__subclasses__() if each.__module__.startswith("jax.")}
        self.assertIn("RematTraced", names)
        self.assertEmpty(names - compat._OLD_NAMES.keys() - set(OTHER_OBJECTS.split()))

    def test_naming_a_real_primitive_never_warns(self):
        with warnings.catch_warnings(action="error"):
            precision.Policy(deny=[*census()["proper"], "pallas_call", "bcoo_dot_general", "rnn_fwd", "jconv_fused"])


def _ragged(h, w):
    return lax.ragged_dot(h, jnp.stack([w, -w]), jnp.array([5, 11]))


MOVES = {
    "gather": lambda h: h[jnp.array([3, 3, 0])],
    "tile": lambda h: lax.tile(h, (2, 1)),
    "optimization_barrier": lax.optimization_barrier,
    "scatter": lambda h: h.at[jnp.array([1, 4])].set(h[:2]),
    "sort": lambda h: jnp.sort(h, 0),
    "top_k": lambda h: lax.top_k(h, 8)[0],
    "cummax": lambda h: lax.cummax(h, 0),
    "device_put": lambda h: jax.device_put(h, jax.memory.Space.Device),
}


def operands():
    return normal(0, 16, 8), normal(1, 8, 8) / 3


class ListedTest(parameterized.TestCase):
    def assert_in_half(self, name, f):
        fast = precision.autocast(f)
        rows = [row for row in precision.explain(f, *operands()) if row.op == name]
        self.assertEqual({row.compute_dtype.name for row in rows}, {"float16"})
        self.assertEqual({op.inputs[0].aval.dtype.name for op in ops(fast, *operands(), named={name})}, {"float16"})
        with jax.default_matmul_precision("highest"):
            got, want = (jax.jit(with_derivative("", g))(*operands()) for g in (fast, f))
        self.assertLess(relative_error(got, want), 3e-3)

    @parameterized.parameters(*MOVES)
    def test_an_op_that_moves_values_follows_them(self, name):
        self.assert_in_half(name, lambda x, w: MOVES[name](x @ w) @ w)

    def test_a_ragged_product(self):
        f = lambda x, w: _ragged(x, w) @ w
        self.assert_in_half("ragged_dot_general", f)
        self.assertTrue(precision.verify(lambda w, x: jnp.square(f(x, w)).mean(), *operands()[::-1]).ok)

    def test_a_pinned_ragged_product_avoids_tf32(self):
        (op,) = ops(
            precision.autocast(jax.named_call(_ragged, name="experts"), precision.Policy(keep="experts")),
            *operands(),
            named=PRODUCTS,
        )
        self.assertEqual(op.params["precision"], (lax.Precision.HIGHEST,) * 2)

    def test_a_scaled_product_keeps_its_scales(self):
        if not hasattr(lax, "dot_general_ext"):
            self.skipTest("new in JAX 0.12")
        scaling = lax.BlockScaling(jnp.full((16, 2), 0.3))
        f = lambda x, w: lax.dot_general_ext(x, w, (((1,), (0,)), ((), ())), lhs_block_scaling=scaling)
        (op,) = ops(precision.autocast(f), *operands(), named=PRODUCTS)
        self.assertEqual([value.aval.dtype.name for value in op.inputs], ["float16", "float16", "float32"])

    @parameterized.parameters(lambda h: h[jnp.zeros(4096, int)], lambda h: lax.tile(h, (4096, 1)))
    def test_a_gradient_of_many_copies_is_added_in_float32(self, repeat):
        f, one = lambda x, w: (repeat(x @ w) @ w).sum(), jnp.ones((1, 2))
        cast = precision.autocast(dtype=jnp.bfloat16)
        for gradient in jax.grad(cast(f)), cast(jax.grad(f)):
            np.testing.assert_array_equal(gradient(one, jnp.eye(2)), [[4096, 4096]])
            sums = ops(gradient, one, jnp.eye(2), named={"scatter-add", "reduce_sum"})
            self.assertEqual({op.outputs[0].aval.dtype.name for op in sums}, {"float32"})

    @parameterized.parameters(lax.optimization_barrier, lambda pair: lax.sort(pair[::-1])[::-1])
    def test_a_neighbour_in_the_same_op_is_not_rounded(self, together):
        def f(x, times):
            h, times = together(((x @ x)[0], times))
            return h @ x, jnp.sin(times)

        args = jnp.diag(jnp.array([1.0, 2, 3])), jnp.array([4097.5, 4097.0, 4096.5])
        np.testing.assert_allclose(precision.autocast(f)(*args), f(*args), atol=1e-6)


if __name__ == "__main__":
    absltest.main()
