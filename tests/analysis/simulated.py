"""Results built from arrays, for tests that know the true means."""

import numpy as np
import xarray as xr

from fhjax.sweeps.labels import Labels


def build_results(scores, **axes):
    """`scores` is [*axes, seeds], or [*axes, seeds, episodes]."""
    dims = (*axes, "seed")
    returns = scores if scores.ndim > len(dims) else scores[..., None]
    variables = {
        "episode_return": ((*dims, "episode"), returns),
        "episode_length": ((*dims, "episode"), np.ones_like(returns)),
        "diverged": (dims, np.zeros(returns.shape[:-1], bool)),
    }
    return xr.Dataset(variables, {**axes, "episode": np.arange(returns.shape[-1]) + 1})


def build_config_results(scores, configs):
    results = build_results(scores, config=range(len(configs)))
    return results.assign_coords(Labels.from_configs(configs).build_coords())


def mask_unfinished(results, completed):
    """Return what `load(partial=True)` gives if only the runs in `completed` have finished."""
    completed = results["diverged"].copy(data=completed)
    records = results.drop_vars("diverged").where(completed)
    return records.assign(diverged=results["diverged"] & completed, completed=completed)


def get_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]
