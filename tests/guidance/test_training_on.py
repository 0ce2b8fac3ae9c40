"""From a clone to something better: ``learn``, its fallback, files and YAML."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, cli
from sb3_hybrid_grpo.estimators import reference
from tests.guidance.tasks import PROBES, Room, actions_of, returns_of, score, thermostat
from tests.helpers import ALGORITHMS, Hook, weights
from tests.toy_envs import Scripted

RULE = returns_of(thermostat, Room()).mean()


def clone(algorithm=HybridGRPO, env=None, **options):
    return algorithm("MlpPolicy", env or Room(), seed=0, **options).imitate(thermostat, 800)


@pytest.mark.parametrize(
    "algorithm, steps, dip", [(HybridGRPO, 2000, 1.03), pytest.param(GRPO, 10_000, 1.05, marks=pytest.mark.slow)]
)
def test_it_beats_the_rule_without_a_dip_and_counts_every_step(algorithm, steps, dip):
    model, scores = clone(algorithm, env := Room()), []
    model.learn(simulator_steps=steps, callback=Hook(rollout_start=lambda hook: scores.append(score(hook.model))))
    assert min(scores) > dip * RULE and score(model) > 0.8 * RULE
    assert 800 + 0.88 * steps < env.steps == model.num_simulator_steps <= 800 + 1.05 * steps
    # The next run is a new one.
    assert model.learn(simulator_steps=1000).num_simulator_steps == pytest.approx(1000, abs=200)


@pytest.mark.slow
def test_the_kl_term_holds_the_policy_near_the_clone(monkeypatch):
    def drift():
        model = clone()
        before = actions_of(model)
        return np.abs(actions_of(model.learn(simulator_steps=1000)) - before).mean()

    monkeypatch.setattr(reference, "FIRST_KL_COEF", 10)
    held = drift()
    monkeypatch.setattr(reference, "FIRST_KL_COEF", 0)
    assert held < drift() / 3


def test_a_run_that_ends_worse_gives_the_clone_and_keeps_its_work(tmp_path):
    # It learns from the opposite of the rewards.
    model = clone(reward_transform=np.negative)
    as_cloned, last = weights(model.policy), []
    with pytest.warns(UserWarning, match="So the model acts as the clone"):
        model.learn(simulator_steps=1000, callback=Hook(rollout_start=lambda hook: last.append(actions_of(hook.model))))
    assert np.array_equal(weights(model.policy), as_cloned)

    model.save(tmp_path / "model")
    assert np.array_equal(weights(PPO.load(tmp_path / "model").policy), as_cloned)
    again = HybridGRPO.load(tmp_path / "model", Room()).learn(simulator_steps=1000, callback=Hook(lambda _: False))
    assert actions_of(again) == pytest.approx(last[-1], abs=0.05) and actions_of(model) != pytest.approx(last[-1], abs=0.05)

    model.set_parameters(other := clone().learn(2).get_parameters())
    model.learn(simulator_steps=1000, callback=Hook(lambda _: False))
    assert np.array_equal(model.policy.action_net.bias.detach(), other["policy"]["action_net.bias"])


def test_the_trained_policy_is_taken_up_under_keep_best_and_in_another_env():
    with pytest.warns(UserWarning, match="acts as the clone"):
        model = clone(reward_transform=np.negative).learn(simulator_steps=1000)
    as_cloned, first = actions_of(model), []
    model.set_env(VecNormalize(make_vec_env(Room), norm_obs=False))
    model.learn(1, keep_best=True, callback=Hook(rollout_start=lambda hook: first.append(actions_of(hook.model))))
    assert first[0] != pytest.approx(as_cloned, abs=0.05)


@pytest.mark.filterwarnings("ignore:The trained policy")
def test_a_file_goes_on_in_an_env_with_other_wrappers(tmp_path):
    clone(env=VecNormalize(make_vec_env(Room, 2), norm_obs=False)).save(tmp_path / "model")
    for env in (Room(), gym.vector.SyncVectorEnv([Room] * 2)):
        assert score(HybridGRPO.load(tmp_path / "model", env).learn(simulator_steps=500)) > 1.1 * RULE


def test_a_policy_that_never_ends_its_episode_loses_the_verdict():
    env = Scripted(lambda env, action: (-1.0, action == 1 and env.time >= 5, False))
    model = HybridGRPO("MlpPolicy", env, seed=0, learning_rate=0).imitate(lambda _: 1, 200)
    model.policy.action_net.bias.data[0] += 100
    with pytest.warns(UserWarning, match="did not end an episode"):
        model.learn(simulator_steps=300)
    assert model.num_simulator_steps < 530


@pytest.mark.parametrize("limit", [None, 400])
def test_what_wins_only_the_start_of_an_episode_does_not_replace_the_clone(limit):
    def script(env, action):
        return float(action) * (1 if env.time < 300 else -10), env.time == 400, False

    env = gym.wrappers.TimeLimit(Scripted(script), limit) if limit else Scripted(script)
    model = HybridGRPO("MlpPolicy", env, seed=0, learning_rate=0).imitate(lambda _: 0, 50)
    model.policy.action_net.bias.data[1] += 100
    with pytest.warns(UserWarning, match="too short to test.*whole episodes"):
        model.learn(simulator_steps=250)
    assert actions_of(model, np.zeros(1, np.float32)) == 0 and model.num_simulator_steps <= 50 + 260


def test_the_verdict_fits_any_budget():
    with pytest.warns(UserWarning, match="too short to test.*acts as the clone"):
        clone().learn(simulator_steps=50)
    assert clone(group_size=1).learn(200).num_simulator_steps <= 800 + 200 * 1.4
    logs = HybridGRPO("MlpPolicy", env := Room(), seed=0).imitate(
        (np.tile(PROBES, (5, 1)), np.tile(thermostat(PROBES), (5, 1)))
    )
    assert logs.learn(simulator_steps=1000).num_simulator_steps == env.steps == pytest.approx(1000, abs=50)


def test_keep_best_begins_with_the_clone():
    model = clone(reward_transform=np.negative)
    before = actions_of(model)
    assert np.array_equal(actions_of(model.learn(simulator_steps=1500, keep_best=True)), before)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_clone_survives_its_file(algorithm, tmp_path):
    (model := clone(algorithm)).save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", Room())
    assert loaded.imitation == model.imitation and np.array_equal(actions_of(loaded), actions_of(model))
    assert score(loaded.learn(simulator_steps=1000)) > 1.03 * RULE and loaded.num_simulator_steps > 1700


def test_a_job_resumes_with_its_clone(tmp_path):
    clone().learn(simulator_steps=2000, checkpoint=tmp_path, callback=Hook(lambda hook: hook.num_timesteps < 500))
    model = HybridGRPO("MlpPolicy", env := Room(), seed=0).learn(simulator_steps=2000, checkpoint=tmp_path)
    assert model.imitation["simulator_steps"] == 800 and score(model) > 0.8 * RULE
    assert model.num_simulator_steps == pytest.approx(2800, abs=100)
    steps_before = model.num_simulator_steps - 800 - env.steps
    assert 500 - model.n_steps <= steps_before <= 500  # Only the rollout that was cut short is played again.


def test_a_resumed_job_says_that_it_ends_on_the_clone(tmp_path):
    learn = {"simulator_steps": 100, "checkpoint": tmp_path}
    clone().learn(**learn, callback=Hook(lambda hook: hook.num_timesteps < 30))
    with pytest.warns(UserWarning, match="So the model acts as the clone"):
        HybridGRPO("MlpPolicy", Room(), seed=0).learn(**learn)


def test_a_policy_that_has_reached_its_target_is_what_the_next_run_must_beat():
    model = clone().learn(64, target_return=3 * RULE)
    at_target = actions_of(model)
    model.policy.action_net.bias.data += 100
    with pytest.warns(UserWarning, match="acts as the earlier result"):
        model.learn(simulator_steps=300)
    assert np.array_equal(actions_of(model), at_target)


def test_a_refused_controller_leaves_the_plan_and_the_policy_as_they_were():
    refused, untouched = (HybridGRPO("MlpPolicy", "Pendulum-v1", seed=0) for _ in range(2))
    with pytest.raises(ValueError, match="outside"):
        refused.imitate(lambda _: np.float32([50]))
    assert str(refused.plan) == str(untouched.plan) and type(refused.policy.optimizer) is type(untouched.policy.optimizer)
    assert np.array_equal(weights(refused.policy), weights(untouched.policy))


def test_yaml_names_a_controller_whose_steps_come_out_of_the_budget(project, capsys):
    Path("mine.yml").write_text("Guess-v0:\n  imitate: my_envs.by_sign\n  imitation_steps: 500\n  simulator_steps: 700\n")
    command = "train --algo hybrid_grpo --env Guess-v0 --gym-packages my_envs -conf mine.yml --seed 0 --eval-freq -1"
    cli.main(command.split())
    model = HybridGRPO.load("logs/hybrid_grpo/Guess-v0_1/Guess-v0.zip")
    assert model.imitation["simulator_steps"] == 500 and model.num_simulator_steps == pytest.approx(700, abs=35)
    assert actions_of(model, np.float32([[-0.1], [0.1]])).tolist() == [0, 1]

    Path("mine.yml").write_text("Guess-v0:\n  imitate: my_envs.by_sing\n")
    with pytest.raises(SystemExit, match=r"imitate='my_envs\.by_sing' is not valid"):
        cli.main(command.split())
    Path("mine.yml").write_text("Guess-v0:\n  imitate: my_envs.by_sign\n  imitation_steps: 9\n  simulator_steps: 9\n")
    with pytest.raises(SystemExit, match="would leave none"):
        cli.main(command.split())
