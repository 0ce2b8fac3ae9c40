"""Beating a controller that stays in the loop, beside plain CMA-ES on the same constants. And keeping limits meanwhile."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
from cmaes import CMA

from benchmarks.harness import limited, own_controllers
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.control import constants

SEEDS = range(800, 805)
PLANTS = ("cstr", "ph_neutralization", "four_tank", "boiler_drum", "plane3d_heading")
BUDGETS, SHORT_BUDGETS, LIMITED_STEPS = (30_000, 100_000), (1000, 3000, 10_000), 30_000
FIRST_EPISODE = 10**6


def play(env, new_policy, seeds, cost=None):
    """:return: the mean return and the mean cost"""
    totals = np.zeros(2)
    for seed in seeds:
        observation, is_over, act = env.reset(seed=seed)[0], False, new_policy()
        while not is_over:
            observation, reward, terminated, truncated, info = env.step(act(observation))
            totals, is_over = totals + np.array([reward, info.get(cost, 0)]), terminated or truncated
    return (totals / len(seeds)).tolist()


def policy_of(model, env):
    state = None

    def act(observation):
        nonlocal state
        masks = env.action_masks() if model.use_masking else None
        action, state = model.predict(observation, state, np.array([state is None]), True, masks)
        return action

    return act


def train(env, steps, seed, **arguments):
    model, started = HybridGRPO("MlpPolicy", env, seed=seed, **arguments), time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.learn(simulator_steps=steps)
    return model, {"steps": model.num_simulator_steps, "seconds": time.process_time() - started}


def on_plant(name, budgets, seed, **options):
    from benchmarks.harness import target_plants as target

    env, runs = target.Plant(name), []
    for steps in budgets:
        model, costs = train(env, steps, seed, controller=target.pid(name), tune=target.gains_of(target.pid(name)), **options)
        mean, _ = play(env, partial(policy_of, model, env), target.RECORDED_SEEDS)
        runs.append(costs | {"score": target.share_of_gap(name, mean)})
    return runs


def cma_on_plant(name, budgets, seed):
    """On the logarithms of the gains, with a seed for each generation. Its result is the last quarter's mean."""
    from benchmarks.harness import target_plants as target

    env, names, started = target.Plant(name), target.gains_of(target.pid(name)), time.process_time()
    gains, rng = np.array([constants.read(target.pid(name), each) for each in names]), np.random.default_rng(seed)

    def pid_at(point):
        pid = constants.written(target.pid(name), dict(zip(names, gains * np.exp(point), strict=True)))
        return lambda observation: np.clip(np.ravel(pid(observation)), -1, 1)

    search, means, runs = CMA(np.zeros(len(names)), 0.5, seed=seed), [], []
    generation = search.population_size * env.length
    for steps in budgets:
        while (len(means) + 1) * generation <= 1.05 * steps:
            points, episode = [search.ask() for _ in range(search.population_size)], int(rng.integers(10, 2**30))
            search.tell([(point, -play(env, partial(pid_at, point), [episode])[0]) for point in points])
            means.append(search.mean.copy())
        costs = {"steps": len(means) * generation, "seconds": time.process_time() - started}
        mean, _ = play(env, partial(pid_at, np.mean(means[-max(len(means) // 4, 1) :], axis=0)), target.RECORDED_SEEDS)
        runs.append(costs | {"score": target.share_of_gap(name, mean)})
    return runs


def on_task(task, seed):
    make, steps, episodes = own_controllers.TASKS[task]
    env, arguments = make()

    def score(model):
        if task == "LostSales":
            return -own_controllers.percent_over_optimum(model)
        mean, _ = play(env, partial(policy_of, model, env), range(FIRST_EPISODE, FIRST_EPISODE + episodes))
        return -int(env.shop.current_time_step) if task == "job shop" else mean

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


def by_seed(cases):
    """:return: for each case, its result on each seed"""
    with ThreadPoolExecutor(2) as pool:
        futures = {case: [pool.submit(result, *case, seed) for seed in SEEDS] for case in cases}
        return {case: [future.result() for future in each] for case, each in futures.items()}


def cells(runs, key="score", digits=0):
    """The median with each seed's figure, and then the most steps and the median seconds."""
    figures = [run[key] for run in runs]
    shown = f"{median(figures):.{digits}f} ({', '.join(f'{each:.{digits}f}' for each in figures)})"
    return shown, f"{max(run['steps'] for run in runs):,}", f"{median(run['seconds'] for run in runs):.0f}"


def _plant_table(function, budgets):
    results = by_seed([(function, name, budgets) for name in PLANTS])
    rows = [
        [name, f"{steps:,}", *cells([each[place] for each in runs])]
        for (_, name, _), runs in results.items()
        for place, steps in enumerate(budgets)
    ]
    print_table([function, "Budget", "Of the gap, %", "Steps", "Seconds"], rows)


def plants():
    _plant_table("on_plant", BUDGETS)


def cma():
    _plant_table("cma_on_plant", BUDGETS)


def short_runs():
    _plant_table("on_plant", SHORT_BUDGETS)


def others():
    results = by_seed([("on_task", task) for task in own_controllers.TASKS])
    rows = [[task, f"{runs[0]['before']:.1f}", *cells(runs, digits=1)] for (_, task), runs in results.items()]
    print_table(["Task", "Controller", "Score", "Steps", "Seconds"], rows)


def limits():
    flags = (True, False)
    results = by_seed([("under_limits", task, one, other) for other in flags for task in limited.TASKS for one in flags])
    rows = [[*case[1:], cells(runs, "cost", 1)[0], *cells(runs)] for case, runs in results.items()]
    print_table(["Task", "Controller", "Limits", "Cost", "Return", "Steps", "Seconds"], rows)
    print({task: limited.best_known(task) for task in limited.TASKS})


if __name__ == "__main__":
    run_parts(plants, cma, short_runs, others, limits)
