"""Gymnasium's LunarLander-v3: terrain, engines, observations, rewards and termination."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from fhjax._core import random
from fhjax._core.barriers import cpu_barrier
from fhjax._core.pytree import pytree_dataclass, select_tree
from fhjax._core.validation import check_index
from fhjax.envs.lander import collision, dynamics
from fhjax.envs.lander.bodies import BODIES, HULL, PIXEL
from fhjax.envs.lander.collision import Contact
from fhjax.envs.lander.dynamics import TIME_STEP, Impulses, Kinematics, integrate
from fhjax.envs.lander.vector2d import Vec, compute_heading, sum_terms
from fhjax.types import Bits, Index, Key, Step

WIDTH, HEIGHT = 600 * PIXEL, 400 * PIXEL
PAD_HEIGHT = HEIGHT / 4
MAIN_POWER, SIDE_POWER, MAX_INITIAL_FORCE = 13.0, 0.6, 1000.0
REST_SPEED, REST_SPIN, REST_STEPS = 0.01, math.radians(2), 25
COAST, LEFT, MAIN, RIGHT = range(4)


class LegContact(NamedTuple):
    """Whether a leg is on the ground.

    As in Gymnasium, leaving one edge clears `is_grounded` even while the leg touches another.
    """

    edges: Int[Array, ""]  # bit mask of the ground edges in contact
    is_grounded: Bool[Array, ""]

    def update(self, previous: Sequence[Contact], current: Sequence[Contact]) -> "LegContact":
        touched = sum_terms(jnp.where(c.is_touching, 1 << c.edge, 0) for c in previous)
        edges = touched | sum_terms(jnp.where(c.is_colliding, 1 << c.edge, 0) for c in current)
        begins, ends = edges & ~self.edges != 0, self.edges & ~touched != 0
        return LegContact(edges, begins | self.is_grounded & ~ends)


class LanderState(NamedTuple):
    """The lander's bodies, the terrain, and the contact state between time steps."""

    motion: Kinematics
    ground: Float[Array, " 11"]  # heights, 2 m apart
    contacts: list[Contact]
    impulses: Impulses
    legs: list[LegContact]
    hull_touches: Bool[Array, ""]
    rest_steps: Int[Array, ""]  # consecutive steps at rest

    @classmethod
    def create(cls, motion: Kinematics, ground: Float[Array, " 11"]) -> "LanderState":
        """Return the state of a lander that has no contact with the ground."""
        zero, false = jnp.zeros(()), jnp.bool(False)
        no_contact = Contact(jnp.int32(0), zero + 1, Vec(zero, zero), Vec(zero, zero + 1), false)
        impulses = Impulses([zero] * 2, [zero] * 4, [zero] * 4)
        legs = [LegContact(jnp.int32(0), false)] * 2
        return cls(motion, ground, [no_contact] * 4, impulses, legs, false, jnp.int32(0))


@pytree_dataclass
class LunarLander:
    """Lunar Lander with discrete actions.

    The observation is [x, y, x velocity, y velocity, angle, angular velocity] in Gymnasium's
    units, followed by a ground contact flag for each leg.
    """

    num_actions: ClassVar[int] = 4

    def reset(self, key: Key) -> tuple[LanderState, Float[Array, " 8"]]:
        """Sample the terrain and the initial force, and return `(state, obs)`."""
        uniforms = _convert_to_uniform(random.draw(random.to_words(key), jnp.arange(14), 0)[0])
        heights = jnp.where(abs(jnp.arange(12) - 5) <= 2, PAD_HEIGHT, uniforms[:12] * HEIGHT / 2)
        ground = 0.33 * (jnp.roll(heights, 1) + heights + jnp.roll(heights, -1))[:11]
        force = Vec(*(2 * uniforms[12:] - 1) * MAX_INITIAL_FORCE)
        motion = dynamics.compute_initial_motion(Vec(WIDTH / 2, HEIGHT), force)
        state = LanderState.create(motion, ground)
        return state, jnp.stack(_compute_obs(state))

    def step(self, key: Key, state: LanderState, action: Index) -> Step:
        """Return the `Step` that follows `action` in `state`. `key` seeds the engine noise."""
        return self.step_from_bits(jax.random.bits(key, dtype=jnp.uint32), state, action)

    def step_from_bits(self, bits: Bits, state: LanderState, action: Index) -> Step:
        """Return what `step` does, from 32 random bits instead of a key."""
        noise = [2 * _convert_to_uniform(half) - 1 for half in (bits << 16, bits >> 16 << 16)]
        return self.step_with_noise(noise, state, action)

    def step_with_noise(self, noise: Sequence[Array], state: LanderState, action: Index) -> Step:
        """Return what `step` does, with the engine noise given as two scalars in [-1, 1]."""
        check_index("action", action, self.num_actions)
        return _step(Vec(*noise), state, action)


def lunar_lander() -> LunarLander:
    """Create Gymnasium's LunarLander-v3 with its default parameters.

    Action 0 does nothing, and actions 1 to 3 fire the left, main and right engines. For
    Gymnasium's time limit, pass `time_limit=1000` to `Trial`.

    Returns:
        An environment with 4 actions and observations of shape [8].
    """
    return LunarLander()


@jax.jit
def _step(noise: Vec, state: LanderState, action: Index) -> Step:
    motion = _apply_thrust(state.motion, action, noise * PIXEL)
    motion, headings, impulses, is_clamped = integrate(motion, state.contacts, state.impulses)
    hull, right_leg, left_leg = (
        collision.find_contacts(body, motion.pivot, heading, state.ground)
        for body, heading in zip(BODIES, headings, strict=True)
    )
    contacts = list(map(_keep_contact, right_leg + left_leg, is_clamped))
    legs = [
        state.legs[0].update(state.contacts[:2], contacts[:2]),
        state.legs[1].update(state.contacts[2:], contacts[2:]),
    ]
    hull_touches = hull[0].is_touching | hull[1].is_touching
    rest_steps = jnp.where(_is_at_rest(motion), state.rest_steps + 1, 0)
    crashed = state.hull_touches | hull[0].is_colliding | hull[1].is_colliding
    fields = motion, state.ground, contacts, impulses, legs, hull_touches, rest_steps
    next_state, crashed = cpu_barrier((LanderState(*fields), crashed))

    obs = _compute_obs(next_state)
    fuel_cost = jnp.where(action == MAIN, 0.3, jnp.where(action == COAST, 0, 0.03))
    reward = _compute_potential(obs) - _compute_potential(_compute_obs(state)) - fuel_cost
    failed, landed = crashed | (abs(obs[0]) >= 1), next_state.rest_steps >= REST_STEPS
    reward = jnp.where(landed, 100, jnp.where(failed, -100, reward))
    return Step(next_state, jnp.stack(obs), reward, failed | landed)


def _apply_thrust(motion: Kinematics, action: Index, dispersion: Vec) -> Kinematics:
    right = compute_heading(motion.angles[0])
    side = jnp.asarray(action, float) - MAIN
    # In the hull's frame, an engine is at `nozzle` and its impulse is along `-nozzle`.
    main_nozzle = Vec(-dispersion.y, -4 * PIXEL - 2 * dispersion.x)
    side_nozzle = Vec(-3 * dispersion.y - 12 * PIXEL * side, -dispersion.x)
    nozzle = select_tree(action == MAIN, main_nozzle, side_nozzle).rotated(right)
    # Gymnasium raises the side engines by 17 pixels in x and by 14 in y.
    mount = Vec(-17 * PIXEL * right.y, 14 * PIXEL * right.x) * abs(side)
    power = jnp.where(action == MAIN, MAIN_POWER, jnp.where(action == COAST, 0, SIDE_POWER))
    impulse, arm = nozzle * -power, nozzle + mount - HULL.centre.rotated(right)
    velocity = motion.velocities[0] + impulse * (1 / HULL.mass)
    spin = motion.spins[0] + arm.cross(impulse) / HULL.inertia
    velocity, spin = cpu_barrier((velocity, spin))
    velocities, spins = [velocity, *motion.velocities[1:]], [spin, *motion.spins[1:]]
    return motion._replace(velocities=velocities, spins=spins)


def _keep_contact(contact: Contact, is_clamped: Array) -> Contact:
    """Keep a clamped contact closed, since the first-order clamp can leave a small gap."""
    is_near = is_clamped & (contact.gap < 3 * collision.CONTACT_MARGIN)
    return contact._replace(gap=jnp.where(is_near, collision.MIN_SEPARATION, contact.gap))


def _is_at_rest(motion: Kinematics) -> Array:
    slow_speeds = [velocity.dot(velocity) <= REST_SPEED**2 for velocity in motion.velocities]
    slow_spins = [abs(spin) <= REST_SPIN for spin in motion.spins]
    return functools.reduce(jnp.logical_and, slow_speeds + slow_spins)


def _compute_obs(state: LanderState) -> list[Array]:
    pivot, (angle, *_), (velocity, *_), (spin, *_) = state.motion
    return [
        (pivot.x - WIDTH / 2) / (WIDTH / 2),
        (pivot.y - PAD_HEIGHT - 18 * PIXEL) / (HEIGHT / 2),
        velocity.x * (WIDTH / 2 * TIME_STEP),
        velocity.y * (HEIGHT / 2 * TIME_STEP),
        angle,
        spin * (20 * TIME_STEP),
        *(leg.is_grounded.astype(angle.dtype) for leg in state.legs),
    ]


def _compute_potential(obs: list[Array]) -> Array:
    distance, speed = Vec(*obs[:2]).length, Vec(*obs[2:4]).length
    return 10 * (obs[6] + obs[7]) - 100 * (distance + speed + abs(obs[4]))


def _convert_to_uniform(bits: Array) -> Array:
    return (bits >> 8).astype(float) / 2**24
