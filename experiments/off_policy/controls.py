"""Checks of the main table: a wider search, no horizon, a shorter discount, and rewards."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from experiments.off_policy import methods
from experiments.off_policy.tables import find_best_rival
from experiments.off_policy.tasks import CONTROL_TASK, TASKS
from experiments.off_policy.tuning import Outcomes, Settings, evaluate_method
from experiments.report import Result


def score_wider_search(task_name: str, name: str, settings: Settings, seed_count: int) -> float:
    """Tune a method again on a finer and wider grid around `settings`, and return its score."""
    task, method = TASKS[task_name], methods.widen_grid(methods.METHODS[name], settings)
    return evaluate_method(task, method, task.count_tuning_seeds(seed_count), seed_count).mean_error


def run_wider_search(outcomes: Outcomes, seed_count: int) -> Iterator[Result]:
    pairs = [(t, name) for t in TASKS for name in (find_best_rival(outcomes, t), methods.RECIPE)]

    def score_pair(pair: tuple[str, str]) -> Result:
        error = score_wider_search(*pair, outcomes[pair].settings, seed_count)
        return Result(f"{pair[0]}, {pair[1]}, wider search: mean error", error)

    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(score_pair, pairs)


def run_without_horizon(task_names: Iterable[str], seed_count: int) -> Iterator[Result]:
    for name in task_names:
        task, method = TASKS[name], methods.ABLATIONS["No fixed horizon"]
        outcome = evaluate_method(task, method, task.count_tuning_seeds(seed_count), seed_count)
        yield Result(f"{name}, no fixed horizon: mean error", outcome.mean_error)


def run_short_discount(seed_count: int) -> Iterator[Result]:
    """Without rewards, every discount has the true values, as every horizon has."""
    for name in ("Baird", "Theta"):
        task, method = TASKS[name], methods.SHORT_DISCOUNT_TD
        outcome = evaluate_method(task, method, task.count_tuning_seeds(seed_count), seed_count)
        yield Result(f"{name}, TD(0) at discount 0.5: mean error", outcome.mean_error)


def run_rewarded_baird(seed_count: int) -> Iterator[Result]:
    for name, method in methods.CONTROL_METHODS.items():
        outcome = evaluate_method(
            CONTROL_TASK, method, CONTROL_TASK.tuning_seed_count, max(seed_count // 5, 2)
        )
        yield Result(f"Baird with reward 1, {name}: mean error", outcome.mean_error)
        yield Result("  at the last step", outcome.curve[-1].item())
        yield Result("  at the worst setting", outcome.tuning_errors.max().item())
