"""Fine-tune a pretrained T5 on a slice of Multi30k, with a loss function of its own. Needs `transformers`."""

from pathlib import Path

import torch
import tyro
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import purefit as pf
from purefit.translation import Corpus
from purefit.translation.corpus import datasets

NAME, PROMPT = "google-t5/t5-small", "translate English to German: "


def main(train: tuple[Path, Path] | None = None, pairs: int = 192, epochs: int = 2):
    """Print the validation loss before training and after each epoch.

    Args:
        train: English and German text. By default, Multi30k is downloaded.
        pairs: How many to train on. The 128 after them validate.
        epochs: Passes over them.
    """
    sentences = list(Corpus(train) if train else datasets.fetch("multi30k")["train"])
    tokenizer, net = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
    model = pf.freeze(pf.from_module(net), "shared").to("cuda" if torch.cuda.is_available() else "cpu")

    def collate(batch):
        english, german = [PROMPT + source for source, _ in batch], [target for _, target in batch]
        return dict(tokenizer(english, text_target=german, padding=True, return_tensors="pt"))

    def loss_fn(params, buffers, batch, key, train=True):
        output, _ = model.apply(params, buffers, key, train=train, use_cache=False, **batch)
        return pf.losses.cross_entropy(output.logits, batch["labels"], ignore_index=tokenizer.pad_token_id)

    data = torch.utils.data.DataLoader(sentences[:pairs], 16, shuffle=True, collate_fn=collate)
    valid = torch.utils.data.DataLoader(sentences[pairs : pairs + 128], 32, collate_fn=collate)
    before = pf.evaluate(model, loss_fn, valid)["loss"]
    run = pf.fit(model, {"name": "adamw", "lr": 1e-4}, loss_fn, data, valid, epochs=epochs)
    print(
        "validation loss:", *(f"{loss:.3f}" for loss in [before, *(row["val_loss"] for row in run.history)])
    )


if __name__ == "__main__":
    tyro.cli(main)
