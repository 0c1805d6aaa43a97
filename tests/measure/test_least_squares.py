import numpy as np
import pytest

from loratwin.measure.least_squares import Problem

TERMS = np.random.default_rng(0).random((60, 3))
TRUTH = np.array([0.8, 0.0, 0.3])


def solved(measured, chaos=0.0, rounding=0.0, terms=TERMS):
    """The third coordinate's prior is 0.1. `chaos` is noise that any change of a point redraws."""

    def misfits(point):
        noise = np.random.default_rng(point.round(9).view("u8")).normal(0, chaos, len(terms))
        return (np.log((0.1 + terms @ point) / measured) + noise) / 0.02 * (1 + rounding)

    prior = np.array([0.5, 0.2, 0.1])
    return Problem(misfits, prior, 0.25 * np.eye(3), probe=0.02, lowest=0).solve(prior, 4, 0.01)


def test_outliers_and_chaos_do_not_hide_the_truth():
    measured = (0.1 + TERMS @ TRUTH) * np.where(np.arange(60) < 5, 3, 1)
    point = solved(measured, chaos=0.002)
    assert point == pytest.approx(TRUTH, abs=0.01) and point.min() >= 0


def test_coordinate_that_no_figure_shows_stays_at_its_prior():
    terms = TERMS * [1, 1, 0]
    assert solved(0.1 + terms @ TRUTH, terms=terms) == pytest.approx([0.8, 0, 0.1], abs=0.005)


def test_other_rounding_gives_the_same_point():
    measured = 0.1 + TERMS @ TRUTH
    assert list(solved(measured, 0.005, rounding=1e-13)) == list(solved(measured, 0.005))
