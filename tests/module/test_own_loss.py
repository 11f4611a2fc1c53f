"""The loss "model", and dict batches, against the model called in the ordinary way."""

import math

import peft
import pytest
import torch
import torchmetrics
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import purefit as pf
from purefit.errors import ConfigError, DataError
from tests.helpers import assert_close
from tests.hugging_face import TASKS, bert, built, collated, gpt2, llama, lora, mixtral, sentences, tokenizer

KEY, TEXTS = pf.random.key(0), sentences(7)


def ours(net, batches, loss="model", wrap=lambda fn: fn, **options):
    """The gradient of the mean over all the batches, and their `Loss`."""
    model = pf.from_module(net)
    grad_fn = wrap(pf.accumulate(pf.gradient(pf.supervised(model, loss, **options))))
    grads, result = grad_fn(model.params, model.buffers, batches, KEY)
    return pf.tree.map(result.per_weight, grads), result


def ordinary(net, loss):
    trained = {name: x for name, x in net.named_parameters() if x.requires_grad}
    grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, grads, strict=True)), loss.detach()


def assert_is_ordinary(found, net, loss):
    assert_close((found[0], found[1].value), ordinary(net, loss), 1e-5)


def traced(fn):
    return pf.jit(fn, backend="eager")


@pytest.mark.parametrize("task", TASKS)
def test_micro_batches_of_any_padding_add_up_to_the_models_loss_of_one_batch(task):
    net, (whole, count) = built(TASKS[task].make), collated(task, TEXTS)
    found = ours(net, [collated(task, part)[0] for part in (TEXTS[:1], TEXTS[1:3], TEXTS[3:])])
    assert found[1].weight == count
    assert_is_ordinary(found, net, net(**whole).loss)


@pytest.mark.parametrize("task", ["lora", "seq2seq", "classes"])
def test_a_traced_program_counts_the_labels_of_each_batch(task):
    net, (batch, _) = built(TASKS[task].make), collated(task, TEXTS)
    fewer = {**batch, "labels": batch["labels"].index_fill(0, torch.tensor([1, 4]), -100)}
    batches = [batch, fewer, collated(task, TEXTS[2:5])[0]]
    found, expected = (ours(net, batches, wrap=wrap, metrics=["f1"]) for wrap in (traced, lambda fn: fn))
    assert_close((found[0], found[1].metric_values()), (expected[0], expected[1].metric_values()), 1e-5)


@settings(max_examples=15)
@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=2, max_size=5), st.data())
def test_any_split_of_any_ignored_labels_gives_the_whole(ignored, data):
    net, cut = built(gpt2), data.draw(st.integers(1, len(ignored) - 1))
    ids = torch.arange(3 * len(ignored)).view(-1, 3) % 11
    labels = ids.masked_fill(torch.tensor(ignored), -100)
    found = ours(net, [{"input_ids": ids[at], "labels": labels[at]} for at in (slice(cut), slice(cut, None))])
    assert found[1].weight == sum(not x for row in ignored for x in row[1:])
    if found[1].weight:
        assert_is_ordinary(found, net, net(ids, labels=labels).loss)
    else:
        assert found[1].total == 0 and pf.tree.norm(found[0]) == 0


def test_a_batch_with_no_label_that_counts_changes_nothing():
    net, (batch, _) = built(gpt2), collated("causal", TEXTS)
    empty = {"input_ids": batch["input_ids"][:, :1], "labels": batch["labels"][:, :1]}
    runs = [
        pf.fit(net, "adamw", "model", data, None, ["accuracy"], epochs=1, progress=False)
        for data in ([empty, batch, empty], [batch])
    ]
    assert_close(runs[0].model.params, runs[1].model.params, 0)
    assert runs[0].history[0]["loss"] == runs[1].history[0]["loss"] and "nonfinite" not in runs[0].history[0]


def test_answers_outside_the_text_do_not_count():
    net, ids = built(lambda: bert("QuestionAnswering")), torch.arange(20).view(4, 5) % 11
    starts, ends = torch.tensor([0, 9, 2, 1]), torch.tensor([1, 9, 4, 1])
    whole = {"input_ids": ids, "start_positions": starts, "end_positions": ends}
    parts = [{name: x[at] for name, x in whole.items()} for at in (slice(1), slice(1, 2), slice(2, 4))]
    found, output = ours(net, parts, metrics=["accuracy"]), net(**whole)
    assert_is_ordinary(found, net, output.loss)
    hits = (output.start_logits.argmax(1) == starts).sum() + (output.end_logits.argmax(1) == ends).sum()
    assert found[1].weight == 6 and found[1].metric_values()["accuracy"] == hits.double() / 6 > 0


def test_a_term_with_no_label_leaves_the_others_their_part():
    net, ids, order = built(lambda: bert("PreTraining")), torch.arange(6).view(2, 3), torch.tensor([0, 1])
    batch = {"input_ids": ids, "labels": torch.full_like(ids, -100), "next_sentence_label": order}
    loss = functional.cross_entropy(net(ids).seq_relationship_logits, order)
    assert_is_ordinary(ours(net, [batch]), net, loss)


def test_a_routers_loss_is_part_of_it():
    net, (batch, count) = built(mixtral), collated("causal", TEXTS)
    found, output = ours(net, [batch]), net(**batch)
    assert output.aux_loss > 1 and found[1].weight == count
    assert_is_ordinary(found, net, output.loss)


def test_packed_sequences_do_not_see_each_other():
    def make():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    net, rows = built(make), [{"input_ids": ids} for ids in tokenizer()(TEXTS)["input_ids"]]
    found = ours(net, [hf.DataCollatorWithFlattening()(rows)])
    assert_is_ordinary(found, net, net(**collated("causal", TEXTS)[0]).loss)


def test_gradient_checkpointing_and_a_tuple_for_an_output():
    net, (batch, count) = built(gpt2), collated("causal", TEXTS)
    net.activation_checkpointing_enable()
    found = ours(net, [{**batch, "return_dict": False}])
    assert found[1].weight == count
    assert_is_ordinary(found, net, net(**batch).loss)


def test_bf16_keeps_the_count():
    net, (batch, count) = built(gpt2), collated("causal", TEXTS)
    loss = ours(net, [batch], precision="bf16")[1]
    assert loss.weight == count and 0 < abs(loss.value - net(**batch).loss) < 0.05


class Own(nn.Linear):
    def __init__(self, loss):
        super().__init__(2, 3)
        self.loss = loss

    def forward(self, x, labels=None, mask=None):
        return self.loss(super().forward(x), labels)


X, Y = torch.linspace(-1, 1, 10).view(5, 2), torch.tensor([0, -100, 2, 1, 2])
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 4.0])


def chunked(scores, y):
    def total(*pair):
        return checkpoint(functional.cross_entropy, *pair, reduction="sum", use_reentrant=False)

    return sum(map(total, scores.split(2), y.split(2))) / (y != -100).sum()


def with_a_diagnostic(scores, y):
    other = functional.cross_entropy(scores, torch.zeros_like(y))
    return {"other": other, "loss": functional.cross_entropy(scores, y)}


OWN = {
    "alone": (functional.cross_entropy, 4),
    "after the scores": (lambda scores, y: (scores, functional.cross_entropy(scores, y)), 4),
    "class weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS), 11),
    "nll": (lambda scores, y: functional.nll_loss(scores.log_softmax(1), y), 4),
    "checkpointed": (lambda *pair: checkpoint(functional.cross_entropy, *pair, use_reentrant=False), 4),
    "in chunks": (chunked, 4),
    "beside a term that is no part of it": (with_a_diagnostic, 4),
    "by hand": (lambda scores, y: -scores.log_softmax(1)[y >= 0].gather(1, y[y >= 0, None]).mean(), 4),
    "a Loss": (lambda scores, y: {"loss": pf.Loss(scores.square().sum(), scores.numel())}, 15),
}


@pytest.mark.parametrize("name", OWN)
def test_a_module_of_ones_own(name):
    net = built(lambda: Own(OWN[name][0]))
    found = ours(
        net,
        [{"x": X[:2], "label": Y[:2].int(), "id": X[:2], "text": ["a", "b"]}, {"x": X[2:], "labels": Y[2:]}],
    )
    loss = net(X, Y)
    loss = loss["loss"] if isinstance(loss, dict) else loss[1] if isinstance(loss, tuple) else loss
    assert found[1].weight == OWN[name][1]
    assert_is_ordinary(found, net, loss.value if isinstance(loss, pf.Loss) else loss)


@pytest.mark.parametrize(
    ("net", "loss", "batch", "error", "message"),
    [
        (gpt2, "model", {"input_ids": Y[None, 2:]}, DataError, r"\['input_ids'\].*DataCollatorForLanguage"),
        (
            gpt2,
            "cross_entropy",
            {"input_ids": Y[None, 2:]},
            DataError,
            r"'labels', not a dict of \['input_ids",
        ),
        (
            lambda: Own(lambda scores, y: {"logits": scores, "loss": scores.mean()}),
            "cross_entropy",
            {"x": X[None], "labels": Y[None]},
            ConfigError,
            "whether it shifts",
        ),
        (lambda: Own(nn.CrossEntropyLoss(reduction="sum")), "model", (X, Y), ConfigError, "must be a mean"),
        (lambda: Own(nn.CrossEntropyLoss()), "model", {"x": X, "labels": Y, "masks": X}, DataError, "'mask'"),
    ],
)
def test_refusals(net, loss, batch, error, message):
    with pytest.raises(error, match=message):
        pf.evaluate(net(), loss, [batch])


@pytest.mark.parametrize("loss", ["model", "cross_entropy", pf.losses.cross_entropy])
def test_a_causal_models_metrics_are_shifted_and_pass_over_padding(loss):
    net, (whole, _) = built(gpt2), collated("causal", TEXTS)
    counted = whole["labels"][:, 1:] != -100
    scores, labels = net(**whole).logits[:, :-1][counted].detach(), whole["labels"][:, 1:][counted]
    expected = {
        "loss": (mean := functional.cross_entropy(scores, labels).item()),
        "accuracy": (accuracy := (scores.argmax(1) == labels).double().mean().item()),
        "top3": (scores.topk(3).indices == labels[:, None]).any(1).double().mean().item(),
        "perplexity": math.exp(mean),
        "multiclass_accuracy": accuracy,
    }
    theirs = torchmetrics.Accuracy("multiclass", num_classes=11, ignore_index=-100)
    batches = [collated("causal", part)[0] for part in (TEXTS[:2], TEXTS[2:])]
    found = pf.evaluate(net, loss, batches, ["accuracy", pf.metrics.top_k(3), "perplexity", theirs])
    assert found == pytest.approx(expected, 1e-5) and accuracy > 0


def test_a_criterion_takes_the_place_of_the_models_loss():
    net, (batch, _), criterion = (
        built(lora),
        collated("causal", TEXTS),
        nn.CrossEntropyLoss(label_smoothing=0.2),
    )
    loss = criterion(net(**batch).logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    assert_is_ordinary(ours(net, [batch], criterion, traced, metrics=["f1"]), net, loss)


def test_metrics_follow_a_regression_and_a_yes_or_no_loss():
    net, (batch, _) = built(TASKS["regression"].make), collated("regression", TEXTS)
    error = (net(**batch).logits[:, 0] - batch["labels"]).abs().mean().item()
    assert pf.evaluate(net, "model", batch, ["mae"], batch_size=3)["mae"] == pytest.approx(error)
    net, (batch, _) = built(TASKS["several labels"].make), collated("several labels", TEXTS)
    share = ((net(**batch).logits > 0) == batch["labels"]).double().mean().item()
    assert pf.evaluate(net, "model", batch, ["accuracy"], batch_size=3)["accuracy"] == pytest.approx(share)


@pytest.mark.parametrize("task", ["classes", "tokens", "causal"])
def test_pairs_take_a_named_loss_and_metrics_on_the_logits_as_they_are(task):
    net, (inputs, _) = built(TASKS[task].make), collated(task, TEXTS)
    labels = inputs.pop("labels")
    scores, flat = net(**inputs).logits.flatten(0, -2), labels.flatten()
    found = ours(net, [(inputs, labels)], "cross_entropy", traced, metrics=["accuracy"])
    assert_is_ordinary(found, net, functional.cross_entropy(scores, flat))
    assert found[1].metric_values()["accuracy"] == (scores.argmax(1) == flat)[flat != -100].double().mean()


def test_a_dict_with_labels_for_a_model_that_has_no_loss():
    net = nn.Linear(2, 3)
    found = pf.evaluate(net, "cross_entropy", {"input": X, "labels": Y}, ["accuracy"], batch_size=2)
    assert found == pf.evaluate(net, "cross_entropy", (X, Y), ["accuracy"], batch_size=2)


@pytest.mark.parametrize("task", ["classes", "lora", "seq2seq"])
def test_predictions_of_batches_that_hold_labels_and_text(task):
    net, (batch, _) = built(TASKS[task].make), collated(task, TEXTS)
    found = pf.predict(net, {**batch, "text": TEXTS}, batch_size=3)
    assert_close(torch.from_numpy(found.logits), net(**batch).logits, 1e-5)
    assert "loss" not in found and "cache" not in found
    assert next(pf.predictions(net, [batch])).target.equal(batch["labels"])


def test_a_tokenizers_batches_share_one_program():
    model, texts = pf.from_module(built(TASKS["classes"].make)), sentences(30)
    loss_fn = pf.supervised(model, "model")
    jitted = traced(loss_fn)
    for start in range(0, 30, 3):  # past eight programs it would warn, which is an error here
        batch = collated("classes", [*texts[start : start + 3], "a " * 7])[0]
        arguments = model.params, model.buffers, batch, KEY
        assert_close(jitted(*arguments).total, loss_fn(*arguments).total, 1e-5)


def test_a_function_that_asks_a_tokenizers_batch_for_its_words_gets_them():
    batch = tokenizer()(["a b c"], return_tensors="pt")
    with pytest.warns(pf.EagerWarning):
        assert traced(lambda batch: batch["input_ids"] * batch.word_ids()[2])(batch).tolist() == [[4, 6, 8]]


def test_the_shift_of_a_causal_models_labels_fixes_no_length():
    model, (batch, _) = pf.from_module(built(lora)), collated("causal", TEXTS)
    program = pf.trace(pf.gradient(pf.supervised(model, "model")), model.params, model.buffers, batch, KEY)
    assert program.symbols and not [one for one in program.conditions if one.is_Equality and one.rhs > 1]
