"""Where an Optax optimiser's state holds its learning rate, and whether it splits by action."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from fhjax.types import PyTree, Scalar, Weights
from fhjax.values.mlp import map_heads

type OptimizerFactory = Callable[[Scalar], optax.GradientTransformation]

_ACCUMULATOR_STATES = optax.MultiStepsState, optax.ApplyEvery


def set_learning_rate(
    factory: OptimizerFactory, learning_rate: Scalar, params: Weights, state: optax.OptState
) -> optax.OptState:
    """`state`, with each hyperparameter that `init` derives from the learning rate recomputed."""
    stored, _ = _find_rate_leaves(factory, params)
    if not stored:
        return state
    leaves, structure = jax.tree.flatten(state)
    initial_leaves = jax.tree.leaves(factory(learning_rate).init(params))
    for index in stored:
        leaves[index] = jnp.asarray(initial_leaves[index], jnp.result_type(leaves[index]))
    return jax.tree.unflatten(structure, leaves)


def check_accepts_schedule(factory: OptimizerFactory, params: Weights) -> None:
    """Raise if the learning rate initialises a leaf that `update` then changes, as in Rprop."""
    _, adapted = _find_rate_leaves(factory, params)
    if adapted:
        raise ValueError(
            "step_size is a schedule, but the optimizer copies its learning rate into its state at "
            "init and adapts it there, so later values would be ignored: pass a constant step_size"
        )


def check_splits_by_action(optimizer: optax.GradientTransformation, params: Weights) -> None:
    """Raise unless the optimiser can step the heads of one action, given their slice of state."""

    def narrow_heads(tree: PyTree) -> PyTree:
        return map_heads(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape[1:]), leaf.dtype), tree)

    def is_accumulator(node: object) -> bool:
        return isinstance(node, _ACCUMULATOR_STATES)

    state = jax.eval_shape(optimizer.init, params)
    states = narrow_heads([state]), [jax.eval_shape(optimizer.init, narrow_heads(params))]
    sliced_shapes, required_shapes = jax.tree.map(jnp.shape, states)
    accumulates = any(map(is_accumulator, jax.tree.leaves(state, is_accumulator)))
    if accumulates or sliced_shapes != required_shapes:
        raise ValueError(
            "sparse_updates=True needs an optimizer with elementwise state and no gradient "
            "accumulation, such as optax.rmsprop or optax.adam: omit sparse_updates"
        )


def _find_rate_leaves(factory: OptimizerFactory, params: Weights) -> tuple[list[int], list[int]]:
    """Indices of the state's leaves that `init` computes from the learning rate.

    The first list has the hyperparameters, and the second the leaves that `update` changes.
    """
    trace_init = jax.make_jaxpr(lambda rate, params: factory(rate).init(params), return_shape=True)
    init, state = trace_init(1.0, params)
    indices = range(len(init.out_avals))

    def reads_rate(index: int) -> bool:
        _, used_inputs = dce_jaxpr(init.jaxpr, [other == index for other in indices])
        return used_inputs[0]

    if not (dependent := list(filter(reads_rate, indices))):
        return [], []
    update = jax.make_jaxpr(
        lambda state, rate, params: factory(rate).update(params, state, params)[1]
    )(state, 1.0, params).jaxpr
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    stored = [
        index
        for index in dependent
        # A wrapper such as `apply_if_finite` hides that injected hyperparameters pass through.
        if update.outvars[index] is update.invars[index]
        or jax.tree_util.GetAttrKey("hyperparams") in paths[index]
    ]
    return stored, [index for index in dependent if index not in stored]
