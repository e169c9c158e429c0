"""The `fhjax` parser, and the arguments of `summary`, `plot` and `solve`."""

import argparse
import contextlib
from importlib import metadata
from pathlib import Path

from fhjax.cli.parsing import GRIDS, Parser, add_option, parse_float, parse_int
from fhjax.cli.sweep_options import add_sweep_arguments

_METRIC_HELP = "the record to show (default: depends on the sweep)"
_SCORE_HELP = "a run's score: mean (default), final, or the last fraction to average, such as 0.1"
_STATISTIC_HELP = "the estimate over seeds: the mean (default), or the interquartile mean"


def build_parser() -> Parser:
    """Return the parser of all commands. It stores the selected one's name in `command`."""
    description = "Fixed-horizon and classic temporal-difference learning in JAX."
    parser = Parser(prog="fhjax", description=description)
    parser.add_argument("--version", action="version", version=metadata.version("fhjax"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, text: str) -> Parser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    sweep = add_command("sweep", "run learners over a grid of settings and seeds")
    add_sweep_arguments(sweep)

    summary = add_command("summary", "print the summary table of a saved result")
    plot = add_command("plot", "plot a saved result")
    for command in (summary, plot):
        command.add_argument("result", type=Path, help="a sweep's directory, or its results.nc")
        add_option(command, "--by", str, "the setting that names the algorithms to compare")
    for command in (sweep, summary, plot):
        add_option(command, "--score", _parse_score, _SCORE_HELP, default="mean")
        command.add_argument(
            "--statistic", choices=("mean", "iqm"), default="mean", help=_STATISTIC_HELP
        )
    add_option(summary, "--metric", str, _METRIC_HELP)
    add_option(plot, "--metric", str, _METRIC_HELP + "; repeat it for several", action="append")
    add_option(summary, "--csv", Path, "also write the table to this file")
    add_option(plot, "--out", Path, "directory for the figures (default: the result's)")

    solve = add_command("solve", "print a grid's optimal values and policy by horizon")
    solve.add_argument("environment", help=f"a map file's path, or {', '.join(GRIDS)}")
    horizon_help = "horizons to show (default: the smallest whose policy is optimal)"
    add_option(solve, "--horizon", parse_int, horizon_help, nargs="+", action="extend")
    add_option(solve, "--slip", parse_float, "probability of a random move")
    add_option(solve, "--penalty", parse_float, "reward for a step into the cliff")
    add_option(solve, "--discount", parse_float, "gamma (default 1)", default=1.0)
    add_option(solve, "--out", Path, "directory in which to write values.png")
    return parser


def _parse_score(text: str) -> str | float:
    if text in ("mean", "final"):
        return text
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not mean, final or a fraction in (0, 1]")
