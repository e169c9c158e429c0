"""Benchmarks of start-up latency: imports, compilation and first results."""

import functools
import os
import re
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import fhjax as fh
from benchmarks import with_fhjax
from benchmarks.cases import LEARNER_CASES
from benchmarks.maze_figure import EPISODE_COUNT, HORIZONS, SEED_COUNT, STEP_SIZES
from benchmarks.timing import Row, compare_times, have_same_distribution, run_python, time_calls

# Prints the time at which a sweep's program is compiled or loaded, after which it runs.
_PRINT_START_TIME = """
import gc, time
gc.set_threshold(200_000)  # as the command line does before it imports JAX
import jax
def print_start_time(event, seconds, **details):
    if event.endswith("backend_compile_duration") and "sweep" in details["fun_name"]:
        print("started at", time.time())
jax.monitoring.register_event_duration_secs_listener(print_start_time)
"""
_DEMO = (
    "sweep slippery-maze fhq --horizon 8 16 32 48 --step-size 0.1 0.3 0.5 0.7 --seeds 100 "
    "--episodes 100 --out"
)
_THIRTY_HORIZONS = """
import fhjax as fh
def create_trial(horizon):
    learner = fh.fhq(fh.tabular(34, 4), horizon=horizon, step_size=0.3)
    return fh.Trial(fh.envs.slippery_maze(), learner, fh.epsilon_greedy(0.1), record={record})
fh.sweep(create_trial, {{"horizon": range(1, 31)}}, seeds=10, steps=3000, progress=False)
"""


def time_cold_start(match: str) -> Iterator[Row]:
    """From a new process, with imports and compilation: seconds"""
    if match in (case := LEARNER_CASES[0]).name:
        code = (
            "from benchmarks.cases import *; from benchmarks.with_{} import *; make_sweep({!r})()"
        )
        names = "fhjax", "numba", "rlax"
        calls = {
            name: functools.partial(run_python, "-c", code.format(name, case)) for name in names
        }
        yield {"case": case.name, **compare_times(time_calls(calls)[0])}
    if match in (name := "the maze figure by `fhjax sweep`"):
        no_cache = mock.patch.dict(os.environ, JAX_ENABLE_COMPILATION_CACHE="false")
        with no_cache, tempfile.TemporaryDirectory() as output_directory:
            yield {"case": name, **_time_maze_figure(Path(output_directory))}


def _time_maze_figure(output_directory: Path) -> Row:
    grid = (
        "--horizon",
        *HORIZONS,
        "--step-size",
        *STEP_SIZES,
        "--seeds",
        SEED_COUNT,
        "--episodes",
        EPISODE_COUNT,
    )
    commands = {
        "fhjax": (
            "fhjax",
            "sweep",
            "slippery-maze",
            "fhq",
            "q-learning",
            *grid,
            "--quiet",
            "--out",
        ),
        "numba": ("benchmarks.maze_figure.with_numba",),
        "rlax": ("benchmarks.maze_figure.with_rlax",),
    }
    times = {}
    for name, command in commands.items():
        (output_directory / name).mkdir()
        call = functools.partial(run_python, "-m", *map(str, command), str(output_directory / name))
        times[name] = timeit.timeit(call, number=1)
    fhjax_lengths = fh.load(output_directory / "fhjax")["episode_length"].mean("episode").values
    lengths = (
        fhjax_lengths,
        *(np.load(output_directory / name / "lengths.npy") for name in ("numba", "rlax")),
    )
    return {
        **compare_times(times),
        "same": have_same_distribution([array.ravel() for array in lengths]),
    }


def time_imports_and_compilation(match: str) -> Iterator[Row]:
    """Imports, help, a second sweep, and the time until a new process starts its runs: seconds"""
    commands = {
        "import jax": ("-c", "import jax"),
        "import fhjax": ("-c", "import fhjax"),
        "import fhjax, and reach `fhq`": ("-c", "import fhjax; fhjax.fhq"),
        "fhjax --help": ("-m", "fhjax", "--help"),
    }
    calls = {
        name: functools.partial(run_python, *arguments)
        for name, arguments in commands.items()
        if match in name
    }
    for name, seconds in time_calls(calls)[0].items():
        yield {"case": name, "seconds": seconds}

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    first_case = LEARNER_CASES[0]._replace(horizon=20, step_size=0.3, run_count=100)
    sweeps = {
        "a first sweep": with_fhjax.make_sweep(first_case),
        "a second, with another step size": with_fhjax.make_sweep(
            first_case._replace(step_size=0.4)
        ),
        "a first sweep with user code": _sweep_with_user_code,
        "a second sweep with user code": _sweep_with_user_code,
    }
    for name, call in sweeps.items():
        if match in name:
            events.clear()
            seconds = timeit.timeit(call, number=1)
            compile_count = sum("backend_compile" in event for event in events)
            yield {"case": name, "seconds": seconds, "programs compiled": compile_count}
    yield from _time_until_running(match)


def _sweep_with_user_code() -> None:
    learner = fh.fhq(fh.tabular(34, 4), horizon=20, step_size=lambda count: 0.5 * 0.9999**count)
    trial = fh.Trial(fh.envs.slippery_maze(), learner, fh.epsilon_greedy(0.1))
    fh.sweep(lambda: trial, seeds=100, steps=3000, progress=False)


def _time_until_running(match: str) -> Iterator[Row]:
    """From a new process until a sweep's last program is ready, and until the process exits."""
    records = {
        "": None,
        ", with a recorder": '{"q": lambda params: learner.predict(params, 0)[-1]}',
    }
    for suffix, record in records.items():
        if match in (name := f"thirty horizons of FHQ{suffix}"):
            yield {"case": name, **_time_process(_THIRTY_HORIZONS.format(record=record))}
    if match in (name := "the demo"):
        with tempfile.TemporaryDirectory() as directory:
            code = "from fhjax.cli import main; main()"
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{directory}/cache"):
                first, second = (
                    _time_process(code, *_DEMO.split(), f"{directory}/{index}")
                    for index in range(2)
                )
        yield {"case": f"{name}, first", **first}
        yield {"case": f"{name}, second", **second}
        yield {"case": f"{name}, first / second", **{k: first[k] / second[k] for k in first}}


def _time_process(code: str, *arguments: str) -> Row:
    launch_time = time.time()
    output = run_python("-c", _PRINT_START_TIME + code, *arguments)
    start_time = max(map(float, re.findall(r"started at (\S+)", output)))
    return {"seconds": start_time - launch_time, "until exit": time.time() - launch_time}
