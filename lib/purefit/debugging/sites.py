"""Where in a step an operation runs: in which pass, layer and line."""

import traceback
from dataclasses import replace

from torch import fx, nn

from purefit._internal import origins, torch_private
from purefit.debugging.culprit import Culprit
from purefit.module import scope


class Sites:
    """It must be asked about every operation of the step, in their order."""

    def __init__(self) -> None:
        self._of_nodes: dict[int, Culprit] = {}  # the operation that made each of autograd's nodes
        self._next_node = torch_private.next_node_number()
        self._paths: dict[nn.Module, dict[int, str]] = {}
        self._has_gradients = False

    def of(self, operation: str) -> Culprit:
        """That of the operation which is being dispatched."""
        line, layers = _stack()
        # Autograd makes an operation's node just before the operation runs.
        made = range(self._next_node, torch_private.next_node_number())
        self._next_node, node = made.stop, torch_private.running_node()
        if node is not None and not layers:  # checkpointing runs layers again inside the backward pass
            self._has_gradients = True
            forward = self._of_nodes.get(torch_private.node_number(node), Culprit(node.name(), "backward"))
            if torch_private.function_of(node) is not None:
                forward = replace(forward, operation=node.name(), line=line or forward.line)
            site = replace(forward, phase="backward")
        elif layers:
            site = Culprit(operation, "forward", "", self._path(layers), type(layers[0]).__name__, line=line)
        else:
            is_forward = made or scope.current() is not None or not self._has_gradients
            site = Culprit(operation, "forward" if is_forward else "update", line=line)
        self._of_nodes |= dict.fromkeys(made, site)
        return site

    def _path(self, layers: list[nn.Module]) -> str:
        """That of the innermost layer, in the outermost module that holds it."""
        for root in layers:
            if root not in self._paths:
                self._paths[root] = {
                    id(x): path for path, x in root.named_modules(prefix=type(root).__name__)
                }
        return next(filter(None, (self._paths[root].get(id(layers[0])) for root in reversed(layers))))


def _stack() -> tuple[str | None, list[nn.Module]]:
    """The user's innermost line and the running layers, innermost first, inside the step or backward pass.

    Hooks on the layers would tell too, but a module that has hooks takes another way through our code.
    """
    line, layers = None, []
    for frame, number in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in ("torch.autograd.graph", "purefit.debugging.search"):
            break
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, fx.GraphModule):  # generated code, such as an update in place
            continue
        if line is None and origins.of_namespace(frame.f_globals) == "user":
            line = f"{frame.f_code.co_filename}:{number}"
        if isinstance(owner, nn.Module):
            layers.append(owner)
    return line, layers
