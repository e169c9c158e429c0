"""A replay buffer, from which minibatches are drawn uniformly."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from fhjax._core import random
from fhjax._core.array_ops import put, take
from fhjax._core.pytree import pytree_dataclass
from fhjax.types import Key, PyTree


class ReplayState(NamedTuple):
    entries: PyTree  # each leaf has a leading axis of slots
    slot: Int[Array, ""]  # for the next entry
    size: Int[Array, ""]
    new_entry_count: Int[Array, ""]  # for which no batch has been drawn
    batch_count: Int[Array, ""]
    stream: random.Words


@pytree_dataclass
class Replay:
    capacity: int = jax.tree.static()
    batch_size: int = jax.tree.static()
    update_period: int = jax.tree.static()
    min_size: int = jax.tree.static()

    def init(self, key: Key, entry: PyTree) -> ReplayState:
        entries = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype), entry)
        zero, stream = jnp.int32(0), random.draw(random.to_words(key), 0, 2**31)
        return ReplayState(entries, zero, zero, zero, zero, stream)

    def append(self, state: ReplayState, entries: PyTree, mask: Bool[Array, " E"]) -> ReplayState:
        """Store the `entries` that `mask` selects, in place of the oldest."""
        ranks, count = jnp.cumsum(mask, dtype=jnp.int32) - 1, mask.sum(dtype=jnp.int32)

        def write(table: Array, new: Array) -> Array:
            if len(mask) == 1:  # a scatter would keep a CPU from compiling one native loop
                return put(table, jnp.where(mask[0], new[0], take(table, state.slot)), state.slot)
            slots = jnp.where(mask, (state.slot + ranks) % self.capacity, self.capacity)
            return table.at[slots].set(new.astype(table.dtype), mode="drop")

        size = jnp.minimum(state.size + count, self.capacity)
        return state._replace(
            entries=jax.tree.map(write, state.entries, entries),
            slot=(state.slot + count) % self.capacity,
            size=size,
            new_entry_count=jnp.where(size < self.min_size, 0, state.new_entry_count + count),
        )

    def is_due(self, state: ReplayState) -> Bool[Array, ""]:
        return state.new_entry_count >= self.update_period

    def sample(self, state: ReplayState) -> tuple[PyTree, ReplayState]:
        bits, _ = random.draw(state.stream, jnp.arange(self.batch_size), state.batch_count)
        slots = bits % jnp.maximum(state.size, 1).astype(jnp.uint32)
        return jax.tree.map(lambda table: table[slots], state.entries), state._replace(
            new_entry_count=state.new_entry_count - self.update_period,
            batch_count=state.batch_count + 1,
        )
