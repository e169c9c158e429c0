"""A subset of the off-policy benchmark matches the published errors."""

import pytest

from experiments.off_policy import published, tuning
from experiments.off_policy.methods import METHODS
from experiments.off_policy.tasks import TASKS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* runs diverged")]


@pytest.mark.parametrize(
    ("task_name", "method_name"), [("Inverted walk", "HTD"), ("Baird", "TDRC")]
)
def test_rmspbe_matches_the_tdrc_study(task_name, method_name):
    (result,) = published.compare_to_tdrc_study(task_name, 100, (method_name,))
    assert result.matches_published, result
    assert result.high - result.low < 0.2 * result.measured  # a wide interval would match anything


def test_emphatic_td_matches_the_collision_study():
    task, emphatic_td = TASKS["Collision"], METHODS["Emphatic TD"]
    tuning_errors = tuning.tune_method(task, emphatic_td, seed_count=6)
    results = list(published.compare_to_collision_study("Emphatic TD", tuning_errors, 100))
    assert [result.matches_published for result in results] == [True, True], results
