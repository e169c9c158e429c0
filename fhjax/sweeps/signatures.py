"""Pytrees in a hashable form, with each distinct array stored once."""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from jax import Array

from fhjax._core.pytree import Structure, split_tree
from fhjax.loop.value_error import compute_exact_values, get_exact_inputs
from fhjax.resolved_trial import ResolvedTrial
from fhjax.sweeps.jobs import ExactValues
from fhjax.types import PyTree

_MAX_CACHED_SIZE = 2**18  # outcomes times heads


class Signature(NamedTuple):
    """A hashable form of a pytree."""

    structure: Structure
    digests: tuple[str, ...]  # of its arrays
    scalars: tuple[float, ...]


class SignatureStore:
    """The arrays of one sweep's signatures.

    Args:
        copies_arrays: Whether to copy each array, as the next trial to be built may mutate it.
    """

    def __init__(self, copies_arrays: bool) -> None:
        self._copies_arrays = copies_arrays
        self._arrays: dict[str, np.ndarray] = {}  # by digest
        self._seen_by_id: dict[int, tuple[str, object]] = {}  # holds each array, so no id is reused
        self._exact_cache: dict[Signature, ExactValues] = {}

    def compute_signature(self, tree: PyTree) -> Signature:
        structure, (scalars, arrays) = split_tree(tree)
        return Signature(structure, tuple(map(self._intern, arrays)), tuple(map(float, scalars)))

    def get_arrays(self, digests: tuple[str, ...]) -> list[np.ndarray]:
        return [self._arrays[digest] for digest in digests]

    def get_tree(self, signature: Signature) -> PyTree:
        """The inverse of `compute_signature`."""
        return signature.structure.fill((signature.scalars, self.get_arrays(signature.digests)))

    def get_exact_values(self, trial: ResolvedTrial) -> ExactValues:
        """Return `compute_exact_values(trial)`, computed once for each signature of its inputs."""
        if (inputs := get_exact_inputs(trial)) is None:
            return None
        key, cache = self.compute_signature(inputs), self._exact_cache
        is_small = trial.env.probs.size * inputs[-1][0] <= _MAX_CACHED_SIZE
        if is_small and not key.structure.has_user_code:
            cache = _get_lasting_cache(key)
        if key not in cache:
            cache[key] = compute_exact_values(trial)
        return cache[key]

    def _intern(self, array: np.ndarray | Array) -> str:
        """Store each distinct array once, and return its digest."""
        content = np.asarray(array, order="C")
        digest, _ = self._seen_by_id.get(id(array), (None, None))
        if digest and np.array_equal(_view_bytes(content), _view_bytes(self._arrays[digest])):
            return digest
        digest = f"{array.dtype}{array.shape}{hashlib.sha256(content.data).hexdigest()}"
        if digest not in self._arrays:
            self._arrays[digest] = content.copy() if self._copies_arrays else content
            self._seen_by_id[id(array)] = digest, array
        return digest


@functools.lru_cache(maxsize=16)
def _get_lasting_cache(inputs: Signature) -> dict[Signature, ExactValues]:
    """A small problem's exact values outlive a sweep, as they can take longer than its runs."""
    return {}


def _view_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
