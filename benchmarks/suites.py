"""The comparisons behind docs/results.md. Each suite returns arguments for ``compare``."""

import gymnasium as gym

from benchmarks import metrics
from benchmarks.harness import PPO_SETTINGS, THRESHOLDS
from sb3_hybrid_grpo.compare import Variant
from sb3_hybrid_grpo.zoo.entries import default_file, zoo_file
from sb3_hybrid_grpo.zoo.yaml_files import read_yaml

ZOO_PPO = read_yaml(zoo_file("ppo"))
CLASSIC = {"envs": list(THRESHOLDS), "thresholds": THRESHOLDS, "metrics": metrics.sampled}
UNSCALED = {"scale_observations": False, "normalize_value": False}


def hybrid(name="HybridGRPO", **params):
    """With the constructor's defaults, and not the shipped entry."""
    return Variant(name, "hybrid_grpo", params, conf={})


def default_ppo(timesteps, seeds=None):
    return Variant("default PPO", "ppo", {"n_timesteps": timesteps}, conf={}, seeds=seeds)


def no_groups(timesteps):
    """PPO with our scaling and our learner."""
    return hybrid("PPO's settings, with scaling", **PPO_SETTINGS, group_size=1, n_timesteps=timesteps)


def shipped_episode_groups():
    return [Variant("GRPO", "grpo"), Variant("MaxRL", "maxrl")]


def classic():
    # The zoo's million steps on Acrobot are 25 times what it needs there, and its rates are constant.
    conf = ZOO_PPO | {"Acrobot-v1": ZOO_PPO["Acrobot-v1"] | {"n_timesteps": 200_000}}
    algos = [Variant("tuned PPO", "ppo", conf=conf, seeds=5), default_ppo(50_000, seeds=3), hybrid()]
    return CLASSIC | {"algos": [*algos, *shipped_episode_groups()], "seeds": 10}


def longer():
    return CLASSIC | {"algos": [hybrid(n_timesteps=100_000)], "seeds": 2}


def shipped():
    # New seeds, since the runs of `longer` suggested these lengths. The zoo's own figures rest on hundreds of episodes.
    algos = [hybrid("defaults"), Variant("the entry", "hybrid_grpo")]
    return CLASSIC | {"algos": algos, "seeds": 3, "first_seed": 110, "eval_episodes": 500}


def ablations():
    paper = {"advantage": "paper", "group_size": 5, "branch_steps": 1, "reward_transform": "tanh"}
    algos = [
        hybrid("defaults"),
        hybrid("no scaling", **UNSCALED),
        hybrid("no groups", group_size=1),
        hybrid("no groups, no scaling", group_size=1, **UNSCALED),
        no_groups(50_000),
        hybrid("the paper's form", **paper),
        hybrid("the paper's form, PPO's settings", **paper, **PPO_SETTINGS, n_timesteps=50_000),
        hybrid("no revisits", revisits=0),
        hybrid("no revisits, 4 times as long", revisits=0, n_timesteps=80_000),
        hybrid("tanh", reward_transform="tanh"),
        hybrid("adaptive tanh", reward_transform="adaptive_tanh"),
        hybrid("squashed advantage", squash_advantage=True),
        hybrid("K 2", group_size=2),
        hybrid("K 8", group_size=8),
        hybrid("H 1", branch_steps=1),
        hybrid("H 8", branch_steps=8),
    ]
    return CLASSIC | {"algos": algos, "seeds": 3}


def frozen_lake():
    # Each episode is a coin toss, so it takes thousands to tell 0.70 from 0.73.
    protocol = {"thresholds": {"FrozenLake-v1": 0.7}, "curve_episodes": 200, "eval_episodes": 2000}
    return {"envs": "FrozenLake-v1", "algos": [default_ppo(50_000), hybrid()], "seeds": 5} | protocol


def inverted_pendulum():
    protocol = {"curve_episodes": 5, "eval_episodes": 20}
    return {"envs": "InvertedPendulum-v5", "algos": [default_ppo(50_000), hybrid()], "seeds": 2} | protocol


def lost_sales():
    algos = [default_ppo(100_000), no_groups(100_000), hybrid(), *shipped_episode_groups()]
    return _inventory({"LostSales-v0": 2}) | {"algos": algos, "seeds": 3}


def lead_times():
    envs = {f"LostSalesLead{lead_time}-v0": lead_time for lead_time in (3, 4)}
    for env, lead_time in envs.items():
        gym.register(env, gym.spec("LostSales-v0").entry_point, max_episode_steps=1000, kwargs={"lead_time": lead_time})
    return _inventory(envs) | {"algos": [default_ppo(100_000), hybrid()], "seeds": 1}


def _inventory(lead_times):
    # Sampled returns are too noisy for 1%, which is why the final gap is computed exactly.
    thresholds = {env: round(-1020 * metrics.OPTIMAL_COSTS[lead_time]) for env, lead_time in lead_times.items()}
    return {"envs": list(lead_times), "thresholds": thresholds, "metrics": metrics.gap_to_optimum}


def lunar_lander():
    alone = {
        "n_envs": 16,
        "n_steps": 128,
        "batch_size": 256,
        "learning_rate": "lin_0.002",
        "ent_coef": 0.01,
        "gae_lambda": 0.98,
    }
    algos = [
        Variant("tuned PPO", "ppo"),
        default_ppo(100_000),
        hybrid("HybridGRPO, defaults"),
        Variant("HybridGRPO, the entry", "hybrid_grpo"),
        hybrid("no groups, tuned", **alone, group_size=1, n_timesteps=300_000),
        *shipped_episode_groups(),
    ]
    return {"envs": "LunarLander-v3", "algos": algos, "seeds": 3, "curve_episodes": 10}


def hopper():
    # The zoo has no entry for version 5.
    tuned = Variant("tuned PPO", "ppo", {"n_timesteps": 100_000}, conf={"default": ZOO_PPO["Hopper-v4"]})
    algos = [tuned, default_ppo(100_000), no_groups(100_000), hybrid(n_timesteps=6000), *shipped_episode_groups()]
    return {
        "envs": "Hopper-v5",
        "thresholds": {"Hopper-v5": 1000},
        "algos": algos,
        "seeds": 3,
        "curve_episodes": 5,
        "eval_episodes": 20,
    }


MAZE = {"envs": "Maze-v0", "stochastic": True, "metrics": metrics.pass_at_k, "curve_episodes": 100, "eval_episodes": 500}
MAZE_RATES = (0.0003, 0.001, 0.003)
MAZE_METHODS = {
    "GRPO": ("grpo", {"group_size": 16}),
    "MaxRL": ("maxrl", {"group_size": 16}),
    "RLOO": ("grpo", {"group_size": 16, "scale_rewards": "none", "leave_one_out": True}),
    "PPO": ("ppo", {}),
}


def _maze_variant(method, rate):
    algo, params = MAZE_METHODS[method]
    shared = {"n_timesteps": 500_000, "n_envs": 8, "n_steps": 256, "batch_size": 1024, "n_epochs": 2}
    return Variant(f"{method}, rate {rate}", algo, shared | params | {"learning_rate": rate}, conf={})


def maze_search():
    algos = [_maze_variant(method, rate) for method in MAZE_METHODS for rate in MAZE_RATES]
    return MAZE | {"algos": algos, "seeds": 2, "first_seed": 0}


def maze(search):
    """:param search: the runs of ``maze_search``. Each method takes the rate with the best pass@1 + pass@64 there."""
    merit = (search["pass@1"] + search["pass@64"]).groupby(search.variant).mean()
    grids = [[_maze_variant(method, rate) for rate in MAZE_RATES] for method in MAZE_METHODS]
    return MAZE | {"algos": [max(grid, key=lambda variant: merit[variant.name]) for grid in grids], "seeds": 10}


def maze_shipped():
    # SB3's PPO takes no schedule for its entropy bonus, but HybridGRPO without groups and scaling is PPO.
    shared = read_yaml(default_file("grpo"))["Maze-v0"] | {"group_size": 1}
    ppo = hybrid("PPO, with their settings", **shared, **UNSCALED, batch_size=1024)
    return MAZE | {"algos": [*shipped_episode_groups(), ppo, Variant("HybridGRPO", "hybrid_grpo", seeds=3)], "seeds": 5}
