"""The Kaplan-Meier estimate of truncation, on logs small enough to count by hand."""

import numpy as np
import pytest

from fhjax.datasets import log as log_module
from fhjax.datasets.censoring import Segments, estimate_censoring
from fhjax.logs import Log
from tests.support.helpers import assert_mean_is

NO_COLUMNS = log_module.RequiredColumns()


def create_log(lengths, terminated):
    """Return a log of episodes with these lengths, each of which is terminated or truncated."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    is_last, zeros = np.diff(episode, append=-1) != 0, np.zeros(len(episode))
    is_terminal = is_last & np.asarray(terminated, bool)[episode]
    return Log(zeros, zeros, next_obs=zeros, terminated=is_terminal, truncated=is_last)


def impute_limits(lengths, terminated):
    steps = create_log(lengths, terminated).transitions(NO_COLUMNS)[0]
    first_rows = np.cumsum(lengths) - lengths
    return Segments([steps], 1).annotate(steps).remaining_steps[first_rows] + 1


@pytest.mark.parametrize("chunk_bytes", [100, 2**20])
def test_the_hazard_is_truncations_over_nonterminal_steps(monkeypatch, chunk_bytes):
    monkeypatch.setattr(log_module, "CHUNK_BYTES", chunk_bytes)
    log = create_log([2, 2, 4, 4, 5, 7], terminated=[0, 1, 0, 0, 1, 0])
    hazards = estimate_censoring(log, NO_COLUMNS).get_hazard(np.arange(8))
    np.testing.assert_allclose(hazards, [0, 1 / 5, 0, 2 / 4, 0, 0, 0, 0])


def test_a_single_time_limit_is_imputed_to_terminated_segments():
    assert impute_limits([2, 5, 5, 1, 3], terminated=[1, 0, 1, 1, 0]).tolist() == [5, 5, 5, 5, 3]


def test_imputed_limits_follow_the_distribution_conditional_on_the_length():
    lengths = np.array([2, 4, 4, 4] + [1] * 2000 + [3])
    limits = impute_limits(lengths, terminated=np.arange(len(lengths)) >= 4)
    assert set(limits[4:-1]) == {2, 4}
    assert_mean_is(limits[4:-1] == 2, 1 / 5)  # at risk at length 2: the first four and the last
    assert limits[-1] == 4
