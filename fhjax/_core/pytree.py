"""Components as pytrees. Hyperparameters are leaves, so new values reuse compiled code."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from fhjax.types import Index, PyTree, StepSize

type TreeData = tuple[Iterable[Any], Iterable[Any]]  # float leaves, and array leaves


@dataclass_transform(frozen_default=True, field_specifiers=(jax.tree.static, dataclasses.field))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree. Unflattening skips its `__post_init__`."""
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]

    def flatten(node: T) -> tuple[list[PyTree], Hashable]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in dynamic]
        return children, tuple(getattr(node, name) for name in static)

    def unflatten(static_values: Any, children: Iterable[PyTree]) -> T:
        node = object.__new__(cls)
        vars(node).update(zip(static + dynamic, (*static_values, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


@pytree_dataclass
class StaticCallable:
    """A user's function, as a pytree node with no leaves."""

    function: Callable[..., Any] = jax.tree.static()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def evaluate_schedule(setting: StepSize, count: Index) -> Any:
    """Return the value of a constant or a schedule after `count` transitions."""
    return setting(count) if callable(setting) else setting


def select_tree[T](predicate: ArrayLike, on_true: T, on_false: T) -> T:
    """Apply `jnp.where` to each pair of leaves."""
    return jax.tree.map(lambda a, b: jnp.where(predicate, a, b), on_true, on_false)


def cast_like[T](tree: T, like: PyTree) -> T:
    """Cast each leaf to its dtype in `like`, as a loop's carry needs, but never float to int."""

    def cast(leaf: ArrayLike, like: ArrayLike) -> jax.Array:
        leaf, dtype = jnp.asarray(leaf), jnp.asarray(like).dtype
        is_safe = leaf.dtype != dtype and jnp.can_cast(leaf.dtype, dtype, "same_kind")
        return leaf.astype(dtype) if is_safe else leaf

    return jax.tree.map(cast, tree, like)


def describe_layout(tree: PyTree) -> str:
    """Format the structure, shapes and dtype kinds of `tree`, with leaves such as "float[2]"."""
    return str(jax.tree.map(lambda x: f"{x.dtype.name.rstrip('0123456789')}{list(x.shape)}", tree))


@dataclasses.dataclass(frozen=True)
class _Opaque:
    """A leaf that JAX cannot trace. It may not be hashable, so it is compared by identity."""

    identity: int
    value: object = dataclasses.field(compare=False)


class Structure(NamedTuple):
    """A pytree without its floats and arrays. Trees with equal structures can share a program.

    Attributes:
        treedef: The pytree's nodes.
        slots: For each leaf, `()` for a float, `(shape, dtype)` for an array, or else the leaf.
    """

    treedef: PyTreeDef
    slots: tuple[Hashable, ...]

    @property
    def has_user_code(self) -> bool:
        """Such code may read state that changes between calls, so its traces are not cached."""
        return any(isinstance(slot, _Opaque) for slot in self.slots) or _has_user_node(self.treedef)

    @property
    def array_specs(self) -> list[jax.ShapeDtypeStruct]:
        """The type of each array leaf, at the current precision."""
        return [make_spec(*slot) for slot in self.slots if isinstance(slot, tuple) and slot]

    def fill(self, data: TreeData) -> PyTree:
        """Rebuild the pytree: the inverse of `split_tree`."""
        scalars, arrays = iter(data[0]), iter(data[1])

        def get_leaf(slot: Hashable) -> object:
            if isinstance(slot, tuple):
                return next(arrays if slot else scalars)
            return slot.value if isinstance(slot, _Opaque) else slot

        return self.treedef.unflatten(map(get_leaf, self.slots))


def make_spec(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.ShapeDtypeStruct:
    """Return an array type, with `dtype` at the current precision."""
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def is_built_in(node_type: type) -> bool:
    """Return whether fhjax or Python defines `node_type`."""
    return node_type.__module__.partition(".")[0] in ("fhjax", "builtins")


@functools.lru_cache(maxsize=256)
def _has_user_node(treedef: PyTreeDef) -> bool:
    """A user's pytree class has methods, although no leaf shows them."""
    node_data = treedef.node_data()
    is_custom = node_data is not None and not is_built_in(node_data[0])
    return is_custom or any(map(_has_user_node, treedef.children()))


def refresh_jit(jitted: Any, tree: PyTree, **options: Any) -> Any:
    """Return `jitted`, or if `tree` holds user code, a new jit of it with no cached traces."""
    if not split_tree(tree)[0].has_user_code:
        return jitted
    return jax.jit(lambda *args: jitted.__wrapped__(*args), **options)


def split_tree(tree: PyTree) -> tuple[Structure, TreeData]:
    """Separate a pytree into its structure and the data that `Structure.fill` takes."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, StaticCallable))
    scalars = [leaf for leaf in leaves if isinstance(leaf, float | np.floating)]
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray | jax.Array)]
    return Structure(treedef, tuple(map(_make_slot, leaves))), (scalars, arrays)


def _make_slot(leaf: object) -> Hashable:
    if isinstance(leaf, float | np.floating):
        return ()
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, int | str | np.integer):
        return leaf
    return _Opaque(id(leaf.function if isinstance(leaf, StaticCallable) else leaf), leaf)
