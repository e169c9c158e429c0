"""Trajectories recorded from Gymnasium's LunarLander-v3, so that the tests need no Box2D.

To record it again, install SWIG and `gymnasium[box2d]`, and run
`python -m tests.support.lander_reference`.
"""

import copy
from pathlib import Path

import numpy as np

FILE = Path(__file__).parents[1] / "data" / "lunar_lander.npz"
POLICIES, OUTCOMES = ("heuristic", "uniform", "no_op"), ("landed", "crashed", "out", "timeout")
EPISODES, FLIGHTS, FLIGHT_STEPS = 4000, 24, 50


def classify_outcome(xp, terminated, reward, obs):
    """Return an index into OUTCOMES."""
    return xp.where(terminated, xp.where(reward > 0, 0, xp.where(abs(obs[0]) < 1, 1, 2)), 3)


def record_flight(env, seed):
    """Seeds 0 to 2 repeat one action, which gives the largest rotation or climb rate."""
    env.reset(seed=seed)
    env.step(0)  # the leg joints are not satisfied before this step
    inner, rng = env.unwrapped, np.random.default_rng(seed)
    bodies = [[*b.position, b.angle, *b.linearVelocity, b.angularVelocity] for b in inner.drawlist]
    noise = copy.deepcopy(inner.np_random).uniform(-1, 1, (FLIGHT_STEPS, 2))
    actions = (
        np.full(FLIGHT_STEPS, (2, 1, 3)[seed]) if seed < 3 else rng.integers(4, size=FLIGHT_STEPS)
    )
    obs, rewards, *_ = zip(*map(env.step, actions), strict=True)
    return {"bodies": bodies, "noise": noise, "actions": actions, "obs": obs, "rewards": rewards}


def record_episode(env, policy, seed):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    (first, _), rng = env.reset(seed=seed), np.random.default_rng(seed)
    obs, rewards, terminated, truncated = first, [], False, False
    while not (terminated or truncated):
        action = {"heuristic": heuristic(env, obs), "uniform": rng.integers(4), "no_op": 0}[policy]
        obs, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
    outcome = classify_outcome(np, terminated, reward, obs)
    return {"first": first, "return": sum(rewards), "length": len(rewards), "outcome": outcome}


def stack_records(prefix, records):
    return {
        f"{prefix}_{key}": np.float32([record[key] for record in records]) for key in records[0]
    }


if __name__ == "__main__":
    import gymnasium

    env = gymnasium.make("LunarLander-v3")
    data = stack_records("flight", [record_flight(env, seed) for seed in range(FLIGHTS)])
    for policy in POLICIES:
        data |= stack_records(
            policy, [record_episode(env, policy, seed) for seed in range(EPISODES)]
        )
    del data["uniform_first"], data["no_op_first"]  # the same seeds give the same starts
    data["first"] = data.pop("heuristic_first")[:1000]
    np.savez_compressed(FILE, **data)
