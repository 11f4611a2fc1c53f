"""Fine-tune a pretrained encoder, with frozen lower layers and two learning rates. Needs `transformers`."""

from pathlib import Path

import torch
import tyro
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import purefit as pf

NAME, EPOCHS, BATCH_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 2, 16
FROZEN = ["bert.embeddings", "bert.encoder.layer.[0-3]"]  # of six layers


class Classifier(nn.Module):
    """It gives a plain tensor, which is what losses and metrics by name take."""

    def __init__(self, classes: int):
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False)
        self.head = nn.Linear(self.bert.config.hidden_size, classes)

    def forward(self, **tokens):
        features, mask = self.bert(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return self.head((features * mask).sum(1) / mask.sum(1))


def main(classes: list[Path], lines: int = 200, run_dir: Path = Path("runs/fine-tune")):
    """Train a sentence classifier, and print its test accuracy before and after.

    Args:
        classes: A text file for each class, with an example on each line.
        lines: How many to take of each: 60% train, 15% validate and 25% test.
        run_dir: The same command again resumes from there.
    """
    examples = []
    for label, path in enumerate(classes):
        distinct = sorted(set(path.read_text("utf-8").splitlines()) - {""})
        examples += [
            (distinct[i], label) for i in pf.random.permutation(pf.random.key(0), len(distinct))[:lines]
        ]
    order = pf.random.permutation(pf.random.key(1), len(examples))
    cuts = [int(share * len(examples)) for share in (0.6, 0.75)]
    train, valid, test = ([examples[i] for i in rows] for rows in order.tensor_split(cuts))

    torch.manual_seed(0)  # for the new head
    net = Classifier(len(classes))
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), pf.freeze(pf.from_module(net), FROZEN)
    print(f"training {pf.tree.count(model.params):,} parameters, and keeping {FROZEN}")

    def collate(batch):
        texts, labels = zip(*batch, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=24, return_tensors="pt")
        return tokens, torch.tensor(labels)

    def loader(examples, shuffle=False):
        return DataLoader(examples, BATCH_SIZE, shuffle, collate_fn=collate)

    def adamw(peak):
        return pf.optim.adamw(pf.optim.warmup(pf.optim.linear(peak, 0.0, EPOCHS * len(loader(train))), 5))

    # The new head learns fast, the pretrained layers slowly. Clipping comes first, to take one norm of both.
    groups = pf.optim.by_path({"head": adamw(1e-2)}, default=adamw(3e-4))
    optimizer = pf.optim.chain(pf.optim.clip_by_global_norm(1.0), groups)

    before = pf.evaluate(model, "cross_entropy", loader(test), ["accuracy"])
    run = pf.fit(
        model,
        optimizer,
        "cross_entropy",
        loader(train, True),
        loader(valid),
        ["accuracy"],
        epochs=EPOCHS,
        run_dir=run_dir,
    )
    after = pf.evaluate(run.model, "cross_entropy", loader(test), ["accuracy"])
    print(f"test accuracy: {before['accuracy']:.1%} before, {after['accuracy']:.1%} after")

    pf.save_weights(run_dir / "classifier.safetensors", run.model)


if __name__ == "__main__":
    tyro.cli(main)
