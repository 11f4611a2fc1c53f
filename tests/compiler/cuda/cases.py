"""Steps that tests run on a GPU and on its stand-in."""

from dataclasses import replace

import torch
from torch import nn

import purefit as pf
from purefit.translation import packing, presets, training
from tests.module.common import build


def translation(device, precision="fp32"):
    """The step of `wmt14-base` on a tiny model, its state, and four micro-batches."""
    base = presets.PRESETS["wmt14-base"]
    sizes = {"vocabulary": 50, "width": 32, "heads": 2, "feed_forward": 32}
    model = replace(base.model, encoder_layers=1, decoder_layers=1, **sizes)
    config = replace(base, model=model, precision=precision)
    batch = packing.make_batch([[([3, 4, 5], [6, 7]), ([8], [9])], [([10, 11], [12, 13, 14])]])
    batch = pf.tree.to_device(batch, device)
    state = pf.tree.to_device(training.first_state(config), device)
    return training.make_step(config), state, [batch] * 4


def partly_frozen(device):
    """Its frozen matrix is larger than all else, and than the batch."""
    net = build(lambda: nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1))).to(device)
    net[0].requires_grad_(False)
    return net, tuple(torch.ones(2, width, dtype=torch.float64, device=device) for width in (64, 1))
