"""The benchmark's problems in plain NumPy, so that the baselines do not depend on fhjax."""

from typing import NamedTuple

import numpy as np

from benchmarks.cases import Case

MAZE = """
#########
#.......#
#.#.###.#
#.#...#.#
#.#.S.#.#
#.#...#.#
#.#####.#
#......G#
#########
"""
MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)
EPSILON = 0.1

BAIRD_FEATURES = np.column_stack([np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]])
BAIRD_INITIAL_WEIGHTS = np.array([1.0] * 6 + [10.0, 1.0])

# One draw of Collision's features: three ones among six, for each of 8 states.
COLLISION_FEATURES = np.random.default_rng(0).permuted(np.tile([1.0, 0.0], (8, 3)), axis=1)
WALK_TARGET = 0.4, 0.6  # the probabilities of left and right, where the walk is off-policy

# The "dense" and "sparse" problems move uniformly at random among 64 states. Each state has 256
# features, of which "sparse" sets 8 to one.
FEATURE_COUNT = 256
DENSE_FEATURES = np.random.default_rng(0).normal(size=(64, FEATURE_COUNT)) / 16
ACTIVE_FEATURES = np.random.default_rng(2).random((64, FEATURE_COUNT)).argsort()[:, :8].copy()
SPARSE_FEATURES = np.eye(FEATURE_COUNT)[ACTIVE_FEATURES].sum(1)
JUMP_REWARDS = np.random.default_rng(1).normal(size=64)

TILING_COUNT = TILE_COUNT = 8  # on mountain car


class Tables(NamedTuple):
    """A finite MDP. No transition starts in a terminal state, so its values stay 0."""

    successor: np.ndarray  # [state, move]
    reward: np.ndarray  # by successor
    terminal: np.ndarray
    start: int
    slip: float = 0.0

    def compute_exact_values(self, horizon: int | None) -> np.ndarray:
        """Return the undiscounted state values of the uniform policy."""
        values = np.zeros(len(self.reward))
        for _ in range(horizon or 10_000):
            values = ~self.terminal * (self.reward + values)[self.successor].mean(1)
        return values


def _compute_successors(is_open: np.ndarray) -> np.ndarray:
    states = {tuple(cell): state for state, cell in enumerate(np.argwhere(is_open))}
    return np.array(
        [[states.get((r + i, c + j), states[r, c]) for i, j in MOVES] for r, c in states]
    )


def make_maze() -> Tables:
    symbols = np.array([list(row) for row in MAZE.split()])
    open_cells = symbols[symbols != "#"]
    start = int((open_cells == "S").argmax())
    return Tables(
        _compute_successors(symbols != "#"),
        np.full(len(open_cells), -1.0),
        open_cells == "G",
        start,
        0.75,
    )


def make_checkered_grid() -> Tables:
    terminal = np.arange(25) % 24 == 0
    reward = np.where(terminal, 10, (-1.0) ** np.arange(25))
    return Tables(_compute_successors(np.ones((5, 5))), reward, terminal, 12)


def make_walk() -> Tables:
    states = np.arange(21)
    reward = 1.0 * (states == 20) - (states == 0)
    return Tables((states[:, None] + [-1, 1]).clip(0, 20), reward, reward != 0, 10)


def make_random_mdp(state_count: int) -> Tables:
    """Return an MDP with 4 random successors per state, reward -1, and 1 terminal state in 25."""
    successor = np.random.default_rng(state_count).integers(state_count, size=(state_count, 4))
    return Tables(successor, np.full(state_count, -1.0), np.arange(state_count) % 25 == 24, 0, 0.25)


def make_tables(case: Case) -> Tables:
    if case.state_count:
        return make_random_mdp(case.state_count)
    return {"maze": make_maze, "checkered": make_checkered_grid, "walk": make_walk}[case.problem]()


def get_jump_features(case: Case) -> np.ndarray:
    return DENSE_FEATURES if case.problem == "dense" else SPARSE_FEATURES


def compute_jump_values(case: Case) -> np.ndarray:
    future_weight = case.horizon - 1 if case.horizon else case.discount / (1 - case.discount)
    return JUMP_REWARDS + future_weight * JUMP_REWARDS.mean()


def compute_walk_action_values(horizon: int | None) -> np.ndarray:
    """Return the action values of `WALK_TARGET` in the walk's 19 non-terminal states."""
    walk, q = make_walk(), np.zeros((21, 2))
    for _ in range(horizon or 10_000):
        q = ~walk.terminal[:, None] * (walk.reward + q @ WALK_TARGET)[walk.successor]
    return q[~walk.terminal]
