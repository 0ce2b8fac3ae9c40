"""What ``evaluate`` measures, on envs of every kind."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError
from sb3_hybrid_grpo.estimators.reference import weights_of
from tests.evidence.heater import PI, Heater, by_hand, heater, tuned_to
from tests.masked_envs import Strict
from tests.toy_envs import Scripted

SHORT = {"group_size": 1, "learn_from": "every_step", "n_steps": 32, "seed": 0}


def vector(mode):
    return gym.vector.SyncVectorEnv([lambda: heater(loss=0.08)] * 3, autoreset_mode=mode)


def stacked(venv):
    return VecFrameStack(VecNormalize(venv), 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: heater(loss=0.08),
        lambda: stacked(VecMonitor(make_vec_env(lambda: heater(loss=0.08), 3))),
        *(lambda mode=mode: vector(mode) for mode in gym.vector.AutoresetMode),
    ],
)
def test_both_play_the_same_seeds_on_an_env_with_other_parameters(make):
    report = tuned_to(6.0, limits={"overheat": 100}).evaluate(make(), episodes=7, seed=800)
    ours, theirs = (np.array([by_hand(PI(kp), seed, loss=0.08) for seed in range(800, 807)]) for kp in (6.0, 2.0))
    table = report.episodes
    assert table.seed.tolist() == list(range(800, 807)) and set(table.length) == {20}
    assert table[["return", "cost_overheat"]].to_numpy() == pytest.approx(ours, abs=1e-3)
    assert table[["controller_return", "controller_cost_overheat"]].to_numpy() == pytest.approx(theirs, abs=1e-3)
    assert (report.mean, report.gain) == pytest.approx((ours[:, 0].mean(), (ours - theirs)[:, 0].mean()), abs=1e-3)
    assert 0 < report.gain_interval[0] < report.gain < report.gain_interval[1] and report.limits_met


def test_weaker_actuators_clip():
    report = tuned_to(6.0).evaluate(heater(power=40), episodes=1, seed=800)
    assert report.mean == pytest.approx(by_hand(PI(6.0), 800, power=40)[0])


def test_the_correction_acts_as_in_predict_and_only_on_the_models_side():
    model = tuned_to(2.0, correction=0.3)
    model.policy.action_net.bias.data += 0.5
    model._state.control["incumbent"]["weights"] = weights_of(model.policy)
    episode = model.evaluate("Heater-v0", episodes=1, seed=800).episodes.iloc[0]
    assert episode["return"] == pytest.approx(evaluate_policy(model, make_vec_env(heater, seed=800), 1)[0])
    assert episode.controller_return == pytest.approx(by_hand(PI(), 800)[0]) and abs(episode.gain) > 1


def test_a_model_brings_its_own_statistics_and_frame_stack(tmp_path):
    venv = stacked(make_vec_env(heater))
    model = HybridGRPO("MlpPolicy", venv, **SHORT).learn(32)
    model.policy.action_net.weight.data *= 100
    model.save(tmp_path / "model")
    venv.venv.training = False
    venv.seed(800)
    expected, loaded = evaluate_policy(model, venv, 1)[0], HybridGRPO.load(tmp_path / "model")
    for each, env in ((model, heater()), (loaded, heater()), (loaded, stacked(make_vec_env(heater)))):
        report = each.evaluate(env, episodes=1, seed=800)
        assert report.mean == pytest.approx(expected, abs=1e-3)
    assert report.gain is None and report.gain_interval is None and report.limits_met and "controller" not in str(report)

    loaded._state.wrapping = None  # as in the files of earlier releases
    assert loaded.evaluate(venv, episodes=1, seed=800).mean == pytest.approx(expected, abs=1e-3)
    with pytest.raises(OptionError, match="lacks the statistics"):
        loaded.evaluate(heater())


def test_gymnasiums_normaliser_gets_the_statistics_of_the_training():
    trained, fresh = (gym.wrappers.NormalizeObservation(heater()) for _ in range(2))
    model = HybridGRPO("MlpPolicy", trained, **SHORT).learn(32)
    model.policy.action_net.weight.data *= 100
    count, mean = trained.obs_rms.count, model.evaluate(fresh, episodes=1, seed=800).mean
    assert trained.obs_rms.count == count and fresh.obs_rms.count < 1
    trained.update_running_mean = False
    assert mean == pytest.approx(evaluate_policy(model, make_vec_env(lambda: trained, seed=800), 1)[0])
    with pytest.raises(OptionError, match="Wrap both alike"):
        model.evaluate(heater())


def test_masks_are_obeyed():
    """The env raises otherwise, and the largest legal action pays most."""
    plain = GRPO("MlpPolicy", Strict(), use_masking=True).evaluate(Strict(), episodes=5)
    controller = lambda _, action_masks: np.flatnonzero(action_masks)[-1] - 2  # noqa: E731
    controlled = GRPO("MlpPolicy", Strict(), use_masking=True, controller=controller).evaluate(Strict(), episodes=5)
    assert controlled.mean > plain.mean and controlled.gain == 0 and "no evidence" in str(controlled)


def test_a_model_that_learns_from_success_is_scored_by_it():
    report = MaxRL("MlpPolicy", Strict(), use_masking=True, success="is_success", seed=0).evaluate(Strict())
    assert set(report.episodes["return"]) == {0, 1} and "mean score" in str(report)


def test_an_env_that_draws_from_the_global_generator_gives_both_the_same_luck():
    env = gym.wrappers.TransformReward(heater(), lambda reward: reward + np.random.normal())
    assert not tuned_to(2.0).evaluate(env, episodes=3).episodes.gain.any()


def test_what_cannot_be_evaluated_says_why(monkeypatch):
    with pytest.raises(OptionError, match=r"'overhet', which Heater-v0 never reported.*: 'overheat', 'power'\.$"):
        tuned_to(6.0, limits={"overhet": 1}).evaluate(heater(), episodes=2)
    wider = gym.wrappers.TimeAwareObservation(heater())
    for model in (tuned_to(6.0), HybridGRPO("MlpPolicy", heater())):
        for env, message in (("CartPole-v1", "takes actions of Discrete"), (wider, "gives observations of")):
            with pytest.raises(OptionError, match=message):
                model.evaluate(env)
    with pytest.raises(OptionError, match="episodes"):
        model.evaluate(heater(), episodes=0)
    monkeypatch.setattr("sb3_hybrid_grpo.evidence.playing.LONGEST_EPISODE", 30)
    with pytest.raises(OptionError, match="did not end in 30 steps"):
        model.evaluate(Heater())


@pytest.mark.parametrize("wrapper", [None, Monitor])
def test_episodes_are_cut_as_in_training_under_one_monitor_or_two(wrapper):
    def make():
        return Scripted(lambda env, action: (1.0, env.time == 50, False))

    model = GRPO("MlpPolicy", make(), max_episode_steps=10)
    assert model.evaluate(make_vec_env(make, wrapper_class=wrapper), episodes=2).mean == 10
