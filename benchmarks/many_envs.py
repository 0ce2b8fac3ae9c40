"""Vector envs: seconds to a score beside PPO with settings that were tuned for each."""

from statistics import median

from benchmarks.harness import SEEDS
from benchmarks.harness.batched_runs import SCORES, race
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts

PATIENCE = 20
# The envs, and PPO's settings: the quickest of 4 to 7 on seeds 0 and 1.
TASKS = {
    "CartPole-v1": (1024, dict(n_steps=16, batch_size=1024, n_epochs=2, learning_rate=0.01, gamma=0.98, gae_lambda=0.9)),
    "Acrobot-v1": (256, dict(n_steps=16, batch_size=1024, n_epochs=2, learning_rate=0.01, gae_lambda=0.94, normalize=True)),
    "HalfCheetah-v4": (
        256,
        dict(n_steps=8, batch_size=512, n_epochs=5, learning_rate=0.003, gamma=0.98, gae_lambda=0.92, normalize=True)
        | dict(policy_kwargs={"log_std_init": -1}),
    ),
}


def races(task, algorithm):
    n_envs, options = TASKS[task]
    return [race(task, n_envs, algorithm, seed, {} if algorithm == "HybridGRPO" else options, PATIENCE) for seed in SEEDS]


def to_a_score():
    rows = []
    for task, (n_envs, _) in TASKS.items():
        for algorithm in ("HybridGRPO", "PPO", "SBX"):
            runs = in_subprocess(races, task, algorithm)
            seconds, steps = (median(each[key] for each in runs) for key in ("seconds", "steps"))
            solved = f"{sum(each['solved'] for each in runs)} of {len(runs)}"
            rows.append(
                [task, n_envs, SCORES[task], algorithm, solved, f"{seconds:.2f}", f"{steps:,}", f"{steps / seconds:,.0f}"]
            )
    print_table(["Task", "Envs", "Score", "Algorithm", "Reached", "Seconds", "Steps", "Steps a second"], rows)


if __name__ == "__main__":
    run_parts(to_a_score)
