"""``imitate(controller)``: what is cloned, through which wrappers, and what is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.guidance import cloning
from sb3_hybrid_grpo.guidance.controller import Controller
from tests.guidance.tasks import PROBES, Room, actions_of, thermostat
from tests.helpers import ALGORITHMS, weights
from tests.masked_envs import SPACES, Strict
from tests.toy_envs import AnySpaces, Scripted

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")
WANTED = np.float32([[1], [0.4], [-0.4], [-1]])
RULES = {
    "Discrete": (spaces.Discrete(3, start=-1), lambda x: np.sign(x[0] - 1.5)),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 3], start=[1, 0]), lambda x: [1 + (x[0] > 1.5), 2 * (x[1] > 1.5)]),
    "MultiBinary": (spaces.MultiBinary(2), lambda x: x[:2] > 1.5),
    "Box": (spaces.Box(100, 200, (2, 1)), lambda x: 140 + 10 * x[:2, None]),
}


def along_an_episode(model, venv):
    """The policy's actions, and the thermostat's."""
    observations, pairs = venv.reset(), []
    for _ in range(15):
        pairs.append([actions_of(model, observations).ravel(), thermostat(np.array(venv.get_attr("kelvin")))])
        observations = venv.step(pairs[-1][0][:, None])[0]
    return np.swapaxes(pairs, 0, 1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_clone_acts_as_the_rule_and_its_steps_are_counted(algorithm, capsys):
    model = algorithm("MlpPolicy", env := Room(), seed=0, verbose=1)
    assert model.imitation is None and model.imitate(thermostat, simulator_steps=900) is model
    assert actions_of(model) == pytest.approx(WANTED, abs=0.05)
    assert env.steps == model.num_simulator_steps == model.imitation["simulator_steps"] == 900
    assert f"matches {model.imitation['match']:.1%}" in capsys.readouterr().out and model.imitation["match"] > 0.98


@pytest.mark.parametrize("learner", ["fused", pytest.param("autograd", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", RULES)
def test_every_action_space(kind, learner):
    space, rule = RULES[kind]
    model = HybridGRPO("MlpPolicy", AnySpaces(action_space=space), seed=0, learner=learner).imitate(rule, 600)
    probes = np.float32([[0, 0, 0], [3, 0, 1], [0, 3, 2], [4, 4, 3]])
    assert actions_of(model, probes) == pytest.approx(np.array([*map(rule, probes)], float), rel=0.015)


def test_dict_observations():
    space = spaces.Dict(mode=spaces.Discrete(2), level=spaces.Box(0, 10, (1,)))
    model = HybridGRPO("MultiInputPolicy", AnySpaces(space), seed=0)
    model.imitate(lambda seen: 2 if seen["mode"] else int(seen["level"][0] > 5), 600)
    assert actions_of(model, {"mode": np.array([0, 0, 1]), "level": np.float32([[2], [8], [2]])}).tolist() == [0, 1, 2]


def test_a_controller_of_images_sees_them_as_the_env_made_them(monkeypatch):
    monkeypatch.setattr(cloning, "MINIBATCH", 4)
    monkeypatch.setattr(cloning, "BACKUPS", 1)
    shapes = set()
    model = HybridGRPO("CnnPolicy", AnySpaces(spaces.Box(0, 255, (36, 40, 1), np.uint8)), seed=0)
    model.imitate(lambda image: shapes.add(image.shape) or 2, 20)
    assert shapes == {(36, 40, 1)} and actions_of(model, np.zeros((36, 40, 1), np.uint8)) == 2


@pytest.mark.parametrize("squashed", [False, True])
@pytest.mark.slow
def test_gsde(squashed):
    model = HybridGRPO("MlpPolicy", Room(), seed=0, use_sde=True, policy_kwargs={"squash_output": squashed})
    assert actions_of(model.imitate(thermostat, 1200)) == pytest.approx(WANTED, abs=0.2)


@pytest.mark.parametrize("kind", ["Discrete", "MultiDiscrete", "MultiBinary"])
def test_masks_reach_the_controller_and_bind_the_clone(kind):
    env = Strict(SPACES[kind])

    def least_legal(observation, action_masks):
        parts = np.split(action_masks, np.cumsum(env.sizes)[:-1])
        return np.array([part.argmax() for part in parts]) + getattr(env.action_space, "start", 0)

    model = HybridGRPO("MlpPolicy", env, seed=0, use_masking=True).imitate(least_legal, 800).learn(4)
    assert model.imitation["match"] > 0.95


@pytest.mark.parametrize(
    "wrap",
    [VecNormalize, lambda venv: VecFrameStack(VecNormalize(venv), 3), lambda venv: VecNormalize(VecFrameStack(venv, 3))],
)
def test_a_function_sees_one_raw_frame(wrap):
    model = HybridGRPO("MlpPolicy", venv := wrap(make_vec_env(Room, 2)), seed=0).imitate(thermostat, 2000)
    assert np.allclose(*along_an_episode(model, venv), atol=0.15)


def test_what_an_unknown_wrapper_shows_counts_as_the_observation():
    class Negated(VecEnvWrapper):
        def reset(self):
            return 600 - self.venv.reset()

        def step_wait(self):
            observations, *others = self.venv.step_wait()
            return 600 - observations, *others

    model = HybridGRPO("MlpPolicy", Negated(make_vec_env(Room)), seed=0).imitate(lambda seen: -thermostat(seen), 800)
    assert actions_of(model) == pytest.approx(-WANTED, abs=0.05)


def test_workers_give_the_clone_of_one_process():
    venvs = make_vec_env(Room, 2), make_vec_env(Room, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    first, second = (actions_of(HybridGRPO("MlpPolicy", venv, seed=0).imitate(thermostat, 200)) for venv in venvs)
    venvs[1].close()
    assert np.array_equal(first, second)


@pytest.mark.filterwarnings("ignore:The clone matches")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_vector_env(algorithm):
    model = algorithm("MlpPolicy", gym.make_vec("CartPole-v1", 16), seed=0).imitate(lambda x: int(x[2] + x[3] > 0), 1000)
    assert model.num_simulator_steps == 992
    assert actions_of(model, np.float32([[0, 0, 0.05, 0.2], [0, 0, -0.05, -0.2]])).tolist() == [1, 0]


class Regressor:
    def predict(self, rows):
        return thermostat(rows[:, 0])


class OneAtATime:
    def predict(self, observation, state, episode_start=None, deterministic=False):
        return thermostat(observation[0]) + (not deterministic), None


class Network(th.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = th.nn.Parameter(th.tensor([[0.1]]))

    def forward(self, observation):
        return (self.gain @ (300 - observation)).clamp(-3, 3)


class BatchedNetwork:
    def predict(self, rows):
        return Network()(th.as_tensor(rows).T).T, None


@pytest.mark.parametrize(
    "given",
    [
        Regressor(),
        OneAtATime().predict,
        Network(),
        BatchedNetwork(),
        lambda state: [Network()(th.as_tensor(state))[0].bfloat16()],
        lambda seen: (thermostat(seen), None),
        "tests.guidance.tasks.thermostat",
    ],
)
def test_the_forms_of_a_controller(given):
    venv = make_vec_env(Room, 3, seed=0)
    observations = venv.reset()
    assert Controller(given, venv)(observations, np.ones(3, bool), None) == pytest.approx(thermostat(observations), rel=0.01)


def test_a_pair_is_an_action_if_the_space_has_two_parts():
    venv = make_vec_env(lambda: AnySpaces(action_space=spaces.Box(-3, 3, (2,))))
    assert Controller(lambda _: (1, 2), venv)(venv.reset(), np.ones(1, bool), None).tolist() == [[1, 2]]


def test_a_predict_method_gets_the_state_of_its_own_env_and_episode():
    class Counter:
        def predict(self, observation, state=None):
            return state or 0, (state or 0) + 1

    venv = make_vec_env(AnySpaces, 2)
    controller, observations = Controller(Counter().predict, venv), venv.reset()
    answers = [controller(observations, np.array(starts, bool), None).tolist() for starts in ([1, 1], [0, 0], [0, 1])]
    assert answers == [[0, 0], [1, 1], [2, 0]]


def test_the_states_that_the_clone_reaches_are_labelled():
    def script(env, action):
        taken.append(int(action))
        return 0.0, env.time == 10, False

    taken, asked = [], []
    model = HybridGRPO("MlpPolicy", Scripted(script), seed=0).imitate(lambda seen: asked.append(seen) or 1, 2000)
    # It strays in every other episode, with a chance of 10%.
    assert set(taken[:400]) == {1} and taken[400:].count(0) == pytest.approx(80, abs=27) and len(asked) >= 2000
    probabilities = model.policy.get_distribution(th.arange(10)[:, None] / 10).distribution.probs
    assert probabilities[:, 1].mean().item() == pytest.approx(0.9, abs=0.01)


def test_sigma_follows_the_size_of_the_controllers_moves_unless_it_was_chosen():
    def std(gain, **options):
        model = HybridGRPO("MlpPolicy", AnySpaces(action_space=spaces.Box(-5, 5, (1,))), seed=0, policy_kwargs=options)
        return model.imitate(lambda seen: np.clip(gain * seen[:1], -5, 5), 500).policy.log_std.exp().item()

    assert std(1) == pytest.approx(2 * std(0.5), rel=0.01) and std(0) == pytest.approx(0.25)
    assert std(1, log_std_init=-3) == pytest.approx(np.exp(-3))


def test_the_critic_learns_the_clones_values():
    model = HybridGRPO("MlpPolicy", Scripted(lambda env, _: (1.0, env.time == 4, False)), gamma=0.5, seed=0)
    values = model.imitate(lambda _: 0, 600).policy.predict_values(th.tensor([[0.0], [0.1], [0.2], [0.3]]))
    assert values.ravel().tolist() == pytest.approx([1.875, 1.75, 1.5, 1], abs=0.1)


def test_maxrls_critic_learns_the_clones_chance():
    env = Scripted(lambda env, _: (float(env.np_random.random() < 0.2), True, False))
    model = MaxRL("MlpPolicy", env, critic=True, seed=0).imitate(lambda _: 0, 1000)
    assert model.policy.predict_values(th.zeros(1, 1)).sigmoid().item() == pytest.approx(0.2, abs=0.05)


def test_a_controller_with_memory_gets_a_warning():
    integral = np.zeros(1)

    def with_integral(observation):
        integral[:] = 0.9 * integral + 0.01 * (300 - observation)
        return np.clip(thermostat(observation) + integral, -3, 3)

    with pytest.warns(UserWarning, match=r"matches \d+\.\d%.*it has memory"):
        HybridGRPO("MlpPolicy", Room(), seed=0).imitate(with_integral, 600)


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_a_controller_is_reset_as_each_episode_begins_and_is_not_asked_after_its_end(mode):
    class Clock:
        def reset(self):
            heard.append("reset")

        def __call__(self, observation):
            heard.append(round(10 * observation[0]))
            return 0

    heard, env = [], Scripted(lambda env, _: (0.0, env.time == 3, False))
    GRPO("MlpPolicy", gym.vector.SyncVectorEnv([lambda: env], autoreset_mode=mode) if mode else env).imitate(Clock(), 12)
    assert heard == ["reset", 0, 1, 2] * (3 if mode is gym.vector.AutoresetMode.NEXT_STEP else 4)


def test_a_rule_that_is_stuck_behind_normalize_observation_is_told_so():
    with pytest.warns(UserWarning, match="same action.*NormalizeObservation"):
        GRPO("MlpPolicy", gym.wrappers.NormalizeObservation(Room()), seed=0).imitate(thermostat, 20)


def test_a_failed_imitate_leaves_the_statistics():
    model = HybridGRPO("MlpPolicy", venv := VecNormalize(make_vec_env(Room)), seed=0)
    with pytest.raises(OptionError):
        model.imitate(lambda _: 9)
    assert venv.obs_rms.mean == 0


def test_a_controller_need_not_answer_what_the_env_never_shows():
    def table(observation):
        return {0: 0, 1: 1}[round(float(observation[0]) * 10, 3)]

    model = HybridGRPO("MlpPolicy", Scripted(lambda env, _: (0.0, env.time == 2, False)), seed=0).imitate(table)
    assert actions_of(model, np.float32([[0], [0.1]])).tolist() == [0, 1] and model.num_simulator_steps == 800


@pytest.mark.parametrize(
    "env, answer, cause",
    [
        (Room, [0, 0], r"an array of shape \(2,\)"),
        (Room, [np.nan], "not finite"),
        (Room, [3.5], "lies outside"),
        (Room, None, "not finite"),
        (Room, "heat", "no array of numbers"),
        (AnySpaces, 3, r"not in Discrete\(3\)"),
        (AnySpaces, 0.5, r"not in Discrete\(3\)"),
    ],
)
@pytest.mark.filterwarnings("ignore:The clone matches")
def test_a_wrong_answer_is_named_and_changes_nothing(env, answer, cause):
    model, calls = HybridGRPO("MlpPolicy", counted := env(), seed=0), []
    step, before = counted.step, weights(model.policy)
    counted.step = lambda action: calls.append(action) or step(action)
    with pytest.raises(OptionError, match=f"At step 450, in row 0 of the envs, the controller returned .*{cause}"):
        model.imitate(lambda _: answer if len(calls) == 450 else 0)
    assert np.array_equal(weights(model.policy), before) and model.imitation is None


def test_other_refusals():
    with pytest.raises(OptionError, match="the action mask forbids"):
        HybridGRPO("MlpPolicy", Strict(), use_masking=True, seed=0).imitate(lambda _: 0)
    model = HybridGRPO("MlpPolicy", make_vec_env(Room, 2))
    for arguments, cause in [
        ((OneAtATime(),), r"shape \(1,\) for 2 rows"),
        ((OneAtATime,), "an object with predict"),
        (("rules.missing",), "a name that can be imported"),
        ((thermostat, 3), "simulator_steps=3 is not valid"),
        (((PROBES, WANTED), 100), "Logs are cloned without the env"),
    ]:
        with pytest.raises(OptionError, match=cause):
            model.imitate(*arguments)
