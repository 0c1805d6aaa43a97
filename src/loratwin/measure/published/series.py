"""The time series that the client polled from the server during a run."""

import io
import tokenize

import numpy as np

SERIES = ("time", "num_running", "num_waiting", "num_preempted", "gpu_cache_usage_perc")


def parse_series(content: bytes) -> np.ndarray:
    """A .npy vector of numbers. np.load would allocate whatever size the header claims."""
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("it is not a version 1.0 .npy file")
    try:
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    except (SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError("its header cannot be read") from error
    if len(shape) != 1 or dtype.kind not in "fiu":
        raise ValueError("it is not a vector of numbers")
    values = np.frombuffer(stream.read(), dtype).astype(float, copy=False)
    if len(values) != shape[0] or not np.isfinite(values).all():
        raise ValueError("some of its values are missing")
    return values


def series_figures(series: dict[str, np.ndarray], duration_s: float) -> dict[str, float]:
    if missing := [name for name in SERIES if name not in series]:
        raise ValueError(f"it lacks {missing[0]}.npy")
    time_s, running, waiting, preempted, kv_share = (series[name] for name in SERIES)
    if len(time_s) < 2 or any(len(series[name]) != len(time_s) for name in SERIES):
        raise ValueError("its time series are empty or differ in length")
    if (np.diff(time_s) <= 0).any():
        raise ValueError("time.npy runs backwards")

    # Polling starts before the run and ends after it, and slows down under load.
    first = int(np.argmax(running > 1)) if running.max() > 1 else 0
    edges_s = np.concatenate([time_s[:1], (time_s[1:] + time_s[:-1]) / 2, time_s[-1:]])
    weights_s = np.diff(edges_s.clip(edges_s[first], edges_s[first] + duration_s))
    if not weights_s.any():
        raise ValueError("its time series miss the run")
    return {
        "mean_running": float(np.average(running, weights=weights_s)),
        "mean_waiting": float(np.average(waiting, weights=weights_s)),
        "max_waiting": float(waiting.max()),
        "mean_kv_share": float(np.average(kv_share, weights=weights_s)),
        "preemptions": float(preempted.max()),
    }
