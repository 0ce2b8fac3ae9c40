"""SB3's models and policies as controllers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.stand_in import stand_in_for
from tests.guidance.tasks import Room, thermostat
from tests.guidance.test_controllers import along_an_episode
from tests.masked_envs import SPACES, Strict
from tests.toy_envs import AnySpaces

pytestmark = pytest.mark.filterwarnings("error::UserWarning:sb3_hybrid_grpo.guidance")
ROLLOUT, BUFFER = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, {"buffer_size": 99}
OPTIONS = {A2C: {}, PPO: ROLLOUT, MaskablePPO: ROLLOUT, HybridGRPO: {}, SAC: BUFFER, TD3: BUFFER, DQN: BUFFER}


def trained(algorithm, env):
    return algorithm("MlpPolicy", env, seed=0, **OPTIONS[algorithm]).learn(16)


def box_env():
    return AnySpaces(action_space=spaces.Box(16, 28, (2,)))


def steps_of(given, venv, steps=8):
    """What the envs showed, the starts, and what the controller did."""
    controller, observations, starts = Controller(given, venv), venv.reset(), np.ones(venv.num_envs, bool)
    for _ in range(steps):
        actions = controller(observations, starts, None)
        yield observations, starts, actions
        observations, _, starts, _ = venv.step(actions)


@pytest.mark.parametrize("algorithm", [SAC, TD3, DQN, A2C, PPO, HybridGRPO])
def test_a_saved_model_its_policy_and_its_method_take_the_likeliest_actions(algorithm, tmp_path):
    make = AnySpaces if algorithm is DQN else box_env
    (expert := trained(algorithm, make())).save(tmp_path / "expert")
    loaded = algorithm.load(tmp_path / "expert")
    for given in (expert, loaded, algorithm.load(tmp_path / "expert", make()), loaded.policy, loaded.predict):
        for observations, _, actions in steps_of(given, make_vec_env(make, 2, seed=0)):
            assert np.array_equal(actions, expert.predict(observations, deterministic=True)[0])
    assert stand_in_for(Controller(expert, make_vec_env(make)), np.random.default_rng(0)) is not None


def test_a_saved_sac_is_cloned(tmp_path):
    trained(SAC, box_env()).save(tmp_path / "expert")
    assert GRPO("MlpPolicy", box_env(), seed=0).imitate(SAC.load(tmp_path / "expert"), 400).imitation["match"] > 0.9


def test_a_recurrent_model_keeps_its_state():
    expert, state = RecurrentPPO("MlpLstmPolicy", box_env(), seed=0), None
    expert.policy.action_net.bias.data += 22
    for observations, starts, actions in steps_of(expert, make_vec_env(box_env, 2, seed=0)):
        wanted, state = expert.predict(observations, state, starts, deterministic=True)
        assert np.array_equal(actions, wanted)


def test_a_masked_model_gets_its_masks_whether_or_not_the_clone_does():
    expert, venv = trained(MaskablePPO, Strict(SPACES["few"])), make_vec_env(lambda: Strict(SPACES["few"]), seed=0)
    for observations, _, actions in steps_of(expert, venv):
        masks = np.array(venv.env_method("action_masks"))
        assert actions == expert.predict(observations, deterministic=True, action_masks=masks)[0]


@pytest.mark.parametrize("algorithm", [SAC, PPO, HybridGRPO])
def test_statistics_come_from_its_env_or_from_ours(algorithm, tmp_path):
    (expert := trained(algorithm, normalizer := VecNormalize(make_vec_env(Room)))).save(tmp_path / "expert")
    normalizer.training = False

    def load(env=None):
        return algorithm.load(tmp_path / "expert", env)

    for given, venv in [(expert, make_vec_env(Room)), (load(normalizer), make_vec_env(Room)), (load(), normalizer)]:
        for _, _, actions in steps_of(given, venv):
            shown = normalizer.normalize_obs(np.float32([venv.get_attr("kelvin")]))
            assert actions == pytest.approx(expert.predict(shown, deterministic=True)[0])
    unused = VecNormalize(make_vec_env(Room))
    lacking = [(load(), Room()), (load(), unused)] + [(load(Room()), Room()), (load(unused), Room())] * (algorithm is not SAC)
    for given, env in lacking:
        with pytest.raises(OptionError, match="trained under VecNormalize"):
            GRPO("MlpPolicy", env).imitate(given)


def test_an_off_policy_model_without_its_statistics_is_told_by_its_steps(tmp_path):
    def make():
        env = Room()
        env.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        return env

    expert = trained(TD3, VecNormalize(make_vec_env(make)))
    expert.actor.mu[-2].weight.data *= 100
    expert.save(tmp_path / "expert")
    with pytest.raises(OptionError, match="trained under VecNormalize"):
        GRPO("MlpPolicy", make(), seed=0).imitate(TD3.load(tmp_path / "expert"), 40)
    # Loading with an env drops the observation that tells.
    with pytest.warns(UserWarning, match="same action.*VecNormalize"):
        GRPO("MlpPolicy", make(), seed=0).imitate(TD3.load(tmp_path / "expert", make()), 40)


@pytest.mark.parametrize("algorithm", [SAC, PPO])
def test_a_model_that_trained_without_wrappers_is_spared_ours(algorithm, tmp_path):
    (expert := trained(algorithm, Room())).save(tmp_path / "expert")
    venv = trained(PPO, VecFrameStack(VecNormalize(make_vec_env(Room)), 2)).env
    for _, _, actions in steps_of(algorithm.load(tmp_path / "expert"), venv):
        assert actions == pytest.approx(expert.predict(np.float32([venv.get_attr("kelvin")]), deterministic=True)[0])


def test_a_clone_under_wrappers_can_be_cloned():
    teacher = GRPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(Room)), 2), seed=0).imitate(thermostat, 800)
    pupil = GRPO("MlpPolicy", venv := make_vec_env(Room), seed=1).imitate(teacher, 800)
    assert np.allclose(*along_an_episode(pupil, venv), atol=0.2)


@pytest.mark.parametrize(
    "wrap, cause",
    [
        (gym.wrappers.NormalizeObservation, "NormalizeObservation"),
        (lambda env: gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)), "converts its actions"),
        (lambda env: VecFrameStack(make_vec_env(lambda: env), 2), "VecFrameStack"),
    ],
)
def test_a_model_of_other_units_is_refused(wrap, cause, tmp_path):
    PPO("MlpPolicy", wrap(Room())).save(tmp_path / "expert")
    with pytest.raises(OptionError, match=cause):
        GRPO("MlpPolicy", Room()).imitate(PPO.load(tmp_path / "expert"))
