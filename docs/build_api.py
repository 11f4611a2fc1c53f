"""Build api.md from the signatures and docstrings of the public names."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
PACKAGES = (
    "optim nn losses metrics data checkpoint hooks random tree sweep per_example distributed benchmarking"
)
SECTIONS = ["purefit", *(f"purefit.{name}" for name in [*PACKAGES.split(), "translation", "extend"])]


def public(module):
    """A module's `__all__` or, where it has none, the documented functions and classes that it defines."""
    own = [
        name
        for name, x in vars(module).items()
        if getattr(x, "__module__", "") == module.__name__ and x.__doc__
    ]
    names = getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]
    found = {name: inspect.unwrap(getattr(module, name)) for name in sorted(names, key=str.lower)}
    ours = {name: x for name, x in found.items() if getattr(x, "__module__", "").startswith("purefit")}
    return {name: x for name, x in ours.items() if inspect.isfunction(x) or inspect.isclass(x)}


def parameters(function):
    """As the source spells them, without types or `self`."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^self(, )?", "", ast.unparse(function.args))


def prose(node):
    """A docstring as Markdown: lists for its arguments, and its examples fenced."""
    blocks = []
    for block in (ast.get_docstring(node) or "").split("\n\n"):
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif block.startswith(("Args:", "Attributes:")):
            block = re.sub(
                r"^(\w+):", r"- `\1`:", textwrap.dedent(block.partition("\n")[2]), flags=re.MULTILINE
            )
        blocks.append(block)
    return "\n\n".join(blocks)


def entry(name, thing):
    [node] = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    if isinstance(node, ast.FunctionDef):
        return [f"### `{name}`", f"`{name}({parameters(node)})`", prose(node)]
    methods = {one.name: one for one in node.body if isinstance(one, ast.FunctionDef)}
    fields = [one.target.id for one in node.body if isinstance(one, ast.AnnAssign)]
    arguments = parameters(methods["__init__"]) if "__init__" in methods else ", ".join(fields)
    members = []
    for method, definition in methods.items():
        if not method.startswith("_"):
            is_property = isinstance(inspect.getattr_static(thing, method), property)
            call, summary = (
                "" if is_property else f"({parameters(definition)})",
                prose(definition).split("\n")[0],
            )
            members.append(f"- `.{method}{call}`" + (f": {summary}" if summary else ""))
    return [f"### `{name}`", f"class `{name}({arguments})`", prose(node), "\n".join(members)]


def build():
    titles = {section: re.sub(r"^purefit(?!\.translation)", "pf", section) for section in SECTIONS}
    links = ", ".join(f"[`{title}`](#{title.replace('.', '')})" for title in titles.values())
    blocks = ["# API reference", f"Built from the docstrings by `make api`. {links}."]
    for section, title in titles.items():
        blocks.append(f"## `{title}`")
        for name, thing in public(importlib.import_module(section)).items():
            blocks += entry(f"{title}.{name}", thing)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), "utf-8")
