"""TargetGym's plants, for docs/results.md: the share of the gap from the PID to the MPC that each method closes.

Finished runs are kept under runs/bench, so this can be stopped and resumed. What is not named keeps its published rows.
"""

import argparse

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.harness import SEEDS, plant_rivals, short_runs
from benchmarks.harness import target_plants as target
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess
from benchmarks.harness.publishing import PUBLISHED, publish_table
from benchmarks.harness.short_runs import HELD_OUT, TUNED_ON, by_seed, policy_of, train
from sb3_hybrid_grpo.compare import plots
from sb3_hybrid_grpo.compare.training import processor

BUDGETS, RUNS = (30_000, 100_000), PUBLISHED / "plants_runs.csv"
OURS = {"HybridGRPO": {}, "Tuning alone": {"correction": 0}, "Correction alone": {"tune": None}}
RIVALS = {"CMA-ES": plant_rivals.cma, "SAC": plant_rivals.sac}
METHODS, PLANTS = [*OURS, *RIVALS], [*TUNED_ON, *HELD_OUT]
# These get three seeds.
SLOW = ("Correction alone", "SAC")


@cached
def rival(method, plant, seed):
    return in_subprocess(RIVALS[method], plant, BUDGETS, seed)


def results(method, plant, seed):
    """:return: one for each budget"""
    if method in RIVALS:
        return rival(method, plant, seed)
    return [short_runs.result(plant, steps, OURS[method], seed) for steps in BUDGETS]


def rows_of(method, plants):
    seeds = SEEDS[:3] if method in SLOW else SEEDS
    return [
        {"plant": plant, "method": method, "budget": budget, "seed": seed, **run, "processor": processor()}
        for plant, of_plant in zip(plants, by_seed(results, [(method, plant) for plant in plants], seeds), strict=True)
        for seed, runs in zip(seeds, of_plant, strict=True)
        for budget, run in zip(BUDGETS, runs, strict=True)
    ]


def publish(rows):
    runs = pd.concat([*([pd.read_csv(RUNS)] if RUNS.exists() else []), pd.DataFrame(rows).round(2)])
    runs = runs.drop_duplicates(["plant", "method", "budget", "seed"], keep="last")
    runs.to_csv(RUNS, index=False)
    methods = [method for method in METHODS if method in set(runs.method)]
    for budget, at_budget in runs.groupby("budget"):
        table = rows_of_table(at_budget, TUNED_ON, "tuned on", methods)
        table += rows_of_table(at_budget, HELD_OUT, "held out", methods)
        table.append(["Seconds", *map(whole, at_budget.groupby("method").seconds.median()[methods])])
        publish_table(f"plants {budget}", [f"{budget:,} steps", *methods], table)


def whole(figure):
    return f"{round(figure):,}".replace("-", "−")


def cell(method, scores):
    return whole(scores.median()) + (f" ({whole(scores.min())} to {whole(scores.max())})" if method == METHODS[0] else "")


def rows_of_table(runs, plants, title, methods):
    """A row for each of these plants, and one for the median plant of each method that has run on them all."""
    runs = runs[runs.plant.isin(plants)]
    if runs.empty:
        return []
    cells = {key: cell(key[1], scores) for key, scores in runs.groupby(["plant", "method"]).score}
    medians = runs.groupby(["plant", "method"]).score.median().unstack().reindex(plants).dropna(axis="columns").median()
    last = [f"**{whole(medians[method])}**" if method in medians else "" for method in methods]
    rows = [[plant, *(cells.get((plant, method), "") for method in methods)] for plant in plants]
    return [*rows, [f"**Median, {title}**", *last]]


def trajectory(env, act):
    """:return: the observations and the actions of the first recorded episode"""
    observations, actions, is_over = [env.reset(seed=target.RECORDED_SEEDS[0])[0]], [], False
    while not is_over:
        actions.append(np.clip(np.ravel(act(observations[-1])), env.action_space.low, env.action_space.high))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        is_over = terminated or truncated
    return np.array(observations), np.array(actions)


def plot_reactor():
    """The first plant, on the first seed and the smaller budget."""
    env = target.Plant("cstr")
    model, _ = train(env, BUDGETS[0], SEEDS[0], **target.with_pid("cstr"))
    figure = Figure((10, 2.8), layout="constrained")
    level, error, cooling = figure.subplots(1, 3)
    for name, act in {"TargetGym's PID": target.pid("cstr"), "HybridGRPO": policy_of(model, env)}.items():
        observations, actions = trajectory(env, act)
        concentration, _, set_point = observations.T
        level.plot(concentration, label=name)
        error.semilogy(abs(concentration - set_point))
        cooling.plot(actions)
    level.plot(set_point, label="set point", **plots.CONTROLLER)
    level.set(title="concentration, mol/L", xlabel="step")
    error.set(title="its error, mol/L", xlabel="step")
    cooling.set(title="coolant temperature, from −1 to 1", xlabel="step")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    plots.save(figure, PUBLISHED / "cstr.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=PLANTS)
    options = parser.parse_args()
    for method in options.methods:
        publish(rows_of(method, options.plants))
    if "cstr" in options.plants and "HybridGRPO" in options.methods:
        plot_reactor()


if __name__ == "__main__":
    main()
