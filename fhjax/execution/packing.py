"""A run's state as one vector per dtype, so that all branches can share its buffers."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fhjax._core.random import is_key, unwrap_key, wrap_key_like
from fhjax.types import PyTree

type Packed = dict[str, Any]  # a vector by dtype's name, after any axis of runs


class Packing:
    """Converts between a pytree, its leaves with keys as key data, and its packed vectors."""

    def __init__(self, shapes: PyTree) -> None:
        self._leaves, self.treedef = jax.tree.flatten(shapes)
        self.leaf_specs = [jax.eval_shape(unwrap_key, x) if is_key(x) else x for x in self._leaves]
        self.sizes: Counter[str] = Counter()
        for leaf in self.leaf_specs:
            self.sizes[leaf.dtype.name] += math.prod(leaf.shape)

    def flatten(self, tree: PyTree) -> list[jax.Array]:
        """Return the leaves of `tree`, with typed keys as their data."""
        return [unwrap_key(leaf) for leaf in jax.tree.leaves(tree)]

    def unflatten(self, leaves: Iterable[jax.Array]) -> PyTree:
        """The inverse of `flatten`."""
        return jax.tree.unflatten(self.treedef, map(wrap_key_like, leaves, self._leaves))

    def pack(self, tree: PyTree, sizes: dict[str, int]) -> Packed:
        """Concatenate the leaves of each dtype, and pad the vectors to `sizes`."""
        parts: dict[str, list[jax.Array]] = {name: [] for name in sizes}
        for leaf in self.flatten(tree):
            parts[leaf.dtype.name].append(leaf.ravel())
        return {
            name: jnp.concatenate([*parts[name], jnp.zeros(size - self.sizes[name], name)])
            for name, size in sizes.items()
        }

    def unpack(self, packed: Packed) -> PyTree:
        """The inverse of `pack`."""
        offsets: Counter[str] = Counter()

        def take_leaf(spec: jax.ShapeDtypeStruct) -> jax.Array:
            name, size = spec.dtype.name, math.prod(spec.shape)
            offsets[name] += size
            return packed[name][offsets[name] - size : offsets[name]].reshape(spec.shape)

        return self.unflatten(map(take_leaf, self.leaf_specs))
