"""How often the intervals of ``evaluate`` and ``compare`` cover the truth, by simulation."""

import numpy as np

from sb3_hybrid_grpo.common.plain_text import markdown_table
from sb3_hybrid_grpo.maths import intervals

TRIALS, SEEDS, CRASH = 2000, (3, 4, 5), 100


def crashes(ours, theirs):
    """Noise of size 1, and crashes of the two sides with these chances."""
    return lambda rng, size: (
        rng.normal(size=size) - CRASH * ((rng.random(size) < ours) - 1.0 * (rng.random(size) < theirs) - ours + theirs)
    )


def shifted(draw, gain):
    return lambda rng, size: draw(rng, size) + gain


#: Each has a mean of 0.
GAINS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "Student's, 2 degrees": lambda rng, size: rng.standard_t(2, size),
    "log-normal": lambda rng, size: np.exp(0.5) - rng.lognormal(size=size),
    "wins or losses": lambda rng, size: 1.0 * rng.integers(2, size=size) - rng.integers(2, size=size),
    **{f"both crash, {chance:.0%}": crashes(chance, chance) for chance in (0.01, 0.03, 0.05, 0.1)},
    "crashes of 10% and 2%": crashes(0.1, 0.02),
    "crashes of 5% and 1%": crashes(0.05, 0.01),
    **{f"the result crashes, {chance:.0%}": crashes(chance, 0) for chance in (0.2, 0.1, 0.05, 0.02)},
    **{f"the controller crashes, {chance:.0%}": crashes(0, chance) for chance in (0.1, 0.05)},
}
RUNS = {
    "normal": GAINS["normal"],
    "uniform": lambda rng, size: rng.uniform(-1, 1, size),
    "Student's, 2 degrees": GAINS["Student's, 2 degrees"],
    "log-normal": GAINS["log-normal"],
    **{f"{chance:.0%} of runs fail": crashes(chance, 0) for chance in (0.05, 0.1, 0.2, 0.3, 0.5)},
}


def covered(estimates, truth):
    return np.mean([each.low <= truth <= each.high for each in estimates])


def of_episodes(draw, rng, episodes=30, trials=TRIALS):
    """:return: the coverage, and how often an equal policy is called better"""
    samples = draw(rng, (trials, episodes))
    _, low, high = intervals.mean(samples)
    return np.mean((low <= 0) & (0 <= high)), sum(map(intervals.is_gain, samples[low > 0])) / trials


def true_interquartile_mean(draw, rng):
    return np.sort(draw(rng, 400_000))[100_000:300_000].mean()


def of_scores(draw, rng, seeds, envs=1, trials=TRIALS):
    _, low, high = intervals.interquartile_mean(list(draw(rng, (envs, trials, seeds))))
    truth = true_interquartile_mean(draw, rng)
    return np.mean((low <= truth) & (truth <= high))


def of_chances(draw, rng, seeds, shift, spread, trials=TRIALS // 4):
    """:param spread: the baseline's, as a share of the variant's"""
    truth = np.mean(draw(rng, 200_000) + shift > spread * draw(rng, 200_000))
    pairs = draw(rng, (trials, 2, seeds))
    return covered((intervals.probability_of_improvement([x + shift], [spread * y]) for x, y in pairs), truth)


def of_gains(of_runs, in_episodes, rng, seeds, trials=TRIALS // 4):
    """Over 100 episodes. ``in_episodes`` is the luck that all runs share."""
    tables = of_runs(rng, (trials, seeds, 1)) + rng.normal(size=(trials, seeds, 100)) + in_episodes(rng, (trials, 1, 100))
    truth = true_interquartile_mean(lambda rng, size: of_runs(rng, size) + 0.1 * rng.normal(size=size), rng)
    return covered(map(intervals.of_runs, tables), truth)


def show(header, rows):
    print(markdown_table(header, [[name, *(f"{share:.1%}" for share in shares)] for name, *shares in rows]), end="\n\n")


def main():
    rng, normal = np.random.default_rng(800), GAINS["normal"]
    rows = [[name, *of_episodes(draw, rng), *of_episodes(draw, rng, 100)] for name, draw in GAINS.items()]
    show(["gain_interval", "30 episodes: covered", "called better", "100: covered", "called better"], rows)
    gains = {f"{size} σ": shifted(normal, size) for size in (0.5, 0.75, 1)}
    gains["2 σ, and the controller crashes, 5%"] = shifted(crashes(0, 0.05), 2 + 0.05 * CRASH)
    rows = [[name, of_episodes(draw, rng, 30, 300)[1]] for name, draw in gains.items()]
    show(["A true gain of", "called better"], rows)
    sizes = [(seeds, envs) for envs in (1, 3) for seeds in (*SEEDS, 20)]
    rows = [[name, *(of_scores(draw, rng, *size) for size in sizes)] for name, draw in RUNS.items()]
    show(["Scores", *(f"{seeds} seeds × {envs}" for seeds, envs in sizes)], rows)
    cases = [(shift, spread) for shift in (0, 1.6) for spread in (0, 1)]
    rows = [
        [name, *(min(of_chances(draw, rng, seeds, *case) for case in cases) for seeds in SEEDS)] for name, draw in RUNS.items()
    ]
    show(["Beats baseline, worst case", *map(str, SEEDS)], rows)
    cases = {f"runs: {name}": (RUNS[name], normal) for name in ("normal", "uniform", "log-normal", "10% of runs fail")}
    cases |= {f"episodes: {name}": (normal, draw) for name, draw in GAINS.items() if "crash" in name}
    rows = [[name, *(of_gains(*draws, rng, seeds) for seeds in SEEDS)] for name, draws in cases.items()]
    show(["Gain over controller", *map(str, SEEDS)], rows)


if __name__ == "__main__":
    main()
