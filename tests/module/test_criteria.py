from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.nn import functional

import purefit as pf
from tests.helpers import Graphs, assert_close
from tests.metrics.common import (
    KEY,
    SIZE,
    cut,
    cuts,
    labels,
    losses,
    normal,
    scaling,
    seeds,
    tallied,
    training,
)

X, Y, Z = normal(0, 4), normal(1, 4), normal(2, 4)
CLASSES, BITS, SIGNS = labels(0, 4), labels(0, 2, 4), labels(0, 2) * 2 - 1
SETS = torch.cat([labels(0, 4, 1), torch.full((SIZE, 3), -1)], 1)
WEIGHT = torch.tensor([0.5, 1.0, 2.0, 4.0])


def single(fn, x, y):
    return x, y, lambda: fn(x, y.double() if y.shape == x.shape and y is not SETS else y)


NAMED = {
    "bce": single(functional.binary_cross_entropy, X.sigmoid(), BITS),
    "bce_with_logits": single(functional.binary_cross_entropy_with_logits, X, BITS),
    "cosine_embedding": ((X, Y), SIGNS, lambda: functional.cosine_embedding_loss(X, Y, SIGNS)),
    "cross_entropy": single(functional.cross_entropy, X, CLASSES),
    "gaussian_nll": ((X, Z.exp()), Y, lambda: functional.gaussian_nll_loss(X, Y, Z.exp())),
    "hinge_embedding": single(functional.hinge_embedding_loss, X, BITS * 2 - 1),
    "huber": single(functional.huber_loss, X, Y),
    "kl_div": single(lambda q, p: (p * (p.log() - q)).sum(1).mean(), X.log_softmax(1), Y.softmax(1)),
    "l1": single(functional.l1_loss, X, Y),
    "margin_ranking": ((X[:, :1], Y[:, :1]), SIGNS, lambda: (SIGNS * (Y - X)[:, 0]).relu().mean()),
    "mse": single(functional.mse_loss, X, BITS),
    "multi_label_margin": single(functional.multilabel_margin_loss, X, SETS),
    "multi_label_soft_margin": single(functional.multilabel_soft_margin_loss, X, BITS),
    "multi_margin": single(functional.multi_margin_loss, X, CLASSES),
    "nll": single(functional.nll_loss, X.log_softmax(1), CLASSES),
    "poisson_nll": single(functional.poisson_nll_loss, X, BITS),
    "smooth_l1": single(functional.smooth_l1_loss, X, Y),
    "soft_margin": single(functional.soft_margin_loss, X, BITS * 2 - 1),
    "triplet_margin": ((X, Y, Z), None, lambda: functional.triplet_margin_loss(X, Y, Z)),
    "triplet_margin_with_distance": ((X, Y, Z), None, lambda: functional.triplet_margin_loss(X, Y, Z)),
}
NAMED |= {
    "binary_cross_entropy": NAMED["bce"],
    "binary_cross_entropy_with_logits": NAMED["bce_with_logits"],
    "CrossEntropyLoss": NAMED["cross_entropy"],
    "mae": NAMED["l1"],
    "mse_loss": NAMED["mse"],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NAMED)
def test_a_named_loss_equals_torch_in_uneven_batches(name):
    x, y, expected = NAMED[name]
    batches = cut((x, y), {1, 8})
    assert tallied(name, [], batches)["loss"] == pytest.approx(expected().item(), rel=1e-12)
    step, state = training(name, accumulate=True)
    assert_close(step(state, batches)[1]["loss"], expected())


@pytest.mark.parametrize("name", NAMED)
def test_a_named_loss_takes_float64_arrays_and_int32_labels(name):
    x, y, expected = NAMED[name]
    batch = pf.tree.map(lambda t: t.numpy() if t.is_floating_point() else t.numpy().astype(np.int32), (x, y))
    step, state = training(name, dtype=torch.float32)
    assert_close(step(state, batch)[1]["loss"], expected().float(), 1e-5)


def test_ctc_takes_its_lengths_in_the_target():
    model = scaling().replace(
        apply=lambda p, b, key, x, train: ((x * p["w"]).log_softmax(2).transpose(0, 1), b)
    )
    x, target = normal(0, 6, 4), (labels(0, 3, 2) + 1, torch.full((SIZE,), 6), labels(1, 2) + 1)
    grad_fn = pf.accumulate(pf.gradient(pf.supervised(model, "ctc")))
    _, loss = grad_fn(model.params, {}, cut((x, target), {5}), KEY)
    assert_close(loss.value, functional.ctc_loss(x.log_softmax(2).transpose(0, 1), *target))


def assert_splits_exactly(loss, reference, batch, places):
    w = torch.ones((), dtype=torch.float64, requires_grad=True)
    expected = reference(batch[0] * w, batch[1])
    step, state = training(loss, accumulate=True)
    state, logs = step(state, cut(batch, places))
    assert_close((logs["loss"], state.params["w"]), (expected, 1 - 0.1 * torch.autograd.grad(expected, w)[0]))
    assert tallied(loss, [], cut(batch, places))["loss"] == pytest.approx(expected.item(), rel=1e-12)


@pytest.mark.parametrize("weight", [None, WEIGHT.double()])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("shape", [(), (2, 3)])
@settings(max_examples=8)
@given(seeds, cuts)
def test_any_split_of_cross_entropy_equals_one_batch(weight, smoothing, shape, seed, places):
    options = {"weight": weight, "label_smoothing": smoothing, "ignore_index": 1}
    function, x, y = (
        partial(functional.cross_entropy, **options),
        normal(seed, 4, *shape),
        labels(seed, 4, *shape),
    )
    y[:2], y[-1] = 1, 0  # the first micro-batch is all ignored, and the whole is not
    for loss in (function, nn.CrossEntropyLoss(**options)):
        assert_splits_exactly(loss, function, (x, y), places | {2})


@settings(max_examples=8)
@given(seeds, cuts)
def test_any_split_of_other_weighted_losses_equals_one_batch(seed, places):
    x, weight = normal(seed, 4), WEIGHT.double()
    for loss, y in [
        (nn.CrossEntropyLoss(weight, label_smoothing=0.1), Y.softmax(1)),
        (nn.NLLLoss(weight, ignore_index=2), CLASSES),
        (nn.BCEWithLogitsLoss(weight, pos_weight=weight), BITS.double()),
        (functional.cross_entropy, CLASSES.where(CLASSES != 2, -100)),
        (lambda output, target: (output - target).abs().mean(), Y),
    ]:
        assert_splits_exactly(loss, loss, (x, y), places)
    own = partial(pf.losses.cross_entropy, ignore_index=2)
    assert_splits_exactly(own, nn.CrossEntropyLoss(ignore_index=2), (x, CLASSES), places)


def test_sequences_of_different_lengths_weigh_each_element_the_same():
    values = tallied("mse", ["mae"], [(X[:, :1], Y[:, :1]), (X[:, 1:], Y[:, 1:])])
    assert values == pytest.approx(
        {"loss": (X - Y).square().mean().item(), "mae": (X - Y).abs().mean().item()}
    )


def test_a_function_keeps_an_option_that_its_module_lacks():
    loss = partial(functional.mse_loss, weight=Z.exp())
    assert_close(losses(loss, [], [(X, Y)])[0].value, loss(X, Y))


def test_a_subclass_with_its_own_forward_takes_its_own_shapes():
    class ClassesLast(nn.CrossEntropyLoss):
        def forward(self, scores, target):
            return super().forward(scores.mT, target)

    batch = normal(0, 3, 5), labels(0, 5, 3)
    assert_close(losses(ClassesLast(), [], [batch])[0].value, ClassesLast()(*batch))


def test_a_users_function_gets_labels_that_torch_takes():
    [loss] = losses(lambda x, y: functional.cross_entropy(x, y), [], [(X, CLASSES.int())])
    assert_close(loss.value, functional.cross_entropy(X, CLASSES))


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.eye(4)
        self.network = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4, eps=1e-30)).requires_grad_(False)

    def forward(self, output, target):
        return self.network((output - target) @ self.matrix).square().mean()


def test_a_loss_module_follows_the_dtype_of_the_model_and_stays_pure():
    module = Projected()
    assert_close(losses(module, [], [(X, Y)])[0].value, functional.mse_loss(X, Y))
    assert module.training and module.matrix.dtype == module.network[1].weight.dtype == torch.float32


@pytest.mark.parametrize(("loss", "target"), [(Projected(), Y), (nn.CrossEntropyLoss(WEIGHT), CLASSES)])
def test_a_loss_module_follows_the_device_of_the_model(loss, target):
    model = scaling().to("meta")
    assert pf.supervised(model, loss)(model.params, {}, (X.to("meta"), target.to("meta")), KEY).total.is_meta


@pytest.mark.parametrize(
    ("loss", "target"), [(nn.MSELoss(), Y.float()), (nn.CrossEntropyLoss(WEIGHT / 3), CLASSES)]
)
def test_the_loss_of_a_bf16_model_is_computed_in_fp32(loss, target):
    [ours] = losses(loss, [], [(X, target)], torch.bfloat16)
    assert_close(ours.value, loss(X.bfloat16().float(), target), 1e-6)


@pytest.mark.parametrize("loss", ["mse", functional.mse_loss, nn.MSELoss()])
def test_a_column_pairs_with_a_row(loss):
    errors = X[:, 0] - Y[:, 0]
    expected = {"loss": errors.square().mean().item(), "mae": errors.abs().mean().item()}
    for batch in [(X[:, :1], Y[:, 0]), (X[:, 0], Y[:, :1])]:
        assert tallied(loss, ["mae"], cut(batch, {1})) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("batch", [(X[:, :1], Y[:, 0]), (X[:, 0], Y[:, :1]), (X[:, None], Y)])
@pytest.mark.parametrize(
    "fn", [lambda x, y: (x - y).abs().mean(), lambda x, y: functional.mse_loss(input=x, target=y), torch.dist]
)
def test_a_users_function_never_broadcasts_silently(fn, batch):
    for step, state in (training(fn), training("mse", [fn])):
        with pytest.raises(ValueError, match=r"broadcast to \[12, 12"):
            step(state, batch)


def test_a_broadcast_is_found_in_one_of_several_outputs_and_when_compiled():
    step, state = training(lambda outputs, y: (outputs[1] - y).abs().mean())
    with pytest.raises(ValueError, match=r"shapes \[12, 1\] and \[12\] broadcast"):
        pf.jit(step, backend="eager")(state, ((X, X[:, :1]), Y[:, 0]))


@pytest.mark.parametrize(
    ("loss", "batch"),
    [
        (lambda x, y: (x.squeeze(1) - y).abs().mean(), (X[:, :1], Y[:, 0])),
        (lambda x, y: (x - y[None]).abs().mean(), (X[:, :1], Y[:, 0])),
        (nn.CrossEntropyLoss(WEIGHT, ignore_index=1), (X, CLASSES)),
        ("kl_div", NAMED["kl_div"][:2]),
        ("margin_ranking", NAMED["margin_ranking"][:2]),
    ],
)
def test_a_step_is_one_graph(loss, batch):
    (step, state), graphs = training(loss), Graphs()
    assert_close(pf.jit(step, backend=graphs)(state, batch), step(state, batch))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        ("cross_entrpy", None, "no loss 'cross_entrpy'.*crossentropy"),
        (nn.MSELoss, None, "instance of a module"),
        (nn.MSELoss(reduction="sum"), None, "reduction='sum'"),
        (partial(functional.l1_loss, reduction="none"), None, "reduction='none'"),
        (partial(functional.l1_loss, smoothing=1), (X, Y), "smoothing"),
        (nn.Bilinear(4, 4, 1), None, "parameter 'weight' would not be trained"),
        ("mse", (X, Y[:, 0]), r"MSELoss.*\[12\] and \[12, 4\]"),
        ("mse", ((X, Y), Y), "the model's output is a tuple"),
        ("mse", (X, Y, Z), "pair .* not a tuple of 3"),
        ("cross_entropy", (X, CLASSES.double()), "integer class labels, not torch.float64"),
        ("cross_entropy", (normal(0, 3, 5), labels(0, 5, 3)), r"\[12, 3, 5\] and \[12, 3\]"),
        ("cross_entropy", (X[:, :1], CLASSES), "bce_with_logits"),
        ("nll", (X, Y.softmax(1)), "NLLLoss takes class labels"),
        ("triplet_margin", (X[:3], Y[:3]), r"tuple \(anchor, positive, negative\)"),
        ("gaussian_nll", (X[:2], Y[0]), r"tuple \(mean, variance\)"),
        (lambda x, y: x - y, (X, Y), r"one number.* not shape \[12, 4\]"),
        (lambda x, y: 1.0, (X, Y), "not float"),
    ],
)
def test_a_mistake_is_named(loss, batch, message):
    with pytest.raises((ValueError, TypeError), match=message):
        losses(loss, [], [batch])


def test_a_hook_on_the_loss_module_takes_effect():
    criterion = nn.CrossEntropyLoss()
    criterion.register_forward_hook(lambda module, inputs, value: value * 10)
    found = pf.evaluate(nn.Identity(), criterion, (X, CLASSES), progress=False)["loss"]
    assert found == pytest.approx(10 * float(functional.cross_entropy(X, CLASSES)))
