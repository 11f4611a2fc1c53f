import pytest
import torch
from torch import nn

import purefit as pf
from purefit.errors import CheckpointError
from tests.helpers import assert_identical, examples, fold, problem


class Versioned(nn.Linear):
    version = 1

    def get_extra_state(self):
        return {"version": self.version}

    def set_extra_state(self, state):
        self.version = state["version"]


def network(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), Versioned(3, 3))
    net[2].weight, net[2].version = net[0].weight, seed
    net[0].bias.requires_grad_(False)
    net.append(net[1]).register_buffer("scratch", torch.ones(2), persistent=False)
    net(torch.randn(4, 3))
    return net


def named(*names):
    return pf.from_module(nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names}))


def assert_same_model(actual, expected):
    assert_identical((actual.params, actual.buffers), (expected.params, expected.buffers))


def test_a_state_dict_loads_strictly_into_the_module_and_is_a_copy():
    source, target = network(1), network(2)
    model = pf.freeze(pf.from_module(source), "1")
    values = pf.state_dict(model)
    target.load_state_dict(values)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    values["0.weight"].zero_()
    assert model.params["0.weight"].all()


def test_a_modules_state_dict_loads_in_the_models_dtype():
    like = pf.from_module(network(1).double())
    loaded = pf.load_state_dict(like, network(2).state_dict())
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert_same_model(loaded.value, pf.from_module(network(2).double()))
    assert_same_model(like, pf.from_module(network(1).double()))


def test_names_that_do_not_fit_are_refused_or_reported():
    like, values = named("a", "b"), pf.state_dict(named("b", "c"))
    with pytest.raises(CheckpointError, match=r"lacks 'a\.weight', and it also has 'c\.weight'"):
        pf.load_state_dict(like, values)
    model, missing, unexpected = pf.load_state_dict(like, values, strict=False)
    assert (missing, unexpected) == (["a.weight"], ["c.weight"])
    assert_identical(model.params, {"a.weight": like.params["a.weight"], "b.weight": values["b.weight"]})


def test_a_tied_weight_needs_one_of_its_names_and_one_value():
    like, values = pf.from_module(network(1)), network(2).state_dict()
    with pytest.raises(CheckpointError, match=r"'2\.weight' is tied to '0\.weight'"):
        pf.load_state_dict(like, {**values, "2.weight": torch.zeros(3, 3)})
    del values["0.weight"]
    assert_identical(pf.load_state_dict(like, values).value.params["0.weight"], values["2.weight"])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
@pytest.mark.parametrize("layers", [["module"], ["module", "submodule"], ["submodule"]])
def test_only_the_prefixes_of_wrappers_go(prefix, layers):
    source = named(*layers)
    values = {prefix + name: value for name, value in pf.state_dict(source).items()}
    assert_same_model(pf.load_state_dict(named(*layers), values).value, source)


def test_plain_names_load_into_a_wrapped_module():
    loaded = pf.load_state_dict(pf.from_module(nn.DataParallel(network(1))), network(2).state_dict())
    assert_same_model(loaded.value, pf.from_module(network(2)))


def test_one_layer_called_module_is_not_taken_for_a_wrapper():
    values = {"module.a.weight": torch.ones(1, 1), "b.weight": torch.ones(1, 1)}
    assert pf.load_state_dict(named("a", "b"), values, strict=False)[1:] == (
        ["a.weight"],
        ["module.a.weight"],
    )
    loaded = pf.load_state_dict(named("module", "b"), {"weight": torch.ones(1, 1)}, strict=False)
    assert loaded.unexpected == ["weight"]


def test_a_wrong_shape_names_the_leaf_and_both_shapes():
    with pytest.raises(CheckpointError, match=r"'a\.weight' has shape \[1\], and \[1, 1\] is needed"):
        pf.load_state_dict(named("a"), {"a.weight": torch.ones(1)}, strict=False)


def test_a_model_goes_through_a_file(tmp_path):
    source = pf.from_module(network(1))
    pf.save_weights(tmp_path / "model.safetensors", source)
    assert_same_model(
        pf.load_weights(tmp_path / "model.safetensors", pf.from_module(network(2))).value, source
    )


def test_an_optimizers_state_goes_through_a_file(tmp_path):
    step, fresh = problem()
    trained = fold(step, fresh, [examples(4)] * 2)
    pf.save_weights(tmp_path / "adam.safetensors", trained.opt_state)
    resumed = trained.replace(opt_state=pf.load_weights(tmp_path / "adam.safetensors", fresh.opt_state).value)
    assert_identical(step(resumed, examples(4)), step(trained, examples(4)))


def test_unusual_tensors_go_through_a_file(tmp_path):
    shared = torch.arange(6.0).reshape(2, 3)
    tree = [shared, shared, shared.T, shared.bfloat16(), shared[0, 1], shared[:0], shared > 2]
    pf.save_weights(tmp_path / "tree", tree)
    assert_identical(pf.load_weights(tmp_path / "tree", pf.tree.map(torch.zeros_like, tree)).value, tree)


def test_a_file_from_torch_save_is_named(tmp_path):
    torch.save({"a.weight": torch.ones(1, 1)}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"model\.pt is not a whole safetensors file.*torch\.load"):
        pf.load_weights(tmp_path / "model.pt", named("a"))
