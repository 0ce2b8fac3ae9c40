"""A model's plan: when it is made, where it shows, and that it is saved."""

import io

import gymnasium as gym
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_hybrid_grpo import GRPO, HybridGRPO, check_branching
from tests.helpers import Hook
from tests.toy_envs import Point


def plans_seen(model, **budget):
    seen = []

    def note(hook):
        seen.append(hook.model.plan)
        return hook.num_timesteps < 20

    model.learn(callback=Hook(step=note, rollout_start=note), **budget)
    return seen


@pytest.mark.parametrize("budget", [{}, {"total_timesteps": 8}, {"simulator_steps": 10}, {"seconds": 30}], ids=str)
def test_a_run_has_one_plan_from_its_start_which_the_check_shows_too(budget):
    first, *others = plans_seen(HybridGRPO("MlpPolicy", Point()), **budget)
    report = check_branching(Point(), **budget)
    assert set(others) == {first} and first.branching != "unchecked"
    assert report.plan.settings == first.settings and str(report.plan) in str(report)


def test_an_env_that_cannot_be_branched_is_in_the_plan_before_the_first_step(tmp_path):
    class Writing(Point):
        def step(self, action):
            (tmp_path / "log").write_text("")
            return super().step(action)

    with pytest.warns(UserWarning, match="write_text") as caught:
        (plan,) = set(plans_seen(HybridGRPO("MlpPolicy", Writing()), total_timesteps=8))
    assert (plan.branching, plan.group_size, len(caught)) == ("none", 1, 1) and "write_text" in plan.reasons["branching"]


def test_a_short_run_that_names_branch_steps_is_branched():
    model = HybridGRPO("MlpPolicy", Point(), branch_steps=8).learn(simulator_steps=60)
    assert model.num_simulator_steps > 8 * model.num_timesteps and model.plan.branching == "snapshots"


def test_it_is_printed_once_and_shown_in_tensorboard(tmp_path, capsys):
    model = GRPO("MlpPolicy", Point(), group_size=2, verbose=1, tensorboard_log=tmp_path).learn(120)
    assert capsys.readouterr().out.count(str(model.plan)) == 1 and model.n_updates > model.n_epochs
    (event,) = EventAccumulator(str(tmp_path / "GRPO_1")).Reload().Tensors("train/plan/text_summary")
    lines = event.tensor_proto.string_val[0].decode().splitlines()
    assert [line.removeprefix("    ") for line in lines] == str(model.plan).splitlines()


@pytest.mark.parametrize("with_env", [False, True])
@pytest.mark.parametrize("budget", [{"total_timesteps": 4}, {"simulator_steps": 10}], ids=str)
def test_it_is_saved_with_the_model(budget, with_env):
    model, file = HybridGRPO("MlpPolicy", Point(), clip_range="lin_0.3").learn(**budget), io.BytesIO()
    model.save(file)
    assert HybridGRPO.load(file, Point() if with_env else None).plan == model.plan


def test_reading_an_option_gives_the_plans_value_and_setting_one_makes_a_new_plan():
    model = HybridGRPO("MlpPolicy", Point())
    usual = model.plan
    assert (model.learning_rate, model.n_steps, model.learn_from) == (0.003, 32, "every_step")
    model.n_steps = 5
    assert (model.plan.n_steps, model.plan.reasons["n_steps"], usual.n_steps) == (5, "as given", 32)
    model.n_steps = None
    assert model.plan == usual


def test_vec_normalize_does_not_cost_the_q_critic():
    assert HybridGRPO("MlpPolicy", VecNormalize(make_vec_env(Point))).learn(simulator_steps=5).learn_from == "q_critic"


def test_a_file_opens_without_the_options_that_no_longer_apply():
    PPO("MlpPolicy", "Pendulum-v1", gamma=0.9, sde_sample_freq=4).save(of_ppo := io.BytesIO())
    HybridGRPO("MlpPolicy", "Pendulum-v1", branch_steps=8).save(ours := io.BytesIO())
    assert "gamma" not in GRPO.load(of_ppo, gym.make("Pendulum-v1")).plan.reasons
    assert "branch_steps" not in HybridGRPO.load(ours, group_size=1).plan.reasons


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_sigma_follows_a_schedule_under_any_estimator(algorithm):
    model = algorithm("MlpPolicy", Point(), final_std_ratio=0.25, group_size=2, n_steps=60, seed=0).learn(120)
    assert model.policy.log_std.exp().item() == pytest.approx(0.5)  # in the second of two rollouts
