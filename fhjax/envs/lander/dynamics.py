"""One time step of the lander: semi-implicit Euler, with impulses by projected Gauss-Seidel.

The generalised coordinates are the centre of mass and the three bodies' angles, so the hinges hold
by construction. The remaining constraints are the legs' motors and their contacts with the ground.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fhjax._core.barriers import cpu_barrier
from fhjax.envs.lander import bodies
from fhjax.envs.lander.bodies import BODIES, LEG_SIGNS, MASS, MAX_LEG_ANGLE, MIN_LEG_ANGLE
from fhjax.envs.lander.collision import MIN_SEPARATION, Contact
from fhjax.envs.lander.vector2d import Vec, compute_heading, sum_terms
from fhjax.types import Scalar

TIME_STEP, GRAVITY = 1 / 50, -10.0
FRICTION = math.sqrt(0.1 * 0.2)  # geometric mean of the ground's and a leg's coefficients
LINEAR_SLOP, ANGULAR_SLOP = 0.015, math.radians(2)  # left uncorrected, to avoid jitter at rest
MAX_PENETRATION = 0.15  # per time step; fitted to Box2D's returns in free fall
NUM_ITERATIONS = 8
CONTACT_LEGS = 1, 1, 2, 2  # the body of each contact

type Coordinates = list[Any]  # x and y of the centre of mass, and then each body's angle
type UpperTriangle = dict[tuple[int, int], Array]


class Kinematics(NamedTuple):
    """The pivot's position, and each body's angle, linear velocity and angular velocity."""

    pivot: Vec
    angles: list[Array]
    velocities: list[Vec]  # of each body's centre
    spins: list[Array]  # angular velocities


class Impulses(NamedTuple):
    """Constraint impulses, which warm-start the solver in the next time step."""

    motors: list[Array]
    normal: list[Array]
    friction: list[Array]


class Constraint(NamedTuple):
    """A constraint's Jacobian row J, and its response M^-1 J to a unit impulse."""

    jacobian: Coordinates
    response: Coordinates


class Linkage:
    """The mass matrix and Jacobians of the three hinged bodies in one pose."""

    def __init__(self, angles: list[Array]) -> None:
        self.headings = cpu_barrier([compute_heading(angle) for angle in angles])
        self.arms = [b.centre.rotated(h) for b, h in zip(BODIES, self.headings, strict=True)]
        self._moments = [arm * (b.mass / MASS) for b, arm in zip(BODIES, self.arms, strict=True)]
        self.centre = sum_terms(self._moments)  # from the pivot

    def apply_inverse_mass(self, impulse: Coordinates) -> Coordinates:
        """Return the change in generalised velocity that a generalised impulse causes."""
        angular = [_dot(row, impulse[2:]) for row in self._inverse_inertia]
        return cpu_barrier([impulse[0] / MASS, impulse[1] / MASS, *angular])

    @functools.cached_property
    def _inverse_inertia(self) -> list[list[Array]]:
        def get_entry(i: int, j: int) -> Array:
            (i, j), body = sorted((i % 3, j % 3)), BODIES[i % 3]
            pivot_inertia = body.inertia + body.mass * body.centre.dot(body.centre)
            return pivot_inertia * (i == j) - MASS * self._moments[i].dot(self._moments[j])

        def compute_cofactor(i: int, j: int) -> Array:
            diagonal = get_entry(i + 1, j + 1) * get_entry(i + 2, j + 2)
            return diagonal - get_entry(i + 1, j + 2) * get_entry(i + 2, j + 1)

        determinant = sum_terms(get_entry(0, j) * compute_cofactor(0, j) for j in range(3))
        scale = cpu_barrier(1 / determinant)
        upper = cpu_barrier(_build_upper(lambda i, j: scale * compute_cofactor(i, j), 3))
        return _symmetrize(upper, 3)

    def constrain_point(self, body: int, point: Vec, direction: Vec) -> Constraint:
        """Return the constraint on the speed of `point` on `body` along `direction`."""
        angular = [-moment.cross(direction) for moment in self._moments]
        angular[body] += point.cross(direction)
        jacobian = cpu_barrier([*direction, *angular])
        return Constraint(jacobian, self.apply_inverse_mass(jacobian))

    def constrain_leg_angle(self, leg: int) -> Constraint:
        """Return the constraint on the outward angular velocity of `leg` relative to the hull."""
        jacobian = [0.0, 0.0, *(LEG_SIGNS[leg] * ((i == leg) - (i == 0)) for i in range(3))]
        return Constraint(jacobian, self.apply_inverse_mass(jacobian))

    def project_velocities(self, velocities: list[Vec], spins: list[Any]) -> Coordinates:
        """Return the generalised velocity nearest to the bodies' own that satisfies the hinges."""
        momenta = [v * body.mass for body, v in zip(BODIES, velocities, strict=True)]
        linear = sum_terms(momenta)
        angular = [
            body.inertia * spin + arm.cross(momentum) - moment.cross(linear)
            for body, spin, arm, moment, momentum in zip(
                BODIES, spins, self.arms, self._moments, momenta, strict=True
            )
        ]
        return self.apply_inverse_mass([*linear, *angular])

    def compute_body_velocities(self, rates: Coordinates) -> list[Vec]:
        linear, spins = Vec(*rates[:2]), rates[2:]
        pivot_velocity = linear - _dot(self._moments, spins).perpendicular
        return [pivot_velocity + r.perpendicular * w for r, w in zip(self.arms, spins, strict=True)]


def integrate(
    motion: Kinematics, contacts: list[Contact], warm_start: Impulses
) -> tuple[Kinematics, list[Vec], Impulses, list[Array]]:
    """Advance the bodies by one time step.

    Returns:
        The next kinematics, each body's heading, the impulses, and for each contact whether its
        penetration was clamped.
    """
    linkage = Linkage(motion.angles)
    rates = linkage.project_velocities(motion.velocities, motion.spins)
    rates[1] += GRAVITY * TIME_STEP

    motors = [linkage.constrain_leg_angle(leg) for leg in LEG_SIGNS]
    pairs = list(zip(CONTACT_LEGS, contacts, strict=True))
    normal = [linkage.constrain_point(leg, c.point, c.normal) for leg, c in pairs]
    friction = [linkage.constrain_point(leg, c.point, c.normal.perpendicular) for leg, c in pairs]
    constraints = motors + normal + friction
    leg_angles = [_dot(motor.jacobian[2:], motion.angles) for motor in motors]
    impulses = _solve_impulses(constraints, rates, leg_angles, contacts, warm_start)
    for constraint, impulse in zip(constraints, sum_terms(impulses), strict=True):
        rates = _add_scaled(rates, constraint.response, impulse)
    rates = cpu_barrier(rates)

    shift = [rate * TIME_STEP for rate in rates]
    # Bodies translate linearly, so rotating ones drift from their hinges. Project the drift out.
    drifts = [arm * (angle**2 / 2) for arm, angle in zip(linkage.arms, shift[2:], strict=True)]
    shift[2:] = _add_scaled(shift[2:], linkage.project_velocities(drifts, [0] * 3)[2:], 1)
    is_clamped = []
    for constraint, contact in zip(normal, contacts, strict=True):
        gap = contact.gap + _dot(constraint.jacobian, shift)
        depth = jnp.maximum(MIN_SEPARATION - gap, 0.2 * jnp.maximum(LINEAR_SLOP - gap, 0))
        # Clamp a fast leg at the surface, or it would penetrate and be ejected sideways.
        is_clamped.append(contact.is_vertex_contact & (gap < -MAX_PENETRATION))
        depth = jnp.where(contact.is_touching | is_clamped[-1], depth, 0)
        shift = _correct_position(shift, constraint, depth)
    for constraint, leg_angle in zip(motors, leg_angles, strict=True):
        leg_angle += _dot(constraint.jacobian, shift)
        allowed = jnp.clip(leg_angle, MIN_LEG_ANGLE - ANGULAR_SLOP, MAX_LEG_ANGLE + ANGULAR_SLOP)
        shift = _correct_position(shift, constraint, allowed - leg_angle)

    angles = cpu_barrier([a + b for a, b in zip(motion.angles, shift[2:], strict=True)])
    next_linkage = Linkage(angles)
    pivot = motion.pivot + (Vec(*shift[:2]) + linkage.centre - next_linkage.centre)
    next_motion = Kinematics(pivot, angles, linkage.compute_body_velocities(rates), rates[2:])
    return cpu_barrier(next_motion), next_linkage.headings, impulses, cpu_barrier(is_clamped)


def compute_initial_motion(origin: Vec, force: Vec) -> Kinematics:
    """Apply the initial `force` for one time step, in which Box2D also closes the hinges."""
    signs = 0, *LEG_SIGNS.values()
    reference = Linkage([jnp.asarray(bodies.REFERENCE_LEG_ANGLE * sign) for sign in signs])
    # The legs start at their joint limits, so the force acts on one rigid body.
    offsets = [arm - reference.centre for arm in reference.arms]
    inertia = sum_terms(b.inertia + b.mass * r.dot(r) for b, r in zip(BODIES, offsets, strict=True))
    spin = offsets[0].cross(force) * TIME_STEP / inertia
    velocity = (force * (1 / MASS) + Vec(0, GRAVITY)) * TIME_STEP

    angles = [spin * TIME_STEP + bodies.INITIAL_LEG_ANGLE * sign for sign in signs]
    centre = origin + bodies.HULL.centre * (bodies.HULL.mass / MASS) + velocity * TIME_STEP
    velocities = reference.compute_body_velocities([*velocity, spin, spin, spin])
    return Kinematics(centre - Linkage(angles).centre, angles, velocities, [spin] * 3)


def _solve_impulses(
    constraints: list[Constraint],
    rates: Coordinates,
    leg_angles: list[Array],
    contacts: list[Contact],
    warm_start: Impulses,
) -> Impulses:
    """Solve for the impulses of 2 motors, 4 contact normals and 4 friction constraints."""
    count = len(constraints)
    upper = _build_upper(lambda i, j: _dot(constraints[i].jacobian, constraints[j].response), count)
    speeds = [_dot(constraint.jacobian, rates) for constraint in constraints]
    bounds, limit = [], bodies.MOTOR_TORQUE * TIME_STEP
    for leg, leg_angle in enumerate(leg_angles):  # at a joint limit, the impulse is unbounded
        at_min, at_max = leg_angle <= MIN_LEG_ANGLE, leg_angle >= MAX_LEG_ANGLE
        bounds.append((jnp.where(at_max, -jnp.inf, -limit), jnp.where(at_min, jnp.inf, limit)))
        speeds[leg] += jnp.where(at_min, 0, bodies.MOTOR_SPEED)
    max_impulses = [jnp.where(contact.is_touching, jnp.inf, 0) for contact in contacts]
    upper, speeds, bounds, max_impulses = cpu_barrier((upper, speeds, bounds, max_impulses))
    coupling = _symmetrize(upper, count)

    def solve_block(impulses: list[Array], i: int, motor: int, low: Scalar, high: Scalar) -> None:
        """Solve row `i` jointly with its motor, as the leg's low mass couples them strongly."""

        def compute_speed(row: int) -> Array:
            others = (coupling[row][j] * impulses[j] for j in range(count) if j not in (i, motor))
            return speeds[row] + sum_terms(others)

        k_contact, k_cross, k_motor = coupling[i][i], coupling[i][motor], coupling[motor][motor]
        contact_speed, motor_speed = compute_speed(i), compute_speed(motor)
        unclipped = k_cross * motor_speed - k_motor * contact_speed
        unclipped /= k_contact * k_motor - k_cross**2
        torque = -(motor_speed + k_cross * jnp.clip(unclipped, low, high)) / k_motor
        impulses[motor] = cpu_barrier(jnp.clip(torque, *bounds[motor]))
        impulse = -(contact_speed + k_cross * impulses[motor]) / k_contact
        impulses[i] = cpu_barrier(jnp.clip(impulse, low, high))

    def run_iteration(_: Array, impulses: list[Array]) -> list[Array]:
        impulses = list(impulses)
        for c, leg in enumerate(CONTACT_LEGS):
            solve_block(impulses, 2 + c, leg - 1, 0, max_impulses[c])
            max_friction = FRICTION * impulses[2 + c]
            solve_block(impulses, 6 + c, leg - 1, -max_friction, max_friction)
        return impulses

    impulses = lax.fori_loop(0, NUM_ITERATIONS, run_iteration, sum_terms(warm_start))
    return Impulses(impulses[:2], impulses[2:6], impulses[6:])


def _correct_position(shift: Coordinates, constraint: Constraint, distance: Array) -> Coordinates:
    impulse = cpu_barrier(distance / _dot(constraint.jacobian, constraint.response))
    return _add_scaled(shift, constraint.response, impulse)


def _add_scaled(start: Coordinates, direction: Coordinates, scale: Scalar) -> Coordinates:
    return [a + b * scale for a, b in zip(start, direction, strict=True)]


def _dot(first: list[Any], second: list[Any]) -> Any:
    return sum_terms(a * b for a, b in zip(first, second, strict=True))


def _build_upper(compute_entry: Callable[[int, int], Array], size: int) -> UpperTriangle:
    return {(i, j): compute_entry(i, j) for j in range(size) for i in range(j + 1)}


def _symmetrize(upper: UpperTriangle, size: int) -> list[list[Array]]:
    return [[upper[min(i, j), max(i, j)] for j in range(size)] for i in range(size)]
