"""SB3's callbacks, and what a callback may read and write."""

from stable_baselines3 import PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO, GroupRolloutBuffer
from tests.helpers import Hook, branches, hybrid_and_grpo, small, weights
from tests.toy_envs import Scripted


@hybrid_and_grpo
def test_callbacks_see_ppos_locals(algorithm):
    def describe(model):
        seen = {}
        model.learn(1, Hook(step=lambda hook: seen.update(hook.locals) or False))
        assert seen["self"] is model
        names = ("obs_tensor", "new_obs", "actions", "clipped_actions", "rewards", "dones", "values", "log_probs")
        return {name: (type(seen[name]), tuple(seen[name].shape), seen[name].dtype) for name in names}, len(seen["infos"])

    for env in ("Pendulum-v1", "CartPole-v1"):
        assert describe(small(algorithm, make_vec_env(env, 2))) == describe(PPO("MlpPolicy", make_vec_env(env, 2)))


@hybrid_and_grpo
def test_built_in_callbacks(tmp_path, algorithm):
    def evaluation(**options):
        return callbacks.EvalCallback(make_vec_env("CartPole-v1"), eval_freq=20, n_eval_episodes=1, verbose=0, **options)

    checkpoints = callbacks.EveryNTimesteps(30, callbacks.CheckpointCallback(1, str(tmp_path)))
    everything = [evaluation(best_model_save_path=str(tmp_path)), checkpoints, callbacks.LogEveryNTimesteps(25)]
    small(algorithm).learn(64, everything, progress_bar=True)
    assert algorithm.load(tmp_path / "rl_model_60_steps").num_timesteps == 60 and (tmp_path / "best_model.zip").exists()

    def stopped_at(callback):
        return small(algorithm, Scripted(lambda env, action: (0.0, env.time == 5, False))).learn(999, callback).num_timesteps

    assert stopped_at(callbacks.StopTrainingOnMaxEpisodes(7)) == 35
    assert (
        small(algorithm).learn(999, evaluation(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(1))).num_timesteps
        == 20
    )
    patience = callbacks.StopTrainingOnNoModelImprovement(0)
    assert small(algorithm, learning_rate=0).learn(999, evaluation(callback_after_eval=patience)).num_timesteps < 999


def test_a_buffer_class_of_the_users():
    class Counting(GroupRolloutBuffer):
        def __init__(self, *args, tally, **kwargs):
            super().__init__(*args, **kwargs)
            self.tally = tally

        def get(self, *args):
            self.tally.append(self.actions.shape)
            return super().get(*args)

    tally = []
    branches(rollout_buffer_class=Counting, rollout_buffer_kwargs={"tally": tally}).learn(1)
    assert tally == [(64, 2, 1)] * 2


def test_a_buffer_class_may_have_attributes_named_as_the_batchs_fields():
    class Noting(GroupRolloutBuffer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.episodes = []

    options = {"importance_sampling_level": "episode", "loss_type": "grpo"}
    theirs, plain = (small(GRPO, rollout_buffer_class=kind, **options).learn(1) for kind in (Noting, None))
    assert (weights(theirs.policy) == weights(plain.policy)).all()
