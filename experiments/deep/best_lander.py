"""A tuned lander agent, evaluated greedily in fhjax and, if it is installed, in Gymnasium."""

import functools
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import optax
from scipy import stats

import fhjax as fh
from experiments.deep.scale import Scale, run_command_line
from experiments.report import Result

ENV, EPISODE_COUNT = fh.envs.lunar_lander(), 100


def make_trial(steps: int) -> fh.Trial:
    module = fh.MLP((128, 128), input_scale=(3, 2, 2, 2, 4, 4, 0.4, 0.4), output_scale=20.0)
    values = fh.network(module, optax.adam, ENV.num_actions, target_period=250)
    step_size = optax.linear_schedule(3e-3, 6e-5, steps)
    learner = fh.fhq_uncorrected(values, horizon=200, n=5, step_size=step_size, discount=0.995)
    learner = fh.with_replay(learner, every=8, warm_up=1000)
    policy = fh.epsilon_greedy(optax.linear_schedule(0.5, 0.02, steps // 4))
    return fh.Trial(ENV, learner, policy, time_limit=1000, num_envs=8)


def evaluate_in_gymnasium(act, seed: int) -> float:
    import gymnasium

    env = gymnasium.make("LunarLander-v3")
    (obs, _), total, done_flags = env.reset(seed=seed), 0.0, []
    while not any(done_flags):
        obs, reward, *done_flags, _ = env.step(int(act(obs)))
        total += reward
    return total


def run_experiment(output_directory: Path, scale: Scale) -> Iterator[Result]:
    """Lunar Lander, with replay and a target network: each agent's mean greedy return"""
    trial = make_trial(steps := scale.scale_length(400_000))
    results = fh.sweep(lambda: trial, seeds=scale.seed_count, steps=steps, keep_params=True)
    agents = [fh.final_params(results, trial, seed=seed) for seed in range(scale.seed_count)]
    fh.save_params(agents[0], output_directory / "lander_agent.nc", overwrite=True)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None))
    def run_rollouts(key, params):
        return fh.rollout(key, ENV, lambda key, obs: trial.learner.act(params, obs), 1000)

    def summarize_returns(env_name: str, returns: list) -> Result:
        means = np.mean(returns, 1)
        return Result(
            f"{env_name} (+- {stats.sem(means):.1f}, worst {means.min():.0f})", means.mean()
        )

    keys = jax.random.split(
        jax.random.key(1), (scale.seed_count, scale.scale_length(EPISODE_COUNT))
    )
    rollouts = [run_rollouts(key, agent) for key, agent in zip(keys, agents, strict=True)]
    first_rollout = jax.tree.map(lambda leaf: leaf[0], rollouts[0])
    fh.analysis.animate_lander(first_rollout, every=4).save(
        output_directory / "landing.gif", writer="pillow"
    )
    yield summarize_returns("in fhjax", [batch.rewards.sum(1) for batch in rollouts])
    if find_spec("Box2D"):
        policies = [functools.partial(trial.learner.act, params) for params in agents]
        seeds = np.arange(keys.size).reshape(keys.shape).tolist()
        pairs = zip(policies, seeds, strict=True)
        yield summarize_returns(
            "in Gymnasium",
            [
                [evaluate_in_gymnasium(act, seed) for seed in agent_seeds]
                for act, agent_seeds in pairs
            ],
        )


if __name__ == "__main__":
    run_command_line(run_experiment)
