"""Advance one run in chunks of steps, whose random bits are drawn together."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from fhjax._core.array_ops import take_row
from fhjax._core.barriers import cpu_barrier
from fhjax._core.validation import MAX_COUNT
from fhjax.loop.run_loop import RunLoop, RunState
from fhjax.types import Index

STEPS_PER_CHUNK = 16
STEP_LOOP_DEPTH = 3  # a step lies in loops over records, over chunks and over a chunk's steps


def advance_in_chunks(loop: RunLoop, start: RunState, max_steps: Index | None = None) -> RunState:
    """Advance `start` as `loop` would, by at most `max_steps` steps. None is no limit."""

    stop = start.step_count + (0 if max_steps is None else max_steps)  # it may wrap around

    def count_remaining_steps(state: RunState) -> Index:
        return MAX_COUNT if max_steps is None else stop - state.step_count

    def is_running(state: RunState) -> Bool[Array, ""]:
        return loop.is_running(state) & (count_remaining_steps(state) > 0)

    def run_chunk(state: RunState) -> RunState:
        length = state.episode.length
        limit = length + jnp.minimum(
            loop.get_step_limit(state) - length, count_remaining_steps(state)
        )
        offsets = jnp.arange(STEPS_PER_CHUNK, dtype=jnp.int32)
        chunk_noise = (
            cpu_barrier(loop.draw_noise(state, offsets)) if loop.trial.num_envs == 1 else None
        )

        def step(carry: tuple[RunState, Int[Array, ""]]) -> tuple[RunState, Int[Array, ""]]:
            state, i = carry
            if chunk_noise is None:  # parallel environments already draw many bits at once
                return loop.step(state, loop.draw_noise(state))[0], i + 1
            return loop.step(state, take_row(chunk_noise, i))[0], i + 1

        def should_step(carry: tuple[RunState, Int[Array, ""]]) -> Bool[Array, ""]:
            return loop.should_step(carry[0], limit) & (carry[1] < STEPS_PER_CHUNK)

        return lax.while_loop(should_step, step, (state, jnp.int32(0)))[0]

    return loop.advance(start, is_running, run_chunk)
