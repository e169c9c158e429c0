"""The lander's hull, right leg and left leg, which are hinged at one pivot."""

from typing import NamedTuple, Self

import numpy as np

from fhjax.envs.lander.vector2d import Vec

PIXEL = 1 / 30  # metres per pixel, the unit of Gymnasium's dimensions


class Shape(NamedTuple):
    """A uniform convex polygon, with coordinates relative to the pivot."""

    corners: tuple[Vec, ...]  # anticlockwise
    normals: tuple[Vec, ...]  # outward, of the side that follows each corner
    mass: float
    centre: Vec
    inertia: float  # about the centre

    @classmethod
    def from_vertices(cls, pixels: list[tuple[int, int]], density: float) -> Self:
        """Sum the mass and inertia of the triangles that each side forms with the pivot."""
        start = np.array(pixels) * PIXEL
        end = np.roll(start, -1, 0)
        masses = density * (start[:, 0] * end[:, 1] - start[:, 1] * end[:, 0]) / 2
        centre = masses @ (start + end) / (3 * masses.sum())
        pivot_inertia = masses @ (start**2 + start * end + end**2).sum(1) / 6
        normals = (end - start)[:, ::-1] * [1, -1] / np.linalg.norm(end - start, axis=1)[:, None]
        return cls(
            tuple(Vec(*point) for point in start.tolist()),
            tuple(Vec(*normal) for normal in normals.tolist()),
            float(masses.sum()),
            Vec(*centre.tolist()),
            float(pivot_inertia - masses.sum() * centre @ centre),
        )


def _create_leg(x: int) -> Shape:
    return Shape.from_vertices([(x - 2, -26), (x + 2, -26), (x + 2, -10), (x - 2, -10)], 1)


HULL = Shape.from_vertices([(-14, 17), (-17, 0), (-17, -10), (17, -10), (17, 0), (14, 17)], 5)
BODIES = HULL, _create_leg(20), _create_leg(-20)
MASS = sum(body.mass for body in BODIES)

LEG_SIGNS = {1: 1, 2: -1}  # by body index, the sign of a leg's outward rotation
REFERENCE_LEG_ANGLE = -0.05  # the angle from which Box2D measures the hinges' limits
MIN_LEG_ANGLE, MAX_LEG_ANGLE = REFERENCE_LEG_ANGLE + 0.4, REFERENCE_LEG_ANGLE + 0.9
INITIAL_LEG_ANGLE = 0.492  # measured in Box2D after its first time step
MOTOR_SPEED, MOTOR_TORQUE = 0.3, 40.0  # the motors rotate the legs inward, like springs
