from purefit.compiler.arguments import flatten
from purefit.compiler.executable import Executable
from purefit.compiler.lowering import Options


def interpreted(program, arguments):
    """The results of a program that the CPU's passes have rewritten, with no code generated."""
    return Executable(program, Options(backend="eager"), {})(flatten((arguments, {})).tensors)
