import dataclasses
import json
import pathlib
import sys
import tempfile
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jconv
import precision
from precision import Policy
from precision.policy import LISTS, list_of

SAMPLE = pathlib.Path(__file__).with_name("policy_v1.json")
LINE = sys._getframe().f_lineno + 6


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(2, name="stem")(x)
        x = nn.Dense(2, name="stem_2")(nn.Dense(2, name="body")(x))
        return nn.Dense(2, name="head")(x)


def kept(policy):
    """Which of the network's products run in float32."""
    x = jnp.ones((3, 2))
    rows = precision.explain(Network().apply, jax.eval_shape(Network().init, jax.random.key(0), x), x, policy=policy)
    dtypes = [row.compute_dtype for row in rows if row.op == "dot_general"]
    return [name for name, dtype in zip(("stem", "body", "stem_2", "head"), dtypes) if dtype == jnp.float32]


class PolicyTest(parameterized.TestCase):
    @parameterized.parameters(
        ("stem", ["stem"]),
        ("Network/stem*", ["stem", "stem_2"]),
        ("params/head/kernel", ["head"]),
        ("params/*y/*", ["body"]),
        (f"policy_test.py:{LINE}", ["stem"]),
        (f"precision/policy_test.py:{LINE + 1}", ["body", "stem_2"]),
        (f"policy_test.py:{LINE + 1}:dot_general#2", ["stem_2"]),
    )
    def test_a_pin_holds_its_ops_and_no_others(self, pin, want):
        self.assertEqual(kept(Policy(keep=[pin])), want)

    @parameterized.parameters("tail", "params/tail/*", "policy_test.py:1", f"icy_test.py:{LINE}", "head:exp")
    def test_a_pin_that_matches_nothing_warns(self, pin):
        with self.assertWarnsRegex(UserWarning, "matches no name scope, parameter or line") as caught:
            self.assertEmpty(kept(Policy(keep=pin)))
        self.assertEqual(caught.filename, __file__)

    def test_a_line_of_a_notebook_is_pinned_as_it_is_shown(self):
        shell = mock.Mock(**{"get_ipython.return_value.compile.format_code_name.return_value": ("Cell", "In[2]")})
        with mock.patch.dict(sys.modules, IPython=shell):
            self.assertEqual(kept(Policy(keep=f"In[2]:{LINE}")), ["stem"])

    def test_an_op_moves_between_lists(self):
        self.assertLen(kept(Policy(deny=[lax.dot_general_p])), 4)
        policy = Policy().replace(infer=Policy().infer | {"tanh"})
        rows = precision.explain(lambda w: jnp.tanh(w @ w) @ w, jnp.eye(2), policy=policy)
        self.assertEqual({row.compute_dtype.name for row in rows}, {"float16"})

    def test_is_frozen_and_hashable(self):
        self.assertLen({Policy(keep=["a"]), Policy("float16", keep=("a",))}, 1)
        with self.assertRaises(dataclasses.FrozenInstanceError):
            Policy().keep = ()

    def test_a_dtype_that_numpy_cannot_parse_is_refused_like_any_other(self):
        x = jnp.ones((1, 1, 1))
        for call in (
            lambda: Policy("f2,("),
            lambda: jconv.options(accumulate="f2,(").__enter__(),
            lambda: jconv.conv(x, x, compute_dtype="f2,("),
            lambda: jconv.quantize(x, dtype="f2,("),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), r"must be .*, but is '?f2,\("):
                call()

    def test_bad_lists(self):
        with self.assertRaisesRegex(ValueError, "'exp' is in both allow and deny"):
            Policy(allow=["exp"], deny=["exp"])
        with self.assertRaisesRegex(TypeError, "takes primitives"):
            Policy(deny=[jnp.exp])
        with self.assertWarnsRegex(UserWarning, "did you mean 'tanh'"):
            Policy(deny=["tanhh"])
        with self.assertWarnsRegex(UserWarning, "did you mean 'dot_general'"):
            Policy(deny=["matmul"])
        with self.assertRaisesRegex(TypeError, "as strings, but holds None"):
            Policy(keep=None)


class FileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "policy.json"

    def test_round_trip(self):
        policy = Policy(jnp.bfloat16, deny=Policy().deny | {"div"}, keep=["tête", "model.py:4:mul#2"])
        policy.save(self.path)
        self.assertEqual(Policy.load(str(self.path)), policy)

    def test_an_old_default_policy_keeps_its_meaning(self):
        """The sample is `Policy().save(path)` at commit 98a5778, when no list held a gather or a ragged product."""
        path = SAMPLE.with_name("policy_v1_default.json")
        policy, written = Policy.load(path), json.loads(path.read_text())
        for name in LISTS:
            self.assertEqual(sorted(getattr(policy, name)), written[name])

        def f(x, w):
            h = jconv.conv(x, w[:1, None], groups=2)[0] @ w + 1
            return lax.ragged_dot(h[np.array([0, 0])], w[None], np.array([2], np.int32))

        rows = precision.explain(
            jax.grad(lambda *args: f(*args).sum(), (0, 1)), jnp.ones((1, 2, 2)), jnp.eye(2), policy=policy
        )
        dtypes = lambda *names: {row.compute_dtype.name for row in rows if row.op in names}
        self.assertEqual(dtypes("dot_general", "jconv_forward", "jconv_both_grads"), {"float16"})
        self.assertEqual(dtypes("gather", "ragged_dot_general"), {"float32"})
        self.assertEqual(list_of(policy, "dot_general_ext"), "allow")
        policy.save(self.path)
        self.assertEqual(self.path.read_text(), path.read_text())

    def test_a_new_primitive_follows_the_op_that_it_stands_for(self):
        for policy in Policy(deny="dot_general"), Policy().replace(deny="dot_general"):
            self.assertEqual(list_of(policy, "dot_general_ext"), "deny")
        self.assertEqual(list_of(Policy(allow="dot_general_ext", deny="dot_general"), "dot_general_ext"), "allow")

    def test_version_1_still_loads(self):
        policy = Policy.load(SAMPLE)
        self.assertEqual((policy.dtype, policy.keep), (np.dtype(jnp.bfloat16), ("head", "params/stem/*")))
        self.assertEqual(policy.infer, {"add", "mul"})
        self.assertEqual(kept(policy), ["stem", "head"])

    @parameterized.named_parameters(
        ("bom", lambda text: text.encode("utf-8-sig")),
        ("utf16", lambda text: text.encode("utf-16")),
        ("crlf", lambda text: text.replace("\n", "\r\n").encode()),
        ("reordered", lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode()),
    )
    def test_survives_an_editor(self, edit):
        self.path.write_bytes(edit(SAMPLE.read_text()))
        self.assertEqual(Policy.load(self.path), Policy.load(SAMPLE))

    @parameterized.named_parameters(
        ("empty", lambda text: "", "Expecting value"),
        ("cut", lambda text: text[:-9], "line"),
        ("foreign", lambda text: "[1]", "Policy.save did not write it"),
        ("newer", lambda text: text.replace('"version": 1', '"version": 2'), "newer than this jconv's"),
        ("dtype", lambda text: text.replace("bfloat16", "int8"), "float16 or bfloat16"),
        ("unparsable_dtype", lambda text: text.replace("bfloat16", "f2,("), "float16 or bfloat16"),
        ("mapping_dtype", lambda text: text.replace('"bfloat16"', '{"names": ["a"], "formats": {}}'), "float16 or"),
        ("key", lambda text: text.replace('"keep"', '"kept"'), "'kept' is not one of its keys"),
        ("twice", lambda text: text.replace('"keep"', '"keep": ["lost"], "keep"'), "'keep' twice"),
        ("pin", lambda text: text.replace('"head"', "3"), "holds 3"),
    )
    def test_a_damaged_file_is_named(self, damage, cause):
        self.path.write_text(damage(SAMPLE.read_text()))
        with self.assertRaisesRegex(ValueError, f"policy.json: .*{cause}"):
            Policy.load(self.path)


if __name__ == "__main__":
    absltest.main()
