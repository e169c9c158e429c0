"""Two learners that use only the public API. See docs/extending.md."""

import dataclasses

import jax
import jax.numpy as jnp

import fhjax as fh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DoubleFHQ:
    """Each update moves one of two tables, whose greedy actions the other table evaluates."""

    step_size: float
    shape: tuple = jax.tree.static()  # states, actions, horizons

    def init(self, key, obs):
        return jnp.zeros((2, *self.shape)), key

    def predict(self, params, obs):
        return params[0][:, obs].mean(0).T

    def update(self, params, transition):
        (q, key), (s, a, r, next_s, terminated, *_) = params, transition
        key, coin_key = jax.random.split(key)
        i = jax.random.bernoulli(coin_key).astype(int)
        best = q[i, next_s].argmax(0, keepdims=True)
        next_q = jnp.take_along_axis(q[1 - i, next_s], best, 0)[0]
        delta = fh.errors.fhtd(q[i, s, a], next_q, reward=r, terminated=terminated)
        return q.at[i, s, a].add(self.step_size * delta), key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantileFHTD:
    """Learns quantiles of the h-step return by quantile regression. It predicts their mean."""

    step_size: float
    shape: tuple = jax.tree.static()  # states, horizons, quantiles

    def init(self, key, obs):
        return jnp.zeros(self.shape)

    def predict(self, quantiles, obs):
        return quantiles[obs].mean(-1)

    def update(self, quantiles, transition):
        s, _, r, next_s, terminated, *_ = transition
        levels = (jnp.arange(self.shape[2]) + 0.5) / self.shape[2]
        bootstrap = jnp.pad(quantiles[next_s, :-1], ((1, 0), (0, 0)))  # horizon 0 is worth 0
        targets = r + jnp.where(terminated, 0, bootstrap)
        is_below = targets[:, None, :] < quantiles[s][:, :, None]
        return quantiles.at[s].add(self.step_size * (levels - is_below.mean(-1)))
