"""Every use of torch's private names, so that a new release of torch can break this file alone."""

import functools
import re
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

TRACES_DEEPCOPY = torch.__version__ >= "2.13"
CHECKPOINT = "tag_activation_checkpoint"  # the name under which a traced `checkpoint` reaches a mode


def run_while_tracing(fn: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def inside_transform() -> bool:
    """Whether a `torch.func` transform, such as `grad` or `vmap`, encloses the caller."""
    return torch._C._are_functorch_transforms_active()


@run_while_tracing
def inside_vmap() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or []
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in levels)


@run_while_tracing
def inside_grad() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or []
    return any(level.key() == torch._C._functorch.TransformType.Grad for level in levels)


@run_while_tracing
def inside_traced_checkpoint() -> bool:
    tracers = _traced_graph().tracers
    return any(getattr(tracer.source_target, "__name__", "") == CHECKPOINT for tracer in tracers)


def is_free_to_read(tensor: torch.Tensor) -> bool:
    """Whether Python can have the value of `tensor` with no wait, and no trace or transform misses it."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return False
    return not (inside_transform() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def has_hooks(module: torch.nn.Module) -> bool:
    shared = torch.nn.modules.module
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raise unless `condition` holds, without making the host wait for a GPU."""
    torch._assert_async(condition, message)


@run_while_tracing
def traced_host_randomness() -> bool:
    """Whether the code that Dynamo has traced so far drew from Python's or NumPy's global generator."""
    output = _traced_graph()
    modules = (getattr(getattr(node.target, "f", None), "__module__", "") for node in output.graph.nodes)
    return bool(output.random_calls) or "torch._numpy.random" in modules


@run_while_tracing
def show_to_modes(pattern: str) -> bool:
    """Have Dynamo hand torch's functions with such names to a `TorchFunctionMode`, as eager code does.

    Its own list lacks `randn_like`, `normal` and others, which would slip past the mode in silence.
    """
    from torch._dynamo.variables.torch import get_overridable_functions

    members = [*vars(torch).items(), *vars(torch.nn.functional).items()]
    get_overridable_functions().update(
        x for name, x in members if re.fullmatch(pattern, name) and callable(x)
    )
    return True


def _check_padding_mask(mask: torch.Tensor, length: int, batch_size: int) -> None:
    if mask.shape[0] != batch_size or mask.shape[1] != length:
        torch.nn.functional._check_key_padding_mask(mask, length, batch_size)  # type: ignore[attr-defined]


# For names in `torch.nn.functional`. Dynamo refuses a check whose message closes over a tensor.
TRACEABLE_CHECKS = {"_check_key_padding_mask": _check_padding_mask}


def unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return unwrap_module(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrap_module(inner)


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def own_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """The parameters and buffers of this layer alone, with those that are `None`."""
    return {**module._parameters, **module._buffers}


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


@run_while_tracing
def forget_traced_attributes(layer_ids: tuple[int, ...]) -> bool:
    """Drop what the code traced so far assigned to these layers, which Dynamo would repeat on each call."""
    assignments = _traced_graph().side_effects.store_attr_mutations
    for owner in assignments:
        if id(getattr(owner, "value", None)) in layer_ids:
            assignments[owner].clear()
    return True


def traced_attributes(owner: Any) -> list[str]:
    """The names in `vars(owner)`, which the Dynamo of torch 2.11 cannot list."""
    return _attributes_of_owner().split()


@run_while_tracing
def _attributes_of_owner() -> str:
    from torch._dynamo.variables import DeletedVariable

    output = _traced_graph()
    owner = output.current_tx.symbolic_locals["owner"].realize()  # only constants can be arguments
    assigned = output.side_effects.store_attr_mutations.get(owner, {})
    values = getattr(owner.value, "__dict__", {}) | assigned
    return " ".join(name for name, value in values.items() if type(value) is not DeletedVariable)


def _traced_graph() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def may_be_recomputed() -> bool:
    """Whether the caller could be inside a checkpointed block, in its first run or its second."""
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return hooked or not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1


def enable_saved_tensor_hooks() -> None:
    """A trace that fails inside `torch.func.grad` leaves them off, and checkpointing needs them."""
    torch._C._autograd._saved_tensors_hooks_enable()


def next_node_number() -> int:
    """Autograd numbers the nodes of its graphs as it makes them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def set_deterministic(mode: bool, warn_only: bool) -> None:
    """`torch.use_deterministic_algorithms`, without its side effect on Inductor's configuration."""
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


class GeneratedCall(NamedTuple):
    code: Callable[[list[Any]], Any]
    arguments: list[Any]
    results: Any


@contextmanager
def generated_calls() -> Iterator[list[GeneratedCall]]:
    """A list that fills with the calls of Inductor's generated code."""
    from torch._inductor.output_code import CompiledFxGraph

    calls: list[GeneratedCall] = []
    call = CompiledFxGraph.__call__

    def noted(self: Any, inputs: Any) -> Any:
        arguments = list(inputs)  # the code empties its list
        calls.append(GeneratedCall(self.current_callable, arguments, call(self, inputs)))
        return calls[-1].results

    CompiledFxGraph.__call__ = noted  # type: ignore[method-assign]
    try:
        yield calls
    finally:
        CompiledFxGraph.__call__ = call  # type: ignore[method-assign]


def new_buffer(*form: Any) -> torch.Tensor:
    """What generated code allocates for a size, a stride and a dtype."""
    return torch._C._dynamo.guards._empty_strided_cpu(*form)  # type: ignore[attr-defined]


_LIBRARY_KERNELS = ("mm", "addmm", "bmm", "baddbmm")  # generated code calls them with `out=`
_CHECKS = ("assert_size_stride", "assert_alignment")
_PLUMBING = {"clear", "torch", "extern_kernels", "empty_strided_cpu", "reinterpret_tensor", *_CHECKS}


def only_launches_kernels(code: Any) -> bool:
    """Whether generated CPU code does nothing but allocate buffers and have kernels write to them."""
    if not hasattr(code, "__code__"):
        return False
    others = set(code.__code__.co_names) - _PLUMBING - set(_LIBRARY_KERNELS)
    return all(
        name.startswith(("cpp_fused", "_tensor_constant")) or isinstance(vars(torch).get(name), torch.dtype)
        for name in others
    )


def redirected(code: Any, allocate: Callable[..., Any], launch: Callable[..., Any]) -> Any:
    """Such code without its checks. It calls `allocate` for `new_buffer`, and `launch(kernel, ...)`."""
    known = code.__globals__
    library = {name: functools.partial(launch, getattr(torch, name)) for name in _LIBRARY_KERNELS}
    names = {
        **{name: functools.partial(launch, known[name]) for name in known if name.startswith("cpp_fused")},
        **dict.fromkeys(_CHECKS, lambda *form: None),
        "extern_kernels": types.SimpleNamespace(**library),
        "empty_strided_cpu": allocate,
    }
    changed = types.FunctionType(code.__code__, known | names)
    return types.MethodType(changed, code.__self__) if isinstance(code, types.MethodType) else changed


def mark_any_length(vector: torch.Tensor) -> None:
    """Have the graph that is compiled for `vector` serve all lengths."""
    import torch._dynamo

    torch._dynamo.maybe_mark_dynamic(vector, 0)


class CacheFolders(NamedTuple):
    root: Path
    locks: Path
    headers: Path  # precompiled; they stay in the temporary folder wherever the rest is moved


def cache_folders() -> CacheFolders:
    """Where Inductor keeps what it builds."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    root = Path(cache_dir())
    return CacheFolders(root, root / "locks", Path(default_cache_dir(), "precompiled_headers"))


def choose_instruction_set() -> None:
    """Have Inductor test now which vector instructions it can use. It keeps the answer for the process."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    pick_vec_isa()


def forget_builds() -> None:
    """Have Inductor look on the disk again for each library. It remembers a build's error otherwise."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    CppPythonBindingsCodeCache.cache.clear()


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def build_library(source: str) -> Path:
    """Compile C++ as Inductor compiles its own kernels, with their flags, headers and cache."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    entry = CppPythonBindingsCodeCache.load_pybinding([], source + '\nextern "C" void kernel() {}')
    return Path(entry.__self__.__file__)


def graph_pass(rewrites: Sequence[Callable[[torch.fx.Graph], None]], files: list[str]) -> Any:
    """An Inductor pass that makes `rewrites` in turn. Its results are cached until one of `files` changes."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Rewrites(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            for rewrite in rewrites:
                rewrite(graph)

        def uuid(self) -> Any:
            return get_hash_for_files((__file__, *files)), [rewrite.__name__ for rewrite in rewrites]

    store_operator()  # registered before Inductor collects its lowerings
    return Rewrites()


def add_nodes(before: torch.fx.Node, fn: Callable[..., torch.Tensor], *inputs: Any) -> Any:
    """Add the operations of `fn(*inputs)` to a graph that is about to be lowered. Gives the result's node."""
    from torch._inductor.pattern_matcher import fwd_only

    values = [one.meta["val"] for one in inputs]
    with values[0].fake_mode:
        traced = fwd_only(lambda *args: fn(*args), values).graph
    known = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with before.graph.inserting_before(before):
        result = before.graph.graph_copy(traced, known)
    return result[0] if isinstance(result, (list, tuple)) else result


def store_operator() -> Any:
    """The operator that makes Inductor store a value."""
    import torch._inductor.test_operators

    return torch.ops._inductor_test.realize.default


def assert_operator() -> Any:
    """What `assert_on_device` is in a graph."""
    return torch.ops.aten._assert_async.msg


def onednn_linear() -> Any:
    """`(x, weight, bias, activation, its numbers, its algorithm)` on dense tensors. It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise.default


def is_recompile_limit(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def is_compile_failure(error: Exception) -> bool:
    """Whether `error` came from tracing or compiling a function, so that none of it has run."""
    # Dynamo's own failed assertions come out as they are, and only their frames show where from.
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return (
        isinstance(error, torch._dynamo.exc.TorchDynamoException) or "torch._dynamo.convert_frame" in modules
    )


def failure_site(error: Exception) -> str | None:
    """The innermost line outside torch that was being traced when `error` was raised."""
    frames = getattr(error, "real_stack", None) or []
    outside = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])]
    return f"{outside[-1].filename}:{outside[-1].lineno}" if outside else None


def mark_static_address(tensor: torch.Tensor) -> None:
    """Let a CUDA graph read and write `tensor` where it lies."""
    import torch._dynamo

    torch._dynamo.mark_static_address(tensor, guard=False)


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether no view, array or autograd graph can see the memory of `tensor`."""
    storage = tensor.untyped_storage()  # itself one of the storage's two users
    holders = tensor._use_count()  # type: ignore[attr-defined]
    return holders == 1 and torch._C._storage_Use_Count(storage._cdata) == 2


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
