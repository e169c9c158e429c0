"""`Representation.add_terms`, in its form for the CPU and in that for accelerators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import learner_cases
from tests.support.learner_cases import A, S


@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize(
    "make_representation",
    [
        learner_cases.make_table,
        learner_cases.make_dense,
        learner_cases.make_sparse,
        learner_cases.make_shared,
        learner_cases.make_tiles,
    ],
)
def test_add_terms_adds_the_first_count_terms(make_representation, platform, monkeypatch):
    values, x, initial, observations = make_representation(A)

    def get_term(index):
        return jnp.asarray(observations)[index % S], index % 2, jnp.array([1.0, index])

    @jax.jit
    def add_terms(count):
        weights = values.init(jax.random.key(0), observations[0], 2)
        return values.add_terms(weights, get_term, count, 9)

    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, **branches: branches[platform](*args)
    )
    expected = initial[:, None] + sum(np.outer(x(i % S, i % 2), [1, i]) for i in range(7))
    np.testing.assert_allclose(add_terms(jnp.int32(7)).reshape(-1, 2), expected, atol=1e-12)
