"""What a running sweep shows: to its callback, to `load` and in its progress bar."""

import re
import threading
import time

import jax
import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from fhjax.execution.sequential_executor import SequentialExecutor
from tests.support.helpers import limit_calls, make_walk_trial, sweep

GRID = {"step_size": [0.1, 0.2]}
OPTIONS = {"seeds": [5, 3], "steps": 40, "keep_params": True}


@pytest.fixture
def slow_calls(monkeypatch):
    """One worker, whose calls take 15 steps and last longer than the interval between reports."""
    limit_calls(monkeypatch, 1024, step_count=15)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setattr("fhjax.execution.scheduler._POLL_SECONDS", 0.01)
    advance = SequentialExecutor.advance
    monkeypatch.setattr(SequentialExecutor, "advance", lambda *x: time.sleep(0.12) or advance(*x))


def test_the_callback_receives_each_run_once_with_its_labels(tmp_path, slow_calls):
    batches, partials = [], []

    def callback(runs):
        assert threading.current_thread() is threading.main_thread()
        assert not jax.config.jax_enable_x64
        batches.append(runs)
        partials.append(fh.load(tmp_path, partial=True))

    with jax.enable_x64(False):
        options = {"out": tmp_path, "save_every": 0, "callback": callback}
        results = sweep(make_walk_trial, GRID, **options, **OPTIONS)
    runs = xr.concat(batches, "run")
    assert sorted(runs["run"].values) == [0, 1, 2, 3]
    expected = results["value_error"].sel(step_size=runs["step_size"], seed=runs["seed"])
    np.testing.assert_array_equal(runs["value_error"], expected)
    assert partials[0]["completed"].any()
    for partial in partials:
        expected = results["value_error"].where(partial["completed"])
        xr.testing.assert_equal(partial["value_error"], expected)


def test_finished_runs_are_saved_if_the_callback_raises(tmp_path):
    def fail(runs):
        failed_runs.extend(runs["run"].values)
        raise ConnectionError

    failed_runs = []
    with pytest.raises(ConnectionError):
        sweep(make_walk_trial, GRID, out=tmp_path, callback=fail, **OPTIONS)
    assert fh.load(tmp_path, partial=True)["completed"].values.flat[failed_runs].all()
    with pytest.raises(ValueError, match="callback must be a function"):
        sweep(make_walk_trial, GRID, callback="wandb", **OPTIONS)


def test_the_bar_shows_compilation_and_progress_within_a_run(slow_calls, capsys):
    sweep(make_walk_trial, progress=True, **OPTIONS | {"seeds": 1})
    output = capsys.readouterr().err
    assert output.lstrip().startswith("compiling")
    assert re.search(r"\r *(38|75)%[^\r]*0 of 1 runs finished", output)  # 15 or 30 steps of 40


def test_a_record_called_completed_is_not_taken_for_the_flags(tmp_path):
    record = {"completed": lambda params: 0.0}
    results = sweep(make_walk_trial, seeds=2, steps=4, record=record, out=tmp_path)
    assert fh.analysis.summary(results)["mean"].notna().all()
    partial = fh.load(tmp_path, partial=True)
    assert partial["completed"].all()
    np.testing.assert_array_equal(partial["completed_"], results["completed"])
