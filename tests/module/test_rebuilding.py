import copy
import pickle
import threading

import peft
import pytest
import torch
import transformers
from torch import nn

import purefit as pf
from purefit._internal import memory
from tests.fit.classifier import fit, network, points
from tests.helpers import assert_close, assert_identical


def test_the_trained_module_is_that_of_an_ordinary_loop_and_the_given_one_stays(capsys):
    net, (x, y) = network(), points(20)
    net.insert(1, nn.BatchNorm1d(8, dtype=torch.float64))
    before, expected = copy.deepcopy(net), copy.deepcopy(net)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(x), y).backward()
        optimizer.step()
    run = fit(net, pf.optim.sgd(0.1), epochs=3, progress=True)
    assert "run.module()" in capsys.readouterr().err.splitlines()[-1]
    trained = run.module()
    assert_close(trained(x), expected.eval()(x))
    assert not any(layer.training for layer in trained.modules()) and net.training
    nn.init.zeros_(trained[0].weight)
    assert_identical(net.state_dict(), before.state_dict())
    assert_close(run.module()(x), expected(x))


def test_frozen_weights_are_shared_and_stay_frozen():
    net = network()
    trained = fit(pf.freeze(pf.from_module(net), "0.*"), epochs=1).module()
    assert [x.requires_grad for x in trained.parameters()] == [False, False, True, True]
    assert memory.is_shared(trained[0].weight, net[0].weight) and net[0].weight.requires_grad


@pytest.mark.parametrize("lora", [False, True])
def test_a_language_model_generates_and_is_saved(lora, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    net = base = transformers.GPT2LMHeadModel(config)
    if lora:
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
        net = peft.get_peft_model(copy.deepcopy(base), adapters)
    tokens, settings = torch.arange(1, 13).view(2, 6), net.config.to_dict()

    def next_token(output, target):
        return nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())

    run = fit(net, pf.optim.adam(0.05), next_token, (tokens, tokens + 1), epochs=3)
    trained = run.module()
    assert trained.get_input_embeddings().weight is trained.get_output_embeddings().weight
    trained.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path) if lora else type(base).from_pretrained(tmp_path)
    expected = run.model.apply(run.model.params, run.model.buffers, pf.random.key(0), tokens, train=False)[0]
    assert_close(loaded(tokens).logits, expected.logits, 1e-6)
    assert not net.eval()(tokens).logits.allclose(expected.logits) and net.config.to_dict() == settings
    assert trained.generate(tokens, max_new_tokens=1)[:, -1].equal(expected.logits[:, -1].argmax(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5), nn.utils.parametrizations.weight_norm(nn.Linear(5, 3))
        self.penalty = self.lstm.weight_hh_l0.sum()

    def forward(self, x):
        return self.head(self.lstm(x[None])[0][0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent().double(),
        lambda: torch.compile(network(), backend="eager"),
        lambda: pf.normalize_input(pf.normalize_input(pf.from_module(network()), 1, 2), [1, 2, 3, 4], 3),
    ],
)
def test_the_module_computes_what_the_model_does(make):
    run, (x, _) = fit(make(), epochs=1), points(5)
    assert_close(run.module()(x), torch.from_numpy(pf.predict(run.model, x)))


def test_a_module_that_normalizes_can_be_pickled():
    module, (x, _) = pf.normalize_input(pf.from_module(network()), 1, 2).module(), points(5)
    assert_close(pickle.loads(pickle.dumps(module))(x), network()((x - 1) / 2))


def test_what_cannot_become_a_module_is_refused():
    model = pf.from_module(net := network())
    with pytest.raises(pf.ConfigError, match="not made from"):
        pf.Model(model.params, {}, model.apply).module()
    net.lock = threading.Lock()
    with pytest.raises(pf.ConfigError, match=r"cannot be copied.*load_state_dict"):
        model.module()
    net[2] = nn.Linear(8, 5)
    with pytest.raises(pf.ConfigError, match=r"2\.bias"):
        model.module()
