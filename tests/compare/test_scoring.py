"""Evaluations in a comparison: what they measure, and that they leave the training alone."""

import time
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_hybrid_grpo import HybridGRPO, cli
from sb3_hybrid_grpo.compare import Comparison, Variant, compare, training
from sb3_hybrid_grpo.compare.scoring import Scorer
from sb3_hybrid_grpo.evaluation import ModelPlayer
from sb3_hybrid_grpo.run.budget import Budget
from tests.comparison_helpers import SHORT, job_of


def test_evaluations_do_not_change_a_run_and_use_other_seeds():
    job = job_of(Variant("a", "hybrid_grpo", {"n_timesteps": 640}, conf={}), "Pendulum-v1")
    model = HybridGRPO("MlpPolicy", "Pendulum-v1", seed=0).learn(640)
    assert training.train(job)["score"] == pytest.approx(
        evaluate_policy(model, make_vec_env("Pendulum-v1", 10, seed=1_000_000), 10)[0]
    )


def test_a_model_is_scored_under_the_statistics_of_its_own_gymnasium_wrappers():
    job = job_of(Variant("a", "ppo", {"env_wrapper": "gymnasium.wrappers.NormalizeObservation"}, conf={}), "CartPole-v1")
    with training.experiment(job.algo, job.spec.id, job.entry, 0) as (model, manager):
        (trained,) = model.env.get_attr("obs_rms")
        trained.mean[:], trained.count = 7, 1e6
        scorer = Scorer(job, model, manager)
        scorer.score(1)
    assert all(each.mean == pytest.approx(7, abs=0.01) for each in scorer.venv.get_attr("obs_rms"))


def test_empty_env_kwargs_are_none_at_all():
    variants = [Variant("a", "hybrid_grpo", SHORT | more) for more in ({}, {"env_kwargs": None})]
    scores = [training.train(job_of(variant, "CartPole-v1"))["score"] for variant in variants]
    assert scores[0] == scores[1]


def test_the_clock_stops_for_evaluations():
    def slow(model):
        time.sleep(1)
        return 0.0

    model, started = HybridGRPO("MlpPolicy", "CartPole-v1", group_size=1, n_steps=64, seed=0), time.perf_counter()
    points = training.CurveCallback(slow, 100, 10).run(model, Budget(192))
    assert [point.timesteps for point in points] == [0, 128, 192]
    assert points[-1].seconds <= time.perf_counter() - started - 3


def test_all_are_judged_on_the_envs_own_episodes(project):
    job = job_of(Variant("long", "hybrid_grpo", SHORT | {"env_kwargs": {"max_episode_steps": 50}}))
    assert 4 < training.train(job)["score"] < 5.1


@pytest.mark.slow
def test_stochastic_scores_the_sampled_policy(project):
    scores = []
    for flags in ([], ["--stochastic"]):
        cli.main([*"compare --env my_envs:Guess-v0 --algo grpo -n 1000 --seeds 1 --jobs 1 --out out".split(), *flags])
        scores.append(Comparison("out").runs.score[0])
    # So short a run leans the right way, but is not sure.
    assert scores[0] > 4.5 and scores[1] < scores[0] - 0.1 and "Actions are sampled" in Path("out/report.md").read_text()


def test_sampled_evaluations_draw_gsde_noise_of_their_own():
    def run(stochastic):
        variant = Variant("a", "hybrid_grpo", SHORT | {"use_sde": True}, conf={})
        return training.train(job_of(variant, "Pendulum-v1", stochastic=stochastic, metrics=weight))["metrics"]

    def weight(model):
        return {"sum": model.policy.action_net.weight.sum().item()}

    assert run(stochastic=True) == run(stochastic=False)
    job = job_of(Variant("a", "ppo", {"use_sde": True}, conf={}), "Pendulum-v1", stochastic=True)
    with training.experiment(job.algo, job.spec.id, job.entry, 0) as (model, _):
        actions, _ = ModelPlayer(model, model.env).predict(np.ones((5, 3), np.float32), None, np.ones(5, bool))
    assert len(np.unique(actions)) > 2


SHARED_NOISE = """
RNG = np.random.default_rng(0)

class Shared(Guess):
    def __init__(self):
        super().__init__()
        self.gain = np.random.uniform(0.5, 1)

    def _draw(self):
        self.sign = self.gain * RNG.uniform(-1, 1)
        return np.float32([self.sign])

gym.register("Shared-v0", "my_envs:Shared", max_episode_steps=5)
"""


@pytest.mark.slow
def test_a_run_owes_nothing_to_earlier_runs_or_to_its_evaluations(project):
    def run(out, **options):
        variant = Variant("a", "hybrid_grpo", {"n_timesteps": 320, "n_steps": 64, "group_size": 1})
        return compare("my_envs:Shared-v0", variant, out=out, jobs=1, metrics=bias, **options).runs.bias

    def bias(model):
        return {"bias": model.policy.action_net.bias[0].item()}

    with open("my_envs.py", "a") as file:
        file.write(SHARED_NOISE)
    (alone,), (first, second) = run("alone", seeds=1, first_seed=1, curve_episodes=3), run("both", seeds=2)
    assert second == alone != first


@pytest.mark.parametrize(
    ("params", "protocol", "message"),
    [
        ({"env_wrapper": [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 50}}]}, {}, "An env_wrapper ended"),
        ({}, {"metrics": lambda model: 1.0}, "must return a dict"),
    ],
)
def test_what_cannot_be_scored_says_why(params, protocol, message):
    with pytest.raises((ValueError, TypeError), match=message):
        training.train(job_of(Variant("a", "hybrid_grpo", SHORT | params, conf={}), "Pendulum-v1", **protocol))
