"""Plot the expected signal at each future step, by action."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fhjax._core.validation import check_index, check_type, convert_floats
from fhjax.analysis.lines import COLOURS
from fhjax.readouts import per_step


def plot_futures(
    action_values: Float[ArrayLike, "K A"],
    actions: Mapping[str, int] | Sequence[int] | None = None,
    ax: Axes | None = None,
    *,
    discount: float = 1.0,
    horizons: Sequence[int] | None = None,
) -> Axes:
    """Plot the expected signal at each future step from one state, with a line per action.

    The value at step h is `(Q^h(s, a) - Q^(h-1)(s, a)) / discount^(h-1)`, as in `per_step`.

    Args:
        action_values: One state's fixed-horizon action values, shape [K, A].
        actions: The actions to draw, as a list or as a dict from labels to actions. Defaults to
            all.
        ax: The axes to draw on. Defaults to those of a new figure.
        discount: The discount factor with which the values were computed.
        horizons: The horizon of each row of `action_values`, as in `per_step`.

    Returns:
        The axes.
    """
    values = convert_floats("action_values", action_values)
    steps = per_step(values, discount=discount, horizons=horizons)
    if steps.ndim != 2:
        raise ValueError(f"plot_futures takes one state and one signal, [K, A], not {steps.shape}")
    if not isinstance(actions, Mapping):
        indices = range(steps.shape[1]) if actions is None else actions
        check_type("actions", indices, Iterable, 'a list, or a dict such as {"up": 0}')
        actions = {f"action {action}": action for action in indices}
    ax, lines = ax or pyplot.subplots(layout="constrained")[1], []
    for i, action in enumerate(actions.values()):
        check_index("an action", action, steps.shape[1])
        colour = COLOURS[i % len(COLOURS)]
        lines += ax.plot(np.arange(len(steps)) + 1, steps[:, action], ".-", color=colour)
    ax.set(xlabel="steps ahead", ylabel="expected signal")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    for text in ax.legend(lines, actions).get_texts():
        text.set_parse_math(False)  # a label may contain "$"
    return ax
