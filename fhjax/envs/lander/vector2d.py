"""2-D vectors as pairs of scalars, which `vmap` batches without transposes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike


class Vec(NamedTuple):
    """A 2-D vector. Components are Python floats for constants, and otherwise scalar arrays."""

    x: Any
    y: Any

    def __add__(self, other: "Vec") -> "Vec":  # type: ignore[override]
        return Vec(self.x + other.x, self.y + other.y)

    def __sub__(self, other: "Vec") -> "Vec":
        return Vec(self.x - other.x, self.y - other.y)

    def __mul__(self, scale: Any) -> "Vec":  # type: ignore[override]
        return Vec(self.x * scale, self.y * scale)

    def dot(self, other: "Vec") -> Any:
        return self.x * other.x + self.y * other.y

    def cross(self, other: "Vec") -> Any:
        return self.x * other.y - self.y * other.x

    def rotated(self, heading: "Vec") -> "Vec":
        """Return this vector rotated by the angle of the unit vector `heading`."""
        return heading * self.x + heading.perpendicular * self.y

    def inverse_rotated(self, heading: "Vec") -> "Vec":
        """Return this vector rotated by minus the angle of the unit vector `heading`."""
        return Vec(heading.dot(self), heading.cross(self))

    @property
    def perpendicular(self) -> "Vec":
        """This vector rotated anticlockwise by 90 degrees."""
        return Vec(-self.y, self.x)

    @property
    def length(self) -> Any:
        return self.dot(self) ** 0.5


def compute_heading(angle: ArrayLike) -> Vec:
    """Return the unit vector at `angle` radians."""
    return Vec(jnp.cos(angle), jnp.sin(angle))


def sum_terms(terms: Iterable[Any]) -> Any:
    """Sum scalars, vectors or lists, without the initial 0 of `sum`."""
    first, *rest = terms
    return sum(rest, first)
