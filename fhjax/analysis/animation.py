"""Animate an episode of the lunar lander."""

from typing import Any

import jax
import numpy as np
from matplotlib import pyplot
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from fhjax._core.validation import check_type, validate_int
from fhjax.envs.lander import task
from fhjax.envs.lander.bodies import BODIES
from fhjax.envs.lander.dynamics import TIME_STEP
from fhjax.envs.lander.vector2d import Vec
from fhjax.loop.rollout import Rollout

_FLAMES = {  # in the hull's frame
    task.COAST: [Vec(0, 0)],
    task.MAIN: [Vec(-0.15, -0.35), Vec(0, -1.3), Vec(0.15, -0.35)],
    task.LEFT: [Vec(0.5, 0.55), Vec(1.1, 0.45), Vec(0.5, 0.35)],
    task.RIGHT: [Vec(-0.5, 0.55), Vec(-1.1, 0.45), Vec(-0.5, 0.35)],
}


def animate_lander(episode: Rollout, ax: Axes | None = None, every: int = 2) -> FuncAnimation:
    """Animate one rollout of the lunar lander in real time.

    Args:
        episode: An unbatched result of `rollout` on `envs.lunar_lander()`.
        ax: The axes to draw_frame on. Defaults to those of a new figure.
        every: The number of steps between frames.

    Returns:
        A Matplotlib animation. Export it with `save("lander.gif")` or `to_jshtml()`.
    """
    check_type("episode", episode, Rollout, "what rollout(...) returns")
    every = validate_int("every", every)
    if not isinstance(episode.states, task.LanderState) or np.ndim(episode.length):
        raise ValueError("animate_lander takes one rollout of the lunar lander")
    episode = jax.device_get(episode)
    motion, ground = episode.states.motion, episode.states.ground[0]
    ax = ax or pyplot.subplots(figsize=(6, 4.4), layout="constrained")[1]
    ax.fill_between(np.linspace(0, task.WIDTH, len(ground)), ground, color="0.75", linewidth=0)
    ax.plot([8, 12], ground[[4, 6]], "k", marker=2, markersize=14)  # the landing pad
    ax.set(xlim=(0, task.WIDTH), ylim=(0, task.HEIGHT + 1), xlabel="x (m)", ylabel="y (m)")
    ax.set_aspect("equal")
    patches = [ax.fill([0], [0], color=c)[0] for c in ("#0072b2", "0.2", "0.2", "#e69f00")]

    def draw_frame(step: int) -> Any:
        outlines = [*(body.corners for body in BODIES), _FLAMES[episode.actions[step].item()]]
        pivot = Vec(motion.pivot.x[step], motion.pivot.y[step])
        for patch, outline, body in zip(patches, outlines, (0, 1, 2, 0), strict=True):
            heading = Vec(np.cos(angle := motion.angles[body][step]), np.sin(angle))
            patch.set_xy([pivot + point.rotated(heading) for point in outline])
        ax.set_title(f"step {step + 1}, return {episode.rewards[: step + 1].sum():.0f}")

    frames = range(episode.length - 1, -1, -every)[::-1]
    figure: Any = ax.figure  # annotated as a Figure or a SubFigure
    return FuncAnimation(figure, draw_frame, frames, interval=1000 * TIME_STEP * every)
