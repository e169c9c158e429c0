"""Adapt a gymnax environment to the `Environment` protocol, without importing gymnax."""

from typing import Any

import jax
import jax.numpy as jnp

from fhjax._core.formatting import describe_value
from fhjax._core.pytree import StaticCallable, pytree_dataclass
from fhjax.types import Flag, Index, Key, Obs, Step


@pytree_dataclass
class Gymnax:
    """A gymnax environment's parameters, and its `reset` and `step` without automatic resets."""

    params: Any
    reset_env: StaticCallable
    step_env: StaticCallable
    num_actions: int = jax.tree.static()

    def reset(self, key: Key) -> tuple[Any, Obs]:
        """Sample a start state, and return `(state, obs)`."""
        obs, state = self.reset_env(key, self.params)
        return state, obs

    def step(self, key: Key, state: Any, action: Index) -> Step:
        """Return the `Step` that follows `action` in `state`."""
        action = jnp.int32(action)  # gymnax uses int32 actions, also in 64-bit mode
        obs, state, reward, terminated, *_ = self.step_env(key, state, action, self.params)
        return Step(state, obs, reward, terminated)


def from_gymnax(env: Any, params: Any = None) -> Gymnax:
    """Adapt a gymnax 1.x environment, as in `from_gymnax(*gymnax.make(name))`.

    Args:
        env: An environment with discrete actions, with any wrappers.
        params: Its parameters, by default `env.default_params`. Their `max_steps_in_episode` is
            ignored, because the time limit is a parameter of `Trial`.

    Returns:
        An environment that steps through the wrappers and never resets automatically.

    Raises:
        ValueError: If the actions are not discrete, or the automatic reset cannot be disabled.
    """
    if not hasattr(env, "step_env"):
        raise ValueError(f"env is {describe_value(env)}: call from_gymnax(*gymnax.make(name))")
    if not hasattr(env, "is_truncated"):
        raise ValueError("from_gymnax needs gymnax 1.0 or later, which reports truncation")
    params = env.default_params if params is None else params
    if not hasattr(space := env.action_space(params), "n"):
        raise ValueError(f"env.action_space must be discrete, not {type(space).__name__}")
    env = _disable_auto_reset(env)
    return Gymnax(params, StaticCallable(env.reset), StaticCallable(env.step), int(space.n))


def _disable_auto_reset(env: Any) -> Any:
    """Return a shallow copy of `env` and its wrappers, whose `step` neither truncates nor resets.

    A reset would replace the last observation before any wrapper could transform it.
    """
    env_type, attributes = type(env), dict(vars(env))
    if patched := sorted(attributes.keys() & {"reset", "step"}):
        raise ValueError(
            f"{env_type.__name__}.{patched[0]} was assigned on the instance, so its automatic "
            "reset cannot be disabled: override it in a GymnaxWrapper"
        )
    wrapped = [name for name, value in attributes.items() if hasattr(value, "step_env")]
    if _defines_dynamics(env_type):
        if any(not _defines_dynamics(type(attributes[name])) for name in wrapped):
            raise ValueError(
                f"{env_type.__name__} defines step_env or reset_env, which bypass the wrapper "
                "inside it: override step and reset instead"
            )
        env_type = _derive_non_resetting_type(env_type)
    elif len(wrapped) == 1:
        attributes[wrapped[0]] = _disable_auto_reset(attributes[wrapped[0]])
    else:
        raise ValueError(
            f"the wrapper {env_type.__name__} has {len(wrapped)} attributes that are gymnax "
            "environments, and from_gymnax needs exactly one: subclass GymnaxWrapper"
        )
    copy = object.__new__(env_type)  # `copy.copy` recurses forever in a wrapper's `__getattr__`
    vars(copy).update(attributes)
    return copy


def _defines_dynamics(env_type: type) -> bool:
    return hasattr(env_type, "step_env") or hasattr(env_type, "reset_env")


def _derive_non_resetting_type(env_type: type) -> type:
    """Replace gymnax's own `step` and `reset`, below any overrides of a user's subclass."""
    library_bases = [
        base for base in env_type.__mro__ if base.__module__.startswith("gymnax.environments.")
    ]

    class NonResetting(*library_bases):  # type: ignore[misc]
        def reset(self, key: Key, params: Any = None) -> tuple[Any, Any]:
            return self.reset_env(key, self.default_params if params is None else params)

        def step(self, key: Key, state: Any, action: Index, params: Any = None) -> tuple[Any, ...]:
            params = self.default_params if params is None else params
            obs, state, reward, terminated, info = self.step_env(key, state, action, params)
            flags = {"terminated": terminated, "truncated": jnp.bool(False)}
            return obs, state, reward, *flags.values(), {**info, **flags, "final_observation": obs}

        def is_truncated(self, state: Any, params: Any) -> Flag:
            return jnp.bool(False)  # for a user's `step` that does not call `super().step`

    bases = (NonResetting,) if env_type in library_bases else (env_type, NonResetting)
    return type(env_type.__name__, bases, {})
