import pytest

from purefit.loop.hooks.scores import direction


@pytest.mark.parametrize("name", ["l1", "binary_f1", "binary_precision", "binary_recall"])
def test_built_in_scores_need_no_mode(name):
    assert direction(name, None) == direction(f"val_{name}", None) == ("min" if name == "l1" else "max")
