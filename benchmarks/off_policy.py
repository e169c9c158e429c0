"""Benchmarks of the off-policy learners, against Numba alone."""

from collections.abc import Iterator

import numpy as np

import fhjax as fh
from benchmarks import cases, with_fhjax
from benchmarks.offline import time_case
from benchmarks.problems import DENSE_FEATURES, FEATURE_COUNT, JUMP_REWARDS
from benchmarks.sweeps import time_cases
from benchmarks.timing import Row
from benchmarks.with_numba import off_policy


def time_learners(match: str) -> Iterator[Row]:
    """`sweep` of the off-policy learners: nanoseconds a step"""
    factories = {"fhjax": with_fhjax.make_sweep, "numba": off_policy.make_sweep}
    return time_cases(cases.OFF_POLICY_CASES, match, **factories)


def time_lstd(match: str) -> Iterator[Row]:
    """LSTD(0.8) on 256 dense features with `logs.fit`: nanoseconds a row"""
    if match in (name := "dense lstd"):
        path = np.random.default_rng(0).integers(64, size=(row_count := 50_000) + 1)
        log = fh.logs.Log(path[:-1], JUMP_REWARDS[path[:-1]], next_obs=path[1:])
        values = fh.linear(FEATURE_COUNT, features=DENSE_FEATURES)
        learner = fh.td_lambda(values, step_size=0.0, discount=0.9, trace_decay=0.8)
        calls = {
            "fhjax": lambda: DENSE_FEATURES @ np.asarray(fh.logs.fit(learner, log).weights)[:, 0],
            "numba": lambda: DENSE_FEATURES @ off_policy.fit_lstd(path, 0.9, 0.8),
        }
        yield time_case(name, 1e9 / row_count, calls)
