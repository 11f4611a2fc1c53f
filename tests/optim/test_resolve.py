import pytest
import torch
from torch.optim import lr_scheduler

import purefit as pf
from purefit import optim
from tests.helpers import assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("float64")


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(3, 2, generator=generator) for name in ["w[0]", "w0", "w0.next", "idle"]}


def parameters():
    return pf.tree.map(torch.nn.Parameter, draw(0))


def one_group(named):
    return list(named.values())


def several_groups(named):
    frozen = torch.nn.Parameter(torch.ones(2, 2), requires_grad=False)
    return [
        {"params": [frozen, named["w0"]], "lr": 0.03, "label": "the user's own"},
        {"params": []},
        {"params": [named["w0.next"], named["w[0]"]], "weight_decay": 0.2},
    ]


def run_torch(optimizer, named, seeds):
    for seed in seeds:
        for name, grad in draw(seed).items():
            named[name].grad = grad
        optimizer.step()


def run_ours(optimizer, params, state, seeds):
    for seed in seeds:
        updates, state = optimizer.update(draw(seed), state, params)
        params = optim.apply_updates(params, updates)
    return params, state


INSTANCES = [
    ("SGD", {"foreach": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5, "maximize": True}),
    ("Adam", {"lr": torch.tensor(0.5).double(), "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {"amsgrad": True, "betas": (0.8, 0.7), "fused": True}),
    ("Adamax", {}),
    ("NAdam", {"decoupled_weight_decay": True}),
    ("RAdam", {"betas": (0.9, 0.9)}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {}),
    ("Muon", {}),
]


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("groups", [one_group, several_groups])
@pytest.mark.parametrize(("name", "options"), INSTANCES, ids=str)
def test_from_torch_and_back_equals_an_uninterrupted_run(name, options, groups, before):
    def start(named):
        return getattr(torch.optim, name)(groups(named), **options), named

    theirs, expected = start(parameters())
    run_torch(theirs, expected, range(10))

    theirs, named = start(parameters())
    run_torch(theirs, named, range(before))
    ours = optim.chain(optim.clip_by_value(100.0), optim.resolve(theirs, named, allow_stepped=before > 0))
    params = pf.tree.copy(named)
    state = optim.state_from_torch(theirs, ours.init(params), named) if before else ours.init(params)
    params, state = run_ours(ours, params, state, range(before, 7))
    saved, kept = optim.state_to_torch(theirs, state, named), pf.tree.copy(state)

    theirs, named = start(pf.tree.map(torch.nn.Parameter, params))
    theirs.load_state_dict(saved)
    run_torch(theirs, named, range(7, 10))
    assert_close(named, expected, 1e-10)
    assert_identical(state, kept)


def test_a_state_before_its_first_update_is_fresh_in_torch():
    named = parameters()
    sgd = torch.optim.SGD(named.values(), momentum=0.9, dampening=0.5)
    assert optim.state_to_torch(sgd, optim.resolve(sgd, named).init(draw(0)), named) == sgd.state_dict()


def test_changed_settings_reach_torch_and_others_keep_their_digits():
    named = {"w": torch.nn.Parameter(torch.ones(2, dtype=torch.float32))}
    adam = torch.optim.Adam(named.values())
    state = optim.with_hyperparameters(optim.resolve(adam, named).init(named), learning_rate=0.5, beta1=0.25)
    [group] = optim.state_to_torch(adam, state, named)["param_groups"]
    assert (group["lr"], group["betas"], group["eps"]) == (0.5, (0.25, 0.999), 1e-8)


def test_states_that_do_not_fit_are_refused():
    named = parameters()
    adam = torch.optim.Adam(named.values())
    with pytest.raises(ValueError, match="holds 0"):
        optim.state_to_torch(adam, optim.sgd().init(draw(0)), named)
    run_torch(adam, named, [1])
    named["idle"].grad = None
    adam.step()
    with pytest.raises(ValueError, match=r"different numbers of updates.*'idle' 1"):
        optim.state_from_torch(adam, optim.adam().init(draw(0)), named)


def test_a_parameter_in_no_group_has_no_state():
    named = parameters()
    state = optim.resolve(torch.optim.Adam(several_groups(named)), named).init(draw(0))
    assert not [path for path in pf.tree.flatten(state) if "idle" in path]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("AdamW", optim.adamw()),
        ({"name": "sgd", "lr": 0.1, "momentum": 0.9}, optim.sgd(0.1, 0.9)),
        ({"optim": "Lion", "learning_rate": 0.1, "betas": [0.5, 0.6]}, optim.lion(0.1, (0.5, 0.6))),
        ({"name": "adam", "maximize": True, "fused": True}, optim.chain(optim.negate(), optim.adam())),
        (optim.radam(), optim.radam()),
    ],
)
def test_names_and_dicts(spec, expected):
    assert_identical(
        *[run_ours(x, draw(0), x.init(draw(0)), [1, 2]) for x in (optim.resolve(spec), expected)]
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("adom", "'adom'; there are adadelta"),
        ({"lr": 0.1}, "'name' or 'optim'"),
        ({"name": "adam", "momentum": 0.9}, r"no option \['momentum'\]"),
        ({"name": "adam", "lr": 0.1, "learning_rate": 0.1}, "both"),
        (torch.optim.Adam, "call it"),
        (None, "not None"),
    ],
)
def test_bad_specs_are_named(spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.resolve(spec)


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Muon", {})])
def test_an_instance_that_has_stepped_goes_on_from_its_state(name, options):
    named = parameters()
    optimizer = getattr(torch.optim, name)(named.values(), **options)
    run_torch(optimizer, named, [1])
    ours, params = optim.resolve(optimizer, named), pf.tree.copy(named)
    run_torch(optimizer, named, [2, 3])
    assert_close(run_ours(ours, params, ours.init(params), [2, 3])[0], named)


@pytest.mark.parametrize("attach", [lr_scheduler.ConstantLR, lr_scheduler.ReduceLROnPlateau])
def test_an_instance_with_a_scheduler_is_refused(attach):
    named = parameters()
    scheduler = attach(torch.optim.SGD(named.values()))
    with pytest.raises(ValueError, match="scheduler"):
        optim.resolve(scheduler.optimizer, named)


def test_only_an_instance_that_ours_equals_gets_a_twin():
    class Tweaked(torch.optim.AdamW):
        pass

    named = parameters()
    plain, newer, hooked = (torch.optim.Adam(named.values()) for _ in range(3))
    newer.defaults["cautious"] = True
    hooked.register_step_pre_hook(lambda *args: None)
    assert repr(optim.resolve(plain, named)) == repr(optim.adam())
    for optimizer in (Tweaked(named.values()), newer, hooked):
        ours = optim.resolve(optimizer, named)
        assert repr(ours).startswith(f"adapted({type(optimizer).__name__}")
        with pytest.raises(TypeError, match="no twin"):
            optim.state_to_torch(optimizer, ours.init(draw(0)), named)


def test_an_instance_needs_its_own_modules_parameters():
    named = parameters()
    for kind in (torch.optim.SGD, torch.optim.LBFGS):
        with pytest.raises(ValueError, match="another module"):
            optim.resolve(kind(parameters().values()), named)
    with pytest.raises(TypeError, match="needs named_parameters"):
        optim.resolve(torch.optim.SGD(named.values()))
