"""The `fhjax` command."""

import inspect
import subprocess
import sys

import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import fhjax as fh
from fhjax.cli import main
from fhjax.cli.parsing import ENVIRONMENTS, GRIDS
from fhjax.cli.sweep_options import LEARNERS
from tests.support.helpers import make_maze_trial, make_walk_trial, sweep

SUGGESTION = ", maybe you meant 'q-learning'?" if sys.version_info >= (3, 14) else ""


def run_sweep(text, *extra_arguments):
    main(["sweep", *text.split(), *map(str, extra_arguments), "--quiet"])


def test_sweep_prints_saves_plots_and_is_idempotent(tmp_path, capsys):
    text = "slippery-maze fhq --horizon 1 4 --step-size 0.1 0.5 --seeds 3 --episodes 4 --out"
    run_sweep(text, tmp_path)
    run_sweep(text, tmp_path)
    expected = sweep(
        make_maze_trial, {"horizon": [1, 4], "step_size": [0.1, 0.5]}, seeds=3, episodes=4
    )
    xr.testing.assert_equal(fh.load(tmp_path), expected)
    assert f"{expected['episode_length'].loc[4, 0.5].mean():.5g}" in capsys.readouterr().out
    written = {path.name for path in tmp_path.iterdir()}
    assert written - {".lock"} == {"results.nc", "learning_curves.png", "sensitivity.png"}
    with pytest.raises(SystemExit, match="base_seed was 0, is now 4"):
        run_sweep(text, tmp_path, "--base-seed", 4)


def test_a_setting_becomes_an_axis_and_a_subset_keeps_the_figures(tmp_path, capsys):
    text = "slippery-maze fhq --horizon 1 4 --seeds 3 --episodes 4 --score final --out"
    run_sweep(text, tmp_path, "--step-size", 0.1)
    run_sweep(text, tmp_path, "--step-size", 0.1, 0.5)
    assert fh.load(tmp_path)["diverged"].shape == (2, 2, 3)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    run_sweep(text, tmp_path, "--step-size", 0.5)
    assert "whose result and figures stay" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_user_figure_is_never_replaced_or_deleted(tmp_path, capsys):
    Figure().savefig(user_file := tmp_path / "sensitivity.png")
    expected = user_file.read_bytes()
    text = "random-walk td --seeds 2 --episodes 3 --overwrite --out"
    run_sweep(text, tmp_path, "--step-size", 0.1, 0.2)
    assert "sensitivity.1.png" in capsys.readouterr().out
    run_sweep(text, tmp_path)
    assert user_file.read_bytes() == expected


def test_only_overwrite_deletes_the_figures_of_another_result(tmp_path):
    text = "random-walk td --seeds 2 --episodes 3 --out"
    run_sweep(text, tmp_path / "grid", "--step-size", 0.1, 0.2)
    run_sweep(text, tmp_path / "single")
    main(["plot", str(tmp_path / "single"), "--out", str(tmp_path / "grid")])
    assert (tmp_path / "grid" / "sensitivity.png").exists()
    run_sweep(text, tmp_path / "grid", "--overwrite")
    assert [file.name for file in tmp_path.glob("grid/*.png")] == ["learning_curves.png"]


@pytest.mark.slow
def test_untagged_figure_of_an_earlier_version_is_replaced(tmp_path):
    sweep(make_walk_trial, seeds=2, episodes=3, out=tmp_path)
    Figure().savefig(tmp_path / "learning_curves.png", dpi=130)
    main(["plot", str(tmp_path)])
    assert not list(tmp_path.glob("*.1.png"))


@pytest.mark.slow
def test_sweep_reads_a_map_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "map.txt").write_bytes(b"\xef\xbb\xbf\r\ns.g\r\n\r\n")
    run_sweep("--epsilon 0 --seeds 2 --out", tmp_path, tmp_path / "map.txt", "q-learning")
    assert (fh.load(tmp_path)["episode_length"].sel(episode=100) == 2).all()


@pytest.mark.slow
def test_every_learner_sweeps_in_one_command(tmp_path):
    run_sweep("checkered-grid --seeds 2 --episodes 3 --out", tmp_path, *LEARNERS)
    results = fh.load(tmp_path)
    assert results["learner"].values.tolist() == list(LEARNERS)
    assert results["episode_length"].notnull().all()


def test_every_learner_constructor_has_a_command_line_name():
    functions = {name: getattr(fh, name) for name in fh.__all__}
    exported = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and {"values", "step_size"} <= inspect.signature(function).parameters.keys()
    }
    assert exported == {name.replace("-", "_") for name in LEARNERS}


@pytest.mark.parametrize(
    ("text", "metric", "axis"),
    [
        pytest.param(
            "mountain-car fhq --tiles 4 8 --time-limit 500",
            "episode_length",
            "tiles",
            marks=pytest.mark.slow,
        ),
        ("cliff-walking sarsa --penalty -100 -1000 --epsilon 1/t", "episode_return", "penalty"),
        pytest.param(
            "windy-gridworld fh-sarsa --n 1 3", "episode_length", "n", marks=pytest.mark.slow
        ),
        pytest.param(
            "windy-gridworld fhq --replay 0 500 --num-envs 2",
            "episode_length",
            "replay",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "lunar-lander fhq-uncorrected --step-size 1e-4 1e-3",
            "episode_return",
            "step_size",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "random-walk monte-carlo --visit first every --step-size 1/N",
            "value_error",
            "visit",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "random-walk monte-carlo --step-size 0.1 1/N",
            "value_error",
            "step_size",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "checkered-grid fhq-lambda --act-on longest remaining",
            "episode_return",
            "act_on",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "baird fhtd-lambda --horizon 5 --trace-decay 0 0.1 --time-limit 9",
            "value_error",
            "trace_decay",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_setting_changes_the_results(text, metric, axis, tmp_path, capsys):
    run_sweep(text, "--seeds", 3, "--episodes", 30, "--out", tmp_path)
    assert capsys.readouterr().out.startswith(metric)
    first, second = fh.load(tmp_path)[metric].transpose(axis, ...).values
    assert (first != second).any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slippery-maze fhq --horizon 0", "horizon must be"),
        ("slippery-maze q-learning --horizon 0", "horizon must be"),
        ("slippery-maze fhq --step-size nan", "step_size must be a finite number"),
        ("slippery-maze fhq --step-size -0.1", "at least 0"),
        ("slipery-maze fhq", "unknown environment 'slipery-maze': did you mean slippery-maze"),
        ("pong fhq", "unknown environment 'pong': choose"),
        ("slippery-maze fhq --metric value_error", "needs a learner of state values"),
        ("slippery-maze fhq --metric eval_return", "needs --eval-episodes"),
        ("baird fhtd --metric episode_length", "needs episodes that end"),
        ("slippery-maze fhq --seeds 2e9", "GB of memory"),
        ("baird fhtd --episodes 5", "never ends"),
        ("random-walk td --epsilon 0.2", "--epsilon has no effect"),
        ("slippery-maze fhq --n 4", "fhq_uncorrected"),
        ("slippery-maze sarsa --step-size 1/N", "step_size must be a finite number"),
        pytest.param(
            "slippery-maze monte-carlo --capacity 5", "Raise its capacity", marks=pytest.mark.slow
        ),
        (". fhq", "directory"),
    ],
)
def test_invalid_input_exits_with_an_error_message(text, message):
    with pytest.raises(SystemExit, match=message):
        run_sweep(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("baird q_learning", "invalid choice: 'q_learning'" + SUGGESTION),
        ("fhq baird", "the environment comes first"),
        ("baird td --step_size 0.1", "did you mean --step-size?"),
        ("baird td --gamma=0.9", "did you mean --discount?"),
        ("baird td --horizon 8,16", "spaces between values"),
        ("baird td --horizon 2.5", "not an integer"),
        ("--horizon 8 baird td", "put the options last"),
    ],
)
def test_usage_error_is_one_line_with_a_hint(text, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_sweep(text)
    assert exit_info.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_solve_lists_exactly_the_grid_worlds():
    envs = {name: getattr(fh.envs, name.replace("-", "_"))() for name in ENVIRONMENTS}
    assert {name for name, env in envs.items() if isinstance(env, fh.envs.GridWorld)} == {*GRIDS}


def test_closed_stdout_exits_with_141_and_no_message():
    arguments = [sys.executable, "-m", "fhjax", "solve", "cliff-walking"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"pipe" not in process.stderr.read()
    assert process.returncode == 141


def test_help_does_not_load_jax():
    arguments = [sys.executable, "-X", "importtime", "-m", "fhjax", "sweep", "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--step-size" in process.stdout
    assert "jaxlib" not in process.stderr


def test_summary_and_plot_work_from_a_saved_result(tmp_path, capsys):
    labels = {"=1+1": 2, "plain": 3}
    results = sweep(make_walk_trial, {"horizon": labels}, seeds=4, episodes=3, out=tmp_path)
    main(["summary", str(tmp_path), "--csv", str(tmp_path / "table.csv")])
    assert "The best setting" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "table.csv")
    assert table["horizon"].tolist() == ["'=1+1", "plain"]
    assert table["mean"].tolist() == pytest.approx(results["value_error"].mean(["seed", "episode"]))
    main(["plot", str(tmp_path / "results.nc"), "--out", str(tmp_path / "figures")])
    figure_names = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert figure_names == {"learning_curves", "sensitivity", "error_by_horizon"}
    with pytest.raises(SystemExit, match="cannot show 'speed'"):
        main(["plot", str(tmp_path), "--metric", "speed"])


def test_solve_prints_values_actions_and_the_smallest_horizon(tmp_path, capsys):
    (tmp_path / "map.txt").write_text("S..G")
    main(["solve", str(tmp_path / "map.txt"), "--out", str(tmp_path)])
    heading, row, _, conclusion = capsys.readouterr().out.splitlines()
    assert (heading, row.split()) == ("Horizon 4", ["-3.00>", "-2.00>", "-1.00>", "*"])
    assert conclusion.endswith("optimal: 4")
    assert (tmp_path / "values.png").exists()
