"""n-step FHQ in plain Flax and Optax: under vmap and scan, and in a Python loop on Gymnasium."""

from collections import deque
from collections.abc import Callable

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

HORIZON, HIDDEN_SIZE, ACTION_COUNT, EPSILON, LEARNING_RATE = 100, 256, 4, 0.1, 3e-4
NOISE = np.random.default_rng(0).random((256, 8), np.float32)


class Agent:
    def __init__(self, n: int, optimizer: Callable) -> None:
        heads = nn.Dense(HORIZON // n * ACTION_COUNT, kernel_init=nn.initializers.zeros)
        self.module = nn.Sequential([nn.Dense(HIDDEN_SIZE), nn.relu, heads])
        self.optimizer = optimizer(LEARNING_RATE)

    def init(self, key):
        params = self.module.init(key, jnp.zeros(8))
        return params, self.optimizer.init(params)

    def predict(self, params, obs):
        return self.module.apply(params, obs).reshape(-1, ACTION_COUNT)

    def update(self, state, obs, action, rewards, next_obs, terminated):
        params, optimizer_state = state
        max_next_q = self.predict(params, next_obs).max(-1)
        target = rewards + jnp.where(
            terminated, 0, jnp.concatenate([jnp.zeros(1), max_next_q[:-1]])
        )
        grads = jax.grad(lambda p: optax.l2_loss(self.predict(p, obs)[:, action], target).sum())(
            params
        )
        updates, optimizer_state = self.optimizer.update(grads, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state


def make_streaming_run(
    n: int, optimizer: Callable, run_count: int, step_count: int
) -> Callable[[], np.ndarray]:
    """Observations are pre-sampled noise and every reward is 1. The result is each run's Q^n."""
    agent = Agent(n, optimizer)

    def run(key):
        keys = jax.random.split(key, 4)
        obs = jax.random.choice(keys[0], NOISE, (step_count + n,))
        is_exploratory = jax.random.bernoulli(keys[1], EPSILON, (step_count,))
        random_actions = jax.random.randint(keys[2], (step_count,), 0, ACTION_COUNT)

        def step(carry, inputs):
            (state, actions), (old_obs, next_obs, is_exploratory, random_actions) = carry, inputs
            state = agent.update(state, old_obs, actions[0], n, next_obs, False)
            action = jnp.where(
                is_exploratory, random_actions, agent.predict(state[0], next_obs)[-1].argmax()
            )
            return (state, jnp.append(actions[1:], action)), None

        initial_carry = agent.init(keys[3]), random_actions[:n]
        (state, _), _ = jax.lax.scan(
            step, initial_carry, (obs[:-n], obs[n:], is_exploratory, random_actions)
        )
        return agent.predict(state[0], jnp.full(8, 0.5))[0].max()

    run_batch = jax.jit(jax.vmap(run))
    return lambda: np.asarray(run_batch(jax.random.split(jax.random.key(0), run_count)))


def make_gymnasium_training(n: int, step_count: int) -> Callable[[], None]:
    """One jitted call a step updates the network in place and picks the next action."""
    agent, env = Agent(n, optax.rmsprop), gymnasium.make("LunarLander-v3")
    select_greedy_action = jax.jit(lambda state, obs: agent.predict(state[0], obs)[-1].argmax())

    def learn(state, *transition):
        state = agent.update(state, *transition)
        return state, select_greedy_action(state, transition[3])

    learn = jax.jit(learn, donate_argnums=0)

    def run() -> None:
        state, rng, window = agent.init(jax.random.key(0)), np.random.default_rng(0), deque()
        (obs, _), greedy_action = env.reset(seed=0), 0
        for _ in range(step_count):
            action = int(rng.integers(ACTION_COUNT) if rng.random() < EPSILON else greedy_action)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            window.append((obs, action, float(reward)))
            obs, greedy_action = next_obs, None
            while len(window) == n or (terminated and window):
                rewards = sum(entry[2] for entry in window)
                state, greedy_action = learn(state, *window.popleft()[:2], rewards, obs, terminated)
            if terminated or truncated:
                (obs, _), greedy_action, window = env.reset(), None, deque()
            greedy_action = (
                select_greedy_action(state, obs) if greedy_action is None else greedy_action
            )

    return run


def make_box2d_simulation(step_count: int) -> Callable[[], None]:
    """Random actions, with none of Gymnasium's wrappers."""
    env = gymnasium.make("LunarLander-v3").unwrapped

    def run() -> None:
        env.reset(seed=0)
        for action in np.random.default_rng(0).integers(ACTION_COUNT, size=step_count).tolist():
            if env.step(action)[2]:
                env.reset()

    return run
