"""Train a conditional GAN on Fashion-MNIST: two states, two optimizers, and one step that runs both."""

import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from matplotlib.image import imsave
from torch import nn

import purefit as pf

SIDE, CLASSES, NOISE, WIDTH = 14, 10, 16, 128


def read(folder: Path, split: str):
    """Images at half their size, flat and between -1 and 1, with their labels."""

    def array(name, header):
        raw = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    images = array("images-idx3", 16).view(-1, 1, 28, 28) / 127.5 - 1
    return F.avg_pool2d(images, 2).flatten(1), array("labels-idx1", 8).long()


def mlp(inputs, outputs, *last):
    hidden = nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)
    return pf.from_module(nn.Sequential(*hidden, nn.Linear(WIDTH, outputs), *last))


def main(data: Path, steps: int = 3000, run_dir: Path = Path("runs/gan")):
    """Train, score the samples, and draw samples.png, which needs the `plot` extra.

    Args:
        data: The folder of Fashion-MNIST's or MNIST's four `.gz` files.
        steps: Each updates both networks once.
        run_dir: The same command again resumes from there.
    """
    torch.manual_seed(0)
    generator, critic = mlp(NOISE + CLASSES, SIDE**2, nn.Tanh()), mlp(SIDE**2 + CLASSES, 1)

    def call(model, params, key, x, labels):
        inputs = torch.cat([x, F.one_hot(labels, CLASSES)], 1)
        return model.apply(params, model.buffers, key, inputs, train=True)[0]

    def generate(params, key, labels):
        noise = pf.random.normal(pf.random.fold_in(key, 0), (len(labels), NOISE))
        return call(generator, params, pf.random.fold_in(key, 1), noise, labels)

    # Each loss gets the other network with its batch, so no gradient reaches it.
    def critic_loss(params, buffers, batch, key):
        (real, labels), rival = batch
        images = torch.cat([real, generate(rival, key, labels)])
        on_real, on_fake = call(critic, params, key, images, labels.repeat(2)).chunk(2)
        return pf.Loss((F.softplus(-on_real) + F.softplus(on_fake)).sum(), len(labels))

    def generator_loss(params, buffers, batch, key):
        (_, labels), rival = batch
        on_fake = call(critic, rival, key, generate(params, key, labels), labels)
        return pf.Loss(F.softplus(-on_fake).sum(), len(labels))

    critic_adam = pf.optim.adam(1e-3, betas=(0.5, 0.999))
    generator_adam = pf.optim.chain(pf.optim.adam(5e-4, betas=(0.5, 0.999)), pf.optim.moving_average(0.99))
    critic_step = pf.make_train_step(pf.gradient(critic_loss), critic_adam)
    generator_step = pf.make_train_step(pf.gradient(generator_loss), generator_adam)

    def step(state, batch):
        new_critic, critic_logs = critic_step(state["critic"], (batch, state["generator"].params))
        new_generator, generator_logs = generator_step(state["generator"], (batch, new_critic.params))
        # The loop and the display look for "loss", "weight" and "nonfinite" at the top of the logs.
        nonfinite = critic_logs["nonfinite"] | generator_logs["nonfinite"]
        logs = {**generator_logs, "critic_loss": critic_logs["loss"], "nonfinite": nonfinite}
        return {"critic": new_critic, "generator": new_generator}, logs

    first = {
        "critic": pf.init_state(critic.params, critic_adam, seed=0),
        "generator": pf.init_state(generator.params, generator_adam, seed=1),
    }
    train, test = read(data, "train"), read(data, "t10k")
    with pf.Progress(steps, "images") as progress:
        for state, logs in pf.train(step, first, pf.data.batches(train, 64, seed=0), steps, run_dir):
            progress.update(int(state["generator"].step), logs)

    # Samples are good if a classifier that has seen nothing else does well on real images.
    params, labels = pf.optim.averaged_params(state["generator"].opt_state), train[1][:10_000]
    sources = {
        "the untrained generator's": generate(generator.params, pf.random.key(2), labels),
        "generated": generate(params, pf.random.key(2), labels),
        "real": train[0][: len(labels)],
    }
    judge = mlp(SIDE**2, CLASSES)
    for name, images in sources.items():
        run = pf.fit(
            judge, "adam", "cross_entropy", (images, labels), epochs=3, batch_size=100, progress=False
        )
        scores = pf.evaluate(run.model, "cross_entropy", test, ["accuracy"], batch_size=1000)
        print(f"test accuracy after training on {name} images: {scores['accuracy']:.1%}")

    sheet = generate(params, pf.random.key(3), torch.arange(CLASSES).repeat(8)).view(8, CLASSES, SIDE, SIDE)
    imsave(run_dir / "samples.png", sheet.transpose(1, 2).reshape(8 * SIDE, -1), cmap="gray_r")


if __name__ == "__main__":
    tyro.cli(main)
