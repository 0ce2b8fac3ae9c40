"""Final scores on classic control: as a user's own env would run, and through the built-in array code at several lengths."""

from statistics import median

from benchmarks.harness import FIRST_SEED, THRESHOLDS
from benchmarks.harness.measuring import hardware, print_table
from benchmarks.harness.races import Run


def runs_of(name, env_id, entry, seeds):
    return [Run(name, env_id, seed, entry, final_episodes=100) for seed in range(FIRST_SEED, FIRST_SEED + seeds)]


def through_snapshots():
    def entry(env_id):
        return {"simulator": "snapshot", "simulator_steps": 399_000 if env_id == "MountainCar-v0" else 150_000}

    groups = [runs_of("snapshots", env_id, entry(env_id), 10) for env_id in THRESHOLDS]
    for factor in (1e-6, 1e9):
        scaled = {"env_wrapper": [{"benchmarks.harness.races.ScaledReward": {"factor": factor}}]}
        groups.append(runs_of(f"snapshots, rewards times {factor:g}", "Pendulum-v1", entry("Pendulum-v1") | scaled, 10))
    return groups


def built_in():
    seeds = {3000: 5, 10_000: 5, 20_000: 10, 200_000: 1}
    return [
        runs_of(f"learn({length})", env_id, {"n_timesteps": length}, seeds[length])
        for length in seeds
        for env_id in THRESHOLDS
    ]


def row(runs):
    ends, (name, env_id) = [run.points()[-1] for run in runs], runs[0][:2]
    scores = [end.score for end in ends]
    solved = f"{sum(score >= THRESHOLDS[env_id] for score in scores)} of {len(runs)}"
    costs = f"{median(end.simulator_steps for end in ends):,.0f}", f"{median(end.seconds for end in ends):.0f}"
    return [env_id, name, solved, f"{median(scores):.1f}", f"{min(scores):.1f}", *costs]


if __name__ == "__main__":
    print(hardware())
    for groups in (through_snapshots(), built_in()):
        print_table(["Task", "Run", "Solved", "Median", "Worst", "Simulator steps", "Seconds"], list(map(row, groups)))
