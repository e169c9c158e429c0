"""Timing and comparison of functions and subprocesses."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from scipy import stats

type Row = dict[str, Any]

REPEAT_COUNT = 3


def time_calls(calls: dict[str, Callable[[], Any]]) -> tuple[dict[str, float], dict[str, Any]]:
    """Return each function's minimum time after a warm-up call, and that call's result.

    The functions are called in round-robin order, so that background load affects all of them.
    """
    outcomes = {name: call() for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(REPEAT_COUNT):
        for name, call in calls.items():
            if sum(times[name]) < 5:  # a long call averages out its own noise
                start_time = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start_time)
    return {name: min(durations) for name, durations in times.items()}, outcomes


def compare_times(times: dict[str, float], scale: float = 1) -> Row:
    """Return `times` multiplied by `scale`, and the speedup of fhjax over each baseline."""
    speedups = {f"x {name}": times[name] / times["fhjax"] for name in times if name != "fhjax"}
    return {name: seconds * scale for name, seconds in times.items()} | speedups


def have_same_distribution(outcomes: Sequence[Any]) -> bool | None:
    """Return whether a Kruskal-Wallis test passes, or None for fewer than 8 runs."""
    return None if len(outcomes[0]) < 8 else bool(stats.kruskal(*outcomes).pvalue > 1e-3)


def run_python(*arguments: str) -> str:
    """Run Python in a subprocess and return its standard output."""
    return subprocess.check_output([sys.executable, *arguments], text=True)
