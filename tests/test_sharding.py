"""`pf.shard` in one process, where it gives a model its values. distributed/test_sharded.py has ranks."""

import math

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import purefit as pf
from tests.helpers import assert_identical

BUILDERS = {
    "GPT-2": lambda: GPT2LMHeadModel(
        GPT2Config(vocab_size=99, n_positions=64, n_embd=64, n_layer=2, n_head=2)
    ),
    "Llama": lambda: LlamaForCausalLM(
        LlamaConfig(
            vocab_size=99, hidden_size=64, intermediate_size=80, num_hidden_layers=1, num_attention_heads=2
        )
    ),
    "torch's layers": lambda: nn.ModuleList(
        [
            nn.Transformer(64, 2, 1, 1, 80, batch_first=True),
            nn.LSTM(64, 64),
            nn.Conv2d(16, 64, 3),
            nn.BatchNorm2d(64),
            nn.Embedding(64, 64, padding_idx=1),
        ]
    ),
}


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize("name", BUILDERS)
def test_a_meta_module_gets_values_distributed_as_its_constructors(name):
    torch.manual_seed(0)
    state, net = torch.get_rng_state(), on_meta(BUILDERS[name])
    model = pf.shard(net)
    assert torch.get_rng_state().equal(state) and all(x.is_meta for x in net.parameters())
    real, other = pf.from_module(BUILDERS[name]()), pf.from_module(BUILDERS[name]())
    ours, theirs, again = (one.params | one.buffers for one in (model, real, other))
    assert ours.keys() == theirs.keys()
    for path, x in theirs.items():
        if x.equal(again[path]):
            assert_identical(ours[path], x)
        else:
            assert float(ours[path].std()) == pytest.approx(float(x.std()), rel=5 / math.sqrt(x.numel())), (
                path
            )


def test_the_values_follow_the_seed_and_differ_among_layers():
    net = on_meta(lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    first, again, other = (pf.shard(net, seed=seed).params for seed in (1, 1, 2))
    assert_identical(again, first)
    assert len({float(x["0.weight"][0, 0]) for x in (first, other)} | {float(first["1.weight"][0, 0])}) == 3


class Odd(nn.Module):
    def __init__(self, oddity):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        oddity(self)


ODDITIES = {
    "position.*nothing gives it": lambda net: setattr(net, "position", nn.Parameter(torch.randn(2))),
    "mask.*nothing gives it": lambda net: net.register_buffer("mask", torch.ones(2, dtype=torch.bool)),
    "ids.*nothing gives it": lambda net: net.register_buffer("ids", torch.arange(2)),
    "layer.weight.*after reset_parameters": lambda net: nn.init.zeros_(net.layer.weight),
    "layer.weight.*replaced": lambda net: setattr(net.layer, "weight", nn.Parameter(torch.zeros(2, 2))),
    "Odd.table is a tensor.*neither": lambda net: setattr(net, "table", torch.ones(2)),
}


@pytest.mark.parametrize("message", ODDITIES)
def test_values_that_cannot_be_made_again_are_refused(message):
    with pytest.raises(pf.ConfigError, match=message):
        pf.shard(on_meta(lambda: Odd(ODDITIES[message])))


class Truncated(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))
        self.draw()

    def draw(self):
        nn.init.trunc_normal_(self[0].weight, std=0.02)


def test_a_constructor_that_calls_an_init_function_is_refused():
    with pytest.raises(pf.ConfigError, match="trunc_normal_ by Truncated's constructor"):
        pf.shard(on_meta(Truncated))


def test_lora_starts_from_the_pretrained_model(tmp_path):
    (base := BUILDERS["Llama"]().eval()).save_pretrained(tmp_path)
    net = on_meta(lambda: peft.get_peft_model(BUILDERS["Llama"](), peft.LoraConfig(r=2)))
    with pytest.raises(pf.ConfigError, match="constructor has had no effect"):
        pf.shard(net, weights=tmp_path, fresh="*.lora_*")

    def init(layer):
        if hasattr(layer, "reset_lora_parameters"):
            layer.reset_lora_parameters("default", True)

    model, tokens = pf.shard(net, weights=tmp_path, fresh="*.lora_*", init=init), torch.arange(7)[None]
    assert all("lora_" in path and bool(x.any()) == ("lora_A" in path) for path, x in model.params.items())
    assert_identical(model.module()(input_ids=tokens).logits, base(tokens).logits)


def test_init_gives_what_a_constructor_did():
    def init(layer):
        if isinstance(layer, Odd):
            nn.init.ones_(layer.position), nn.init.zeros_(layer.layer.weight)

    net = on_meta(lambda: Odd(lambda net: [oddity(net) for oddity in list(ODDITIES.values())[:4:3]]))
    params = pf.shard(net, init=init).params
    assert params["position"].eq(1).all() and not params["layer.weight"].any() and params["layer.bias"].all()


def test_a_folder_of_hugging_faces_gives_the_same_model(tmp_path):
    (net := BUILDERS["Llama"]().eval()).save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    tokens = torch.arange(7)[None]
    loaded = pf.shard(on_meta(BUILDERS["Llama"]), weights=tmp_path).module()
    assert_identical(loaded(tokens).logits, net(tokens).logits)


def test_only_the_fresh_leaves_may_be_missing_or_differ_in_a_file(tmp_path):
    stored = {"0.weight": torch.ones(3, 3), "1.weight": torch.ones(9, 3), "old": torch.ones(1)}
    safetensors.torch.save_file(stored, file := tmp_path / "w")
    net = on_meta(lambda: nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 2)))
    with pytest.raises(pf.CheckpointError, match=r"lacks '1\.bias'.*also has 'old'.*fresh="):
        pf.shard(net, weights=file, fresh="1.weight")
    with pytest.warns(UserWarning, match="no place for old"):
        params = pf.shard(net, weights=file, fresh="1").params
    assert_identical(params, pf.shard(net).params | {"0.weight": torch.ones(3, 3)})
    with pytest.raises(pf.CheckpointError, match=r"has no model\.safetensors"):
        pf.shard(net, weights=tmp_path)


def test_a_meta_module_is_refused_without_shard_and_opens_a_run(tmp_path):
    net, data = on_meta(lambda: nn.Linear(2, 1)), (torch.ones(4, 2), torch.ones(4, 1))
    with pytest.raises(pf.ConfigError, match="on the meta device"):
        pf.fit(net, "sgd", "mse", data, epochs=1)
    run = pf.fit(net, "sgd", "mse", data, epochs=1, shard=True, run_dir=tmp_path, progress=False)
    assert_identical(pf.load_run(tmp_path, net).module().state_dict(), run.module().state_dict())
