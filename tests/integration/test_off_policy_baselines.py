"""The Numba baselines of the off-policy learners compute what fhjax does."""

import pytest
from scipy import stats

from benchmarks import with_fhjax
from benchmarks.cases import OFF_POLICY_CASES
from benchmarks.with_numba import off_policy


@pytest.mark.slow
def test_baseline_outcomes_have_the_same_distribution():
    case = next(case for case in OFF_POLICY_CASES if case.name == "collision tdrc lambda=0.8")
    case = case._replace(run_count=500, step_count=1000)
    outcomes = with_fhjax.make_sweep(case)(), off_policy.make_sweep(case)()
    assert stats.kruskal(*outcomes).pvalue > 1e-6
