"""The benchmark's tables, as Markdown."""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy import stats

from experiments.off_policy.methods import ABLATIONS, FIXED_HORIZON_METHODS, RECIPE, RIVALS
from experiments.off_policy.tasks import TASKS
from experiments.off_policy.tuning import Outcomes, Settings

_SYMBOLS = {"trace_decay": "l", "secondary_step_ratio": "e"}


def find_best_rival(outcomes: Outcomes, task_name: str) -> str:
    return min(RIVALS, key=lambda name: outcomes[task_name, name].mean_error)


def compute_ratio(outcomes: Outcomes, task_name: str) -> tuple[float, float]:
    """Return the recipe's mean error over the best rival's, and its paired standard error."""
    recipe, rival = (outcomes[task_name, x] for x in (RECIPE, find_best_rival(outcomes, task_name)))
    ratio = recipe.mean_error / rival.mean_error
    return ratio, stats.sem(recipe.errors - ratio * rival.errors) / rival.mean_error


def format_tables(outcomes: Outcomes, step_times: Mapping[str, float]) -> str:
    """Return every table of docs/off-policy.md, each after a title."""
    methods = [*RIVALS, *FIXED_HORIZON_METHODS]
    ablated_tasks = [name for name in TASKS if (name, next(iter(ABLATIONS))) in outcomes]
    lowest = {task: min(outcomes[task, name].mean_error for name in methods) for task in TASKS}

    def format_error(task: str, name: str) -> str:
        text = _format_number(outcomes[task, name].mean_error)
        is_lowest = text == _format_number(lowest[task])
        return f"**{text}**" if is_lowest else text

    def format_comparison(task: str) -> list[str]:
        rival = find_best_rival(outcomes, task)
        errors = [outcomes[task, name].errors.values for name in (rival, RECIPE)]
        estimates = [(x.mean(), stats.sem(x)) for x in errors] + [compute_ratio(outcomes, task)]
        return [rival, *(f"{_format_number(x)} +- {_format_number(e, 2)}" for x, e in estimates)]

    tables = {
        "Mean error": _format_table(
            TASKS,
            {"Initial error": [_format_number(x.compute_initial_error()) for x in TASKS.values()]}
            | {name: [format_error(task, name) for task in TASKS] for name in methods},
        ),
        "The recipe and the best rival": _format_table(
            ["Best rival", "Its error", "The recipe's error", "Ratio"],
            {task: format_comparison(task) for task in TASKS},
        ),
        "Ablations": _format_table(
            ablated_tasks,
            {
                name: [_format_number(outcomes[task, name].mean_error) for task in ablated_tasks]
                for name in (RECIPE, *ABLATIONS)
            },
        ),
        "Selected settings: log2(step size), l = lambda, e = secondary_step_ratio": _format_table(
            TASKS,
            {
                name: [_format_settings(outcomes[task, name].settings) for task in TASKS]
                for name in methods
            },
        ),
        "Cost of a step": _format_table(
            step_times, {"CPU ns": [f"{time:.0f}" for time in step_times.values()]}
        ),
    }
    return "\n".join(f"{title}\n\n{table}\n" for title, table in tables.items())


def _format_table(columns: Iterable[str], rows: Mapping[str, list[str]]) -> str:
    header = ["", *columns]
    lines = [f"| {' | '.join(row)} |" for row in (header, *([k, *v] for k, v in rows.items()))]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _format_number(value: float, digit_count: int = 3) -> str:
    if value >= 1000:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:#.{digit_count}g}".rstrip(".")


def _format_settings(settings: Settings) -> str:
    others = [f"{_SYMBOLS[k]} {round(v, 9):g}" for k, v in settings.items() if k in _SYMBOLS]
    return ", ".join([f"{np.log2(settings['step_size']):.0f}", *others])
