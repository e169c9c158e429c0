"""`fhjax sweep`: run a sweep, print its summary and write its figures."""

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

import fhjax as fh
from fhjax.cli.compilation_cache import use_compilation_cache
from fhjax.cli.sweep_options import SETTINGS
from fhjax.cli.trials import TrialFactory
from fhjax.execution.distributed import initialize_cluster
from fhjax.loop.value_error import get_exact_inputs

# The arguments that `fhjax.sweep` takes under the same name.
_RUN_OPTIONS = "seeds", "base_seed", "record_every", "max_episode_steps", "dtype", "executor"
_OUTPUT_OPTIONS = "out", "overwrite", "keep_params"
_CACHE_READ_SECONDS = 0.5  # enough to load a typical program from the compilation cache


def run_command(arguments: Namespace) -> None:
    """Run the sweep that `arguments` describes. Only process 0 prints and plots."""
    if arguments.distributed:
        initialize_cluster()
    settings = {name: values for name in SETTINGS if (values := getattr(arguments, name))}
    make_trial = TrialFactory(arguments.environment)
    make_trial.check_settings_are_used(arguments.learner, settings)
    settings = {"learner": arguments.learner, **settings}
    grid = {name: values for name, values in settings.items() if len(values) > 1}
    first_values = {name: values[0] for name, values in settings.items()}
    fixed = {name: value for name, value in first_values.items() if name not in grid}

    steps, episodes = arguments.steps, arguments.episodes
    trials = [make_trial(**first_values | {"learner": name}) for name in arguments.learner]
    _check_metric_is_recorded(arguments.metric, trials)
    if steps is None and episodes is None:
        steps, episodes = (None, 100) if trials[0].resolved.has_episodes else (10_000, None)
    modules = ["fhjax.cli.summary_command"] + ["fhjax.cli.plot_command"] * bool(arguments.out)
    with use_compilation_cache(), warnings.catch_warnings(), _import_in_background(modules):
        warnings.filterwarnings("ignore", ".* runs diverged")  # the table counts them
        results = fh.sweep(
            functools.partial(make_trial, **fixed),
            grid,
            steps=steps,
            episodes=episodes,
            progress=not arguments.quiet and sys.stderr.isatty(),
            **{name: vars(arguments)[name] for name in _RUN_OPTIONS + _OUTPUT_OPTIONS},
        )

    if jax.process_index() == 0:
        from fhjax.cli.summary_command import print_summary

        options = {"score": arguments.score, "statistic": arguments.statistic}
        print_summary(results, arguments.metric, **options)
        if arguments.out is not None:
            from fhjax.cli.plot_command import write_figures  # matplotlib is slow to import

            out, saved = arguments.out, fh.load(arguments.out)
            if saved["diverged"].sizes != results["diverged"].sizes:
                print(f"\nThese runs are part of the sweep in {out}, whose result and figures stay")
                return
            names = write_figures(results, arguments.metric, out, arguments.overwrite, **options)
            print(f"\nThe result and its figures are in {out}: {', '.join(names)}")


@contextlib.contextmanager
def _import_in_background(modules: list[str]) -> Iterator[None]:
    """Import while the program compiles or runs. Tracing it or loading it would share the GIL."""
    has_finished = threading.Event()

    def start_imports(event: str, *_: object, **__: object) -> None:
        if event.endswith("backend_compile_duration"):  # a scalar event marks its start
            pool.submit(has_finished.wait, _CACHE_READ_SECONDS)
            for module in modules:
                pool.submit(importlib.import_module, module)

    with ThreadPoolExecutor(1) as pool:
        jax.monitoring.register_scalar_listener(start_imports)
        try:
            yield
        finally:
            has_finished.set()
            jax.monitoring.unregister_scalar_listener(start_imports)


def _check_metric_is_recorded(metric: str | None, trials: list[fh.Trial]) -> None:
    """Check before the sweep, because without `--out` a later error would discard its runs."""
    if metric in ("eval_return", "eval_length") and not trials[0].eval_episodes:
        raise ValueError(f"--metric {metric} needs --eval-episodes")
    if metric == "value_error" and not any(get_exact_inputs(trial.resolved) for trial in trials):
        raise ValueError(
            "--metric value_error needs a learner of state values, or of a fixed policy's action "
            "values, on a finite MDP"
        )
    if metric in ("episode_length", "episode_return") and not trials[0].resolved.has_episodes:
        raise ValueError(f"--metric {metric} needs episodes that end: set --time-limit")
