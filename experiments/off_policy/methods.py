"""The methods, and the settings over which each is tuned."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import fhjax as fh
from experiments.off_policy.custom_learners import HTD, ClippedTraceTD
from fhjax.learners.heads import FixedHorizon, InfiniteHorizon
from fhjax.optimizers.sgd import SGD

HORIZON = 32
# In float64 this is lambda = 0, but it shares the compiled program of the other values.
ZERO_TRACE_DECAY = 1e-30

_STEP_SIZES = {"step_size": [2.0**power for power in range(-12, 1)]}
_TRACES = _STEP_SIZES | {"trace_decay": [ZERO_TRACE_DECAY, 0.5, 0.8, 0.9, 1.0]}
_TWO_STEP_SIZES = _TRACES | {"secondary_step_ratio": [0.25, 1.0, 4.0, 16.0]}


class Method(NamedTuple):
    create_learner: Callable[..., Any]  # from values, `discount` and one value of each setting
    grid: dict[str, list[float]]


def widen_grid(method: Method, settings: dict[str, float]) -> Method:
    """Search half powers of 2 around the selected step size, and more of each other setting."""
    grid = {
        "step_size": [settings["step_size"] * 2 ** (power / 2) for power in range(-5, 5)],
        "trace_decay": [ZERO_TRACE_DECAY, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0],
        "secondary_step_ratio": [4.0**power for power in range(-3, 5)],  # the Collision study's
    }
    return method._replace(grid={name: grid[name] for name in method.grid})


def _change_recipe(**changes: object) -> Method:
    def create_learner(values: object, **settings: float) -> object:
        return dataclasses.replace(fh.recipes.off_policy_fhtd(values, **settings), **changes)

    return Method(create_learner, _STEP_SIZES)


RIVALS = {
    "TD": Method(fh.td_lambda, _TRACES),
    "V-trace": Method(fh.vtrace, _TRACES),
    "Clipped trace": Method(ClippedTraceTD, _TRACES),
    "GTD2": Method(fh.gtd2, _TWO_STEP_SIZES),
    "TDC": Method(fh.tdc, _TWO_STEP_SIZES),
    "TDRC": Method(fh.tdrc, _TWO_STEP_SIZES),
    "HTD": Method(HTD, _TWO_STEP_SIZES),
    "Emphatic TD": Method(fh.emphatic_td, _TRACES),
}
RECIPE = "Recipe"
FIXED_HORIZON_METHODS = {
    "Chained TD": Method(functools.partial(fh.chained_td, horizon=HORIZON), _STEP_SIZES),
    "FHTD": Method(functools.partial(fh.fhtd, horizon=HORIZON), _STEP_SIZES),
    "8-step FHTD": Method(functools.partial(fh.fhtd, horizon=HORIZON, n=8), _STEP_SIZES),
    "FHTD(lambda)": Method(
        functools.partial(fh.fhtd_lambda, horizon=HORIZON),
        _STEP_SIZES | {"trace_decay": _TRACES["trace_decay"][1:]},
    ),
    RECIPE: _change_recipe(),
}
ABLATIONS = {
    "No trace": _change_recipe(trace_decay=0.0),
    "No emphasis": _change_recipe(emphasis_decay=0.0),
    "No limit": _change_recipe(max_gain=1e30),
    "No deepening": _change_recipe(optimizer=SGD()),
    "No fixed horizon": _change_recipe(optimizer=SGD(), heads=InfiniteHorizon()),
}
METHODS = RIVALS | FIXED_HORIZON_METHODS | ABLATIONS
SHORT_DISCOUNT_TD = Method(
    lambda values, discount, step_size: fh.td(values, step_size=step_size, discount=0.5),
    _STEP_SIZES,
)
CONTROL_METHODS = {
    "TDC": widen_grid(RIVALS["TDC"], {"step_size": 2**-8}),
    "TD(0) at discount 0.5": SHORT_DISCOUNT_TD,
    "the recipe": _change_recipe(),
    "the recipe at H = 128": _change_recipe(heads=FixedHorizon(128)),
}
