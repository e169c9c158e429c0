"""Episode lengths and returns of runs whose budget is in steps.

A record averages the episodes that ended since the previous one, and is NaN if none did. Long
episodes are the ones that have not ended, so dropping those records or the unfinished episode would
bias a mean towards short episodes.
"""

import json

import numpy as np
import xarray as xr
from jaxtyping import Float

EPISODE_METRICS = ("episode_length", "episode_return")


def estimate_curves(results: xr.Dataset, metric: str) -> xr.DataArray:
    """Estimate each run's episode length or return at every record time, from its latest episodes.

    Points before the first episode ends take that episode's value. Points after the last one ends
    also count the unfinished episode.

    Args:
        results: A result with the dimension `step`, or a selection from it.
        metric: One of `EPISODE_METRICS`.

    Returns:
        A value per run and step. A return is NaN if the run's records do not determine it.
    """
    records, values = _Records(results), _get_variable(results, metric)
    lengths = values.copy(data=records.estimate_length_curves())
    returns = values.copy(data=np.take_along_axis(values.values, records.latest_indices, -1))
    return _select_metric(results, metric, lengths, returns)


def estimate_scores(results: xr.Dataset, metric: str) -> xr.DataArray:
    """Estimate each run's mean episode length or return.

    With N ended episodes of C steps in all, and U steps in the unfinished one, the mean length is
    max(C / N, (C + U) / (N + 1)): the unfinished episode counts once it is longer than the mean.

    Args:
        results: A result with the dimension `step`, or a selection from it.
        metric: One of `EPISODE_METRICS`.

    Returns:
        A value per run. A return is NaN if the run's records do not determine it.
    """
    records, values = _Records(results), _get_variable(results, metric)
    lengths = values.copy(data=records.estimate_running_lengths()).isel(step=-1, drop=True)
    returns = values.weighted(values.copy(data=records.counts)).mean("step")
    return _select_metric(results, metric, lengths, returns)


def _select_metric(
    results: xr.Dataset, metric: str, lengths: xr.DataArray, returns: xr.DataArray
) -> xr.DataArray:
    """Return `lengths` or `returns`, or reward * `lengths` where every step has the same reward."""
    if metric == "episode_length":
        return lengths
    recorded, dims = results["episode_length"], ("seed", "step")
    ratios = results["episode_return"] / recorded
    step_reward, tolerance = ratios.mean(dims), 100 * np.finfo(ratios.dtype).eps
    is_constant = ~(abs(ratios - step_reward) > tolerance * abs(step_reward)).any(dims)
    # If all lengths are equal, any rewards give a constant ratio; only -1 then implies a step cost.
    is_constant &= (abs(recorded - recorded.mean(dims)) > 0).any(dims) | (step_reward == -1)
    return returns.where(~is_constant, step_reward * lengths)


def _get_variable(results: xr.Dataset, name: str) -> xr.DataArray:
    return results[name].transpose(*results["diverged"].dims, "step").astype(float)


class _Records:
    """The runs' episode records, and the counts that they imply. Arrays have shape [*runs, R].

    Attributes:
        lengths: The mean length of the episodes in each record.
        total_counts: The number of episodes ended since step 0.
        counts: The number of episodes in each record.
        unfinished_steps: The steps of unfinished episodes; a lower bound if records are missing.
        latest_indices: The latest record that has an episode, or else the first that does. Filling
            backward instead would sample episodes in proportion to their lengths.
        num_envs: The number of parallel environments, shape [*runs, 1].
        includes_start: Whether the first record begins at step 0.
    """

    def __init__(self, results: xr.Dataset) -> None:
        if missing := [name for name in ("episodes", "episode_length") if name not in results]:
            raise ValueError(f"results must keep {missing}, to count the unfinished episodes")
        self.lengths = lengths = _get_variable(results, "episode_length").values
        self.total_counts = _get_variable(results, "episodes").values
        settings, runs = json.loads(results.attrs.get("settings", "{}")), results["diverged"]
        num_envs = results.coords.get("num_envs", xr.DataArray(settings.get("num_envs", 1)))
        self.num_envs = num_envs.broadcast_like(runs).transpose(*runs.dims).values[..., None]

        gaps = np.diff(steps := results["step"].values, prepend=0)
        periods = (steps - 1) % settings.get("record_every", gaps[:2].min()) + 1
        has_predecessor = gaps == periods  # false where a selection omits the previous record
        self.includes_start = bool(has_predecessor[0])
        increments = np.diff(self.total_counts, prepend=0)
        estimates = np.minimum(np.round(periods / lengths), increments).clip(1)
        counts = np.where(np.isnan(lengths), 0, np.where(has_predecessor, increments, estimates))
        first_index = (counts > 0).argmax(-1, keepdims=True)
        indices = np.where(counts > 0, np.arange(len(steps)), first_index)
        self.counts, self.latest_indices = counts, np.maximum.accumulate(indices, -1)

        # Each record adds its period to the unfinished steps, and removes the episodes it ended.
        changes = periods - counts * np.nan_to_num(lengths)
        changes = np.where(has_predecessor | (counts == 0), changes, 0)
        segments = np.split(changes, np.flatnonzero(~has_predecessor[1:]) + 1, -1)
        sums = [segment.cumsum(-1) for segment in segments]
        sums = [x - x.min(-1, keepdims=True, initial=0) for x in sums]
        self.unfinished_steps = np.concatenate(sums, -1)

    def estimate_running_lengths(self) -> Float[np.ndarray, "*runs R"]:
        """Return the mean episode length from the first record through each record."""
        lengths, counts = np.nan_to_num(self.lengths), self.counts.cumsum(-1)
        ended_steps = (self.counts * lengths).cumsum(-1)
        all_steps = ended_steps + self.unfinished_steps
        # Parallel environments have several unfinished episodes, and only their sum is known. The
        # mean exceeds the longest record only if it does with each of them counted as an episode.
        bound = np.maximum(lengths.max(-1, keepdims=True), all_steps / (counts + self.num_envs))
        return np.clip(all_steps / (counts + 1), ended_steps / counts.clip(1), bound)

    def estimate_length_curves(self) -> Float[np.ndarray, "*runs R"]:
        """Return the length of the latest episodes at each record."""
        indices, last_index = np.arange(self.counts.shape[-1]), self.latest_indices[..., -1:]
        lengths = np.take_along_axis(self.lengths, self.latest_indices, -1)
        running_lengths = self.estimate_running_lengths()

        # An unfinished episode adds only its excess over the longest recent record. Counting it
        # whenever it exceeds the last record would make the end of a stationary curve rise.
        last_count = np.take_along_axis(self.counts, last_index, -1)
        is_recent = (self.counts > 0) & (2 * self.total_counts > self.total_counts[..., -1:])
        longest = self.lengths.max(-1, keepdims=True, initial=0, where=is_recent)
        excess_steps = (self.unfinished_steps - self.num_envs * longest).clip(0)
        lengths += np.where(indices >= last_index, excess_steps / (last_count + self.num_envs), 0)

        # The first of several parallel episodes to end are the shortest, so the points until each
        # environment has ended two on average share one estimate.
        is_early = self.total_counts < 2 * self.num_envs
        end_index = is_early.sum(-1, keepdims=True).clip(max=indices[-1])
        is_pooled = self.includes_start & (self.num_envs > 1) & (indices <= end_index)
        lengths = np.where(is_pooled, np.take_along_axis(running_lengths, end_index, -1), lengths)
        return np.where(last_count > 0, lengths, running_lengths[..., -1:])
