import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import purefit as pf
from tests.helpers import assert_close, assert_identical, mlp_params, problem

trees = st.recursive(
    st.integers(0, 9),
    lambda children: (
        st.dictionaries(st.sampled_from("abcd"), children, min_size=1)
        | st.lists(children, min_size=1, max_size=3)
        | st.tuples(children, children)
    ),
    max_leaves=12,
)


@given(trees, st.data())
def test_split_parts_the_paths_and_merge_undoes_it(tree, data):
    flat = pf.tree.flatten(tree)
    picked = data.draw(st.sets(st.sampled_from(sorted(flat))))
    chosen, rest = pf.tree.split(tree, picked.__contains__)
    assert pf.tree.flatten(chosen) == {path: flat[path] for path in picked}
    assert pf.tree.flatten(rest) == {path: flat[path] for path in flat.keys() - picked}
    assert pf.tree.merge(chosen, rest) == pf.tree.merge(rest, chosen) == tree


def test_a_glob_picks_whole_names_in_nested_and_flat_trees():
    flat = {"layer1.weight": 1, "layer10.weight": 2, "layer1.bias": 3}
    assert pf.tree.select(flat, "layer1") == {"layer1.weight": 1, "layer1.bias": 3}
    assert pf.tree.match(mlp_params(), ["*.bias", "output"]) == {
        "hidden.bias",
        "output.bias",
        "output.weight",
    }


def test_a_state_splits_by_field_name():
    _, state = problem()
    params, rest = pf.tree.split(state, "params")
    assert_identical(params.params, state.params)
    assert_identical(pf.tree.merge(params, rest), state)


def test_mistakes_name_the_path():
    with pytest.raises(ValueError, match="no path matches 'hiden'"):
        pf.tree.select(mlp_params(), "hiden")
    with pytest.raises(ValueError, match=r"'a\.b'"):
        pf.tree.merge({"a": {"b": 1}}, {"a": {"b": 2}})
    with pytest.raises(ValueError, match=r"two leaves have the path 'a\.b'"):
        pf.tree.flatten({"a.b": 1, "a": {"b": 2}})


def test_dicts_are_matched_by_path_and_not_by_order():
    assert pf.tree.map(lambda x, y: x - y, {"a": 1, "b": 20}, {"b": 10, "a": 1}) == {"a": 0, "b": 10}


def test_count_and_norm_are_those_of_one_vector():
    params = mlp_params()
    vector = torch.nn.utils.parameters_to_vector(pf.tree.leaves(params))
    assert pf.tree.count(params) == len(vector) == 41
    assert_close(pf.tree.norm(params), vector.norm())
    assert pf.tree.norm(torch.full((4,), 60000.0, dtype=torch.float16)) == 120000


def test_cast_leaves_integers_alone():
    cast = pf.tree.cast({"w": torch.ones(1), "n": torch.tensor(1), "name": "x"}, torch.bfloat16)
    assert (cast["w"].dtype, cast["n"].dtype, cast["name"]) == (torch.bfloat16, torch.int64, "x")


def test_stack_and_average():
    members = [{"w": torch.tensor([i, 2.0 * i]), "n": torch.tensor(i)} for i in (1, 2, 6)]
    assert pf.tree.stack(members)["w"].tolist() == [[1, 2], [2, 4], [6, 12]]
    assert_identical(pf.tree.average(members), {"w": torch.tensor([3.0, 6.0]), "n": torch.tensor(6)})


def test_the_table_counts_by_layer_and_shows_names_as_text():
    console = Console(record=True, width=100)
    console.print(pf.tree.table({**mlp_params(), "[bold]": torch.zeros(1000)}))
    rows = {line.split()[0]: line.split()[-1] for line in console.export_text().splitlines()}
    assert rows == {"layer": "parameters", "[bold]": "1,000", "hidden": "32", "output": "9", "total": "1,041"}
