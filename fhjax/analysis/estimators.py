"""Estimates over seeds, with confidence intervals. A NaN in any run makes the estimate NaN."""

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy import stats

from fhjax._core.validation import validate_float

# Not a Dataset, whose variables cannot share a name with a dimension.
type Columns = dict[str, xr.DataArray]


def estimate_mean(values: xr.DataArray, confidence: float = 0.95) -> Columns:
    """Return the mean with its Student-t interval, and the runs' standard deviation."""
    count = values.sizes["seed"]
    with np.errstate(all="ignore"):
        mean, std = values.sum("seed", skipna=False) / count, _compute_std(values)
        interval = _compute_t_interval(mean, std / count**0.5, count - 1, confidence)
    return {"mean": mean, **interval, "std": std}


def estimate_interquartile_mean(values: xr.DataArray, confidence: float = 0.95) -> Columns:
    """Return the mean of the middle half of the runs, with its interval.

    Of n runs, the floor(n / 4) lowest and highest are trimmed, which leaves m. The standard error
    is (n - 1) / (m - 1) * s / sqrt(n), where s is the standard deviation after clipping the trimmed
    runs to the range of the others. The interval is Student's, with m - 1 degrees of freedom.
    """
    values = values.transpose(..., "seed").drop_vars("seed", errors="ignore")
    count = values.sizes["seed"]
    ordered = values.copy(data=np.sort(values.values)).where(values.notnull().all("seed"))
    middle = ordered.isel(seed=slice(count // 4, count - count // 4))
    dof = middle.sizes["seed"] - 1
    with np.errstate(all="ignore"):
        iqm, std = middle.mean("seed", skipna=False), _compute_std(values)
        clipped_std = _compute_std(ordered.clip(middle[..., 0], middle[..., -1]))
        # Discrete scores can tie throughout the middle half, which would give an empty interval.
        clipped_std = clipped_std.where(middle[..., 0] < middle[..., -1], std)
        error = (count - 1) / max(dof, 1) * clipped_std / count**0.5
        return {"iqm": iqm, **_compute_t_interval(iqm, error, dof, confidence), "std": std}


def estimate_exceedance(
    first: xr.DataArray, second: xr.DataArray, confidence: float = 0.95
) -> Columns:
    """Estimate P(X > Y) + P(X = Y) / 2 for independent runs X of `first` and Y of `second`.

    Runs with the same seed are dependent, so only pairs of different seeds are compared, and the
    variance is that of a jackknife over seeds. The interval is Clopper and Pearson's for the number
    of independent comparisons that would have that variance, as in Korn and Graubard's method.
    """
    first, second = (x.transpose(..., "seed") for x in xr.broadcast(first, second))
    second = second.transpose(*first.dims)
    count, tail = first.sizes["seed"], (1 - validate_float("confidence", confidence, 0, 1)) / 2
    wins = _count_wins_by_seed(first.values, second.values)
    with np.errstate(all="ignore"):
        probability = wins.mean(-1) / (2 * (count - 1))
        # Removing a seed removes its wins, of (count - 1) * (count - 2) remaining comparisons.
        variance = wins.var(-1) / ((count - 1) * (count - 2) ** 2)
        sample_size = probability * (1 - probability) / variance
        sample_size *= (stats.norm.isf(tail) / stats.t.isf(tail, count - 1)) ** 2
    # The variance is underestimated where one setting wins few comparisons, and is 0 at none.
    limit = count * np.maximum(1, count * np.minimum(probability, 1 - probability))
    sample_size = np.where(variance > 0, np.minimum(sample_size, limit), count)
    sample_size = np.minimum(sample_size, count * (count - 1) / 2)
    successes, failures = sample_size * probability, sample_size * (1 - probability)
    low = np.where(successes == 0, 0, stats.beta.ppf(tail, successes, failures + 1))
    high = np.where(failures == 0, 1, stats.beta.isf(tail, successes + 1, failures))
    template = first.isel(seed=0, drop=True)
    columns = {"probability": probability, "low": low, "high": high}
    return {name: template.copy(data=column) for name, column in columns.items()}


def _count_wins_by_seed(
    first: Float[np.ndarray, "*settings seed"], second: Float[np.ndarray, "*settings seed"]
) -> Float[np.ndarray, "*settings seed"]:
    """Count the wins of `first` in each seed's comparisons with other seeds. A tie counts 1/2."""
    pooled_ranks = np.split(stats.rankdata(np.concatenate([first, second], -1), axis=-1), 2, -1)
    first_wins = pooled_ranks[0] - stats.rankdata(first, axis=-1)
    second_losses = first.shape[-1] - (pooled_ranks[1] - stats.rankdata(second, axis=-1))
    return first_wins + second_losses - (2 * (first > second) + (first == second))


def _compute_std(values: xr.DataArray) -> xr.DataArray:
    count = values.sizes["seed"]
    deviations = values - values.sum("seed", skipna=False) / count
    return ((deviations**2).sum("seed", skipna=False) / (count - 1 or np.nan)) ** 0.5


def _compute_t_interval(
    centre: xr.DataArray, error: xr.DataArray, dof: int, confidence: float
) -> Columns:
    quantile = stats.t.ppf((1 + validate_float("confidence", confidence, 0, 1)) / 2, dof or np.nan)
    margin = quantile * error
    return {"low": centre - margin, "high": centre + margin, "standard_error": error}


ESTIMATORS = {"mean": estimate_mean, "iqm": estimate_interquartile_mean}
