"""The curve, ``target_return`` and ``keep_best`` go by what ``evaluate_policy`` reports, or by what is optimised."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError
from sb3_hybrid_grpo.run import curve
from tests.helpers import every_step, scalars, small
from tests.outside_envs import Plain

MAKERS = {
    "snapshots": every_step,
    "replay": lambda env, **options: every_step(env, simulator="replay", **options),
    "no groups": lambda env, **options: small(HybridGRPO, env, group_size=1, **options),
    "GRPO": lambda env, **options: small(GRPO, env, **options),
    "critic": lambda env, **options: small(MaxRL, env, group_size=2, **options),
}
every_way = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def claimed(model):
    return model.logger.name_to_value.get(curve.REWARD)


class Days(Plain):
    """Each reset takes the next day, and every other day is a good one."""

    length, day = 2, 0

    def begin(self):
        self.day += 1

    def pay(self, action):
        return self.day % 2


@every_way
@pytest.mark.parametrize("first_day", [0, 1])
def test_each_episode_is_another_day(make, first_day):
    env = Days()
    env.day = first_day
    model = make(env).learn(16, keep_best=True)
    assert claimed(model) == 1


@every_way
def test_a_long_episode_is_played_to_its_end(make, monkeypatch):
    class Year(Plain):
        length = 0

        def pay(self, action):
            return -1

    monkeypatch.setattr(curve, "LONGEST_EPISODE", 3)
    assert claimed(make(wrappers.TimeLimit(Year(), 150)).learn(1, target_return=-100)) == -150


@every_way
@pytest.mark.filterwarnings("ignore:The env has no TimeLimit")
def test_an_episode_that_never_ends_gives_a_warning_and_no_score(make, monkeypatch):
    env, env.length = Plain(), 0
    monkeypatch.setattr(curve, "LONGEST_EPISODE", 30)
    with pytest.warns(UserWarning, match="had not ended after 300 steps.*TimeLimit"):
        assert claimed(make(env).learn(1, target_return=0)) is None


class Cost(Plain):
    def pay(self, action):
        return -100


class Lives(gym.Wrapper):
    """As for Atari: every fifth step ends an episode for the learner, and the game goes on."""

    over = True

    def step(self, action):
        self.seen, reward, self.over, _, info = self.env.step(action)
        return self.seen, np.sign(reward), self.unwrapped.time % 5 == 0, False, info

    def reset(self, **kwargs):
        self.seen = self.env.reset(**kwargs)[0] if self.over else self.seen
        self.over = False
        return self.seen, {}


@every_way
@pytest.mark.parametrize("wrapper", [wrappers.NormalizeReward, Lives])
@pytest.mark.parametrize("goal", [{}, {"target_return": -500}])
def test_the_return_is_the_one_that_monitor_sees(make, wrapper, goal, tmp_path, monkeypatch):
    monkeypatch.setattr(curve, "FIRST_COST", 10)
    make(wrapper(Monitor(Cost())), tensorboard_log=tmp_path).learn(48, **goal)
    logs = scalars(next(tmp_path.iterdir()))
    assert {value for _, value in logs[curve.REWARD]} == {-2000} and logs[curve.LENGTH][-1][1] == 20


@pytest.mark.parametrize("name", ["snapshots", "GRPO"])
def test_in_workers_too(name):
    venv = SubprocVecEnv([lambda: wrappers.NormalizeReward(Monitor(Cost()))] * 2, start_method="fork")
    assert claimed(MAKERS[name](venv).learn(48, keep_best=True)) == -2000
    venv.close()


def test_a_vec_monitor_records_no_evaluation(tmp_path):
    model = small(GRPO, VecMonitor(DummyVecEnv([Cost]), str(tmp_path / "log"))).learn(1, target_return=0)
    assert claimed(model) == -2000 and load_results(tmp_path)["l"].sum() == model.num_timesteps


class Ladder(gym.Env):
    """Each step costs, so the best return is that of falling off at once."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung = 0
        return 0, {}

    def step(self, action):
        right = action == self.rung % 2
        self.rung += int(right)
        return self.rung, -1.0, not right or self.rung == 3, False, {"is_success": self.rung == 3}


def climbed(episode):
    return 10 * (episode.observations[-1] == 3)


@pytest.mark.parametrize(
    "algorithm, options, best",
    [
        (MaxRL, {"success": "is_success"}, 1),
        (MaxRL, {"success": "is_success", "critic": True}, 1),
        (GRPO, {"reward_funcs": climbed}, 10),
    ],
)
@pytest.mark.parametrize("goal", ["keep_best", "target_return"])
def test_goals_go_by_what_is_optimised(algorithm, options, best, goal, monkeypatch):
    monkeypatch.setattr(curve, "FIRST_COST", 1)
    model = algorithm("MlpPolicy", Ladder(), n_steps=128, seed=0, **options).learn(4000, **{goal: goal == "keep_best" or best})
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == [0, 1, 0] and claimed(model) == best
    assert (model.num_timesteps < 4000) == (goal == "target_return")


def test_with_no_goal_the_curve_shows_the_sampled_outcomes(tmp_path):
    small(GRPO, Ladder(), success="is_success", tensorboard_log=tmp_path).learn(200)
    logs = scalars(tmp_path / "GRPO_1")
    assert logs[curve.REWARD] == logs["groups/success_rate"]


@pytest.mark.parametrize("target", [-3, 0, 200])
def test_a_target_that_is_no_success_rate_is_refused(target):
    with pytest.raises(OptionError, match="share of episodes"):
        small(MaxRL, Ladder(), success="is_success").learn(8, target_return=target)
