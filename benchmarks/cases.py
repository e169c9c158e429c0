"""The benchmark cases. Each is one row of a table."""

from typing import NamedTuple

LEARNERS_BY_TARGET = {
    "state": (
        *("fhtd", "fhmc", "fhtd_lambda", "td", "td_lambda", "monte_carlo"),
        *("gtd2", "tdc", "tdrc", "emphatic_td", "vtrace", "fh_vtrace", "chained_td"),
        "off_policy_fhtd",
    ),
    "retrace": ("retrace", "fh_retrace"),
    "sarsa": ("fh_sarsa", "sarsa", "sarsa_lambda"),
    "expected": ("fh_expected_sarsa", "fhtb_lambda", "expected_sarsa"),
    "greedy": ("fhq", "fhq_uncorrected", "fhq_lambda", "q_learning", "q_lambda"),
}

_LEARNERS_WITH_OPTIONAL_TRACE = "gtd2", "tdc", "tdrc", "emphatic_td", "vtrace", "fh_vtrace"


class Case(NamedTuple):
    """A problem, a learner and a sweep size. Every implementation returns one number per run."""

    problem: str
    learner: str
    step_size: float
    horizon: int | None = None
    n: int | None = None
    trace_decay: float | None = None
    discount: float = 1.0
    run_count: int = 1000
    step_count: int = 10_000
    state_count: int | None = None  # of a random MDP
    is_off_policy: bool = False  # on the walk; Baird and Collision always are

    @property
    def name(self) -> str:
        parameters = {"S": self.state_count, "H": self.horizon, "n": self.n}
        sizes = [f"{name}={size}" for name, size in parameters.items() if size]
        if self.trace_decay and self.learner in _LEARNERS_WITH_OPTIONAL_TRACE:
            sizes.append(f"lambda={self.trace_decay}")
        return " ".join([self.problem, self.learner, *sizes])

    @property
    def settings(self) -> dict[str, float]:
        names = "step_size", "horizon", "n", "trace_decay", "discount"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def target(self) -> str:
        return next(
            target for target, learners in LEARNERS_BY_TARGET.items() if self.learner in learners
        )

    @property
    def return_length(self) -> int:
        return self.horizon if self.learner == "fhmc" else self.n or 1

    @property
    def head_count(self) -> int:
        return (
            self.horizon // self.return_length if self.horizon else 1
        )  # n divides H in every case

    @property
    def update_rule(self) -> str:
        if self.trace_decay is not None:
            return "horizon_trace" if self.horizon else "trace"
        if self.learner == "monte_carlo":
            return "monte_carlo"
        return "n_step" if self.return_length > 1 else "one_step"


LEARNER_CASES = (
    Case("maze", "fhq", 0.3, 48),
    Case("maze", "fhq", 0.3, 8),
    Case("maze", "q_learning", 0.3, discount=1 - 1 / 48),
    Case("maze", "sarsa", 0.3),
    Case("maze", "expected_sarsa", 0.3),
    Case("baird", "fhtd", 0.2 / 7, 100),
    Case("baird-dense", "fhtd", 0.2 / 7, 100),
    Case("checkered", "fhtd", 2**-5, 32),
    Case("checkered", "fhtd", 2**-5, 32, n=4),
    Case("checkered", "fhmc", 2**-5, 32),
    Case("walk", "fhtd_lambda", 0.1, 32, trace_decay=0.8, run_count=200),
    Case("walk", "td", 0.1),
    Case("walk", "td", 0.1, n=4),
    Case("walk", "td_lambda", 0.1, trace_decay=0.8),
    Case("walk", "monte_carlo", 0.01),
    Case("maze", "fh_sarsa", 0.3, 32),
    Case("maze", "fh_sarsa", 0.1, 32, n=4),
    Case("maze", "fh_expected_sarsa", 0.3, 32),
    Case("maze", "fh_expected_sarsa", 0.1, 32, n=4),
    Case("maze", "fhq_uncorrected", 0.1, 32, n=4),
    Case("maze", "fhq_lambda", 0.1, 32, trace_decay=0.8, run_count=200),
    Case("maze", "fhtb_lambda", 0.1, 32, trace_decay=0.8, run_count=200),
    Case("maze", "sarsa", 0.1, n=4),
    Case("maze", "sarsa_lambda", 0.1, trace_decay=0.8),
    Case("maze", "q_lambda", 0.1, trace_decay=0.8),
    Case("car", "fhq", 0.5 / 8, 64, run_count=100),
    Case("dense", "fhtd", 0.1, 1024, run_count=8, step_count=2000),
    Case("dense", "fhtd", 0.1, 1024, n=32, run_count=8, step_count=20_000),
    *(
        Case(problem, *learner, **settings, run_count=run_count)
        for problem, run_count, step_size in (("dense", 40, 0.1), ("sparse", 400, 0.1 / 8))
        for learner, settings in (
            (("fhtd", step_size, 32), {}),
            (("fhtd", step_size, 32), {"n": 4}),
            (("fhmc", step_size, 32), {}),
            (("fhtd_lambda", step_size, 8), {"trace_decay": 0.8}),
            (("td", step_size), {"discount": 0.9}),
            (("td_lambda", step_size), {"discount": 0.9, "trace_decay": 0.8}),
        )
    ),
)

# An episode lasts 100 steps on the walk and 4.4 on Collision. Plain TD shows the cost of the loop.
OFF_POLICY_CASES = (
    *(
        Case(problem, learner, 2**-8, discount=discount, is_off_policy=True, **settings)
        for problem, discount in (("walk", 1.0), ("baird", 0.99), ("collision", 0.9))
        for learner, settings in (
            *((name, {}) for name in ("td", "gtd2", "tdc", "tdrc", "emphatic_td", "vtrace")),
            *((name, {"trace_decay": 0.8}) for name in ("tdrc", "emphatic_td")),
            *(
                (name, {"horizon": 32, "run_count": 400})
                for name in ("chained_td", "fh_vtrace", "off_policy_fhtd")
            ),
        )
    ),
    Case("baird", "fh_vtrace", 2**-8, 32, trace_decay=0.8, run_count=400, is_off_policy=True),
    Case("walk", "retrace", 0.1, trace_decay=0.8, is_off_policy=True),
    Case("walk", "fh_retrace", 0.1, 32, trace_decay=0.8, run_count=200, is_off_policy=True),
)

# An accelerator needs more runs to reach full occupancy.
GPU_CASES = tuple(
    case._replace(run_count=16 * case.run_count, step_count=case.step_count // 2)
    for case in LEARNER_CASES
)

MAIN_CASES = tuple(
    case for case in LEARNER_CASES if case.name in ("maze fhq H=48", "baird fhtd H=100", "walk td")
)

SIZE_CASES = (
    Case("random", "fhq", 0.3, 8, run_count=1, step_count=1_000_000, state_count=100),
    Case("random", "fhq", 0.3, 8, run_count=100, step_count=1000, state_count=100),
    Case("random", "fhq", 0.3, 8, run_count=100_000, step_count=200, state_count=30),
    *(
        Case("random", "fhq", 0.3, H, run_count=6400 // H + 8, state_count=100)
        for H in (8, 64, 256, 1024)
    ),
    *(
        Case("random", "fhq", 0.3, 8, run_count=8, step_count=10**6, state_count=S)
        for S in (30, 1000, 100_000)
    ),
)
