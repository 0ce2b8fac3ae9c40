"""Action masks: HybridGRPO beside sb3-contrib's MaskablePPO at equal seconds, and beside the usual rules."""

from functools import partial
from statistics import mean, median

from sb3_contrib import MaskablePPO
from torch import nn

from benchmarks.harness import FIRST_SEED, knapsack
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import hardware, print_table
from examples import job_shop
from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.learners.guards import limited_threads
from sb3_hybrid_grpo.run.budget import Budget, simulator_steps_of
from sb3_hybrid_grpo.zoo.budgets import learn_within

DEFAULTS = {"HybridGRPO": partial(HybridGRPO, use_masking=True), "MaskablePPO": MaskablePPO}
# The best of eight settings on seed 0. Larger rollouts average out more of the differences between knapsacks.
LARGER = {"n_steps": 128, "batch_size": 528, "gae_lambda": 0.5, "policy_kwargs": {"activation_fn": nn.ReLU}}
WITH_TUNED = DEFAULTS | {"HybridGRPO, tuned": partial(DEFAULTS["HybridGRPO"], **LARGER)}
# The env, how a policy is scored on it, the seconds of a run, the methods, and the rules to beat.
TASKS = {
    "Knapsack, value": (knapsack.Knapsack, knapsack.mean_value, 60, WITH_TUNED, [knapsack.greedy, knapsack.optimal]),
    "ta01, makespan": (job_shop.JobShop, job_shop.makespan, 180, DEFAULTS, [job_shop.most_work_remaining]),
}


@cached
def run(task, method, seed):
    make_env, score, seconds, methods, _ = TASKS[task]
    with limited_threads():
        model = methods[method]("MlpPolicy", make_env(), seed=seed, device="cpu")
        learn_within(model, Budget(None, seconds))
        return score(job_shop.policy_of(model)), simulator_steps_of(model)


def main():
    print(hardware())
    for task, (_, score, seconds, methods, rules) in TASKS.items():
        rows = []
        for method in methods:
            scores, steps = zip(*[run(task, method, FIRST_SEED + place) for place in range(5)], strict=True)
            rows.append([method, f"{mean(scores):.4g}", ", ".join(f"{each:.4g}" for each in scores), f"{median(steps):,}"])
        rows += [[rule.__name__.replace("_", " "), f"{score(rule):.4g}", "", ""] for rule in rules]
        print_table([f"{task} after {seconds} s", "Mean", "By seed", "Simulator steps"], rows)


if __name__ == "__main__":
    main()
