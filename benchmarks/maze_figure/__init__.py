"""The maze figure as standalone scripts: FHQ and Q-learning, 8,000 runs of 100 episodes."""

import sys

import numpy as np
from matplotlib.figure import Figure

HORIZONS, STEP_SIZES = (8, 16, 32, 48), np.arange(1, 11) / 10
SEED_COUNT = EPISODE_COUNT = 100


def save_results(lengths: np.ndarray) -> None:
    """Plot and save the mean episode lengths, of shape [learner, horizon, step size, seed]."""
    figure = Figure()
    for ax, means in zip(figure.subplots(1, 2), lengths.mean(-1), strict=True):
        ax.plot(STEP_SIZES, means.T, label=HORIZONS)
        ax.legend()
    figure.savefig(f"{sys.argv[1]}/maze.png")
    np.save(f"{sys.argv[1]}/lengths", lengths)
