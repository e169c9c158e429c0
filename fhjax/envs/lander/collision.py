"""Collision detection between a body and the ground, by the separating axis test."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from fhjax._core.array_ops import take
from fhjax._core.barriers import cpu_barrier
from fhjax._core.pytree import select_tree
from fhjax.envs.lander.bodies import Shape
from fhjax.envs.lander.vector2d import Vec

NUM_EDGES, EDGE_WIDTH = 10, 2.0
CONTACT_MARGIN, MIN_SEPARATION = 0.02, 0.005


class Contact(NamedTuple):
    """The closest points of a body and one edge of the ground.

    Attributes:
        edge: Index of the edge.
        gap: Separation, which is negative for penetration.
        point: Contact point, relative to the pivot.
        normal: Direction of the ground's force on the body.
        is_vertex_contact: Whether the closest features are a corner of the body and the edge.
    """

    edge: Int[Array, ""]
    gap: Float[Array, ""]
    point: Vec
    normal: Vec
    is_vertex_contact: Bool[Array, ""]

    @property
    def is_touching(self) -> Bool[Array, ""]:
        return self.gap < CONTACT_MARGIN

    @property
    def is_colliding(self) -> Bool[Array, ""]:
        """Whether Box2D reports the contact in the time step that creates it, not in the next."""
        return self.gap < 1.25 * MIN_SEPARATION


def find_contacts(
    shape: Shape, pivot: Vec, heading: Vec, ground: Float[Array, " 11"]
) -> tuple[Contact, Contact]:
    """Return the contacts with the two edges nearest to the body, which can reach no other.

    The edge with the even index comes first, so that an edge keeps its slot, and its warm-start
    impulse, while the body slides along it.
    """
    x = pivot.x + shape.centre.rotated(heading).x
    vertex = cpu_barrier(jnp.clip(jnp.round(x / EDGE_WIDTH), 1, NUM_EDGES - 1).astype(jnp.int32))

    def find_contact(edge: Array) -> Contact:
        ends = [Vec(i * EDGE_WIDTH, take(ground, i)) - pivot for i in (edge, edge + 1)]
        ends = cpu_barrier([end.inverse_rotated(heading) for end in ends])
        gap, point, normal, is_vertex = _find_separating_axis(shape, *ends)
        return Contact(edge, gap, point.rotated(heading), normal.rotated(heading), is_vertex)

    return find_contact(vertex - (vertex & 1)), find_contact(vertex - 1 + (vertex & 1))


def _find_separating_axis(shape: Shape, start: Vec, end: Vec) -> tuple[Array, Vec, Vec, Array]:
    """Return the fields of a `Contact` with the edge from `start` to `end`, in the body frame."""
    edge_normal = cpu_barrier((end - start).perpendicular * (1 / (end - start).length))
    gap, corner = _select_min([(edge_normal.dot(point - start), point) for point in shape.corners])

    def compute_side_depth(corner: Vec, normal: Vec) -> tuple[Array, Vec, Vec]:
        gap, point = _select_min([(normal.dot(point - corner), point) for point in (start, end)])
        return -gap, point, normal * -1

    depth, point, normal = _select_min(list(map(compute_side_depth, shape.corners, shape.normals)))
    # Hysteresis keeps the result from alternating between two nearly equal axes.
    uses_side = -depth > 0.98 * gap + 0.001
    axis = select_tree(uses_side, (-depth, point, normal), (gap, corner, edge_normal))
    return cpu_barrier((*axis, ~uses_side))


def _select_min[T: tuple](candidates: list[T]) -> T:
    """Return the tuple with the smallest first element."""
    return functools.reduce(lambda a, b: select_tree(a[0] <= b[0], a, b), candidates)
