"""Every refusal is a `PurefitError`, of a class that users can name."""

import ast
from pathlib import Path

import pytest
import torch

import purefit as pf
from purefit import errors

LIBRARY = Path(pf.__file__).parent
# Python's own protocols, errors that the compiler catches, and a stand-in for torch's own check of labels.
NOT_REFUSALS = {
    "__main__.py": {"SystemExit"},
    "losses.py": {"NotImplementedError"},
    "unsummed.py": {"NotImplementedError"},
    "loop/hooks/trackers/tracker.py": {"NotImplementedError"},
    "translation/corpus/cache.py": {"IndexError"},
    "_internal/dynamo.py": {"AttributeError"},
    "compiler/cpu/codegen.py": {"ValueError"},
    "compiler/cpu/libraries.py": {"ValueError"},
    "compiler/cpu/operators.py": {"NotImplementedError"},
}


def test_every_class_is_public():
    classes = [x for x in vars(errors).values() if isinstance(x, type) and issubclass(x, Exception)]
    assert all(getattr(pf, one.__name__) is one for one in classes)
    assert [one for one in classes if not issubclass(one, pf.PurefitError)] == [pf.EagerWarning]


def test_the_library_raises_no_builtin_error():
    found = {}
    for path in LIBRARY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            raised = getattr(node.exc, "func", node.exc) if isinstance(node, ast.Raise) else None
            if isinstance(raised, ast.Name) and raised.id in __builtins__:
                found.setdefault(path.relative_to(LIBRARY).as_posix(), set()).add(raised.id)
    assert found == NOT_REFUSALS


@pytest.mark.parametrize(
    ("mistake", "builtin"),
    [
        (lambda: pf.optim.adam(-1.0), ValueError),
        (lambda: pf.data.batches(torch.ones(3), 0), ValueError),
        (lambda: pf.tree.match({"a": 1}, "b"), ValueError),
        (lambda: pf.checkpoint.save("nowhere", -1, {}), ValueError),
        (lambda: pf.evaluate(torch.nn.Linear(2, 3), "mse", (torch.ones(4, 2), torch.ones(4, 2))), ValueError),
        (lambda: pf.from_module("net"), TypeError),
        (lambda: pf.random.split(0), TypeError),
        (lambda: pf.init_state({"w": torch.arange(3)}, pf.optim.sgd(0.1)), TypeError),
        (lambda: pf.data.batches(torch.ones(3), 1)[-1], IndexError),
    ],
)
def test_a_refusal_is_also_the_builtin_error_of_its_kind(mistake, builtin):
    with pytest.raises(pf.PurefitError) as caught:
        mistake()
    assert isinstance(caught.value, builtin)
