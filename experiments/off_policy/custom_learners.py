"""Two published rivals that the library does not have, written with only the public API."""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearLearner:
    """`values` is from `fh.linear`, and the params are a tuple that starts with its weights."""

    values: object
    step_size: float
    discount: float
    trace_decay: float = 0.0

    def predict(self, params, obs):
        return self.values.read(params[0], obs)

    def read_transition(self, w, transition):
        """Return x, x - discount * x', the TD error, and the factor on the next step's trace."""
        x, next_x = (
            self.values.add(jnp.zeros_like(w), obs, None, jnp.ones(1))
            for obs in (transition.obs, transition.next_obs)
        )
        difference = x - jnp.where(transition.terminated, 0, self.discount * next_x)
        has_ended = transition.terminated | transition.truncated
        decay = jnp.where(has_ended, 0, self.discount * self.trace_decay)
        return x, difference, transition.reward - (w * difference).sum(), decay


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HTD(LinearLearner):
    """Hybrid TD(lambda) (Sutton and Barto, 2018, section 12.11), which on-policy is TD(lambda)."""

    secondary_step_ratio: float = 1.0

    def init(self, key, obs):
        w = self.values.init(key, obs, 1)
        return w, *[jnp.zeros_like(w)] * 3

    def update(self, params, transition):
        w, h, z, behaviour_z = params
        x, difference, delta, decay = self.read_transition(w, transition)
        z, behaviour_z = transition.ratio * (z + x), behaviour_z + x
        w_direction = delta * z + ((z - behaviour_z) * h).sum() * difference
        h_direction = delta * z - (behaviour_z * h).sum() * difference
        w += self.step_size * w_direction
        h += self.step_size * self.secondary_step_ratio * h_direction
        return w, h, decay * z, decay * behaviour_z


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClippedTraceTD(LinearLearner):
    """TD(lambda) with ratios clipped at 1 in the trace only, which has no bias on a table.

    The Collision study calls it Vtrace. Where the target policy is deterministic, as it is there,
    it is also that study's tree backup, and at lambda = 0 or 1 its ABTD.
    """

    def init(self, key, obs):
        w = self.values.init(key, obs, 1)
        return w, jnp.zeros_like(w)

    def update(self, params, transition):
        w, z = params
        x, _, delta, decay = self.read_transition(w, transition)
        z, rho = z + x, transition.ratio
        return w + self.step_size * rho * delta * z, decay * jnp.minimum(rho, 1) * z
