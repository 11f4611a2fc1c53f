"""A small, trained model inside one of Transformer-base's size, which then translates nearly as it does.

A search's time depends on when its sentences end. With random weights they never do, and to train a real
model of that size takes a GPU. The added weights are zeros, which dense products take as long to multiply by.
"""

import dataclasses
import json

import torch

import purefit as pf
from purefit.translation import PRESETS, Tokenizer, Translator
from purefit.translation import model as transformer

_UNUSED_LOGIT = -30.0


def to_base_size(small: Translator) -> Translator:
    """Each feature of the residual stream has several copies, so that norms see the same statistics.

    Layers read the first copy, whose sinusoids of position are the small model's, and write to all of them.
    """
    old = small.config.model
    new = dataclasses.replace(PRESETS["wmt14-base"].model, norm=old.norm, activation=old.activation)
    copies, old_depth, depth = new.width // old.width, old.width // old.heads, new.width // new.heads
    assert old.norm == "pre" and copies >= 3 and new.width == copies * old.width and old_depth <= depth
    stream = torch.arange(new.width).view(-1, copies, 2).transpose(0, 1).flatten(1)  # [copies, old width]
    heads = torch.arange(new.width).view(new.heads, depth)[: old.heads, :old_depth].flatten()
    hidden = torch.arange(old.feed_forward)
    ends = {  # of each linear layer: where its outputs go, and where its inputs come from
        "qkv": (torch.cat([heads + part * new.width for part in range(3)]), stream[0]),
        "key_value": (torch.cat([heads, heads + new.width]), stream[0]),
        "query": (heads, stream[0]),
        "output": (stream, heads),
        "expand": (hidden, stream[0]),
        "contract": (stream, hidden),
    }

    def fill(name, big, little):
        if name == "norm":
            big["weight"][stream], big["bias"][stream] = little["weight"], little["bias"]
        elif name in ends:
            outputs, inputs = ends[name]
            big["weight"][outputs[..., None], inputs], big["bias"][outputs] = little["weight"], little["bias"]
            for leaf in big.values() if name in ("qkv", "query") else ():
                leaf[: new.width] *= (depth / old_depth) ** 0.5  # attention divides by the root of the depth
        else:
            for key in range(len(little)) if name == "layers" else little:
                fill(key, big[key], little[key])

    shapes = transformer.init(pf.random.key(0, "meta"), new)
    params = pf.tree.map(lambda x: torch.zeros(x.shape), shapes)
    for name in ("encoder", "decoder"):
        fill(name, params[name], small.params[name])

    # The embedding is multiplied by the root of the width on the way in, and not on the way out.
    table, norm = params["embedding"], params["decoder"]["norm"]
    table[: old.vocabulary, stream] = small.params["embedding"][:, None] / copies**0.5
    for leaf in norm.values():
        leaf[stream[0]] *= copies**0.5
        leaf[stream[1:]] = 0
    # Two copies cancel each other for the real tokens, and make the added ones unlikely.
    signs = torch.tensor([[1.0], [-1.0]])
    norm["bias"][stream[1:3]] = signs
    table[old.vocabulary :, stream[1:3]] = signs * _UNUSED_LOGIT / (2 * old.width)

    definition = json.loads(small.tokenizer.definition)
    definition["model"]["vocab"] |= {f"<unused-{x}>": x for x in range(old.vocabulary, new.vocabulary)}
    return Translator(params, dataclasses.replace(small.config, model=new), Tokenizer(json.dumps(definition)))
