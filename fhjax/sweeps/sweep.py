"""Run every point of a grid of settings with every seed."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import UInt32

from fhjax._core import random
from fhjax._core.precision import use_precision, validate_dtype
from fhjax._core.validation import validate_float, validate_int
from fhjax.execution import distributed
from fhjax.execution.packing import Packed
from fhjax.execution.scheduler import Scheduler
from fhjax.execution.selection import ExecutorName, check_executor_name, create_executor
from fhjax.loop.budget import DEFAULT_MAX_EPISODE_STEPS, Budget
from fhjax.records import Recorders, convert_recorders
from fhjax.sweeps.grid import Grid, GridLike
from fhjax.sweeps.plan import Plan, find_default_dtype
from fhjax.sweeps.scope import Scope
from fhjax.trial import Trial

if TYPE_CHECKING:
    import xarray as xr


def sweep(
    trial_fn: Callable[..., Trial],
    grid: GridLike | None = None,
    *,
    seeds: int | Iterable[int],
    steps: int | None = None,
    episodes: int | None = None,
    record: Recorders | None = None,
    record_every: int | None = None,
    max_episode_steps: int = DEFAULT_MAX_EPISODE_STEPS,
    base_seed: int = 0,
    dtype: DTypeLike | None = None,
    keep_params: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    save_every: float = 5.0,
    progress: bool = True,
    callback: "Callable[[xr.Dataset], object] | None" = None,
    executor: ExecutorName = "auto",
) -> "xr.Dataset":
    """Run `trial_fn(**settings)` at every point of a grid, as one compiled program.

    Args:
        trial_fn: Builds a `Trial` from one value of each setting, passed by keyword.
        grid: Each setting's values, as a list or as a dict from labels to values. Or a list
            of configurations: dicts of settings, which may differ in their keys.
        seeds: The number of runs at each point, or a list of run indices. Run k has the key
            `fold_in(key(base_seed), k)` at every point.
        steps: The length of each run in steps. Pass either this or `episodes`.
        episodes: The length of each run in episodes.
        record: Functions of the params to record, by name, in addition to the trial's.
        record_every: The interval between records, in the unit of the run's length. Defaults to
            one episode, or 1% of `steps`.
        max_episode_steps: With `episodes` and no time limit, the length at which an episode is an
            error.
        base_seed: The seed from which every run's key is derived.
        dtype: float64 or float32, regardless of JAX's x64 setting. Defaults to float32 if every
            trial's values are a network, and otherwise to float64.
        keep_params: Whether to keep every run's final weights, for `final_params`.
        out: A directory for checkpoints and the result, `results.nc`. Repeating the sweep resumes
            from the checkpoints, or returns the saved result. With more seeds or points it computes
            only the missing runs, and with fewer it returns those and deletes nothing.
        overwrite: Whether to recompute and replace a result that is already in `out`.
        save_every: The minimum number of seconds between checkpoints.
        progress: Whether to show a progress bar.
        callback: Called in the caller's thread with each batch of runs that this call finishes: a
            dataset along the dimension `run`, with their settings and seeds as coordinates.
        executor: "sequential" runs on the CPU's cores, "kernel" compiles each run into one kernel
            for an NVIDIA GPU, and "vmap" steps all runs together on any device. "auto" is
            "sequential" on a CPU, and otherwise "vmap".

    Returns:
        A dataset in which each record has the dimensions [*grid, seed, episode or step], and
        `diverged` has [*grid, seed]. A list of configurations has the one dimension `config` for
        `*grid`, with each setting as a coordinate along it. The attributes hold the settings,
        versions and executor.

    Raises:
        ValueError: If an argument or a trial is invalid, or the result would not fit in memory.
        FileExistsError: If `out` contains another sweep's files or a damaged file.
        BlockingIOError: If another sweep is writing to `out`.

    Examples:
        >>> import fhjax as fh
        >>> def create_trial(step_size):
        ...     learner = fh.fhtd(fh.tabular(5), horizon=4, step_size=step_size)
        ...     return fh.Trial(fh.envs.random_walk(5), learner, fh.uniform_policy())
        >>> grid = {"step_size": [0.1, 0.5]}
        >>> results = fh.sweep(create_trial, grid, seeds=3, episodes=10, progress=False)
        >>> dict(results["value_error"].sizes)
        {'step_size': 2, 'seed': 3, 'episode': 10}
    """
    from fhjax.sweeps.checkpoint import CheckpointManager  # these import xarray, which is slow
    from fhjax.sweeps.identity import SweepIdentity, compute_point_digests
    from fhjax.sweeps.monitor import Monitor, create_progress_bar
    from fhjax.sweeps.results import ResultBuilder, check_result_fits

    points = Grid({} if grid is None else grid, trial_fn)
    budget = Budget.create(steps, episodes, record_every, max_episode_steps)
    seeds = _validate_seeds(seeds)
    base_seed = validate_int("base_seed", base_seed, 0, 2**32 - 1)
    save_every = validate_float("save_every", save_every, 0)
    check_executor_name(executor)
    if callback is not None:
        if not callable(callback):
            raise ValueError(f"callback must be a function of the finished runs, not {callback!r}")
        callback = jax.enable_x64(jax.config.jax_enable_x64)(callback)  # the caller's precision
    check_result_fits(points.size * len(seeds) * budget.num_records * np.float32().itemsize)
    precision = validate_dtype(find_default_dtype(trial_fn, points) if dtype is None else dtype)
    options = {
        "base_seed": base_seed,
        f"{budget.unit}s": budget.length,
        "record_every": budget.record_every,
        "dtype": precision.name,
        "keep_params": bool(keep_params),
    }

    with use_precision(precision), contextlib.ExitStack() as stack:
        bar = stack.enter_context(create_progress_bar(progress and jax.process_index() == 0))
        plan = Plan(trial_fn, points, budget, convert_recorders(record), len(seeds), executor)
        seed_array = np.arange(len(seeds)) if isinstance(seeds, range) else np.array(seeds)
        scope = Scope(points.labels, seed_array, compute_point_digests(plan))
        program = plan.get_program(precision, bool(keep_params))
        create_builder = functools.partial(ResultBuilder, program, plan, scope, budget)
        keys = _compute_run_keys(base_seed, seed_array)

        def create_scheduler(is_pending: np.ndarray, paused: dict[int, Packed]) -> Scheduler:
            """Compile only the branches of the pending runs."""
            is_pending = is_pending.reshape(points.size, -1)
            selected, selected_program = plan, program
            if not (has_runs := is_pending.any(1)).all() and has_runs.any():
                selected = plan.select(np.flatnonzero(has_runs))
                selected_program = selected.get_program(precision, bool(keep_params))
            runner = create_executor(executor, selected_program, selected.groups, len(seeds))
            return Scheduler(runner, keys, is_pending, paused)

        def compute_runs(runs: np.ndarray) -> "xr.Dataset":
            table = create_builder()
            create_scheduler(np.isin(np.arange(scope.run_count), runs), {}).execute(table.add)
            return table.export_runs(runs)

        builder, checkpoints, paused = create_builder(), None, {}
        identity = SweepIdentity(scope, options, plan, create_builder, compute_runs)
        if out is not None:
            checkpoints = CheckpointManager(Path(out), identity, builder, overwrite, save_every)
            if (saved := checkpoints.load_result()) is None:  # before any write to `out`
                stack.enter_context(checkpoints.lock_directory())
                saved = checkpoints.load_result()
            if saved is not None:
                return _warn_if_diverged(saved)
            paused = checkpoints.restore()
        is_local = distributed.get_local_run_mask(scope.run_count)
        scheduler = create_scheduler(is_local & ~builder.done, paused)
        identity.add_provenance(scheduler.executor.devices[0].device_kind, scheduler.executor.name)
        if checkpoints:
            stack.enter_context(checkpoints.mark_started())
        monitor = Monitor(scheduler, builder, checkpoints, bar, callback, is_local, budget.length)
        with distributed.synchronize_processes():
            monitor.execute_runs()
            # The job may be killed while this process waits for the others.
            if checkpoints and jax.process_count() > 1:
                checkpoints.save_progress({})
        distributed.gather_results(builder)
        results = builder.build_dataset(identity.attrs)
        if checkpoints:
            checkpoints.save_result(results)
    return _warn_if_diverged(results)


def _warn_if_diverged(results: "xr.Dataset") -> "xr.Dataset":
    if diverged_count := np.count_nonzero(flags := results["diverged"].values):
        message = f"{diverged_count} of {flags.size} runs diverged: see results['diverged']"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return results


def _validate_seeds(seeds: int | Iterable[int]) -> range | list[int]:
    if not np.iterable(seeds):
        return range(validate_int("seeds", seeds))
    indices = [validate_int("a seed", seed, 0) for seed in seeds]
    if not indices or len(set(indices)) < len(indices):
        raise ValueError("seeds must be a count, or a list of one or more different seeds")
    return indices


def _compute_run_keys(base_seed: int, seeds: np.ndarray) -> UInt32[np.ndarray, "seeds 2"]:
    """Compute `fold_in(key(base_seed), k)` for every seed k, in NumPy to avoid a compilation."""
    k = np.array(seeds, np.uint32)
    return np.column_stack(random.threefry((k * 0, k * 0 + base_seed), (k * 0, k)))
