"""What a program for a GPU holds. The meta device takes the same branches, and has no value to read back."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import purefit as pf
from purefit.compiler import lowering, operators, regions
from purefit.compiler.cuda import replay
from purefit.compiler.layouts import Layout
from tests.compiler.cuda import cases, stand_in
from tests.helpers import fold
from tests.module.common import Net, training, untouched


@pytest.fixture(autouse=True)
def _as_gpu(monkeypatch):
    stand_in.as_gpu(monkeypatch, "meta")


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def layouts(program):
    return [one for node in program.graph.nodes if isinstance(one := node.meta.get("layout"), Layout)]


def can_be_a_graph(program):
    """It mixes no devices, and reads no value back."""
    return replay.suits(lowering.Plan(program.graph, [], {}))


def test_a_program_that_needs_the_host_is_no_graph():
    assert can_be_a_graph(pf.trace(torch.sin, blank(3)))
    assert not can_be_a_graph(pf.trace(lambda x: (x.sin(), torch.ones(3).cos()), blank(3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_DEVICE_TYPE", "cpu")
        labels = torch.arange(3)  # the CPU checks them, and a graph could not wait for that
        assert can_be_a_graph(pf.trace(torch.neg, labels))
        assert not can_be_a_graph(pf.trace(lambda x: functional.one_hot(x, 3), labels))


@pytest.mark.parametrize("shape", [(5,), (5, 6)])
def test_cross_entropy_of_each_position_takes_no_kernel_that_varies(shape):
    step, state = training((nn.Conv1d if len(shape) == 1 else nn.Conv2d)(2, 3, 1).to("meta"), "cross_entropy")
    program = pf.trace(step, state, (blank(4, 2, *shape), blank(4, *shape, dtype=torch.int64)))
    assert can_be_a_graph(program) and not [name for name in program.operations if "nll_loss2d" in name]


def test_a_translation_update_has_few_launches_outside_its_graphs():
    step, state, batch = cases.translation("meta")
    jitted = pf.jit(step, donate=True, dynamic=False)
    state = fold(jitted, state, [batch] * 2)
    with stand_in.Launches() as launches:
        jitted(state, batch)
    assert launches.counts.pop("replay") == 7  # two splits of keys, four micro-batches and the update
    assert launches.counts.total() <= 21, launches.counts


def test_the_moving_average_adds_no_region_to_the_update_of_a_leaf():
    def count(leaves):
        optimizer = pf.optim.chain(pf.optim.adamw(), pf.optim.moving_average())
        params = [blank(100) for _ in range(leaves)]
        program = pf.trace(optimizer.update, pf.tree.copy(params), optimizer.init(params), params)
        return len(regions.schedule(program.graph, operators.is_fusible, split=True))

    assert count(5) - count(2) == 3


@pytest.mark.parametrize("recompute", [lambda fn: fn, pf.remat], ids=["stored", "remat"])
def test_attention_with_dropout_is_one_operation_each_way_and_has_no_scores(recompute):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.1, batch_first=True, device="meta")
    net = Net(lambda self, x: recompute(self.layer)(x, src_key_padding_mask=x[..., 0] > 0), layer=layer)
    step, state = training(net)
    with untouched(nn.Identity()):
        program = pf.trace(step, state, (blank(2, 1000, 16), blank(2, 1000, 16)))
    own = [name.split(".")[1] for name in program.operations if name.startswith("purefit")]
    assert own == ["dropout_attention"] * (1 + (recompute is pf.remat)) + ["dropout_attention_backward"]
    assert max(one.numel for one in layouts(program)) < 1000**2
    # On the meta device alone, torch's checkpoint does not put the CPU's generator back.
    assert can_be_a_graph(program) or recompute is pf.remat


def test_attention_with_dropout_takes_any_length():
    def forward(self, x):
        return functional.scaled_dot_product_attention(*[self.layer(x)[:, None]] * 3, None, 0.1, True)[:, 0]

    step, state = training(Net(forward, layer=nn.Linear(8, 8, device="meta")))
    jitted = pf.jit(step, dynamic=True)
    program = pf.trace(jitted, state, (blank(3, 10, 8), blank(3, 10, 8)))
    assert program.symbols and "purefit.dropout_attention.default" in program.operations
    assert all(program.admits([*pf.tree.leaves(state), *[blank(3, length, 8)] * 2]) for length in (7, 300))
    fold(jitted, state, [(blank(3, length, 8), blank(3, length, 8)) for length in (10, 7, 300)])


@pytest.mark.parametrize(("device", "transformed"), [("meta", False), ("meta", True), ("cpu", False)])
def test_attend_is_torchs_fused_attention_off_the_cpu(device, transformed):
    masks = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            masks.extend([args[3]] if func is functional.scaled_dot_product_attention else [])
            return func(*args, **kwargs or {})

    x, mask = torch.ones(2, 3, 5, 8, device=device), torch.ones(5, 1, dtype=torch.bool, device=device)
    attend = torch.func.vmap(pf.nn.attend, (0, 0, 0, None)) if transformed else pf.nn.attend
    with Watch():
        attend(x, x, x, mask)
    # Its kernels want four axes, and the last one dense.
    expected = [((1, 1, 5, 5), 1)] if device == "meta" and not transformed else []
    assert [(one.shape, one.stride(-1)) for one in masks] == expected


@pytest.mark.parametrize("draw", [lambda key: pf.random.uniform(key, 100, -0.3, 0.9), "uniform_"])
def test_no_sum_could_be_fused_with_the_product_of_a_uniform_draw(draw):
    model = pf.from_module(Net(lambda self, x: x.clone().uniform_(-0.3, 0.9), w=nn.Parameter(blank(1))))
    fn = draw if callable(draw) else lambda key: model.apply(model.params, {}, key, blank(100), train=True)[0]
    nodes = pf.trace(fn, pf.random.key(0, "meta")).graph.nodes
    [shifted] = [x for x in nodes if operators.name_of(x) == "add" and x.args[1] == -0.3]
    assert operators.name_of(shifted.args[0]) == "clamp"
