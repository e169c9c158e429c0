"""Evaluation and recorders' keys change no training, and do not depend on how runs execute."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from tests.support.helpers import limit_calls, make_maze_trial, sweep

SEED_COUNT, OPTIONS = 5, {"steps": 200, "record_every": 50}


def draw_bits(params, key):
    words = jax.random.key_data(key)
    return {"scalar": words[0], "vector": words}


def make_trial(step_size=0.3):
    record = {"a": draw_bits, "b": draw_bits}
    return dataclasses.replace(make_maze_trial(step_size=step_size), record=record, eval_episodes=4)


def run_sweep(trial_fn=make_trial, **options):
    grid = {"step_size": [0.0, 0.3]}
    return sweep(trial_fn, grid, seeds=SEED_COUNT, keep_params=True, **OPTIONS, **options)


get_expected = functools.cache(run_sweep)


def test_training_is_bit_identical():
    plain = run_sweep(make_maze_trial)
    xr.testing.assert_equal(get_expected()[list(plain)], plain)


def test_each_seed_record_and_recorder_has_its_own_stream():
    results = get_expected().sel(step_size=0.0)  # so the policy is the same at every record
    bits = np.stack([results["a_scalar"], results["b_scalar"]])
    assert len(np.unique(bits)) == bits.size
    assert results["a_vector"].dims == ("seed", "step", "a_vector_dim_0")
    assert len(np.unique(results["eval_length"])) > 0.8 * results["eval_length"].size


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["sequential", "vmap", "kernel"])
def test_paused_runs_on_each_executor_give_the_same_records(executor, monkeypatch):
    expected = get_expected()
    limit_calls(monkeypatch, 3, 7)
    xr.testing.assert_allclose(run_sweep(executor=executor), expected, 1e-12)


@pytest.mark.slow
def test_run_gives_the_records_of_a_sweep():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(SEED_COUNT))
    runs = jax.vmap(lambda key: fh.run(key, make_trial(), **OPTIONS))(keys)
    for name, values in runs.records.items():
        np.testing.assert_allclose(values, get_expected()[name].sel(step_size=0.3), 1e-12)
