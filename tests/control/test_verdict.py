import numpy as np
import pytest
from scipy import stats

from sb3_hybrid_grpo.control.verdict import CHALLENGER, INCUMBENT, Verdict, new_verdict, verdict_steps
from sb3_hybrid_grpo.maths.evidence import chance_of_gain


def judged(incumbents, challengers, limits=None):
    rows = [np.reshape(each, (len(each), -1)).tolist() for each in (incumbents, challengers)]
    return Verdict({"seed": 0, "results": rows}, limits or {})


def test_the_chance_is_scipys_permutation_test():
    gains = np.random.default_rng(0).normal(0.5, size=9)
    test = stats.permutation_test((gains,), np.mean, permutation_type="samples", alternative="greater")
    assert chance_of_gain(gains) == pytest.approx(test.pvalue)


@pytest.mark.parametrize(
    "gains, winner",
    [
        ([1, 1, 1, 1], CHALLENGER),
        ([9, 9, 9], INCUMBENT),
        ([0] * 8, INCUMBENT),
        ([500, -1, 1, -1, 1, -1], INCUMBENT),
        ([500, 2, 1, 3, 1, -0.5], CHALLENGER),
        ([1] * 9 + [-500], INCUMBENT),
        ([1] * 9 + [-np.inf], INCUMBENT),
    ],
)
def test_only_evidence_replaces_the_incumbent(gains, winner):
    luck = 100.0 * np.arange(len(gains))
    assert judged(luck, luck + gains).winner == winner


def test_the_finding_names_the_limit_that_was_broken():
    verdict = judged([[0, 1, 1]] * 4, [[5, 1, 3]] * 4, {"fuel": 2, "wear": 2})
    assert verdict.finding("the controller", "the result").endswith("within the limits: wear was 3 for a limit of 2.")


def test_a_policy_that_is_no_better_seldom_wins_though_the_verdict_may_stop_early():
    rng, wins = np.random.default_rng(0), 0
    for _ in range(1000):
        verdict = Verdict(new_verdict(0), {})
        while not verdict.is_settled and verdict.episodes < 10:
            verdict.play_next(lambda side, seed: rng.normal(size=(1, 1)) - 100 * (rng.random() < 0.05))
        wins += verdict.winner
    assert wins <= 130  # One in ten, and three standard deviations.


@pytest.mark.parametrize(
    "incumbent, challenger, winner",
    [((0, 2), (9, 4), INCUMBENT), ((9, 4), (0, 3), CHALLENGER), ((0, 5), (-9, 4), CHALLENGER), ((0, 4), (9, 5), INCUMBENT)],
)
def test_limits_come_before_the_return(incumbent, challenger, winner):
    assert judged([incumbent] * 5, [challenger] * 5, {"heat": 3}).winner == winner


def test_a_challenger_whose_cost_is_in_doubt_loses():
    assert judged([(0, 0)] * 4, [(1, 0), (1, 0), (1, 0), (1, 11)], {"heat": 3}).winner == INCUMBENT


def test_it_fits_any_budget():
    assert [verdict_steps(steps, 100, 1) for steps in (1500, 1600, 5000, 30_000, 10**6)] == [0, 800, 1200, 3600, 6000]
    assert verdict_steps(4000, 100, 8) == 1600
