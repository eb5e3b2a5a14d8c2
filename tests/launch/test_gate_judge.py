"""The gate's arithmetic, on lists whose answers are known."""

import math

import pytest

from enfilade.launch.tools.gate.judge import Figures, choose_limits, distance

REFERENCE = {token: -1 - token / 10 for token in range(32)}
LOOSE = Figures(100, 100, 100)


def changed(changes):
    return dict(sorted((REFERENCE | changes).items(), key=lambda item: -item[1]))


def test_regret_is_what_the_reference_loses_by_our_pick():
    found = distance([REFERENCE] * 2, [REFERENCE, changed({20: -0.5})])
    assert found.figures == pytest.approx((2.0, 0, 0, 0))  # Token 20 is not among the eight that are compared.


def test_the_percentile_ignores_the_worst_hundredth_and_the_maximum_is_not_judged():
    tested = [changed({7: -1.7 - error}) for error in (0.9, 0.5, 0.3)] + [REFERENCE] * 22
    found = distance([REFERENCE] * 25, tested)
    assert (*found.figures, found.largest) == pytest.approx((0, 1.7 / 200, 0.3, 0, 0.9))
    assert found.faults(Figures(0, 0.01, 0.31)) == []
    assert found.faults(Figures(0, 0.008, 0.29)) == ["mean", "p99"]


@pytest.mark.parametrize("tested", [{99: -0.5} | REFERENCE, {t: v for t, v in REFERENCE.items() if t != 3}])
def test_a_token_missing_from_either_list_is_not_agreement(tested):
    assert distance([REFERENCE], [tested]).faults(LOOSE) == ["missing"]


@pytest.mark.parametrize("tested", [{}, REFERENCE | {30: math.nan}, REFERENCE | {0: math.inf}])
def test_a_position_that_is_absent_or_not_finite_fails(tested):
    assert distance([REFERENCE] * 3, [REFERENCE, tested, REFERENCE]).faults(LOOSE) == ["regret", "mean", "p99"]


@pytest.mark.parametrize(
    ("engine", "reference", "limits"),
    [
        ("float32", "float32", (1e-3, 1e-3, 1e-3, 0)),
        ("bfloat16", "float32", (0.2, 0.04, 0.16, 6)),
        ("float16", "float32", (0.20, 0.06, 0.20, 0)),
        ("bfloat16", "bfloat16", (0.20, 0.06, 0.20, 0)),
    ],
)
def test_limits(engine, reference, limits):
    assert choose_limits(engine, reference, {"bfloat16": Figures(0.1, 0.02, 0.08, 3)})[0] == limits
