"""Benchmarks of complete runs."""

import os
import timeit
from collections.abc import Callable, Iterable, Iterator

from benchmarks import cases, with_fhjax, with_numba, with_rlax
from benchmarks.cases import Case
from benchmarks.timing import (
    REPEAT_COUNT,
    Row,
    compare_times,
    have_same_distribution,
    run_python,
    time_calls,
)

IMPLEMENTATIONS = {
    "fhjax": with_fhjax.make_sweep,
    "numba": with_numba.make_sweep,
    "rlax": with_rlax.make_sweep,
}


def time_cases(candidate_cases: Iterable[Case], match: str, **factories: Callable) -> Iterator[Row]:
    for case in (case for case in candidate_cases if match in case.name):
        times, outcomes = time_calls(
            {name: make_sweep(case) for name, make_sweep in factories.items()}
        )
        yield {
            "case": case.name,
            "runs": case.run_count,
            "steps": case.step_count,
            **compare_times(times, 1e9 / (case.run_count * case.step_count)),
            "same": have_same_distribution(list(outcomes.values())),
        }


def time_learners(match: str) -> Iterator[Row]:
    """`sweep`, by learner and representation: nanoseconds a step"""
    return time_cases(cases.LEARNER_CASES, match, **IMPLEMENTATIONS)


def time_problem_sizes(match: str) -> Iterator[Row]:
    """`sweep` on random MDPs, by runs, horizon and states: nanoseconds a step"""
    return time_cases(cases.SIZE_CASES, match, **IMPLEMENTATIONS)


def time_vmapped_runs(match: str) -> Iterator[Row]:
    """`run` under the caller's jit and vmap: nanoseconds a step"""
    factories = IMPLEMENTATIONS | {"fhjax": with_fhjax.make_vmapped_run}
    return time_cases(cases.MAIN_CASES, match, **factories)


def time_core_scaling(match: str) -> Iterator[Row]:
    """`sweep` on one core and on two: nanoseconds a step"""
    for case in (case for case in cases.MAIN_CASES if match in case.name):
        larger_case = case._replace(run_count=4 * case.run_count)
        code = f"from benchmarks.sweeps import *; print(time_warm_step({larger_case!r}))"
        one_core, two_cores = (
            float(run_python("-c", f"import os; os.sched_setaffinity(0, {core_ids}); {code}"))
            for core_ids in (sorted(os.sched_getaffinity(0))[:count] for count in (1, 2))
        )
        yield {
            "case": case.name,
            "one": one_core,
            "two": two_cores,
            "speed-up": one_core / two_cores,
        }


def time_warm_step(case: Case) -> float:
    call = with_fhjax.make_sweep(case, "sequential")
    seconds = min(timeit.repeat(call, number=1, repeat=1 + REPEAT_COUNT))
    return seconds / (case.run_count * case.step_count) * 1e9
