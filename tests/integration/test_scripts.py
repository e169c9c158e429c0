"""The experiments and benchmarks run, at sizes that take seconds."""

import pytest
from scipy import stats

from benchmarks.cases import Case
from benchmarks.sweeps import IMPLEMENTATIONS
from experiments import (
    baird,
    checkered_grid,
    cliff,
    cliff_risk,
    horizon_agreement,
    rain,
    random_walk,
    time_shapes,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("experiment", "seed_count"),
    [
        (baird, 4),
        (checkered_grid, 1000),
        (cliff, 50),
        (horizon_agreement, 1),
        (random_walk, 1000),
        (rain, 1),
        (time_shapes, 1),
        (cliff_risk, 1),
    ],
)
def test_experiment_saves_figures_and_matches_published_results(experiment, seed_count, tmp_path):
    results = list(experiment.run_experiment(tmp_path, seed_count))
    assert results
    assert [result for result in results if not result.matches_published] == []
    assert list(tmp_path.glob("*.png"))


def test_baseline_outcomes_have_the_same_distribution():
    case = Case("maze", "fhq", 0.3, 8, run_count=200, step_count=3000)
    assert (
        stats.kruskal(*(make_sweep(case)() for make_sweep in IMPLEMENTATIONS.values())).pvalue
        > 1e-6
    )
