"""Benchmarks of networks and the lunar lander."""

from collections.abc import Iterator

import optax

from benchmarks.deep import with_fhjax, with_flax
from benchmarks.timing import Row, compare_times, have_same_distribution, time_calls

RUN_COUNT, ENV_COUNT = 16, 1024
# The optimiser, and fhjax's `sparse_updates`. The baseline always applies the dense Optax update.
UPDATES = {
    "rmsprop": (optax.rmsprop, False),
    "sparse rmsprop": (optax.rmsprop, True),
    "sgd": (optax.sgd, False),
}


def _generate_cases() -> Iterator[tuple]:
    """Yield a name, then (step count, factory, *arguments) for fhjax and for the baseline."""
    yield (
        "lander, against Box2D",
        (ENV_COUNT * 400, with_fhjax.make_lander_simulation, ENV_COUNT, 400),
        (20_000, with_flax.make_box2d_simulation, 20_000),
    )
    for name, (optimizer, sparse_updates) in UPDATES.items():
        for n in (5, 1):
            arguments = n, optimizer, RUN_COUNT, 2000
            yield (
                f"streaming FHQ n={n} {name}, against Flax",
                (RUN_COUNT * 2000, with_fhjax.make_streaming_run, *arguments, sparse_updates),
                (RUN_COUNT * 2000, with_flax.make_streaming_run, *arguments),
            )
    implementations = (
        (30_000, factory, 5, 30_000)
        for factory in (with_fhjax.make_lander_training, with_flax.make_gymnasium_training)
    )
    yield "training on the lander with sparse rmsprop, against Gymnasium", *implementations


def time_networks(match: str) -> Iterator[Row]:
    """Networks and the lander, in float32: microseconds a step"""
    for name, *pair in _generate_cases():
        if match in name:
            implementations = dict(zip(("fhjax", "baseline"), pair, strict=True))
            times, outcomes = time_calls(
                {
                    label: factory(*arguments)
                    for label, (_, factory, *arguments) in implementations.items()
                }
            )
            per_step = {
                label: times[label] / step_count
                for label, (step_count, *_) in implementations.items()
            }
            is_same_update = "streaming" in name and "sparse" not in name
            is_same_distribution = (
                have_same_distribution(list(outcomes.values())) if is_same_update else None
            )
            yield {"case": name, **compare_times(per_step, 1e6), "same": is_same_distribution}
