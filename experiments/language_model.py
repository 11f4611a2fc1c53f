"""Train a byte-level language model on an endless stream, with accumulation and a weight average."""

import math
from pathlib import Path

import torch
import tyro
from torch import nn

import purefit as pf

CONTEXT, WIDTH, BATCH_SIZE, MICRO_BATCHES = 48, 64, 8, 2


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text):  # [batch, length] -> [batch, length, 256]
        length = text.shape[1]
        x = self.bytes(text) + self.places.weight[:length]
        future = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.head(x)


def windows(text):
    """Batches without end. purefit seeds torch's generator for each, so a resumed run gets the same."""
    while True:
        starts = torch.randint(len(text) - CONTEXT, (BATCH_SIZE, 1))
        window = text[starts + torch.arange(CONTEXT + 1)].long()
        yield window[:, :-1], window[:, 1:]


def main(text: Path, steps: int = 600, run_dir: Path = Path("runs/language-model")):
    """Train, print the bits per byte of held-out text, and write a sample.

    Args:
        text: Any text of a megabyte or so. Its last 20,000 bytes are held out.
        steps: Updates, each of several micro-batches.
        run_dir: The same command again resumes from there.
    """
    everything = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8)
    train, held_out = everything[:-20_000], everything[-20_000:].long().unfold(0, CONTEXT + 1, CONTEXT)
    valid = held_out[:, :-1], held_out[:, 1:]

    torch.manual_seed(0)
    model = pf.from_module(LanguageModel())
    # The rate stays high, so the run can be made longer. The average does what a falling rate would.
    optimizer = pf.optim.chain(
        pf.optim.clip_by_global_norm(1.0),
        pf.optim.adamw(pf.optim.warmup(1e-2, 30)),
        pf.optim.moving_average(0.98, debias=True),
    )
    loss_fn = pf.supervised(model, pf.losses.cross_entropy)  # this one has the classes on the last axis
    train_step = pf.make_train_step(pf.accumulate(pf.gradient(loss_fn)), optimizer)
    first = pf.init_state(model.params, optimizer, seed=0, buffers=model.buffers)
    with pf.Progress(steps, "bytes") as progress:
        for state, logs in pf.train(
            train_step, first, windows(train), steps, run_dir, micro_batches=MICRO_BATCHES
        ):
            progress.update(int(state.step), logs)

    last = model.replace(params=state.params)
    averaged = model.replace(params=pf.optim.averaged_params(state.opt_state))
    for name, one in {"first": model, "last": last, "averaged": averaged}.items():
        loss = pf.evaluate(one, pf.losses.cross_entropy, valid)["loss"]
        print(f"{name} weights: {loss / math.log(2):.3f} bits per byte")

    written = torch.tensor([[ord("\n")]])
    for key in pf.random.split(pf.random.key(1), 200):
        logits, _ = averaged.apply(averaged.params, averaged.buffers, key, written[:, -CONTEXT:], train=False)
        gumbel = -(-pf.random.uniform(key, (256,)).log()).log()
        written = torch.cat([written, (logits[:, -1:] / 0.7 + gumbel).argmax(-1)], 1)
    print(bytes(written[0].tolist()).decode(errors="replace"))


if __name__ == "__main__":
    tyro.cli(main)
