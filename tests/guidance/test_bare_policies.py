import pytest
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_hybrid_grpo import GRPO, OptionError
from tests.guidance.tasks import Room


def test_a_policy_that_acts_in_other_units_is_refused():
    policy = ActorCriticPolicy(Room.observation_space, spaces.Box(-1, 1, (1,)), lambda _: 0.001)
    with pytest.raises(OptionError, match="The controller acts in"):
        GRPO("MlpPolicy", Room()).imitate(policy, 20)
