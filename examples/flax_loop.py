"""FHQ-learning in an ordinary Flax and Optax training loop: `python examples/flax_loop.py`.

You supply the network, the batches and the optimiser. Two things differ from Q-learning: the
network has a row of action values for each horizon, and the errors come from `fhjax.errors.fhq`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import fhjax as fh

ENV = fh.envs.gridworld("S...\n.#..\n...G", slip=0.2)
HORIZON, BATCH_SIZE, UPDATE_COUNT = 8, 128, 2000


class QNetwork(nn.Module):
    """Maps a state to action values of shape [horizon, action]."""

    @nn.compact
    def __call__(self, state):
        hidden = nn.relu(nn.Dense(64)(jax.nn.one_hot(state, ENV.num_states)))
        return nn.Dense(HORIZON * ENV.num_actions)(hidden).reshape(HORIZON, ENV.num_actions)


NETWORK = QNetwork()
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.01, UPDATE_COUNT))


def sample_transition(key):
    """Sample a uniformly random transition. Replace this with your replay buffer."""
    state_key, action_key, step_key = jax.random.split(key, 3)
    state = jax.random.randint(state_key, (), 0, ENV.num_states)
    action = jax.random.randint(action_key, (), 0, ENV.num_actions)
    step = ENV.step(step_key, state, action)
    return state, action, step.reward, step.obs, step.terminated


def compute_loss(params, batch):
    def compute_errors(obs, action, reward, next_obs, terminated):
        q, next_q = NETWORK.apply(params, obs), NETWORK.apply(params, next_obs)
        return fh.errors.fhq(q, next_q, action=action, reward=reward, terminated=terminated)

    return 0.5 * jnp.mean(jax.vmap(compute_errors)(*batch) ** 2)  # over [batch, horizon]


@jax.jit
def update_params(params, optimizer_state, key):
    batch = jax.vmap(sample_transition)(jax.random.split(key, BATCH_SIZE))
    updates, optimizer_state = OPTIMIZER.update(
        jax.grad(compute_loss)(params, batch), optimizer_state
    )
    return optax.apply_updates(params, updates), optimizer_state


@jax.jit
def compute_action_values(params):
    """Return shape [horizon, state, action], the layout of `fh.dp.optimal_action_values`."""
    return jax.vmap(NETWORK.apply, (None, 0), 1)(params, jnp.arange(ENV.num_states))


def train_network(seed=0):
    exact, key = fh.dp.optimal_action_values(ENV, horizon=HORIZON), jax.random.key(seed)
    params = jax.jit(NETWORK.init)(key, 0)
    optimizer_state = OPTIMIZER.init(params)
    for update_count in range(1, UPDATE_COUNT + 1):
        params, optimizer_state = update_params(
            params, optimizer_state, jax.random.fold_in(key, update_count)
        )
        if update_count in (1, 10, 100, 1000, UPDATE_COUNT):
            error = abs(compute_action_values(params) - exact).max()
            print(f"update {update_count}: the largest error against exact DP is {error:.2f}")
    return params


if __name__ == "__main__":
    train_network()
