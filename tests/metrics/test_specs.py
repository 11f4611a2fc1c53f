import re
from pathlib import Path

import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from pytest import approx
from sklearn import metrics as sk
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

import purefit as pf
from purefit import metrics
from tests.metrics.common import SIZE, cut, cuts, measured, normal, seeds, training

X, Y = normal(0, 3), torch.arange(SIZE) % 3


def mean(x, y):
    return x.mean()


def trained(specs, batches, run=lambda step: step):
    step, state = training("cross_entropy", specs, accumulate=True)
    logs, tally = run(step)(state, batches)[1], metrics.Tally()
    tally.add(logs["sums"])
    return logs, {name: value for name, value in tally.values().items() if name != "loss"}


@settings(max_examples=8)
@given(seeds, cuts)
def test_any_function_is_averaged_over_examples(seed, places):
    x = normal(seed, 3)
    specs = {
        "tensor": mean,
        "float": lambda x, y: x.mean().item(),
        "numpy": lambda x, y: x.numpy().mean(),
        "dict": lambda x, y: {"count": x.mean(), "one": 1},
        "pair": lambda x, y: (x.mean(), 0.1),
        "vector": lambda x, y: x.mean(0)[:2],
    }
    expected = dict.fromkeys(["tensor", "float", "numpy", "dict_count", "pair_0"], x.mean().item())
    expected |= {
        "dict_one": 1,
        "pair_1": 0.1,
        "vector_0": x[:, 0].mean().item(),
        "vector_1": x[:, 1].mean().item(),
    }
    assert measured(specs, cut((x, Y), places)) == approx(expected, rel=1e-12)
    assert trained(specs, cut((x, Y), places))[1] == approx(expected, rel=1e-12)


@settings(max_examples=8)
@given(seeds, cuts)
def test_whole_epoch_metrics_equal_one_call(seed, places):
    x = normal(seed, 3)
    auroc = MulticlassAUROC(3)
    specs = [
        metrics.over_epoch(sk.matthews_corrcoef, select=lambda x, y: (x.argmax(1), y)),
        metrics.over_epoch(lambda y, x: sk.confusion_matrix(y, x.argmax(1))[0], "row"),
        auroc,
    ]
    expected = {f"row_{i}": count for i, count in enumerate(sk.confusion_matrix(Y, x.argmax(1))[0])}
    expected["matthews_corrcoef"] = sk.matthews_corrcoef(Y, x.argmax(1))
    expected["multiclass_auroc"] = MulticlassAUROC(3)(x, Y).item()
    assert measured(specs, cut((x, Y), places)) == approx(expected)
    assert trained(specs, cut((x, Y), places))[1] == approx(expected)
    assert auroc.preds == []


def test_whole_epoch_metrics_compile():
    specs = [
        MulticlassF1Score(3),
        metrics.over_epoch(sk.accuracy_score, select=lambda x, y: (x.argmax(1), y)),
    ]
    _, values = trained(specs, cut((X, Y), {6}), lambda step: pf.jit(step, backend="eager"))
    assert values == approx(measured(specs, [(X, Y)]))


def test_a_collection_gives_each_of_its_metrics():
    collection = torchmetrics.MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)], prefix="my")
    expected = {name: value.item() for name, value in collection(X, Y).items()}
    batches = cut((X, Y), {5})
    assert measured(collection, batches) == measured([collection], batches) == approx(expected)
    for specs in ({"all": collection}, [metrics.from_torchmetrics(collection, "all")]):
        assert measured(specs, batches) == approx({f"all_{name}": x for name, x in expected.items()})


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        ("acc", "acc"),
        ([("hits", "accuracy"), {"best": metrics.top_k(1, 2)}], "hits best_1 best_2"),
        (["f1", "f1", metrics.fbeta(), ("loss", mean)], "f1 f1_2 f1_3 loss_2"),
        ([lambda x, y: 1, lambda x, y: 2, torch.nn.NLLLoss()], "metric metric_2 nll_loss"),
        ([metrics.top_k(1, 5), "top1"], "top1_2 top5 top1"),
        ([metrics.top_k(1, 5), metrics.top_k(1, 5)], "top1 top5 top_2_1 top_2_5"),
        ({"a": lambda x, y: {"b": [1], "b_0": 2}, "a_b": lambda x, y: [3]}, "a_b_0_2 a_b_0 a_b_0_3"),
    ],
)
def test_names_never_collide(specs, names):
    logs, values = trained(specs, [(X, Y)])
    assert list(values) == names.split()
    assert values == approx({name: logs[name].item() for name in values})


def test_a_metric_keeps_its_own_name_beside_spread_values():
    specs = {"a": lambda x, y: [1], "a_0": metrics.over_epoch(lambda y, x: 2)}
    logs, values = trained(
        specs | {"b": metrics.over_epoch(lambda y, x: [3]), "b_0": lambda x, y: 4}, [(X, Y)]
    )
    assert values == {"a_0_2": 1, "a_0": 2, "b_0_2": 3, "b_0": 4}
    assert logs["a_0_2"] == 1


def test_the_metrics_of_a_criterion_are_kept():
    def loss(x, y):
        return pf.Loss(x.sum(), 2, metrics={"size": torch.tensor(10.0)})

    assert measured({"size": lambda x, y: 1}, [(X, Y)], loss) == {"size": 5, "size_2": 1}


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["acuracy"], "no metric 'acuracy'; there are accuracy"),
        ([metrics.accuracy], r"call pf.metrics.accuracy\(\)"),
        ([sk.f1_score], "f1_score in pf.metrics.over_epoch"),
        ([MulticlassAccuracy], "a metric must be.*MulticlassAccuracy"),
        (5, "metrics must be a list or a dict, not 5"),
        ([lambda x, y: None], "'metric' must return a number"),
        ({"each": lambda x, y: x[:, 0]}, "each.*not a value for each example"),
        ([metrics.over_epoch(sk.f1_score, select=lambda x, y: (x, "y"))], "'f1_score' can keep only tensors"),
    ],
)
def test_a_mistake_is_named(specs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        measured(specs, cut((X, Y), {5}))


def test_the_examples_of_the_manual_run():
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
