import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import purefit as pf
from purefit.compiler.cpu import products
from tests.compiler.cpu.programs import interpreted
from tests.helpers import assert_close, assert_identical


@pytest.mark.inductor
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_by_onednn_equal_torchs_in_every_layout(monkeypatch):
    def multiply(x, weight, bias, wide):
        linear, by_rows = torch.addmm(bias, x, weight.T), torch.addmm(wide, x, weight.T)
        return (
            linear,
            by_rows,
            wide @ weight,
            wide.T @ x,
            x.T @ wide,
            x[:, ::2] @ weight[::2, :64].T,
            x[:2] @ weight.T,
        )

    keys = pf.random.split(pf.random.key(0), 4)
    args = [
        pf.random.normal(*pair) for pair in zip(keys, [(256, 128), (320, 128), 320, (256, 320)], strict=True)
    ]
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    jitted = pf.jit(multiply)
    first = jitted(*args)
    with torch.profiler.profile() as profile:
        assert_identical(jitted(*args), first)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 5
    assert_close(first, multiply(*args), 1e-4)


@pytest.mark.inductor
def test_a_convolutional_network_has_torchs_gradient_with_ties_and_ragged_tiles():
    torch.manual_seed(0)
    first = (
        nn.MaxPool2d((1, 2)),
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d((3, 2)),
    )
    ragged, overlapping = nn.MaxPool2d(2), nn.MaxPool2d(2, 1)
    net = nn.Sequential(*first, nn.Conv2d(4, 4, 1), ragged, overlapping).double()
    model, key = pf.from_module(net), pf.random.key(0)
    x = pf.random.bernoulli(key, 0.3, (3, 1, 15, 16)).double() + 100  # many ties, and a mean far from zero

    def loss_fn(inputs, buffers, batch, key):
        output, buffers = model.apply(inputs[0], buffers, key, inputs[1], train=True)
        return pf.Loss(output.square().sum(), 1, buffers)

    arguments = (model.params, x), model.buffers, None, key
    operations = pf.trace(pf.gradient(loss_fn), *arguments).operations
    grads, loss = pf.jit(pf.gradient(loss_fn))(*arguments)
    (total := net(x.requires_grad_()).square().sum()).backward()
    assert_close(grads, ({name: leaf.grad for name, leaf in net.named_parameters()}, x.grad), 1e-8)
    assert_close((loss.total, loss.buffers), (total.detach(), dict(net.named_buffers())), 1e-10)
    # Only the ragged and the overlapping pooling are left to torch.
    assert operations.count("aten.max_pool2d_with_indices.default") == 2


@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.booleans(), st.sampled_from([1, 3]))
def test_a_wide_or_depthwise_convolution_gets_its_weights_gradient_from_patches(
    side, stride, padding, bias, groups
):
    def loss_fn(inputs, *unused):
        return pf.Loss(
            functional.conv2d(*inputs, stride=(stride, 1), padding=(padding, 1), groups=groups)
            .square()
            .sum(),
            1,
        )

    channels = 32 if groups == 1 else 3
    shapes = [(2, 3, 4, 3), (channels, 3 // groups, side, 2), (channels,)][: 2 + bias]
    arguments = [torch.randn(shape, dtype=torch.float64) for shape in shapes], {}, None, pf.random.key(0)
    program = pf.trace(grad_fn := pf.gradient(loss_fn), *arguments)
    assert "aten.unfold.default" in program.operations
    assert_close(interpreted(program, arguments), grad_fn(*arguments))


@pytest.mark.inductor
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_picking_one_of_a_few_places_equals_torchs_and_checks_the_index(dim):
    def pick(x, index):
        return x.gather(dim, index), x.scatter(dim, index, -1.0), torch.bmm(x[:, :, :1], x[:, :1])

    x = pf.random.normal(pf.random.key(0), (3, 4, 5))
    index = x.argmin(dim, keepdim=True)
    x.scatter_(dim, x.argmax(dim, keepdim=True), torch.inf)  # a product with a mask would make NaN of it
    jitted = pf.jit(pick)
    assert not any(name in str(pf.trace(pick, x, index)) for name in ("gather", "scatter", "bmm"))
    assert_identical(jitted(x, index), pick(x, index))
    with pytest.raises(RuntimeError, match="out of bounds"):
        jitted(x, index + 5)
