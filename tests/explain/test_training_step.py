"""`explain` on a loss as training has it: with a batch, metrics and a real model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import chainrax as cr

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_aux_is_not_differentiated():
    def loss(w):
        return jnp.sum((w - 1) ** 2), {"norm": jnp.linalg.norm(w), "name": "loss"}

    report = cr.explain(loss, jnp.zeros(4), has_aux=True)
    assert not report.findings
    assert [g.norm for g in report.gradients] == [4]


def test_a_leaf_that_only_aux_uses_is_unused():
    report = cr.explain(lambda w, v: (2 * w, 2 * v), 1.0, 1.0, has_aux=True)
    assert [x.message for x in report.findings] == [
        "The gradient is all zeros for args[1]: nothing uses it."
    ]


@pytest.mark.parametrize("argnums", [1, -1, (1,), np.int64(1)])
def test_argnums_picks_what_is_differentiated(argnums):
    def loss(batch, w):
        return jnp.sum(w * jnp.sqrt(batch))

    report = cr.explain(loss, jnp.array([0.0, 4.0]), jnp.ones(2), argnums=argnums)
    assert not report.findings
    assert [(g.path, g.norm) for g in report.gradients] == [("args[1]", 2)]


def test_a_nan_in_an_argument_that_is_not_differentiated_is_named():
    batch = {"x": np.array([1, np.nan])}
    report = cr.explain(lambda b, w: b["x"] @ w, batch, jnp.ones(2), argnums=1)
    assert report.findings[0].message.startswith("args[0]['x'] holds a NaN")


def test_python_may_read_an_argument_that_is_not_differentiated():
    def loss(w, batch):
        return jnp.sqrt(w * np.log(batch)) if batch.min() > 0 else w

    report = cr.explain(loss, jnp.ones(2), np.ones(2), argnums=0)
    assert "sqrt" in report.findings[0].message
    assert not report.notes


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"argnums": 2}, ValueError, "got 2 positional arguments"),
        ({"argnums": "w"}, TypeError, "an integer or a tuple"),
        ({"argnums": ()}, TypeError, "an integer or a tuple"),
        ({"argnums": 1}, cr.RuleError, r"args\[1\] is 2, and integers"),
        ({"has_aux": True}, TypeError, "must return a pair"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        cr.explain(jnp.multiply, 1.0, 2, **options)


def test_the_rate_of_a_dropout_in_equinox_is_a_setting():
    def loss(model):
        scale, dropout = model
        return dropout(scale, key=jax.random.key(0)).sum()

    report = cr.explain(loss, (jnp.ones(4), eqx.nn.Dropout(0.1)))
    assert not report.findings
    assert "as settings: args[0][1].p" in report.notes[0]


def test_a_loss_scale_that_overflows_float16_is_named():
    weights = jnp.array([5.0, 5, 5, -9])

    def loss(bias):
        return 1e4 * (weights * (jnp.zeros(4, bias.dtype) + bias).astype("f4")).sum()

    message = cr.explain(loss, jnp.ones(1, jnp.float16)).findings[0].message
    assert "Their product overflows float16" in message


WIDTH, DEPTH = 8, 4
TOKENS = jnp.array([3, 1, 4, 1, 5, 2])


def run_blocks(h, blocks, attend, residual):
    for norm1, attention, norm2, up, down in blocks:
        h = residual * h + attend(attention, norm1(h))
        h = residual * h + down(jax.nn.relu(up(norm2(h))))
    return h


def cross_entropy(logits):
    logs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -logs[jnp.arange(5), TOKENS[1:]].mean(), {"spread": logits.std()}


def in_nnx():
    """The loss of a transformer that computes in bfloat16, and the model."""
    options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}

    class Block(nnx.Module):
        def __init__(self):
            self.norm1 = nnx.LayerNorm(WIDTH, **options)
            self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, **options)
            self.norm2 = nnx.BatchNorm(WIDTH, **options)
            self.up = nnx.Linear(WIDTH, WIDTH, **options)
            self.down = nnx.Linear(WIDTH, WIDTH, **options)

    def loss(model, residual):
        embed, blocks = model
        parts = [(b.norm1, b.attention, b.norm2, b.up, b.down) for b in blocks]
        mask = jnp.tri(5, dtype=bool)[None]
        h = run_blocks(
            embed(TOKENS[:-1]), parts, lambda f, h: f(h, mask=mask), residual
        )
        return cross_entropy(embed.attend(h))

    return loss, (nnx.Embed(6, WIDTH, **options), [Block() for _ in range(DEPTH)])


def in_equinox():
    """The same in float32."""

    def block(key):
        keys = jax.random.split(key, 3)
        return {
            "norm1": eqx.nn.LayerNorm(WIDTH),
            "attention": eqx.nn.MultiheadAttention(2, WIDTH, key=keys[0]),
            "norm2": eqx.nn.RMSNorm(WIDTH),
            "up": eqx.nn.Linear(WIDTH, WIDTH, key=keys[1]),
            "down": eqx.nn.Linear(WIDTH, WIDTH, key=keys[2]),
        }

    def loss(model, residual):
        embed, blocks = model
        rows = [
            {k: f if k == "attention" else jax.vmap(f) for k, f in b.items()}
            for b in blocks
        ]
        parts = [
            [b[k] for k in ("norm1", "attention", "norm2", "up", "down")] for b in rows
        ]
        mask, h = jnp.tri(5, dtype=bool), jax.vmap(embed)(TOKENS[:-1])
        h = run_blocks(h, parts, lambda f, h: f(h, h, h, mask), residual)
        return cross_entropy(h @ embed.weight.T)

    first, *keys = jax.random.split(jax.random.key(0), DEPTH + 1)
    return loss, (eqx.nn.Embedding(6, WIDTH, key=first), list(map(block, keys)))


def edited(model, words, change):
    def edit(path, leaf):
        is_meant = all(word in jax.tree_util.keystr(path) for word in words)
        return change(leaf) if is_meant else leaf

    return jax.tree.map_with_path(edit, model)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "casts"), [(in_nnx, 2), (in_equinox, 0)])
def test_a_transformer(build, casts):
    loss, model = build()

    def findings(model, residual=1):
        report = cr.explain(loss, model, residual, argnums=0, has_aux=True)
        assert [x.kind for x in report.findings].count("precision") == casts
        return [(x.kind, x.message) for x in report.findings if x.kind != "precision"]

    assert findings(model) == []

    ((kind, message), *_) = findings(
        edited(model, ["[2]", "up", "bias"], lambda b: b - 99)
    )
    assert kind == "zero"
    assert "dead relu" in message

    ((kind, message),) = findings(model, residual=1 / 0.15)
    assert kind == "exploding"
    assert "test_training_step.py" in message

    ((kind, message),) = findings(
        edited(model, ["[1][1]", "down"], lambda w: w * jnp.nan)
    )
    assert kind == "nonfinite"
    assert message.startswith("args[0][1][1]")
