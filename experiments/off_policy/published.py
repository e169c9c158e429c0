"""Comparisons with the errors that the published studies' protocols give."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
import xarray as xr
from scipy import stats

import fhjax as fh
from experiments.off_policy.custom_learners import HTD
from experiments.off_policy.methods import RIVALS, ZERO_TRACE_DECAY
from experiments.off_policy.tasks import TASKS
from experiments.off_policy.tuning import average_over_steps, score_settings, select_settings
from experiments.report import Result, compare_to_value

ONE_STEP_LEARNERS = {
    "GTD2": fh.gtd2,
    "TDC": fh.tdc,
    "TDRC": fh.tdrc,
    "HTD": HTD,
    "TD": fh.td,
    "V-trace": fh.vtrace,
}
# Mean RMSPBE from a separate implementation of the TDRC study's rules and scoring models, at the
# constant step sizes of that study's script: the run count, log2(step size), and the errors.
TDRC_REFERENCES = {
    "Tabular walk": (
        200,
        [-5, -4, -5, -5, -5, -5],
        [0.0983, 0.0779, 0.066, 0.0662, 0.0632, 0.0749],
    ),
    "Inverted walk": (200, [-3] * 6, [0.0892, 0.0731, 0.0694, 0.0721, 0.0726, 0.0783]),
    "Boyan": (200, [-1, -1, -4, -4, -4, -4], [0.306, 0.305, 0.248, 0.251, 0.251, 0.251]),
    "Baird": (100, [-8, -8, -6, -8, -8, -8], [0.196, 0.166, 0.094, 5e4, 6e7, 45]),
}
# The lowest mean RMSVE at lambda = 0 and 1, read from the Collision study's sensitivity curves.
COLLISION_REFERENCES = dict.fromkeys(["TD", "GTD2", "TDC", "TDRC", "HTD"], (0.32, 0.10)) | {
    "Clipped trace": (0.32, 0.16),
    "Emphatic TD": (0.12, 0.10),
}


def compare_to_tdrc_study(
    task_name: str, seed_count: int, method_names: tuple[str, ...] = tuple(ONE_STEP_LEARNERS)
) -> Iterator[Result]:
    """Yield each method's mean RMSPBE after steps 1, 101, 201, ..."""
    task, (reference_count, powers, references) = TASKS[task_name], TDRC_REFERENCES[task_name]
    if task_name == "Baird":  # that study starts in the lower state
        start = fh.envs.from_outcomes(task.env.probs, task.env.next_states, 0.0, start=6)
        task = task._replace(env=dataclasses.replace(task.env, **vars(start)))

    def create_trial(name: str) -> fh.Trial:
        step_size = 2.0 ** dict(zip(ONE_STEP_LEARNERS, powers, strict=True))[name]
        trial = task.create_trial(ONE_STEP_LEARNERS[name], step_size=step_size)
        rmspbe = task.create_problem().create_recorders(trial.learner, task.features)["rmspbe"]
        record = {"rmspbe": rmspbe}
        if task_name == "Boyan":
            record = {"rmspbe": _create_boyan_study_recorder(trial), "correct_rmspbe": rmspbe}
        return dataclasses.replace(trial, record=record)

    for name, reference in zip(ONE_STEP_LEARNERS, references, strict=True):
        if name not in method_names:
            continue
        options = {"seeds": seed_count, "steps": task.step_count, "record_every": 1}
        results = fh.sweep(create_trial, {"name": [name]}, progress=False, **options)
        means = results.isel(name=0, step=slice(None, None, 100)).mean("step")
        errors = means["rmspbe"].values
        combined_error = stats.sem(errors) * np.sqrt(1 + seed_count / reference_count)
        tolerance = float(f"{3 * combined_error:.2g}")
        yield compare_to_value(f"{task_name}, {name}: RMSPBE", errors.mean(), reference, tolerance)
        if "correct_rmspbe" in means:
            yield Result("  with the correct model", means["correct_rmspbe"].mean().item())


def _create_boyan_study_recorder(trial: fh.Trial) -> Callable[[object], jax.Array]:
    """RMSPBE under the TDRC study's scoring model, which is not the chain that it simulates."""
    x, rewards = trial.env.features, np.array([-3.0] * 10 + [-2, -2, 0])
    transitions = (np.eye(13, k=1) + np.eye(13, k=2)) / 2
    transitions[10, 11] = transitions[11, 12] = 1  # row 10 now sums to 1.5
    projection = x @ np.linalg.pinv(x)  # all 13 states have the same weight

    def compute_rmspbe(params: object) -> jax.Array:
        values = jax.vmap(trial.learner.predict, (None, 0))(params, np.arange(13))[:, 0]
        return ((projection @ (rewards + transitions @ values - values)) ** 2).mean() ** 0.5

    return compute_rmspbe


def compare_to_collision_study(
    method_name: str, tuning_errors: xr.DataArray, seed_count: int
) -> Iterator[Result]:
    """Yield the method's mean RMSVE at lambda = 0 and 1, with its other settings tuned."""
    settings = [select_settings(tuning_errors.sel(trace_decay=x)) for x in (ZERO_TRACE_DECAY, 1.0)]
    curves = score_settings(TASKS["Collision"], RIVALS[method_name], settings, seed_count)
    errors = average_over_steps(curves).mean("seed")
    for trace_decay, reference in enumerate(COLLISION_REFERENCES[method_name]):
        quantity = f"Collision, {method_name}, lambda = {trace_decay}: RMSVE"
        yield compare_to_value(quantity, errors[trace_decay], reference, 0.02)
