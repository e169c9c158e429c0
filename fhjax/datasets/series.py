"""Convert a time series to a log whose observations are lagged inputs."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from fhjax._core.validation import validate_int
from fhjax.datasets.columns import align_columns, convert_labels, convert_numbers
from fhjax.datasets.log import Log


def from_series(
    signal: ArrayLike,
    inputs: ArrayLike | None = None,
    *,
    lags: int = 1,
    times: ArrayLike | None = None,
    group: ArrayLike | None = None,
) -> Log:
    """Create a log for forecasting a time series.

        obs[t] = (inputs[t], inputs[t - 1], ..., inputs[t - lags + 1], 1)
        reward[t] = signal[t + 1]

    A missing value is a gap, and so is an interval of more than 1.5 times the usual one, not
    counting a business-day calendar's weekends. No lag crosses a gap or reads another group.

    Args:
        signal: The series to forecast, shape [T] or [T, C].
        inputs: The series to forecast it from, shape [T] or [T, D]. Defaults to `signal`.
        lags: The number of rows of `inputs` in each observation.
        times: Numbers or dates, shape [T], increasing in each group. Defaults to the time index of
            a pandas or xarray object.
        group: Entity labels, shape [T]. Defaults to the levels of a MultiIndex other than time.

    Returns:
        A log with one row for each row of `signal`, in the same order, and `obs` of shape
        [T, lags * D + 1].

    Raises:
        ValueError: If the arguments have different lengths, or `times` does not increase.

    Examples:
        >>> import fhjax as fh
        >>> log = fh.logs.from_series([10, 20, 30, 40], lags=2)
        >>> log.obs[1].tolist(), log.reward[1].item()
        ([20.0, 10.0, 1.0], 30.0)
    """
    from fhjax.datasets import timeline  # imports pandas, which is slow

    columns, index = align_columns(
        {"signal": signal, "inputs": inputs, "times": times, "group": group}
    )
    values = convert_numbers("signal", columns["signal"]).astype(float)
    sources = values if inputs is None else convert_numbers("inputs", columns["inputs"])
    if not sources.ndim and inputs is not None:
        raise ValueError(f"inputs must have a row for each time: did you mean lags={inputs}?")
    row_count = len(values) if values.ndim else 0
    if sources.shape[:1] != (row_count,) or row_count <= validate_int("lags", lags):
        raise ValueError(f"signal and inputs need the same number of rows, and more than {lags}")
    for name in ("times", "group"):
        if columns[name] is not None and (shape := np.shape(columns[name])) != (row_count,):
            raise ValueError(f"{name} must have shape ({row_count},) to match signal, not {shape}")

    labels = None if group is None else convert_labels("group", columns["group"])
    parsed = timeline.parse_index(index, labels, columns["times"])
    order = timeline.sort_by_group(parsed.group, row_count)
    is_last = timeline.find_gaps(parsed, np.zeros(row_count, bool), is_periodic=True)[order[:-1]]
    if parsed.group is not None:
        is_last |= parsed.group[order[1:]] != parsed.group[order[:-1]]
    segment = np.append(0, is_last.cumsum())

    sources = sources.reshape(row_count, -1)[order]
    padded = np.concatenate([np.full((lags - 1, sources.shape[1]), np.nan), sources])
    lagged = sliding_window_view(padded, lags, axis=0)[..., ::-1].swapaxes(1, 2)
    obs = np.column_stack([lagged.reshape(row_count, -1), np.ones(row_count)])
    obs[lags - 1 :][segment[lags - 1 :] != segment[: row_count - lags + 1]] = np.nan
    reward, inverse = np.roll(values[order], -1, 0), np.argsort(order)
    return Log(obs[inverse], reward[inverse], episode=segment[inverse], group=parsed.group)
