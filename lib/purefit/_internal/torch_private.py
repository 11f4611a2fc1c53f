"""Every use of torch's private names, so that a new release of torch can break this file alone.

tests/_internal/test_torch_private.py has a test for each, and fails if another file uses one.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
GLOBAL_HOOKS = [
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
]
COMPILED_MODULE = "_orig_mod"  # the name under which `torch.compile` keeps the module that it wraps


def inside_transform() -> bool:
    """Whether a `torch.func` transform, such as `grad` or `vmap`, encloses the caller."""
    return torch._C._are_functorch_transforms_active()


def has_dispatch_mode() -> bool:
    """Whether something sees each of ATen's operations, as `make_fx` does."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """The parameters and buffers of this layer alone, with those that are `None`."""
    return {**module._parameters, **module._buffers}


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The tables of the hooks that see its calls. They stay the same objects as hooks come and go."""
    return [module._forward_hooks, module._forward_pre_hooks, *GLOBAL_HOOKS]


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The layer's own table of them."""
    return module._modules


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The layer's own table of them."""
    return module._buffers


def swap_tensors(module: torch.nn.Module, tensors: dict[str, Any]) -> dict[str, Any]:
    """Make `tensors` a layer's `own_tensors`, and return those that it had."""
    previous = own_tensors(module)
    for name in previous:
        slots: Any = module._parameters if name in module._parameters else module._buffers
        if name in tensors:
            slots[name] = tensors[name]
        else:
            del slots[name]
    return previous


def shallow_copy(
    module: torch.nn.Module, of_tensor: Callable[[Any], Any], of_child: Callable[[Any], Any]
) -> torch.nn.Module:
    """A layer with the same attributes and hooks, and with these functions of its tensors and children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    for table, fn in ("_parameters", of_tensor), ("_buffers", of_tensor), ("_modules", of_child):
        vars(twin)[table] = {name: None if x is None else fn(x) for name, x in vars(module)[table].items()}
    return twin


def saved_tensor_hook() -> Any:
    """The innermost hook on the tensors that autograd saves, or `None`. Checkpointing sets one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def node_number(node: torch.autograd.graph.Node) -> int:
    """Autograd numbers the nodes of its graphs as it makes them."""
    return node._sequence_nr()


def renumber_node(node: Any, number: int) -> None:
    """Of the nodes that are ready in a backward pass, that with the highest number runs first."""
    node._set_sequence_nr(number)


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def running_node() -> torch.autograd.graph.Node | None:
    """The node whose backward pass encloses the caller."""
    return torch._C._current_autograd_node()


def are_sole_owners(tensors: list[Tensor]) -> bool:
    """Whether no view, array or autograd graph can see the memory of any of them."""
    storages = list(map(Tensor.untyped_storage, tensors))  # each is itself one of its two users
    users = map(torch._C._storage_Use_Count, map(attrgetter("_cdata"), storages))
    holders = map(Tensor._use_count, tensors)  # type: ignore[attr-defined]
    return {1}.issuperset(holders) and {2}.issuperset(users)


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares the memory of `tensor` until either is written to, or asked for its `data_ptr`."""
    return torch._lazy_clone(tensor)


def is_lazy_clone(tensor: Tensor) -> bool:
    """True of both sides."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def address(tensor: Tensor) -> int:
    """That of its storage. Asking ends no sharing."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def unshared_alias(tensor: Tensor) -> Tensor:
    """The memory of a lazy clone as an ordinary tensor, which nobody may write to."""
    size = tensor.untyped_storage().nbytes()
    storage: Any = torch._C._construct_storage_from_data_pointer(address(tensor), tensor.device, size)
    storage.owner = lazy_clone(tensor.detach())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensor_hooks(tensors: Iterable[Tensor]) -> list[tuple[Any, Any]]:
    """For each, the dicts of `register_hook` and `register_post_accumulate_grad_hook`, or `None`."""
    with torch._C.DisableTorchFunction():
        return [(x._backward_hooks, x._post_accumulate_grad_hooks) for x in tensors]


def function_of(node: torch.autograd.graph.Node) -> type | None:
    """The `autograd.Function` whose backward pass `node` is, if it is one's."""
    return getattr(node, "_forward_cls", None)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def write_counts(tensors: list[Tensor]) -> list[int]:
    return list(map(attrgetter("_version"), tensors))


def same_layouts(tensors: list[Tensor]) -> Callable[..., bool]:
    """A function that tells whether as many tensors have the classes, layouts and devices of these."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# `(shape, stride, dtype)` and `(base, shape, stride, offset from the base's)`, with no checks or dispatch.
empty_on_cpu: Any = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
view_of: Any = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def local_tensor(sharded: Any) -> Tensor:
    """The very tensor that a `DTensor` holds. `to_local` may give a view of it."""
    return sharded._local_tensor


def with_local_tensor(sharded: Any, rows: Tensor) -> Tensor:
    """A `DTensor` like this one that holds `rows` itself. `from_local` would hold a view of them."""
    return type(sharded)(rows, sharded._spec, requires_grad=False)


def without_storage(kind: type, like: Tensor, device: torch.device) -> Any:
    """A tensor of a subclass that handles each of ATen's operations, with the layout of `like`."""
    make: Any = Tensor._make_wrapper_subclass
    return make(kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device)


def without_subclass_functions() -> AbstractContextManager[Any]:
    """Within it, no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def uncounted_writes(tensors: tuple[Tensor, ...]) -> AbstractContextManager[Any]:
    """When it ends, each tensor has the `write_count` that it had before."""
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def unseen_by_modes() -> AbstractContextManager[Any]:
    """Within it, no dispatch mode sees an operation, so no trace records it."""
    return torch._C._DisableTorchDispatch()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def zero_all(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def scaled_all(tensors: list[Tensor], factor: Tensor) -> Sequence[Tensor]:
    return torch._foreach_mul(tensors, factor)


def increment_all(counts: list[Tensor]) -> None:
    torch._foreach_add_(counts, 1)


def fused_adam(
    params: list[Tensor],
    grads: list[Tensor],
    slots: list[list[Tensor]],
    count: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    *,
    decouples: bool,
) -> None:
    """Update number `count`, in place. `slots` are the means, the squares and, for AMSGrad, the peaks.

    The kernel ignores strides, so each parameter's tensors must be dense and laid out alike.
    """
    kernel = torch._fused_adamw_ if decouples else torch._fused_adam_
    means, squares, peaks = (*slots, [])[:3]
    settings: Any = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay, "eps": eps}
    counts = [count] * len(params)
    kernel(params, grads, means, squares, peaks, counts, amsgrad=bool(peaks), maximize=False, **settings)
    torch.autograd.graph.increment_version([*params, *means, *squares, *peaks])  # which the kernel does not


def fused_sgd(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
) -> None:
    """As `fused_adam`. Without momentum, there are no `velocities`."""
    settings: Any = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "dampening": dampening}
    torch._fused_sgd_(
        params, grads, velocities, nesterov=nesterov, maximize=False, is_first_step=False, **settings
    )
    torch.autograd.graph.increment_version([*params, *velocities])


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def optimizer_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """All but those by which a scheduler watches this instance's steps."""
    return {name: x for name, x in vars(optimizer).items() if name not in ("step", "_opt_called")}


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Without these marks, a scheduler's first step warns that it comes before the optimizer's."""
    owner: Any = weakref.ref(optimizer)  # a cycle would keep its state in memory

    @functools.wraps(method := type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        return method(owner(), *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    vars(optimizer).update(step=step, _opt_called=True)


def device_assertions() -> tuple[Any, Any]:
    """The operators that assert a boolean on its device, with a message and without."""
    return torch.ops.aten._assert_async.msg, torch.ops.aten._assert_async.default


def arguments_of(operator: Any) -> list[tuple[str, bool]]:
    """The name of each argument of an ATen operator, and whether the operator writes to it."""
    return [
        (one.name, bool(one.alias_info and one.alias_info.is_write)) for one in operator._schema.arguments
    ]


def onednn_linear() -> Any:
    """`(x, weight, bias, activation, its numbers, its algorithm)` on dense tensors. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default


def fake_mode(*, symbolic: bool = False) -> Any:
    """A mode whose tensors have shapes, strides and devices, but no values. Its import takes a second."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    if not symbolic:
        return FakeTensorMode()
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(
        shape_env=ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    )
    mode.cache_enabled = False  # to fill it takes as long again as the operation
    return mode


def python_shape_rules() -> AbstractContextManager[Any]:
    """Without it a few operators, padding among them, take rules in C++ that fix each size to a number."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def new_size_symbol(mode: Any, name: str, value: int) -> Any:
    """A SymPy symbol for a size of at least two, in a symbolic `fake_mode`. Branches go by its `value`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = mode.shape_env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    mode.shape_env.constrain_symbol_range(symbol, 2, 2**62)  # so `x[:]` is known to be all of `x`
    return symbol


def traced_size(mode: Any, expression: Any, value: Any) -> Any:
    """The `SymInt`, `SymFloat` or `SymBool` of an expression that has this `value`."""
    from torch.fx.experimental.sym_node import SymNode, wrap_node

    return wrap_node(SymNode(expression, mode.shape_env, type(value), value))


def size_conditions(mode: Any) -> list[Any]:
    """What code has taken to be true of the symbols of a `fake_mode`, as SymPy's expressions."""
    asserted = [one for some in mode.shape_env.deferred_runtime_asserts.values() for one in some]
    # Inductor also notes by which length it chose between two ways to sum. Both are right for any length.
    guards = [one for one in mode.shape_env.guards if "need_use_acc_helper" not in str(one.sloc)]
    return [one.expr for one in (*guards, *asserted)]


def size_as_python(expression: Any) -> str:
    """It may name `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


@contextmanager
def announced_as_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true. By it, code leaves out what no trace could follow."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


class CacheFolders(NamedTuple):
    root: Path
    locks: Path
    headers: Path  # precompiled; they stay in the temporary folder wherever the rest is moved


def cache_folders() -> CacheFolders:
    """Where Inductor keeps what it builds."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    root = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()).absolute()
    return CacheFolders(root, root / "locks", Path(default_cache_dir(), "precompiled_headers"))


def choose_instruction_set() -> None:
    """Have Inductor test now which vector instructions it can use. It keeps the answer for the process."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    pick_vec_isa()


def build_library(source: str) -> Path:
    """Compile C++ as Inductor compiles its own kernels, with their flags, headers and cache."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    entry = CppPythonBindingsCodeCache.load_pybinding([], source + '\nextern "C" void kernel() {}')
    return Path(entry.__self__.__file__)


def inductor_settings(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    """The options of `torch.compile`, for the length of a `with` block."""
    from torch._inductor import config

    return config.patch(settings)


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    """How to write ATen's operators in the few that Inductor generates code for."""
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def store_operator() -> Any:
    """An identity that makes Inductor store a value, and not compute it again for each reader."""
    import torch._inductor.test_operators

    return torch.ops._inductor_test.realize.default


def inductor_source(
    module: torch.fx.GraphModule, mode: Any, strides: list[tuple[Any, ...]], unaligned: Sequence[int] = ()
) -> str:
    """The Python module that Inductor would write for a decomposed graph whose results have these strides.

    `mode` is that of its fake inputs. It holds each kernel, and a function that calls them.
    The `unaligned` inputs may lie at any address.
    """
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    wanted = {"user_visible_output_idxs": list(range(len(strides))), "original_output_strides": strides}
    module.graph.output_node().meta.update(wanted)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), V.set_extern_kernel_nodes([]):
        lowering = GraphLowering(module, inputs, mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering):
            lowering.run(*inputs)
            lowering.unaligned_buffers.update(lowering.graph_input_names[index] for index in unaligned)
            return lowering.codegen()[0].value


def load_inductor_source(source: str) -> Callable[[list[Tensor]], Any]:
    """Compile what `inductor_source` gave, and return its function."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(source).call
