"""Slots for the observations and actions whose updates are pending."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from fhjax._core.array_ops import put
from fhjax.types import Index, Obs, Transition


class History(NamedTuple):
    obs: Obs  # each leaf has a leading axis of slots
    action: Int[Array, " slots"] | None

    @classmethod
    def create(cls, obs: Obs, slot_count: int, has_actions: bool) -> Self:
        actions = jnp.zeros(slot_count, jnp.int32) if has_actions else None
        return cls(repeat_obs(obs, slot_count), actions)

    def write(self, slot: Index, transition: Transition) -> Self:
        entry = History(cast_obs(transition.obs, self.obs), transition.action)  # type: ignore[arg-type]
        return jax.tree.map(lambda slots, new: put(slots, new, slot), self, entry)


def repeat_obs(obs: Obs, *shape: int) -> Obs:
    """Copies of `obs`, with floats at the weights' precision. Zeros could have NaN features."""

    def repeat(leaf: Array) -> Array:
        dtype = float if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype
        return jnp.full((*shape, *leaf.shape), leaf, dtype)

    return jax.tree.map(lambda leaf: repeat(jnp.asarray(leaf)), obs)


def cast_obs(obs: Obs, stored: Obs) -> Obs:
    def cast(leaf: Array, stored: Array) -> Array:
        leaf = jnp.asarray(leaf)
        if not jnp.can_cast(leaf.dtype, stored.dtype, "same_kind"):
            raise ValueError(
                f"an observation of {leaf.dtype} cannot be stored as {stored.dtype}: give init "
                "an observation like those that update gets"
            )
        return leaf.astype(stored.dtype)

    return jax.tree.map(cast, obs, stored)


def get_next_slot(slot: Int[Array, ""], slot_count: int) -> Int[Array, ""]:
    return jnp.where(slot == slot_count - 1, 0, slot + 1)


def get_lags(newest: Int[Array, ""], slot_count: int) -> Int[Array, " slots"]:
    """How many steps before slot `newest` each slot was written."""
    lags = newest - jnp.arange(slot_count, dtype=jnp.int32)
    return jnp.where(lags < 0, lags + slot_count, lags)
