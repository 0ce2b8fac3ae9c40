"""Envs that are not built in: HybridGRPO's defaults against rl-zoo's PPO, and what the groups add."""

from statistics import geometric_mean, mean, median

from benchmarks.harness import FIRST_SEED
from benchmarks.harness.measuring import print_table, run_parts, zoo_entry
from benchmarks.harness.races import Run, held_from

# LostSales is scored by minus the percentage over its optimal cost.
TARGETS = {"LunarLander-v3": 200, "BipedalWalker-v3": 200, "Hopper-v5": 2000, "HalfCheetah-v5": 3000, "LostSales-v0": -1.5}
# The zoo's published scores for PPO after a million steps.
PUBLISHED = {"LunarLander-v3": 242, "Hopper-v5": 2410, "HalfCheetah-v5": 5819}
MAX_SECONDS = 600
SEEDS = range(FIRST_SEED, FIRST_SEED + 5)


def ours(env_id):
    race = {"target": TARGETS[env_id], "max_seconds": MAX_SECONDS, "final_episodes": 30 * (env_id in PUBLISHED)}
    return [Run("defaults", env_id, seed, {"simulator_steps": 10**6}, **race) for seed in SEEDS]


def tuned_ppo(env_id):
    entry = zoo_entry("ppo", env_id)
    return [Run("ppo", env_id, seed, entry, "ppo", TARGETS[env_id], MAX_SECONDS) for seed in SEEDS[:3]]


def by_group_size():
    return {
        (env_id, size): [
            Run(
                f"groups of {size}",
                env_id,
                seed,
                {"simulator_steps": 10**5, "learn_from": "every_step", "group_size": size},
                final_episodes=10,
            )
            for seed in SEEDS
        ]
        for env_id in ("LostSales-v0", "HalfCheetah-v5")
        for size in (1, 2)
    }


def cost_of_target(run):
    """A run that never got there counts with all that it took."""
    points = run.points()
    first, held = held_from(points, run.target)
    return first or points[-1], held


def spread(values, digits=0):
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def races():
    rows, leads = [], []
    for env_id, target in TARGETS.items():
        seconds = []
        for name, runs in (("HybridGRPO", ours(env_id)), ("PPO", tuned_ppo(env_id))):
            points, held = zip(*map(cost_of_target, runs), strict=True)
            seconds.append(median(point.seconds for point in points))
            costs = [spread([point.seconds for point in points]), f"{median(point.simulator_steps for point in points):,}"]
            lead = seconds[-1] / seconds[0]
            rows.append([f"{env_id} ({target})", name, f"{sum(held)} of {len(held)}", *costs, f"{lead:.1f}"])
        leads.append(seconds[1] / seconds[0])
    print_table(["Task (target)", "", "Held", "Seconds", "Simulator steps", "Times ours"], rows)
    print(f"\nGeometric mean: {geometric_mean(leads):.1f} times sooner")


def final_cells(runs, digits=0):
    ends = [run.points()[-1] for run in runs]
    scores = [end.score for end in ends]
    by_seed = ", ".join(f"{each:.{digits}f}" for each in scores)
    return [f"{mean(scores):,.{digits}f}", by_seed, f"{median(end.seconds for end in ends):.0f}"]


def final_scores():
    rows = [[env_id, *final_cells(ours(env_id)), score] for env_id, score in PUBLISHED.items()]
    print_table(["After a million simulator steps", "Mean", "By seed", "Seconds", "The zoo's PPO"], rows)
    rows = [[*key, *final_cells(runs, 2 * (key[0] == "LostSales-v0"))] for key, runs in by_group_size().items()]
    print_table(["After 100,000 simulator steps", "group_size", "Mean", "By seed", "Seconds"], rows)


if __name__ == "__main__":
    run_parts(races, final_scores)
