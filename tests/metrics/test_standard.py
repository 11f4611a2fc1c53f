from functools import partial

import pytest
import torch
from hypothesis import given, settings
from pytest import approx
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional

import purefit as pf
from purefit import metrics
from tests.helpers import Graphs, assert_close, threads
from tests.metrics.common import SIZE, cut, cuts, labels, measured, normal, seeds, tallied, training

few = settings(max_examples=10)


def f_scores(average, **options):
    return [
        metrics.precision(average, **options),
        metrics.recall(average, **options),
        metrics.fbeta(2, average, **options),
    ]


def sklearn_f_scores(true, predicted, average):
    found = sk.precision_recall_fscore_support(true, predicted, beta=2, average=average, zero_division=0)
    return dict(zip(["precision", "recall", "f2"], found[:3], strict=True))


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@few
@given(seeds, cuts)
def test_class_metrics_equal_sklearn_and_follow_ignore_index(shape, seed, places):
    x, y = normal(seed, 5, *shape), labels(seed, 5, *shape)
    y[0], y[-1] = 2, 0
    scores, true = x.movedim(1, -1)[y != 2], y[y != 2]
    predicted = scores.argmax(1)
    expected = {
        "accuracy": sk.accuracy_score(true, predicted),
        "f1": sk.f1_score(true, predicted, average="macro", zero_division=0),
        "top3": sk.top_k_accuracy_score(true, scores, k=3, labels=range(5)),
        "top9": 1,
        "perplexity": functional.cross_entropy(scores, true).exp().item(),
    }
    loss = nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1)
    assert measured(list(expected), cut((x, y), places), loss) == approx(expected)
    own = partial(pf.losses.cross_entropy, ignore_index=2)
    assert measured(list(expected), cut((x.movedim(1, -1), y), places), own) == approx(expected)
    for average in ("micro", "macro"):
        found = measured(f_scores(average, ignore_index=2), cut((x, y), places))
        assert found == approx(sklearn_f_scores(true, predicted, average))


@pytest.mark.parametrize("average", ["binary", "micro", "macro"])
@few
@given(seeds, cuts)
def test_two_classes_equal_sklearn_in_each_shape(average, seed, places):
    x, y = normal(seed), labels(seed, 2)
    expected = sklearn_f_scores(y, x > 0, average) | {"accuracy": sk.accuracy_score(y, x > 0)}
    for batch in [(x, y), (x[:, None], y), (x, y[:, None].bool()), (torch.stack([-x, x], 1), y)]:
        assert measured([*f_scores(average), "accuracy"], cut(batch, places)) == approx(expected)


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_several_labels_equal_sklearn(average):
    x, y = normal(0, 4), labels(0, 2, 4)
    found = measured(f_scores(average, threshold=0.3), cut((x, y), {5}))
    assert found == approx(sklearn_f_scores(y, x > 0.3, average))


@pytest.mark.parametrize("shape", [(), (4,), (1, 2, 3)])
def test_named_metrics_follow_the_threshold_of_the_loss(shape):
    x, y = normal(0, *shape), labels(0, 2, *shape)
    right, f1 = (fn(y.flatten(), x.flatten() > 0) for fn in (sk.accuracy_score, sk.f1_score))
    expected = {"acc": right, "bin_acc": right, "f1": f1, "binary_f1": f1}
    assert measured(list(expected), [(x, y)], "bce_with_logits") == approx(expected)
    assert measured(list(expected), [(x.sigmoid(), y)], functional.binary_cross_entropy) == approx(expected)


def test_a_batch_of_one_may_be_squeezed_to_a_scalar():
    assert measured(["accuracy", "f1"], [(torch.tensor(2.0), torch.tensor([1]))]) == {"accuracy": 1, "f1": 1}


def test_soft_targets_count_as_their_likeliest_class():
    x, y, names = normal(0, 4), normal(1, 4).softmax(1), ["accuracy", "top2", "f1"]
    assert measured(names, [(x, y)]) == measured(names, [(x, y.argmax(1))])


@few
@given(seeds, cuts)
def test_errors_equal_sklearn(seed, places):
    x, y = normal(seed, 3), normal(seed + 1, 3)
    expected = {"mse": sk.mean_squared_error(y, x), "mae": sk.mean_absolute_error(y, x)}
    assert measured(["mse", "mae"], cut((x, y), places)) == approx(expected)


def test_of_equal_scores_the_first_class_is_the_better():
    found = measured(
        ["accuracy", metrics.top_k(1, 2, 40)], [(torch.zeros(4, 40), torch.tensor([0, 0, 1, 39]))]
    )
    assert found == {"accuracy": 0.5, "top1": 0.5, "top2": 0.75, "top40": 1}


def test_nan_scores_are_never_right():
    x = torch.tensor([[torch.nan, 0], [1, torch.nan], [1, 0], [torch.nan, torch.nan]])
    specs, y = ["accuracy", metrics.recall("micro"), metrics.precision("micro")], torch.zeros(4).long()
    expected = {"accuracy": 0.25, "recall": 0.25, "precision": 1}
    assert measured([*specs, metrics.top_k(1, 2)], [(x, y)]) == expected | {"top1": 0.25, "top2": 0.25}
    assert measured(specs, [(x[:, 1] - x[:, 0], y)]) == expected


CLASSIFYING = ["accuracy", metrics.top_k(1, 3), "f1", metrics.recall("micro"), "perplexity"]
PROBLEMS = [
    ("cross_entropy", CLASSIFYING, (normal(0, 5), labels(0, 5))),
    (
        "bce_with_logits",
        ["accuracy", "f1", "mse", "mae", lambda x, y: {"gap": (x[:, 0] - y).mean(), "both": x.aminmax()}],
        (normal(0, 1), labels(0, 2)),
    ),
]


@pytest.mark.parametrize(("loss", "specs", "batch"), PROBLEMS)
def test_the_step_stays_one_graph(loss, specs, batch):
    (step, state), graphs = training(loss, specs), Graphs()
    jitted, tally = pf.jit(step, backend=graphs), metrics.Tally()
    for _ in range(2):
        assert_close(result := jitted(state, batch), step(state, batch))
        tally.add(result[1]["sums"])
    assert len(graphs) == 1
    assert tally.values() == approx(tallied(loss, specs, [batch]))


@pytest.mark.parametrize(("loss", "specs", "batch"), PROBLEMS)
def test_the_step_vmaps(loss, specs, batch):
    step, state = training(loss, specs, log_sums=False)
    states = [state, state.replace(params={"w": -state.params["w"]})]
    batches = cut(batch, {SIZE // 2})
    expected = pf.tree.stack(list(map(step, states, batches)))
    assert_close(torch.func.vmap(step)(pf.tree.stack(states), pf.tree.stack(batches)), expected)


@pytest.mark.parametrize(("loss", "specs", "batch"), PROBLEMS[:1])
def test_a_compiled_accumulating_step_logs_the_metrics_of_one_batch(loss, specs, batch):
    (whole, state), (split, _) = training(loss, specs), training(loss, specs, accumulate=True)
    assert_close(pf.jit(split, backend="aot_eager")(state, cut(batch, {4, 8})), whole(state, batch))


@pytest.mark.parametrize(("loss", "specs", "batch"), PROBLEMS)
def test_nothing_is_read_on_the_host(loss, specs, batch):
    state = pf.tree.to_device(training(loss)[1], "meta")  # reading a meta tensor raises
    step, tally, meter = training(loss, specs)[0], metrics.Tally(), metrics.Meter()
    for _ in range(2):
        _, logs = step(state, pf.tree.to_device(batch, "meta"))
        tally.add(logs["sums"], logs["nonfinite"])
        meter.add(logs["loss"], logs["weight"])
    with pytest.raises(RuntimeError, match="meta"):
        tally.values()


@pytest.fixture
def two_threads():
    with threads(2):
        yield


@pytest.mark.inductor
def test_generated_code_equals_eager_and_survives_a_label_out_of_range(two_threads):
    step, state = training("cross_entropy", ["accuracy", metrics.top_k(1, 3), "f1"], dtype=torch.float32)
    # Large enough for parallel kernels, in which a failed bounds check would abort the process.
    x, y = normal(0, 50, 200).float(), labels(0, 50, 200)
    jitted = pf.jit(step)
    assert_close(jitted(state, (x, y)), step(state, (x, y)), 1e-4)
    for label in (50, -1):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            jitted(state, (x, y.where(y != 7, label)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: metrics.top_k(), "top_k takes whole numbers"),
        (lambda: metrics.top_k([1, 5]), r"as in top_k\(1, 5\)"),
        (lambda: metrics.fbeta("macro"), "beta must be a number"),
        (lambda: metrics.recall("weighted"), "not 'weighted'"),
        (lambda: measured([metrics.recall("binary")], [(normal(0, 3), labels(0, 3))]), "two classes, not 3"),
        (lambda: measured(["top1"], [(normal(0, 1), labels(0, 2))]), "top_k needs scores for two classes"),
        (lambda: measured(["accuracy"], [(normal(0, 3), labels(0, 3, 2))]), r"\[12, 3\] and \[12, 2\]"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
