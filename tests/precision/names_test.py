import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

import precision
from tests.libraries import import_nnx

X = np.ones((2, 4), np.float32)
W = np.eye(4, dtype=np.float32)


def layers(f, *args, op="dot_general"):
    return [row.layer for row in precision.explain(f, *args) if row.op == op]


class LayerNamesTest(absltest.TestCase):
    def test_linen_has_scopes(self):
        model = nn.Sequential([nn.Dense(4), nn.Dense(4)])
        variables = jax.eval_shape(model.init, jax.random.key(0), X)
        self.assertEqual(layers(model.apply, variables, X), ["Sequential/layers_0", "Sequential/layers_1"])

    def test_nnx_has_weights(self):
        nnx = import_nnx()
        model = nnx.eval_shape(lambda: nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))))
        self.assertEqual(layers(model, X), ["layers/0/kernel", "layers/1/kernel"])

    def test_equinoxs_scopes_name_only_the_class(self):
        model = eqx.filter_eval_shape(eqx.nn.MLP, 4, 4, 4, 1, jnp.tanh, key=jax.random.key(0))
        f = lambda net, x: jax.vmap(net)(x)
        self.assertEqual(layers(f, model, X), ["net/layers/0/weight", "net/layers/1/weight"])
        self.assertEqual(layers(f, model, X, op="tanh"), ["after net/layers/0/bias"])

    def test_a_scope_around_many_layers_yields_to_their_weights(self):
        def f(x, p):
            with jax.named_scope("encoder"):
                x = jnp.einsum("ij,kj->ik", 2 * x, p["a"].T) @ p["b"]
            with jax.named_scope("head"):
                return lax.scan(lambda h, _: (h @ p["c"], None), x, length=2)[0]

        self.assertEqual(layers(f, X, dict(a=W, b=W, c=W)), ["p/a", "p/b", "head"])

    def test_a_gradient_is_its_layers(self):
        def f(p, x):
            for w in p:
                x = x @ w
            return x.sum()

        self.assertEqual(layers(jax.grad(f), [W, W], X), ["p/0", "p/1", "p/1", "p/1", "p/0"])

    def test_the_batch_is_no_layer_and_names_are_printed(self):
        rows = precision.explain(lambda w, x: (2 * x) @ w["<stem>"], {"<stem>": W}, X)
        self.assertEqual([row.layer for row in rows], ["", "w/<stem>"])
        self.assertIn("w/<stem>", str(rows))


if __name__ == "__main__":
    absltest.main()
