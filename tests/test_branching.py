"""Branches reproduce the real env, leave no trace in it, and do not see its future."""

import copy
import gc
import random

import gymnasium as gym
import minigrid.wrappers
import numpy as np
import pytest
import torch as th
from gymnasium import spaces, wrappers
from gymnasium.envs.box2d.lunar_lander import heuristic
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks import box2d_error
from sb3_hybrid_grpo import BranchingError, HybridGRPO, check_branching
from sb3_hybrid_grpo.collect import pool
from sb3_hybrid_grpo.observations import arrays, count, take
from sb3_hybrid_grpo.simulators import brancher, luck
from sb3_hybrid_grpo.simulators.graph import Snapshot
from sb3_hybrid_grpo.simulators.snapshot import SnapshotSimulator
from sb3_hybrid_grpo.simulators.vec_view import VecView
from tests import user_envs
from tests.helpers import AnySpaces, Hook, Scripted, small, weights

RNG = np.random.default_rng(0)


def wrapped_pendulum():
    env = wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=30), np.float32(-1), np.float32(1))
    env = wrappers.NormalizeReward(wrappers.TransformReward(wrappers.StickyAction(env, 0.3), lambda reward: reward / 2))
    env = wrappers.NormalizeObservation(wrappers.TimeAwareObservation(Monitor(wrappers.RecordEpisodeStatistics(env))))
    return wrappers.FrameStackObservation(env, 3)


REGISTERED = (
    "CartPole-v1 Acrobot-v1 FrozenLake-v1 Taxi-v4 CliffWalking-v1 LostSales-v0 Maze-v0 "
    "Hopper-v5 Ant-v5 Humanoid-v5 Reacher-v5 InvertedPendulum-v5"
)
SOUND = {
    **{name: lambda name=name: gym.make(name) for name in REGISTERED.split()},
    "Blackjack": lambda: wrappers.FlattenObservation(gym.make("Blackjack-v1")),
    "MiniGrid doors": lambda: minigrid.wrappers.ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")),
    "MiniGrid obstacles": lambda: minigrid.wrappers.ImgObsWrapper(gym.make("MiniGrid-Dynamic-Obstacles-6x6-v0")),
    "wrappers": wrapped_pendulum,
    **{
        name: getattr(user_envs, name)
        for name in (
            "Aliased",
            "OwnGenerators",
            "GlobalGenerators",
            "ModuleGenerator",
            "TorchState",
            "Tables",
            "CounterWithState",
        )
    },
}
BOX2D = {
    "LunarLander": lambda: gym.make("LunarLander-v3", render_mode="rgb_array", enable_wind=True),
    "BipedalWalker": lambda: gym.make("BipedalWalker-v3"),
}


@pytest.fixture
def real_luck(monkeypatch):
    """Leave the generators as the snapshot has them, so that a branch draws what the real env will."""
    monkeypatch.setattr(luck, "reseed", lambda generators, seed: None)


def assert_branches_are_real(venv, tolerance=0.0, rounds=3):
    """Branch each env for 25 steps, then take the same steps for real."""
    view, simulator, space = VecView(venv), SnapshotSimulator(venv, may_reset=True), copy.deepcopy(venv.action_space)
    space.seed(0)
    venv.seed(0)
    frames, everyone = view.first_frames(view.raw(venv.reset()), venv.num_envs), np.arange(venv.num_envs)
    for _ in range(rounds):
        plan, expected, ahead = [np.array([space.sample() for _ in everyone]) for _ in range(25)], [], frames
        simulator.start(simulator.snapshot(frames.latest()), 1, RNG)
        for actions in plan:
            raw, rewards, terminated, truncated = simulator.step(everyone, actions)
            ahead = view.next_frames(ahead, raw)
            expected.append((view.show(ahead), view.rewards(rewards), terminated, truncated))
            if (terminated | truncated).any():
                break
        simulator.stop()

        for actions, (shown, rewards, terminated, truncated) in zip(plan, expected, strict=False):
            observations, real_rewards, dones, infos = venv.step(actions)
            frames = view.next_frames(frames, view.raw(observations), dones)
            for index, info in enumerate(infos):
                real = info.get("terminal_observation", take(observations, index))
                for ours, theirs in zip(arrays(take(shown, index)), arrays(real), strict=True):
                    assert_allclose(ours, theirs, atol=tolerance, rtol=0)
            assert_allclose(rewards, real_rewards, atol=100 * tolerance, rtol=1e-6)
            assert_array_equal(terminated | truncated, dones)
            assert_array_equal(truncated & ~terminated, [info["TimeLimit.truncated"] for info in infos])


@pytest.mark.parametrize("name", SOUND)
def test_a_branch_with_the_real_actions_and_luck_is_the_real_future(name, real_luck):
    assert_branches_are_real(DummyVecEnv([SOUND[name]]))


@pytest.mark.parametrize("name", BOX2D)
def test_box2d_branches_stay_within_the_stated_error(name):
    errors = box2d_error.measure(BOX2D[name](), episodes=2, stride=15, max_steps=150)
    assert np.median(errors.first_step) < 1e-5 and np.median(errors.worst_step) < 1e-2 and np.median(errors.reward) < 0.1
    assert errors.same_ending.mean() > 0.9 and check_branching(BOX2D[name]()).exact is False


def test_a_lander_at_rest_gets_its_bonus_in_a_short_branch():
    env = gym.make("LunarLander-v3")
    simulator, states = SnapshotSimulator(DummyVecEnv([lambda: env]), may_reset=True), []
    observation, terminated = env.reset(seed=1)[0], False
    while not terminated:
        states += simulator.snapshot(observation)
        observation, reward, terminated, _, _ = env.step(heuristic(env, observation))
    simulator.start([states[-5]], 1, RNG)
    rewards = [simulator.step(np.arange(1), np.zeros(1, int)).rewards[0] for _ in range(5)]
    simulator.stop()
    assert reward == rewards[-1] == 100


def frozen_normalize(venv, **options):
    venv = vec_env.VecNormalize(venv, **options)
    venv.reset()
    for _ in range(20):
        venv.step(np.array([venv.action_space.sample() for _ in range(venv.num_envs)]))
    venv.training = False
    return venv


def picture_and_vector():
    return AnySpaces(spaces.Dict(picture=spaces.Box(0, 255, (8, 6, 3), np.uint8), vector=spaces.Box(-1, 4, (2,))), length=11)


STACKS = {
    "normalize, stack": (wrapped_pendulum, lambda venv: vec_env.VecFrameStack(frozen_normalize(vec_env.VecMonitor(venv)), 2)),
    "stack, normalize": (SOUND["CartPole-v1"], lambda venv: frozen_normalize(vec_env.VecFrameStack(venv, 4))),
    "images": (SOUND["MiniGrid obstacles"], lambda venv: vec_env.VecTransposeImage(vec_env.VecFrameStack(venv, 2))),
    "dict": (
        picture_and_vector,
        lambda venv: vec_env.VecFrameStack(frozen_normalize(vec_env.VecTransposeImage(venv), norm_obs_keys=["vector"]), 3),
    ),
    "extracted": (picture_and_vector, lambda venv: vec_env.VecFrameStack(vec_env.VecExtractDictObs(venv, "vector"), 2)),
}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("workers", [False, True])
def test_a_branch_sees_what_the_vec_wrappers_would_show(name, workers, real_luck):
    make, wrap = STACKS[name]
    venv = wrap(SubprocVecEnv([make] * 2, start_method="fork") if workers else DummyVecEnv([make] * 2))
    assert_branches_are_real(venv, tolerance=1e-6)
    venv.close()


def generator_states():
    return np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate(), th.get_rng_state().tolist()


def record_training(model, timesteps):
    steps = []
    names = ("clipped_actions", "new_obs", "rewards", "dones")
    model.learn(timesteps, Hook(step=lambda hook: steps.append([hook.locals[name].copy() for name in names])))
    return steps


def assert_replay_is_the_same(venv, steps):
    venv.seed(0)
    venv.reset()
    for actions, *outcome in steps:
        for real, recorded in zip(venv.step(actions), outcome, strict=False):
            assert_array_equal(real, recorded)


@pytest.mark.parametrize(
    "name", [name for name in SOUND | BOX2D if name not in ("GlobalGenerators", "ModuleGenerator", "Humanoid-v5")]
)
def test_training_leaves_the_real_trajectory_bit_for_bit(name):
    def make():
        th.manual_seed(0)
        return (SOUND | BOX2D)[name]()

    model = small(HybridGRPO, make(), n_steps=24, branch_steps=3, revisits=1, group_size=2, simulator="snapshot")
    assert_replay_is_the_same(model._wrap_env(make()), record_training(model, 72))


def test_the_check_and_branches_leave_the_global_generators():
    venv = DummyVecEnv([user_envs.GlobalGenerators] * 2)
    venv.reset()
    before, spaces_before = generator_states(), Snapshot(env.action_space.np_random for env in venv.envs)
    simulator = SnapshotSimulator(venv, may_reset=True)
    simulator.start(simulator.snapshot(None), 2, RNG)
    simulator.step(np.arange(4), np.zeros(4, int))
    simulator.stop()
    assert generator_states() == before and not spaces_before.changes()


@pytest.mark.parametrize("workers", [False, True])
def test_monitors_videos_and_statistics_are_as_without_branches(tmp_path, workers):
    def make(folder):
        def env():
            inner = gym.make("CartPole-v1", render_mode="rgb_array")
            recorded = wrappers.RecordVideo(inner, str(tmp_path / folder / "videos"), lambda episode: episode == 1)
            return Monitor(recorded, str(tmp_path / folder / "env"))

        venv = SubprocVecEnv([env], start_method="fork") if workers else DummyVecEnv([env])
        with pytest.warns(UserWarning, match="already wrapped"):
            venv = vec_env.VecMonitor(venv, str(tmp_path / folder / "vec" / "env"))
        return vec_env.VecFrameStack(vec_env.VecNormalize(venv), 2)

    trained, replayed = make("trained"), make("replayed")
    steps = record_training(small(HybridGRPO, trained, simulator="snapshot"), 128)
    assert_replay_is_the_same(replayed, steps)
    for venv in (trained, replayed):
        venv.close()
    for folder in ("", "vec"):
        rows = [load_results(str(tmp_path / run / folder))[["r", "l"]].values.tolist() for run in ("trained", "replayed")]
        assert rows[0] == rows[1] and len(rows[0]) == sum(dones[0] for *_, dones in steps) > 1
    for name in ("obs_rms", "ret_rms"):
        np.testing.assert_equal(vars(getattr(trained, name)), vars(getattr(replayed, name)))
    videos = [[video.read_bytes() for video in (tmp_path / run / "videos").iterdir()] for run in ("trained", "replayed")]
    assert videos[0] == videos[1] and len(videos[0]) == 1


def test_branches_are_not_shown_to_a_human(monkeypatch):
    env, frames = gym.make("CartPole-v1", render_mode="human"), []
    monkeypatch.setattr(type(env.unwrapped), "render", lambda self: frames.append(None))
    steps = record_training(small(HybridGRPO, env, simulator="snapshot"), 32)
    assert len(frames) == 1 + 32 + sum(dones[0] for *_, dones in steps) and env.render_mode == "human"


def test_frozen_lake_branches_follow_the_table_and_not_the_real_future():
    env = gym.make("FrozenLake-v1")
    simulator, pairs = SnapshotSimulator(DummyVecEnv([lambda: env]), may_reset=True), []
    for seed in range(1800):
        env.reset(seed=seed)
        simulator.start(simulator.snapshot(None), 1, RNG)
        branch = simulator.step(np.arange(1), np.array([1])).observations[0]
        simulator.stop()
        pairs.append((branch, env.step(1)[0]))
    table = {state: probability for probability, state, _, _ in env.unwrapped.P[0][1]}
    for ours, theirs in [(ours, theirs) for ours in table for theirs in table]:
        assert pairs.count((ours, theirs)) / len(pairs) == pytest.approx(table[ours] * table[theirs], abs=0.025)


@pytest.mark.parametrize(
    "name", ["Aliased", "OwnGenerators", "GlobalGenerators", "ModuleGenerator", "CounterWithState", "LunarLander"]
)
def test_luck_is_shared_within_a_group_and_new_at_each_visit(name):
    venv = DummyVecEnv([(SOUND | BOX2D)[name]])
    simulator = SnapshotSimulator(venv, may_reset=True)
    simulator.start(list(simulator.snapshot(venv.reset())) * 2, 2, RNG)
    first, sibling, other, _ = [simulator.step(np.arange(4), np.full(4, 2)) for _ in range(3)][-1].observations.tolist()
    simulator.stop()
    real = [venv.step(np.array([2])) for _ in range(3)][-1][0][0].tolist()
    assert first == sibling and len({str(first), str(other), str(real)}) == 3


def test_large_constant_data_is_shared():
    for make in (user_envs.Tables, SOUND["Taxi-v4"], SOUND["Humanoid-v5"]):
        venv = DummyVecEnv([make])
        assert SnapshotSimulator(venv, may_reset=True).snapshot(venv.reset())[0].nbytes < 30_000


def test_a_late_write_to_shared_data_is_undone_and_branched_again():
    model = small(HybridGRPO, user_envs.LateWriter(), n_steps=24, branch_steps=8, revisits=0, gamma=1)
    assert_replay_is_the_same(DummyVecEnv([user_envs.LateWriter]), record_training(model, 96))


@pytest.mark.parametrize(
    "make, cause",
    [
        (user_envs.GlobalState, "module global or class attribute tests.user_envs.DRIFT"),
        (user_envs.Counter, "itertools.count"),
        (user_envs.ForgetfulState, r"get_state\(\) seems to leave out"),
        (user_envs.LateClock, r"another end of episode.*leave out some of its state: self\.time"),
        (user_envs.FreshEntropy, "seeds anew"),
        (lambda: gym.make("CarRacing-v3"), "userData"),
    ],
)
def test_an_unsound_env_is_refused_with_the_cause_and_the_ways_out(make, cause):
    with pytest.raises(BranchingError, match=f"(?s){cause}.*get_state.*FunctionSimulator.*group_size=1") as caught:
        small(HybridGRPO, make()).learn(16)
    assert not isinstance(caught.value, ValueError | AssertionError)


def test_an_open_file_is_refused_and_groups_of_one_are_a_way_out(tmp_path):
    (tmp_path / "prices.txt").write_text("0.5\n" * 1000)
    with open(tmp_path / "prices.txt") as file:
        with pytest.raises(BranchingError, match=r"open file.*prices\.txt"):
            check_branching(user_envs.FileReader(file))
        assert small(HybridGRPO, user_envs.FileReader(file), group_size=1).learn(16).num_simulator_steps == 16


def test_a_harmless_leftover_is_named_and_not_refused():
    with pytest.warns(UserWarning, match=r"does not put back CountsItsSteps\.steps"):
        assert check_branching(user_envs.CountsItsSteps()).exact


def test_a_file_that_only_a_branch_reaches_is_refused(tmp_path):
    with open(tmp_path / "log.txt", "w") as file, pytest.raises(BranchingError, match=r"log\.txt"):
        env = Scripted(lambda env, action: (file.write("late" * (env.time > 130)), False, False))
        small(HybridGRPO, env, n_steps=128).learn(1)


def test_the_check_uses_up_no_levels():
    env = user_envs.Walk()
    levels = iter(range(100))
    env.restart = lambda: setattr(env, "level", next(levels))
    small(HybridGRPO, env).learn(16)
    assert env.level == 0


def test_a_set_state_of_mujocos_kind_is_not_taken_for_ours():
    class WithHelper(type(gym.make("InvertedPendulum-v5").unwrapped)):
        def get_state(self):
            return self.state_vector()

    assert check_branching(WithHelper()).method == "snapshots"


def test_a_real_write_to_shared_data_does_not_reach_earlier_states():
    def eat(env, action):
        if env.time == 204:
            env.food[0] = 0
        return env.food[0], False, False

    env, batches = Scripted(eat), []
    env.food = np.ones(100_000)
    model = small(HybridGRPO, env, branch_steps=1, gamma=0)
    model.learn(234, Hook(rollout_end=lambda hook: batches.append((hook.num_timesteps, model.rollout_buffer.returns))))
    assert [steps for steps, _ in batches[-3:]] == [192, 224, 240]
    for steps, returns in batches:
        assert_allclose(returns, steps < 204, atol=1e-5)


def test_old_states_are_paid_on_the_present_scale_of_normalize_reward():
    env = wrappers.NormalizeReward(Scripted(lambda env, action: (1.0, False, False)))
    returns = small(HybridGRPO, env, branch_steps=1, gamma=0).learn(64).rollout_buffer.returns
    assert returns.max() < 1.2 * returns.min()


def test_a_change_at_every_step_does_not_fill_the_batch_with_one_state():
    env = Scripted(lambda env, action: (0.0, False, False))
    model = small(HybridGRPO, env, n_steps=10).learn(20, Hook(step=lambda hook: setattr(env, "level", hook.num_timesteps)))
    assert np.unique(model.rollout_buffer.observations, return_counts=True)[1].tolist() == [1] * 10


def test_state_that_goes_astray_later_is_found_by_a_later_check(monkeypatch):
    monkeypatch.setattr(brancher, "RECHECK_INTERVAL", 32)
    env = Scripted(lambda env, action: (np.random.default_rng().random() * (env.time > 200), False, False))
    with pytest.raises(BranchingError, match="another reward"):
        small(HybridGRPO, env).learn(300)


class Doubling(vec_env.VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return 2 * observations, *rest


class Reversing(DummyVecEnv):
    def step_async(self, actions):
        super().step_async(2 - actions)


def test_a_vec_env_or_wrapper_with_a_step_of_its_own_is_refused():
    for venv in (Doubling(DummyVecEnv([user_envs.Walk])), Reversing([user_envs.Walk])):
        with pytest.raises(BranchingError, match=type(venv).__name__):
            small(HybridGRPO, venv).learn(16)


class Jammed(Exception):
    pass


def jam_late(env, action):
    if env.time > 130:
        raise Jammed("the conveyor jammed")
    return 0.0, False, False


@pytest.mark.parametrize("workers", [False, True])
def test_an_error_in_a_branch_surfaces_and_the_env_is_as_it_was(workers):
    makers = [lambda: Monitor(Scripted(jam_late))]
    venv = SubprocVecEnv(makers, start_method="fork") if workers else DummyVecEnv(makers)
    with pytest.raises(Jammed, match="conveyor"):
        small(HybridGRPO, venv, n_steps=128, branch_steps=8).learn(128)
    venv.step(np.array([0]))
    assert venv.get_attr("time") == venv.get_attr("total_steps") == [129]
    venv.close()


@pytest.mark.parametrize("moment", ["rollout_start", "rollout_end", "step"])
@pytest.mark.parametrize("workers", [False, True])
def test_a_curriculum_keeps_its_change_and_reaches_the_branches(moment, workers):
    makers = [lambda: Scripted(lambda env, action: (env.level, True, False))]
    venv = SubprocVecEnv(makers, start_method="fork") if workers else DummyVecEnv(makers)

    def promote(hook):
        if 24 <= hook.num_timesteps <= 32:
            venv.env_method("set_wrapper_attr", "level", 5)

    model = small(HybridGRPO, venv).learn(48, Hook(**{moment: promote}))
    assert venv.get_attr("level") == [5]
    assert_allclose(model.rollout_buffer.returns, 5, atol=1e-5)
    venv.close()


def test_workers_give_the_weights_of_one_process():
    results = []
    for kind in (DummyVecEnv, SubprocVecEnv):
        venv = kind([lambda: gym.make("sb3_hybrid_grpo:LostSales-v0")] * 2)
        results.append(weights(small(HybridGRPO, venv).learn(96).policy))
        venv.close()
    assert_array_equal(*results)


def test_the_pool_is_bounded_in_count_and_bytes():
    states = pool.StatePool(max_states=5, max_bytes=100)
    states.add(pool.Visit(number, None, 1, 10) for number in range(8))
    assert [visit.state for visit in states.visits] == [3, 4, 5, 6, 7]
    states.add([pool.Visit(8, None, 1, 75)])
    assert [visit.state for visit in states.visits] == [6, 7, 8]


def test_snapshots_that_leave_the_pool_are_freed():
    model = small(HybridGRPO, user_envs.Walk(), branch_steps=1).learn(16)
    model._collector.pool.max_states = 20
    gc.collect()
    before = sum(type(item) is Snapshot for item in gc.get_objects())
    model.learn(480, reset_num_timesteps=False)
    assert sum(type(item) is Snapshot for item in gc.get_objects()) - before < 50
    assert count(model.rollout_buffer.observations) == 16 * 4


leaves = st.integers() | st.text(max_size=2) | st.lists(st.floats(allow_nan=False), max_size=3).map(np.array)
trees = st.recursive(
    leaves, lambda part: st.lists(part, max_size=3) | st.tuples(part) | st.dictionaries(st.integers(0, 3), part), max_leaves=12
)


def scramble(item):
    for child in list(item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()):
        scramble(child)
    if isinstance(item, np.ndarray):
        item[...] = 7
    elif isinstance(item, list):
        item[:] = ["new", *item[1:]]
    elif isinstance(item, dict):
        item.pop(0, None)
        item["new"] = 1


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(trees)
def test_a_snapshot_undoes_any_change_and_keeps_aliases_and_cycles(tree):
    root, expected = {"tree": tree, "alias": tree}, copy.deepcopy(tree)
    holder = [root]
    holder.append(holder)
    saved = Snapshot([holder])
    scramble(root)
    assert any(item is root for item in saved.changes())
    saved.restore()
    np.testing.assert_equal(root, {"tree": expected, "alias": expected})
    assert root["tree"] is root["alias"] is tree and holder[1] is holder and not saved.changes()
