"""Tune and score every method on every task, and write the tables and figures."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from experiments.off_policy import controls, figures, published, tables
from experiments.off_policy.methods import ABLATIONS, METHODS
from experiments.off_policy.tasks import TASKS
from experiments.off_policy.tuning import Outcome, Outcomes, evaluate_method, measure_step_time
from experiments.report import Result

_ABLATED_TASKS = "Inverted walk", "Collision", "Baird", "Theta"
_TIMED_TASK = "Inverted walk"  # dense features, and no ratio of 0 with which a step is skipped


def evaluate_methods(seed_count: int) -> Outcomes:
    """Tune each method on each task, and score it on `seed_count` seeds."""

    def evaluate_pair(pair: tuple[str, str]) -> Outcome:
        task, method = TASKS[pair[0]], METHODS[pair[1]]
        return evaluate_method(task, method, task.count_tuning_seeds(seed_count), seed_count)

    pairs = [
        (task, method)
        for task in sorted(TASKS, key=lambda name: name == _TIMED_TASK)  # last, so it stays cached
        for method in METHODS
        if task in _ABLATED_TASKS or method not in ABLATIONS
    ]
    with ThreadPoolExecutor(2) as pool:  # one runs while another compiles, mostly on one core
        outcomes = tqdm(pool.map(evaluate_pair, pairs), total=len(pairs), leave=False, disable=None)
        return dict(zip(pairs, outcomes, strict=True))


def compare_to_studies(outcomes: Outcomes, seed_count: int) -> Iterator[Result]:
    comparisons = [
        published.compare_to_tdrc_study(name, max(2 * seed_count // 5, 2))
        for name in published.TDRC_REFERENCES
    ] + [
        published.compare_to_collision_study(
            name, outcomes["Collision", name].tuning_errors, seed_count
        )
        for name in published.COLLISION_REFERENCES
    ]
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(list, comparisons):
            yield from results


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Off-policy prediction with linear features"""
    seed_count = max(seed_count // 2, 2)
    outcomes = evaluate_methods(seed_count)
    step_times = {
        name: measure_step_time(
            TASKS[_TIMED_TASK], method, outcomes[_TIMED_TASK, name].settings, 10 * seed_count
        )
        for name, method in METHODS.items()
        if name not in ABLATIONS
    }

    figures.plot_learning_curves(outcomes, output_directory / "off-policy-curves.png")
    figures.plot_sensitivity(outcomes, output_directory / "off-policy-sensitivity.png")
    text = tables.format_tables(outcomes, step_times)
    (output_directory / "off-policy-tables.md").write_text(text, encoding="utf-8")
    tqdm.write(f"\n{text}")
    for name in TASKS:
        ratio, _ = tables.compute_ratio(outcomes, name)
        yield Result(f"{name}: the recipe's error over the best rival's", ratio)
    yield from compare_to_studies(outcomes, seed_count)
    yield from controls.run_wider_search(outcomes, seed_count)
    other_tasks = [name for name in TASKS if name not in _ABLATED_TASKS]
    yield from controls.run_without_horizon(other_tasks, seed_count)
    yield from controls.run_short_discount(seed_count)
    yield from controls.run_rewarded_baird(seed_count)
