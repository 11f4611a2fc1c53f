"""Random numbers as a function of a key.

A key is one int64. Element `i` of a draw is an integer hash of the key and `i`, written as ordinary tensor
code, so it is the same eager, compiled and under `vmap`, and fuses into the code around it. The hashes are
not cryptographic. Use a key for one draw, and `split` or `fold_in` for more.
"""

from purefit.random.draws import bernoulli, dropout, normal, permutation, uniform
from purefit.random.keys import Key, Shape, bits, fold_in, key, split
from purefit.random.sampling import categorical, choice, randint, truncated_normal

__all__ = [
    "Key",
    "Shape",
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "dropout",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]
