"""The grid worlds of De Asis (2019) and of Sutton and Barto (2018)."""

import numpy as np

from fhjax._core.validation import validate_float
from fhjax.envs.finite import from_outcomes
from fhjax.envs.grid import MOVES, GridWorld, build_grid
from fhjax.types import Scalar

_MAZE_MAP = """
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


def slippery_maze(slip: Scalar = 0.75) -> GridWorld:
    """Create the slippery maze of De Asis (2019). Every reward is -1.

    Args:
        slip: Probability that the action is replaced by one drawn uniformly from all four. At the
            default, an optimal policy's mean episode length is 61.77.

    Returns:
        A grid world with 34 states.

    Examples:
        >>> import fhjax as fh
        >>> env = fh.envs.slippery_maze()
        >>> env.num_states, env.num_actions
        (34, 4)
    """
    # `gridworld` would import SciPy to validate the map, which delays the start of a sweep.
    return build_grid(np.array(list(map(list, _MAZE_MAP.split()))), slip)


def checkered_grid() -> GridWorld:
    """Create a 5 x 5 grid with alternating rewards, after De Asis (2019), who does not define it.

    The reward depends on the cell where a step ends, also after a move into an edge. It alternates
    between +1 and -1. The top left and bottom right corners are terminal, with reward 10.

    Returns:
        A grid world whose episodes start in the centre.
    """
    next_states, is_corner = _compute_next_states((5, 5)), np.isin(np.arange(25), [0, 24])
    rewards = np.where(is_corner[next_states], 10, (-1.0) ** next_states)
    return _create_grid(5, next_states, rewards, is_corner, start=12)


def windy_gridworld() -> GridWorld:
    """Create the windy gridworld (Sutton and Barto, 2018, example 6.5). Every reward is -1.

    The wind of the column that a step starts in shifts its result up by 0, 1 or 2 cells.

    Returns:
        A 7 x 10 grid world.
    """
    next_states = _compute_next_states((7, 10), wind=np.array([0, 0, 0, 1, 1, 1, 2, 2, 1, 0]))
    return _create_grid(7, next_states, -1.0, np.arange(70) == 37, start=30)


def cliff_walking(penalty: Scalar = -1000.0) -> GridWorld:
    """Create the cliff walking task (Sutton and Barto, 2018, example 6.6).

    A step into the cliff returns to the start state. Every other step has reward -1.

    Args:
        penalty: Reward for a step into the cliff, at most 0. The default is Valenzano and
            McIlraith's, and the textbook uses -100.

    Returns:
        A 4 x 12 grid world with Gymnasium's state indices. The cliff's states are never visited.
    """
    penalty = validate_float("penalty (the reward for a fall)", penalty, high=0)
    next_states, start, goal = _compute_next_states((4, 12)), 36, 47
    is_fall = (start < next_states) & (next_states < goal)
    next_states[is_fall] = start
    return _create_grid(4, next_states, is_fall * penalty - ~is_fall, np.arange(48) > start, start)


def _compute_next_states(shape: tuple[int, int], wind: np.ndarray | None = None) -> np.ndarray:
    """Return the next state of each state and action, [S, 4], on a grid without walls."""
    rows, columns = np.indices(shape).reshape(2, -1, 1)
    shift = 0 if wind is None else wind[columns]
    return np.ravel_multi_index((rows + MOVES[:, 0] - shift, columns + MOVES[:, 1]), shape, "clip")


def _create_grid(
    num_rows: int, next_states: np.ndarray, rewards: Scalar, is_terminal: np.ndarray, start: int
) -> GridWorld:
    states = np.arange(len(next_states))
    next_states = np.where(is_terminal[:, None], states[:, None], next_states)[..., None]
    probs, rewards = np.ones(next_states.shape), (~is_terminal[:, None] * rewards)[..., None]
    mdp = from_outcomes(probs, next_states, rewards, is_terminal[next_states], start=start)
    return GridWorld(**vars(mdp), layout=states.reshape(num_rows, -1))
