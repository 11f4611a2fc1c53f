"""The translation model in Flax, trained with optax in one jitted step that donates its state."""

import functools
import itertools

import jax
import jax.numpy as jnp
import optax
import torch
from flax import linen

import purefit as pf
from purefit.translation import ModelConfig
from purefit.translation.packing import PAD


class Transformer(linen.Module):
    config: ModelConfig
    dtype: jnp.dtype

    @linen.compact
    def __call__(self, source, target):
        config, dtype = self.config, self.dtype
        start = linen.initializers.normal(0.5 * config.width**-0.5)
        table = linen.Embed(config.vocabulary, config.width, dtype=dtype, embedding_init=start)
        dense = functools.partial(linen.Dense, dtype=dtype, kernel_init=linen.initializers.xavier_uniform())

        def drop(x):
            return linen.Dropout(config.dropout, deterministic=False)(x)

        def norm(x):
            return linen.LayerNorm(dtype=dtype)(x)

        def embed(tokens):
            positions = pf.nn.sinusoidal_positions(torch.arange(tokens.shape[1]), config.width).numpy()
            return drop(table(tokens) * config.width**0.5 + positions.astype(dtype))

        def residual(x, branch, *args):
            return (
                x + drop(branch(norm(x), *args)) if config.norm == "pre" else norm(x + drop(branch(x, *args)))
            )

        def attention(x, mask, memory=None):
            return linen.MultiHeadDotProductAttention(config.heads, dtype=dtype)(x, memory, mask=mask)

        def feed_forward(x):
            return dense(config.width)(getattr(linen, config.activation)(dense(config.feed_forward)(x)))

        real, memory, x = (source != PAD)[:, None, None], embed(source), embed(target)
        for _ in range(config.encoder_layers):
            memory = residual(residual(memory, attention, real), feed_forward)
        memory = norm(memory) if config.norm == "pre" else memory
        for _ in range(config.decoder_layers):
            x = residual(x, attention, linen.make_causal_mask(target))
            x = residual(residual(x, attention, real, memory), feed_forward)
        return table.attend(norm(x) if config.norm == "pre" else x)


def train(config, batches, steps, device, pause):
    jax.config.update("jax_platforms", "cpu" if device == "cpu" else "cuda")
    model = Transformer(config.model, jnp.bfloat16 if config.precision == "bf16" else jnp.float32)

    def rate(step):
        progress = (step + 1) / config.warmup_steps
        return config.learning_rate * jnp.minimum(progress, progress**-0.5)

    optimizer = optax.adamw(rate, 0.9, 0.98, 1e-9, weight_decay=config.weight_decay)

    def loss_fn(params, source, target, labels, key):
        logits = model.apply(params, source, target, rngs={"dropout": key}).astype(jnp.float32)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        even = jax.nn.logsumexp(logits, -1) - logits.mean(-1)  # no smoothed one-hot targets are built
        return jnp.mean(each + config.label_smoothing * (even - each), where=labels != PAD)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        params, opt_state, key = state
        key, own = jax.random.split(key)
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch, own)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, key), loss

    fields = [(one.source.tokens, one.target.tokens, one.labels) for one in batches]
    feed = [([jnp.asarray(x.int().numpy()) for x in one], int((one[2] != PAD).sum())) for one in fields]
    key = jax.random.key(0, impl="rbg")  # the compiler's own generator, which is faster than the default
    params = jax.jit(model.init)({"params": key, "dropout": key}, *feed[0][0][:2])
    state, feed = (params, optimizer.init(params), key), itertools.cycle(feed)
    while True:
        tokens = 0
        for batch, count in itertools.islice(feed, steps):
            state, loss = step(state, batch)
            tokens += count
        jax.block_until_ready(state)
        pause(tokens, loss)
