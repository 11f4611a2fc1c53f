"""Each private name of torch's that we use does what we use it for. A release that changes one fails here."""

import ast
import ctypes
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import purefit as pf
from purefit._internal import torch_private
from purefit.compiler import operators

aten = torch.ops.aten


def test_no_other_file_uses_one():
    private = re.compile(r"torch[\w.]*\._(?!_)")
    for path in Path(pf.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        kinds = (ast.Attribute, ast.Import, ast.ImportFrom)
        found = [ast.unparse(x) for x in nodes if isinstance(x, kinds) and private.search(ast.unparse(x))]
        assert bool(found) == (path.name == "torch_private.py"), (path, found[:1])


def test_the_operators_that_we_name_exist():
    assert [name for name in operators.NAMED if not hasattr(aten, name)] == ["realize"]
    assert all(hasattr(aten, name) for name in ("_unsafe_view", "_reshape_alias", "_conj", "_conj_physical"))


def test_inside_transform():
    seen = []
    torch.func.vmap(lambda x: seen.append(torch_private.inside_transform()) or x)(torch.ones(1))
    assert (seen, torch_private.inside_transform()) == ([True], False)


def test_whether_a_profiler_listens():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_swapping_a_layers_tensors():
    layer = nn.BatchNorm1d(2)
    swapped = {name: x * 1 for name, x in torch_private.own_tensors(layer).items()}
    previous = torch_private.swap_tensors(layer, swapped)
    assert layer.weight is swapped["weight"] and layer.running_mean is swapped["running_mean"]
    assert isinstance(previous["weight"], nn.Parameter) and len(previous) == 5


def test_the_name_of_a_compiled_module():
    layer = nn.Identity()
    compiled = torch.compile(layer, backend="eager")
    assert dict(compiled.named_children()) == {torch_private.COMPILED_MODULE: layer}


def test_the_hook_on_saved_tensors():
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        assert torch_private.saved_tensor_hook() is torch.neg
    assert torch_private.saved_tensor_hook() is None


def test_the_tables_of_forward_hooks():
    tables = torch_private.forward_hooks(layer := nn.Identity())
    for register in (layer.register_forward_pre_hook, nn.modules.module.register_module_forward_hook):
        with register(print):
            assert any(tables)
        assert not any(tables)


def test_nodes_are_numbered_in_order():
    first = torch.ones(1, requires_grad=True).exp()
    assert torch_private.node_number(first.sin().grad_fn) == torch_private.node_number(first.grad_fn) + 1


def test_sole_ownership_and_the_count_of_writes():
    x = torch.ones(2)
    assert torch_private.are_sole_owners([x]) and torch_private.write_count(x.add_(1)) == 1
    assert torch_private.write_counts([x, torch.ones(2)]) == [1, 0]
    view = x.detach()
    assert not torch_private.are_sole_owners([torch.ones(2), x]) and not torch_private.are_sole_owners([view])


def test_the_arguments_of_an_operator():
    assert torch_private.arguments_of(aten.add_.Tensor) == [
        ("self", True),
        ("other", False),
        ("alpha", False),
    ]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_linear():
    result = torch_private.onednn_linear()(
        torch.tensor([[1.0, -2]]), torch.eye(2), torch.ones(2), "relu", [], ""
    )
    assert result.tolist() == [[2, 0]]


def test_a_dispatch_mode_sees_operators_on_fake_tensors():
    class Noting(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen = []
    with torch_private.fake_mode(), Noting():
        huge = torch.empty(2**20, 2**20).t()
        assert torch_private.has_dispatch_mode()
    assert not torch_private.has_dispatch_mode()
    assert huge.stride() == (1, 2**20) and huge.is_cpu and aten.t.default in seen


def test_symbolic_sizes_note_what_is_asked_of_them():
    mode = torch_private.fake_mode(symbolic=True)
    symbol = torch_private.new_size_symbol(mode, "length", 7)
    with mode:
        half = torch.empty(torch_private.traced_size(mode, symbol, 7))[::2].shape[0]
    assert half > 3
    [condition] = map(torch_private.size_as_python, torch_private.size_conditions(mode))
    assert [eval(condition, {str(symbol): length}) for length in (6, 7)] == [False, True]


def test_tensors_without_dispatch_and_the_comparison_of_their_layouts():
    x = torch_private.empty_on_cpu((2, 3), (1, 2), torch.int64).copy_(torch.arange(6).view(3, 2).T)
    assert torch_private.view_of(x[1], (2,), (2,), 1).tolist() == [2, 4]
    same = torch_private.same_layouts([y := x.cfloat()])
    others = [x, y.contiguous(), y[:1], y.conj(), y.to("meta"), y.clone().requires_grad_(), y.to_sparse()]
    assert same(y.clone()) and not any(map(same, others)) and not same(nn.Parameter(y, False))


def test_announcing_a_trace():
    with torch_private.announced_as_compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()


@pytest.mark.inductor
def test_inductor_builds_a_library_in_its_cache():
    torch_private.choose_instruction_set()
    path = torch_private.build_library('extern "C" int seven() { return 7; }')
    folders = torch_private.cache_folders()
    assert ctypes.CDLL(path).seven() == 7 and path.parents[1] == folders.root
    assert any(folders.headers.glob("*ch")) and folders.locks.is_dir()


@pytest.mark.inductor
def test_inductor_writes_kernels_for_the_strides_that_we_ask_for():
    store = torch_private.store_operator()
    table = torch_private.inductor_decompositions()
    module = make_fx(lambda x: [store(x.softmax(1)) + 1], table, tracing_mode="fake")(torch.ones(3, 5))
    with torch_private.inductor_settings({"cpp.descriptive_names": False}):
        source = torch_private.inductor_source(
            module, next(iter(module.graph.nodes)).meta["val"].fake_mode, [(1, 3)]
        )
    assert "softmax" not in module.code and "realize" in module.code
    assert re.search(r"\w+ = async_compile\.cpp_pybinding\(", source)
    assert "empty_strided_cpu((3, 5), (1, 3), torch.float32)" in source


def test_the_fused_kernels_update_in_place_and_count_the_write():
    param, mean, square, velocity, count = torch.ones(1), *map(torch.zeros, [1, 1, 1]), torch.tensor(0)
    torch_private.increment_all([count])
    grads = list(torch_private.scaled_all([torch.ones(1)], torch.tensor(2.0)))
    torch_private.fused_adam([param], grads, [[mean], [square]], count, 0.5, 0.5, 0.5, 1, 0, decouples=True)
    assert (param, mean, square, grads[0]) == (0, 1, 2, 2) and torch_private.write_count(mean)
    torch_private.fused_sgd([param], grads, [velocity], 1.0, 0.0, 0.5, 0.5, False)
    assert (param, velocity) == (-1, 1) and torch_private.write_count(velocity)


def test_an_optimizers_hooks_and_the_marks_that_a_scheduler_looks_for(recwarn):
    optimizer = torch.optim.SGD([torch.ones(1)])
    before, scheduler = vars(optimizer).copy(), torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_private.mark_stepped(optimizer)
    scheduler.step()
    assert not recwarn and torch_private.optimizer_attributes(optimizer).keys() == before.keys()
    assert not torch_private.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert torch_private.has_step_hooks(optimizer)


def test_a_lazy_clone_shares_its_memory_until_a_write():
    x = torch.arange(4.0)
    copy = torch_private.lazy_clone(x)
    assert torch_private.is_lazy_clone(x) and torch_private.address(copy) == torch_private.address(x)
    assert torch_private.unshared_alias(copy).data_ptr() == torch_private.address(x)
    copy.add_(1)
    assert x[0] == 0 and torch_private.address(copy) != torch_private.address(x)


def test_the_hooks_of_a_tensor_and_the_function_of_a_node():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    x.register_hook(torch.neg), x.register_post_accumulate_grad_hook(print)
    assert [list(table.values()) for table in torch_private.tensor_hooks([x])[0]] == [[torch.neg], [print]]
    assert [torch_private.function_of(y.grad_fn) for y in (Twice.apply(x), x * 2)] == [Twice, None]


def test_the_next_node_and_the_running_one():
    x, number, seen = torch.ones((), requires_grad=True), torch_private.next_node_number(), []
    (y := x.exp()).grad_fn.register_prehook(lambda grads: seen.append(torch_private.running_node()))
    y.backward()
    assert torch_private.node_number(y.grad_fn) == number
    assert (seen, torch_private.running_node()) == ([y.grad_fn], None)


def test_a_shallow_copy_of_a_layer_has_tables_of_its_own():
    twin = torch_private.shallow_copy(layer := nn.BatchNorm1d(2), torch.neg, id)
    assert torch_private.children_of(nn.Sequential(layer)) == {"0": layer}
    assert torch_private.buffers_of(twin)["running_var"].equal(-layer.running_var) and twin.eps == layer.eps


def test_zeroing_many_tensors():
    torch_private.zero_all(tensors := [torch.ones(2), torch.ones(())])
    assert not any(x.any() for x in tensors)


def test_copying_many_tensors_and_asserting_on_the_device():
    torch_private.copy_all(targets := [torch.zeros(1), torch.zeros(2)], [torch.ones(1), torch.ones(2)])
    assert torch.cat(targets).all()
    with pytest.raises(RuntimeError, match="why"):
        torch_private.device_assertions()[0](torch.tensor(False), "why")


def test_a_tensor_without_storage_and_operations_that_no_mode_sees():
    class Seen(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda cls, func, *arguments: torch.tensor(func is aten.neg.default))

    x = torch_private.without_storage(Seen, torch.ones(2, 3).T[1:], torch.device("cpu"))
    assert (x.shape, x.stride(), x.storage_offset()) == ((2, 2), (1, 3), 1) and x.neg()

    def fn(x):
        with torch_private.unseen_by_modes():
            torch.ones(1)
        return x.neg()

    assert [node.target for node in make_fx(fn)(torch.ones(1)).graph.nodes][1:-1] == [aten.neg.default]


def test_the_local_tensor_of_a_dtensor(monkeypatch):
    from torch.distributed.tensor import DTensor, Shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
        sharded = torch_private.with_local_tensor(
            DTensor.from_local(torch.ones(2), mesh, [Shard(0)]), rows := torch.zeros(2)
        )
        assert torch_private.local_tensor(sharded) is rows and (sharded + 1).full_tensor().equal(rows + 1)
    finally:
        torch.distributed.destroy_process_group()


def test_skipping_a_subclass_and_not_counting_writes():
    class Loud(torch.Tensor):
        __torch_function__ = classmethod(lambda *arguments, **named: "seen")

    x, plain = torch.ones(1).as_subclass(Loud), torch.ones(1)
    with torch_private.without_subclass_functions(), torch_private.uncounted_writes((plain,)):
        assert plain.add_(x).item() == 2
    assert (x.neg(), torch_private.write_count(plain)) == ("seen", 0)


def test_a_renumbered_node_runs_first():
    x, order = torch.ones((), requires_grad=True), []
    older, newer = torch_private.lazy_clone(x), x.clone()
    for y in (older, newer):
        y.grad_fn.register_prehook(lambda grads, y=y: order.append(y.grad_fn.name()))
    torch_private.renumber_node(older.grad_fn, 2**62)
    (older + newer).backward()
    assert order == ["LazyCloneBackward0", "CloneBackward0"]
