import optree
import pytest
import torch

import purefit as pf
from tests.helpers import assert_close, assert_identical, examples, fold, mlp_params, problem, squared_error


def test_steps_and_logs_equal_an_ordinary_loop():
    step, state = problem(squared_error)
    params = pf.tree.map(lambda leaf: leaf.clone().requires_grad_(), state.params)
    optimizer = torch.optim.AdamW(pf.tree.leaves(params), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 5))
    for seed in range(10):
        batch = examples(6, seed)
        optimizer.zero_grad()
        loss = squared_error(params, {}, batch, state.key)
        (loss.total / 6).backward()
        expected = {
            "loss": loss.total.item() / 6,
            "weight": 6,
            "grad_norm": torch.nn.utils.clip_grad_norm_(pf.tree.leaves(params), 1.0).item(),
            "learning_rate": schedule.get_last_lr()[0],
            "nonfinite": False,
            "absolute_error": loss.metrics["absolute_error"].item() / 6,
        }
        optimizer.step()
        schedule.step()
        state, logs = step(state, batch)
        assert {name: value.item() for name, value in logs.items()} == pytest.approx(expected, rel=1e-10)
    assert_close(state.params, params, 1e-10)


def test_a_step_is_pure():
    (step, state), batch = problem(), examples(6)
    before, generator = pf.tree.copy((state, batch)), torch.get_rng_state()
    assert_identical(step(state, batch), step(state, batch))
    assert_identical((state, batch), before)
    assert torch.get_rng_state().equal(generator)


def test_each_step_and_seed_has_its_own_dropout():
    (step, state), batch = problem(), examples(50)
    later = step(state, batch)[0].replace(params=state.params)
    losses = {step(one, batch)[1]["loss"].item() for one in (state, later, problem(seed=1)[1])}
    assert len(losses) == 3


@pytest.mark.parametrize("fault", ["nan", "inf", "empty"])
def test_after_a_bad_batch_only_step_and_key_have_advanced(fault):
    def counting(params, buffers, batch, key):
        return squared_error(params, buffers, batch, key)._replace(buffers={"calls": buffers["calls"] + 1})

    step, state = problem(counting)
    state, _ = step(state.replace(buffers={"calls": torch.tensor(0)}), examples(4))
    x, y = examples(0 if fault == "empty" else 4)
    after, logs = step(state, (x, y if fault == "empty" else y * float(fault)))
    assert (after.step, logs["nonfinite"]) == (2, fault != "empty") and after.key != state.key
    assert_identical(after.replace(step=state.step, key=state.key), state)
    assert state.buffers["calls"] == 1


def test_dicts_built_in_another_order_give_the_same_bits():
    step, state = problem()
    turned = {name: dict(reversed(layer.items())) for name, layer in reversed(state.params.items())}
    assert_identical(step(state.replace(params=turned), examples(5)), step(state, examples(5)))


def test_frozen_leaves_get_no_update_decay_or_optimizer_memory():
    frozen, trained = pf.tree.split(mlp_params(), "hidden")
    optimizer = pf.optim.adamw(0.1, weight_decay=0.5)
    grad_fn = pf.gradient(
        lambda params, buffers, *rest: squared_error(pf.tree.merge(params, buffers), {}, *rest)
    )
    step = pf.jit(pf.make_train_step(grad_fn, optimizer), backend="eager")
    state = fold(step, pf.init_state(trained, optimizer, buffers=frozen), [examples(4)] * 3)
    assert_identical(state.buffers, frozen)
    assert not any("hidden" in path for path in pf.tree.flatten(state.opt_state))
    assert not state.params["output"]["weight"].equal(trained["output"]["weight"])


@pytest.mark.parametrize("accumulate", [False, True])
def test_vmap_and_torch_compile_take_the_step_as_it_is(accumulate):
    step, _ = problem(accumulate=accumulate)
    states = [problem(seed=seed)[1] for seed in range(3)]
    batch = [examples(4), examples(2, 1)] if accumulate else examples(4)
    expected = [step(state, batch) for state in states]
    assert_close(torch.func.vmap(step, (0, None))(pf.tree.stack(states), batch), pf.tree.stack(expected))
    assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(states[0], batch), expected[0])


def test_the_state_is_an_immutable_tree_of_tensors_with_its_own_memory():
    weight = torch.nn.Parameter(torch.ones(2))
    state = pf.init_state({"w": weight}, pf.optim.adam(), buffers={"coefficient": 0.5})
    weight.data.zero_()
    assert state.params["w"].tolist() == [1, 1]
    assert all(type(leaf) is torch.Tensor and not leaf.requires_grad for leaf in optree.tree_leaves(state))
    with pytest.raises(AttributeError):
        state.step = 1


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"'count' must be a floating-point tensor, not torch\.int64"):
        pf.init_state({"count": torch.tensor(1)}, pf.optim.sgd())
    with pytest.raises(TypeError, match=r"pf\.gradient\(loss_fn\)"):
        pf.make_train_step(squared_error, pf.optim.sgd())(problem()[1], examples(2))
    step, state = problem(lambda *arguments: squared_error(*arguments)._replace(metrics={"loss": 1.0}))
    with pytest.raises(ValueError, match="cannot be called 'loss'"):
        step(state, examples(2))


def test_a_float16_gradient_that_overflows_when_divided_is_skipped():
    grad_fn, optimizer = (
        pf.gradient(lambda w, buffers, x, key: pf.Loss((w * 1000).sum(), 0.01)),
        pf.optim.sgd(0.1),
    )
    state = pf.init_state(torch.ones(2, dtype=torch.float16), optimizer)
    new, logs = pf.make_train_step(grad_fn, optimizer)(state, None)
    assert logs["nonfinite"] and torch.equal(new.params, state.params)
