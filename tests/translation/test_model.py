import dataclasses
import math

import pytest
import torch
from torch import nn

import purefit as pf
from purefit.translation import PRESETS, ModelConfig, packing
from purefit.translation import model as transformer
from purefit.translation.packing import PAD
from tests.helpers import assert_close

SMALL = ModelConfig(vocabulary=30, width=16, heads=4, feed_forward=24, encoder_layers=2, decoder_layers=2)
PAIRS = [([5, 6, 7, 8, 9], [10, 11]), ([12], [13, 14, 15, 16]), ([17, 18, 19], [20, 21, 22]), ([23, 5], [6])]
UNPACKED = packing.make_batch([[pair] for pair in PAIRS])
KEY = pf.random.key(0)


def torch_stacks(config):
    options = (config.width, config.heads, config.feed_forward, 0.0, config.activation)
    layout = {"batch_first": True, "norm_first": config.norm == "pre"}
    norms = [nn.LayerNorm(config.width) if config.norm == "pre" else None for _ in range(2)]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(*options, **layout), 2, norms[0], False)
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(*options, **layout), 2, norms[1])
    return encoder, decoder


def as_our_tree(embedding, encoder, decoder, read):
    """Our parameter tree, with `read` of the torch parameter that belongs at each leaf."""

    def affine(module):
        return {"weight": read(module.weight), "bias": read(module.bias)}

    def attention(module, **parts):
        weight, bias = read(module.in_proj_weight), read(module.in_proj_bias)
        projections = {name: {"weight": weight[rows], "bias": bias[rows]} for name, rows in parts.items()}
        return {**projections, "output": affine(module.out_proj)}

    def layer(module):
        blocks = {"self_attention": attention(module.self_attn, qkv=slice(None))}
        if hasattr(module, "multihead_attn"):
            blocks["cross_attention"] = attention(
                module.multihead_attn, query=slice(16), key_value=slice(16, 48)
            )
        blocks["feed_forward"] = {"expand": affine(module.linear1), "contract": affine(module.linear2)}
        norms = (affine(getattr(module, f"norm{number}")) for number in (1, 2, 3))
        return {name: {**block, "norm": next(norms)} for name, block in blocks.items()}

    def stack(module):
        return {"layers": list(map(layer, module.layers)), "norm": module.norm and affine(module.norm)}

    return {"embedding": read(embedding), "encoder": stack(encoder), "decoder": stack(decoder)}


def torch_logits(embedding, encoder, decoder, source, target):
    def embed(tokens):
        table = [
            [(math.cos if i % 2 else math.sin)(place / 10000 ** (i // 2 * 2 / 16)) for i in range(16)]
            for place in range(tokens.shape[1])
        ]
        return embedding[tokens] * 4 + torch.tensor(table)

    memory = encoder(embed(source), src_key_padding_mask=source == PAD)
    causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
    return decoder(embed(target), memory, causal, memory_key_padding_mask=source == PAD) @ embedding.T


@pytest.mark.parametrize("norm", ["post", "pre"])
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_logits_and_gradients_equal_torchs_layers(norm, activation):
    torch.manual_seed(0)
    config = dataclasses.replace(SMALL, norm=norm, activation=activation)
    embedding, stacks = (torch.randn(30, 16) / 4).requires_grad_(), torch_stacks(config)
    for parameter in nn.ModuleList(stacks).parameters():  # so that no two layers or norms are alike
        parameter.data += torch.randn_like(parameter) / 10
    expected = torch_logits(embedding, *stacks, UNPACKED.source.tokens, UNPACKED.target.tokens)
    mean = nn.functional.cross_entropy(expected.mT, UNPACKED.labels, ignore_index=PAD, label_smoothing=0.1)
    mean.backward()

    params, real = as_our_tree(embedding, *stacks, torch.Tensor.detach), UNPACKED.labels != PAD
    shapes = [
        pf.tree.flatten(pf.tree.map(lambda x: str(x.shape), t))
        for t in (params, transformer.init(KEY, config))
    ]
    assert shapes[0] == shapes[1]
    assert_close(
        transformer.apply(params, config, UNPACKED.source, UNPACKED.target)[real], expected[real], 1e-5
    )
    grads, loss = pf.gradient(transformer.make_loss(config, 0.1, train=False))(params, {}, UNPACKED, KEY)
    assert_close(loss.value, mean, 1e-5)
    assert_close(pf.tree.map(loss.per_weight, grads), as_our_tree(embedding, *stacks, lambda x: x.grad), 1e-5)


def test_packed_and_unpacked_losses_and_gradients_agree():
    params = pf.tree.cast(transformer.init(KEY, SMALL), torch.float64)
    grad_fn = pf.gradient(transformer.make_loss(SMALL, 0.1, train=False))
    packed = packing.make_batch([PAIRS[:3], [], PAIRS[3:]], (12, 15))  # one row has no source padding
    assert_close(grad_fn(params, {}, packed, KEY), grad_fn(params, {}, UNPACKED, KEY), 1e-10)


def test_dropout_follows_the_key():
    params, loss_fn = transformer.init(KEY, SMALL), transformer.make_loss(SMALL)
    totals = [loss_fn(params, {}, UNPACKED, pf.random.key(seed)).total for seed in (1, 1, 2)]
    assert totals[0] == totals[1] != totals[2]


def test_r_drop_compares_each_sentence_with_itself_under_another_mask():
    params = pf.tree.cast(transformer.init(KEY, SMALL), torch.float64)

    def result(alpha, train):
        return pf.gradient(transformer.make_loss(SMALL, 0.1, r_drop=alpha, train=train))(
            params, {}, UNPACKED, KEY
        )

    assert_close(result(5.0, train=False), result(0.0, train=False), 1e-10)
    one, two, three = (result(alpha, train=True)[1].total for alpha in (1.0, 2.0, 3.0))
    assert three - two == pytest.approx(two - one)
    assert two - one > 0.01


@pytest.mark.parametrize("config", [ModelConfig(), PRESETS["multi30k-quick"].model], ids=["base", "quick"])
def test_the_first_loss_is_near_ln_vocabulary(config):
    params = transformer.init(KEY, config)
    tokens = pf.random.permutation(KEY, 1000)[:200].add(3).reshape(10, 2, 10).tolist()
    loss = transformer.make_loss(config)(params, {}, packing.make_batch([[pair] for pair in tokens]), KEY)
    assert loss.value.item() == pytest.approx(math.log(config.vocabulary), abs=0.4)
    assert config != ModelConfig() or pf.tree.count(params) == 63_082_496


def test_one_source_row_serves_several_targets():
    params, batch = transformer.init(KEY, SMALL), packing.make_batch([[([5, 6], [7, 8])], [([5, 6], [9])]])
    shared = transformer.apply(params, SMALL, pf.tree.map(lambda x: x[:1], batch.source), batch.target)
    assert_close(shared, transformer.apply(params, SMALL, batch.source, batch.target), 1e-5)
