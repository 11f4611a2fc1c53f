import pytest
import torch

import purefit as pf
from purefit import optim
from tests.helpers import Graphs, assert_close, assert_identical, examples, fold, mlp_params, squared_error


def grouped():
    parts = {"output.bias": optim.adam(0.1), ("output", "*.bias"): optim.adam(0.02, weight_decay=0.1)}
    return optim.by_path(parts, default=optim.adam(0.003))


def problem():
    return pf.make_train_step(pf.gradient(squared_error), grouped()), pf.init_state(mlp_params(), grouped())


def test_equal_to_torchs_parameter_groups():
    step, state = problem()
    params = pf.tree.map(torch.nn.Parameter, mlp_params())
    flat = pf.tree.flatten(params)
    groups = [
        {"params": [flat["output.bias"]], "lr": 0.1},
        {"params": [flat["output.weight"], flat["hidden.bias"]], "lr": 0.02, "weight_decay": 0.1},
        {"params": [flat["hidden.weight"]]},
    ]
    adam, batches = torch.optim.Adam(groups, lr=0.003), [examples(4, seed) for seed in range(50)]
    for batch in batches:
        adam.zero_grad()
        (squared_error(params, {}, batch, state.key).total / 4).backward()
        adam.step()
    assert_close(fold(step, state, batches).params, params, 1e-10)


def test_each_part_remembers_only_its_own_leaves():
    params = mlp_params()
    state = optim.by_path({"hidden": optim.adam()}, optim.sgd()).init(params)
    remembered = [leaf for leaf in pf.tree.leaves(state) if leaf.ndim]
    assert pf.tree.count(remembered) == 2 * pf.tree.count(params["hidden"])


def test_a_restored_state_goes_on_with_its_names_in_order(tmp_path):
    step, first = problem()
    state = fold(step, first, [examples(4)])
    state = state.replace(opt_state=optim.with_hyperparameters(state.opt_state, learning_rate_2=0.5))
    pf.checkpoint.save(tmp_path, 1, state)
    restored = pf.checkpoint.restore(tmp_path, first)
    rates = [x.item() for name, x in optim.hyperparameters(restored.opt_state).items() if "rate" in name]
    assert rates == [0.1, 0.5, 0.003]
    assert_identical(problem()[0](restored, examples(4)), step(state, examples(4)))


def test_a_step_is_one_graph():
    (step, state), graphs = problem(), Graphs()
    batches = [examples(4, seed) for seed in range(3)]
    assert_close(fold(pf.jit(step, backend=graphs), state, batches), fold(step, state, batches))
    assert len(graphs) == 1


def test_lists_nesting_and_an_idle_default_trace_and_vmap():
    ones = {"hyper": [torch.ones(2), torch.ones(3)], "last": torch.ones(1)}
    inner = optim.by_path({"hyper.1": optim.sgd(2.0, 0.9)}, optim.set_to_zero())
    optimizer = optim.by_path({"hyper.0": optim.sgd(1.0, 0.9), "*": inner}, optim.adam())
    call = ones, optimizer.init(ones), ones
    updates, state = optimizer.update(*call)
    assert [leaf[0] for leaf in pf.tree.leaves(updates)] == [-1, -2, 0]
    assert "beta1" not in optim.hyperparameters(state)
    assert_identical(pf.jit(optimizer.update, backend="eager")(*call), (updates, state))
    mapped = torch.func.vmap(optimizer.update)(*pf.tree.stack([call, call]))
    assert_identical(mapped, pf.tree.stack([(updates, state)] * 2))


def test_compiled_code_is_not_shared_by_other_patterns():
    ones = {"a": torch.tensor(1.0), "b": torch.tensor(1.0)}
    for name in ones:
        optimizer = optim.by_path({name: optim.sgd(2.0)}, optim.sgd(1.0))
        assert pf.jit(optimizer.update, backend="eager")(ones, optimizer.init(ones), ones)[0][name] == -2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"hidden": optim.sgd(), "*.weight": optim.sgd()}, r"picks \['output.bias'\]"),
        ({"hiden": optim.sgd()}, "no path matches 'hiden'"),
        ({str.isdigit: optim.sgd()}, "no path matches"),
        ({"*": optim.sgd(), "*.bias": optim.sgd()}, r"earlier patterns take all that '\*.bias'"),
        ({"*": optim.sgd}, r"'\*' is no optimizer"),
    ],
)
def test_mistakes_are_named(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.by_path(parts).init(mlp_params())
