"""`fhjax solve`: print a grid's optimal values and actions by horizon."""

import inspect
from argparse import Namespace

import numpy as np
from jaxtyping import Float

import fhjax as fh
from fhjax._core.validation import validate_int
from fhjax.cli.parsing import format_flag
from fhjax.cli.trials import get_env_factory

_ENV_OPTIONS = "slip", "penalty"


def run_command(arguments: Namespace) -> None:
    """Solve `arguments.environment`, print each horizon's grid, and plot it if `--out` is set."""
    make_env, discount = get_env_factory(arguments.environment), arguments.discount
    options = {key: value for key in _ENV_OPTIONS if (value := vars(arguments)[key]) is not None}
    for name in options.keys() - inspect.signature(make_env).parameters.keys():
        raise ValueError(f"{format_flag(name)} has no effect on this environment: omit it")
    if not isinstance(env := make_env(**options), fh.envs.GridWorld):
        raise ValueError(f"{arguments.environment} is not a grid: pass a map file or a grid's name")
    horizons = [validate_int("horizon", horizon) for horizon in arguments.horizon or ()]

    try:
        smallest = fh.dp.smallest_optimal_horizon(env, discount=discount)
        conclusion = f"The smallest horizon whose policy is optimal: {smallest}"
    except ValueError as error:
        if not horizons:
            raise ValueError(f"{error}. Select the horizons to show with --horizon") from error
        conclusion = f"No horizon's policy is known to be optimal: {error}"
    horizons = horizons or [smallest]
    values = fh.dp.optimal_action_values(env, horizon=max(horizons), discount=discount)
    for horizon in horizons:
        print(f"Horizon {horizon}\n{_format_grid(env, values[horizon - 1])}\n")
    print(conclusion)
    if arguments.out is not None:
        from fhjax.cli.figure_files import save_figure  # matplotlib is slow to import

        figure = fh.analysis.plot_grid(env, values, horizons)[0].get_figure(root=True)
        file = save_figure(figure, arguments.out / "values.png")  # type: ignore[arg-type]
        if file.name != "values.png":
            print(f"Wrote {file}, because fhjax did not write the existing values.png")


def _format_grid(env: fh.envs.GridWorld, q: Float[np.ndarray, "S 4"]) -> str:
    """Format each cell as its value and its greedy actions, or as * if it is terminal."""
    arrows = ["".join(np.array(list("^>v<"))[probs > 0]) for probs in fh.dp.greedy_policy(q)]
    states = zip(q.max(-1), arrows, env.terminal, strict=True)
    cells = ["*" if terminal else f"{value:.2f}{arrow}" for value, arrow, terminal in states]
    width = max(map(len, cells))
    rows = ((cells[state] if state >= 0 else "#" for state in row) for row in env.layout)
    return "\n".join(" ".join(cell.center(width) for cell in row).rstrip() for row in rows)
