"""`fit` on a `datasets.Dataset`, against the Trainer. This file is also what two ranks run."""

import sys

import datasets
import peft
import pytest
import torch
import transformers as hf

import purefit as pf
from purefit.data import kinds
from purefit.errors import DataError, RunFolderError
from tests.distributed.launch import torchrun
from tests.helpers import assert_close, assert_identical
from tests.hugging_face import TASKS, built, collated, gpt2, llama, lora, sentences, tokenizer

CAUSAL = {"collate_fn": hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False)}
TEXTS = sentences(9)


def table(texts=TEXTS, padding=False, **columns):
    """As `map` leaves one: the tokens beside the columns that they were made from."""
    left_over = {
        "text": texts,
        "idx": list(range(len(texts))),
        "words": [text.split() for text in texts],
        "tags": [[1] * len(text) for text in texts],
        "meta": [{"source": "x", "note": None}] * len(texts),
    }
    return datasets.Dataset.from_dict({**left_over, **tokenizer()(texts, padding=padding), **columns})


@pytest.mark.parametrize("make", [llama, lora])
def test_twenty_accumulated_updates_end_on_the_trainers_weights(make, tmp_path):
    data, net = table(sentences(120)), built(make)
    optimizer = pf.optim.chain(
        pf.optim.clip_by_global_norm(1.0),
        # With the usual epsilon, rounding alone would move the keys' bias, whose gradient is zero.
        pf.optim.adamw(1e-2, eps=1e-4, weight_decay=0.0),
    )
    settings = {"batch_size": 2, "micro_batches": 3, "shuffle": False, "loader": CAUSAL, "progress": False}
    run = pf.fit(net, optimizer, "model", data, steps=20, **settings)

    arguments = hf.TrainingArguments(
        tmp_path,
        max_steps=20,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        train_sampling_strategy="sequential",
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        lr_scheduler_type="constant",
        save_strategy="no",
        use_cpu=True,
    )
    first = pf.from_module(net).params
    if make is lora:  # the Trainer cannot tell from GPT-2's name that it shifts, and counts too many labels
        net.get_base_model().loss_type = "ForCausalLM"
    with torch.random.fork_rng():
        hf.Trainer(net, arguments, CAUSAL["collate_fn"], data).train()
    assert_close(run.model.params, pf.from_module(net).params, 1e-5)
    assert max((run.model.params[name] - x).abs().max() for name, x in first.items()) > 0.05


@pytest.mark.parametrize("form", [None, "torch", "numpy", "stream"])
@pytest.mark.parametrize(
    "collator", [None, hf.DataCollatorWithPadding(tokenizer())], ids=["padded", "collator"]
)
def test_a_data_set_as_it_is(form, collator):
    net, (whole, _) = built(TASKS["classes"].make), collated("classes", TEXTS)
    data = table(padding=collator is None, label=whole["labels"].tolist())
    data = data.to_iterable_dataset() if form == "stream" else data.with_format(form)
    options = {"batch_size": 4, "loader": collator and {"collate_fn": collator}}
    output = net(**whole)
    accuracy = (output.logits.argmax(1) == whole["labels"]).double().mean().item()
    found = pf.evaluate(net, "model", data, ["accuracy"], **options)
    assert found == pytest.approx({"loss": output.loss.item(), "accuracy": accuracy}, 1e-5)
    assert_close(torch.from_numpy(pf.predict(net, data, **options).logits), output.logits, 1e-5)


def test_a_collator_of_ones_own_gets_every_column():
    def collate(rows):
        return collated("causal", [row["text"] for row in rows])[0]

    net = built(gpt2)
    found = [pf.evaluate(net, "model", table(), loader=one) for one in ({"collate_fn": collate}, CAUSAL)]
    assert found[0] == found[1]


def test_rows_that_need_padding_are_refused_with_the_remedy():
    with pytest.raises(DataError, match=r"'input_ids' makes no tensor.*DataCollatorWithPadding"):
        pf.evaluate(built(gpt2), "model", table())
    positions = [list(range(len(text.split()))) for text in TEXTS]
    with pytest.raises(DataError, match="'position_ids' makes no tensor"):
        pf.evaluate(built(gpt2), "model", table(position_ids=positions), loader=CAUSAL)


def test_all_splits_at_once_and_lists_for_tensors_are_refused():
    with pytest.raises(DataError, match=r"data\['train'\]"):
        pf.evaluate(built(gpt2), "model", datasets.DatasetDict(train=table()), loader=CAUSAL)
    with pytest.raises(DataError, match="return_tensors"):
        pf.evaluate(built(gpt2), "model", [tokenizer()(TEXTS, padding=True)])


def test_left_over_columns_need_no_new_program():
    model, programs = pf.from_module(built(lora)), []
    loss_fn = pf.supervised(model, "model")
    jitted = pf.jit(loss_fn, backend=lambda graph, inputs: programs.append(graph) or graph.forward)
    source = kinds.source(table(sentences(12), padding=True), 4, training=True, loader=CAUSAL)
    for batch in source.survey():
        arguments = model.params, model.buffers, batch, pf.random.key(0)
        assert_close(jitted(*arguments).total, loss_fn(*arguments).total, 1e-5)
    assert len(programs) == 1


def fit(data=None, epochs=2, **options):
    settings = {"batch_size": 4, "loader": CAUSAL, "progress": False, **options}
    data = table() if data is None else data
    return pf.fit(built(lora), "adamw", "model", data, data, ["accuracy"], epochs=epochs, **settings)


def test_a_run_resumes_to_the_same_bits_and_knows_its_data(tmp_path):
    fit(epochs=1, run_dir=tmp_path)
    assert_identical(fit(run_dir=tmp_path).state, fit().state)
    with pytest.raises(RunFolderError):
        fit(table([*TEXTS[:-1], "a a a"]), 3, run_dir=tmp_path)


def test_the_trained_module_generates_and_its_adapter_is_saved(tmp_path):
    (trained := fit().module()).save_pretrained(tmp_path)
    loaded, prompt = peft.PeftModel.from_pretrained(built(gpt2), tmp_path), torch.tensor([[2, 3]])
    assert loaded(prompt).logits.equal(trained(prompt).logits)
    assert not loaded(prompt).logits.allclose(built(lora)(prompt).logits)
    assert trained.generate(prompt, max_new_tokens=3).equal(loaded.generate(prompt, max_new_tokens=3))


def results():
    """The last batch has one example, which leaves a rank without any."""
    run, padded = fit(micro_batches=2), table(padding=True)
    logits = torch.from_numpy(pf.predict(run.model, padded, batch_size=4, loader=CAUSAL).logits)
    scores = [run.history[-1][name] for name in ("loss", "accuracy", "val_loss", "val_accuracy")]
    return run.model.params, torch.tensor(scores), logits


def test_two_ranks_train_as_one(tmp_path):
    torchrun(__file__, tmp_path / "results.pt")
    assert_close(torch.load(tmp_path / "results.pt"), results(), 1e-5)


if __name__ == "__main__":
    found = results()
    if pf.distributed.world().rank == 0:
        torch.save(found, sys.argv[1])
