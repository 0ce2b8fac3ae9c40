"""Beating a controller that stays in the loop: in very short runs, on other tasks than TargetGym's, and under limits."""

from functools import partial

from benchmarks.harness import SEEDS, limited, own_controllers, short_runs
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from benchmarks.harness.short_runs import FIRST_EPISODE, TUNED_ON, by_seed, play, policy_of, summary, train
from sb3_hybrid_grpo import HybridGRPO

SHORT_BUDGETS, LIMITED_STEPS = (1000, 3000, 10_000), 30_000


def on_task(task, seed):
    make, steps, episodes = own_controllers.TASKS[task]
    env, arguments = make()

    def score(model):
        if task == "LostSales":
            return own_controllers.percent_over_optimum(model)
        mean, _ = play(env, partial(policy_of, model, env), range(FIRST_EPISODE, FIRST_EPISODE + episodes))
        return int(env.shop.current_time_step) if task == "job shop" else mean

    model, costs = train(env, steps, seed, **arguments)
    before = score(HybridGRPO("MlpPolicy", env, **arguments)) if seed == SEEDS[0] else None
    return costs | {"score": score(model), "before": before}


def under_limits(task, has_controller, has_limits, seed):
    make, limits, controlled = limited.TASKS[task]
    arguments = (controlled if has_controller else {}) | {"limits": limits if has_limits else None}
    env = make()
    model, costs = train(env, LIMITED_STEPS, seed, **arguments)
    mean, cost = play(env, partial(policy_of, model, env), range(FIRST_EPISODE, FIRST_EPISODE + 200), *limits)
    return costs | {"score": mean, "cost": cost}


@cached
def result(function, *arguments):
    return in_subprocess(globals()[function], *arguments)


def short():
    rows = [
        [plant, *map(summary, by_seed(short_runs.result, [(plant, steps, {}) for steps in SHORT_BUDGETS]))]
        for plant in TUNED_ON
    ]
    print_table(["% of the gap", *(f"{steps:,} steps" for steps in SHORT_BUDGETS)], rows)


def others():
    results = zip(own_controllers.TASKS, by_seed(result, [("on_task", task) for task in own_controllers.TASKS]), strict=True)
    rows = [[task, f"{runs[0]['before']:.1f}", summary(runs, digits=1)] for task, runs in results]
    print_table(["Task", "The controller", "The result"], rows)


def limits():
    flags = (True, False)
    cases = [(task, has_controller, has_limits) for has_limits in flags for task in limited.TASKS for has_controller in flags]
    results = zip(cases, by_seed(partial(result, "under_limits"), cases), strict=True)
    rows = [[*case, summary(runs, "cost", 1), summary(runs)] for case, runs in results]
    print_table(["Task", "Controller", "Limits", "Cost", "Return"], rows)
    print({task: limited.best_known(task) for task in limited.TASKS})


if __name__ == "__main__":
    run_parts(short, others, limits)
