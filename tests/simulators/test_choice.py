"""Which way an env is branched, what the user is told, and when it is refused."""

import itertools
import re
import sys
import time
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest

from sb3_hybrid_grpo import BranchingError, check_branching
from sb3_hybrid_grpo.simulators import brancher
from tests import case_envs, user_envs
from tests.branching import assert_old_states_are_real
from tests.helpers import branches, every_step
from tests.toy_envs import Scripted


@pytest.mark.parametrize(
    "make, method, reason",
    [
        (case_envs.GoalInClassDict, "snapshots", "all of its state"),
        (user_envs.GlobalState, "snapshots", "all of its state"),
        (user_envs.CountsItsSteps, "snapshots", "all of its state"),
        (user_envs.CounterWithState, "the env's get_state and set_state", "all of its state"),
        (case_envs.GoalInRect, "replay", r"pygame.rect.Rect in self\.rect"),
        (case_envs.CachedDistance, "replay", r"CachedDistance\.distance"),
        (case_envs.OpenJobs, "replay", "set .*order"),
        (case_envs.Staffing, "replay", r"in self\.sim"),
        (user_envs.ForgetfulState, "replay", "another observation at step 1"),
        (user_envs.LateClock, "replay", r"get_state\(\) leaves out self\.time"),
        (user_envs.Diary, "replay", r"slow: the list in self\.history grows"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_auto_says_which_way_it_took_and_why(make, method, reason, capsys):
    report = check_branching(make())
    assert (report.method, report.exact) == (method, True) and re.search(reason, report.reason)
    every_step(make(), simulator="auto", verbose=1).learn(1)
    assert re.search(f"through {re.escape(method)} .exact., because .*{reason}", capsys.readouterr().out)


def test_a_window_is_no_state():
    env = gym.make("FrozenLake-v1", render_mode="rgb_array")
    env.reset()
    env.render()
    assert check_branching(env).method == "snapshots"


@pytest.mark.parametrize("requested", ["auto", "replay"])
def test_an_env_that_does_not_repeat_is_refused_with_the_cause_and_the_ways_out(requested):
    with pytest.raises(BranchingError, match=r"(?s)does not repeat.*seeds anew.*FunctionSimulator.*group_size=1") as caught:
        branches(user_envs.FreshEntropy(), simulator=requested, group_size=2).learn(16)
    assert not isinstance(caught.value, ValueError | AssertionError)
    assert branches(user_envs.FreshEntropy(), group_size=1).learn(16).num_simulator_steps == 16


@pytest.mark.parametrize(
    "make, cause", [(user_envs.Counter, r"itertools.count in self\.ticks"), (case_envs.GoalInRect, r"Rect in self\.rect")]
)
def test_snapshots_that_were_asked_for_are_refused_when_they_are_wrong(make, cause):
    with pytest.raises(BranchingError, match=f'{cause}.*simulator="replay"'):
        branches(make(), simulator="snapshot").learn(16)


def test_snapshots_that_were_asked_for_are_not_called_exact_without_proof():
    env = user_envs.Walk()
    env.unused = itertools.repeat(0), memoryview(b"")
    with pytest.warns(UserWarning, match=r"may be wrong: the itertools.repeat in self\.unused"):
        assert check_branching(env, "snapshot").exact is None


def test_a_file_that_is_read_goes_back_with_the_env(tmp_path, real_randomness):
    (tmp_path / "prices.txt").write_text("\n".join(map(str, range(1000))))
    with ExitStack() as files:
        assert assert_old_states_are_real(
            lambda: user_envs.FileReader(files.enter_context(open(tmp_path / "prices.txt")))
        ).exact


@pytest.mark.parametrize("requested", ["auto", "snapshot"])
@pytest.mark.filterwarnings("ignore:.*Walk (may be wrong|is not branched)")
def test_the_check_uses_up_no_levels(requested):
    env = user_envs.Walk()
    levels = iter(range(100))
    env.restart = lambda: setattr(env, "level", next(levels))
    branches(env, simulator=requested).learn(16)
    assert env.level == 0


def grows_an_iterator(env, action):
    if env.time == 70:
        env.late = iter(range(99))
    return (next(env.late) if env.time >= 70 else 0), env.time >= 90, False


def test_state_that_appears_late_ends_the_use_of_snapshots():
    with pytest.warns(UserWarning, match="now replayed, .* the range_iterator") as caught:
        model = every_step(Scripted(grows_an_iterator), simulator="auto", gamma=0).learn(128)
    assert len(caught) == 1 and model._holder.collector.simulator.method == "replay"
    assert model.rollout_buffer.returns.max() < 20.1


@pytest.mark.parametrize("requested", ["auto", "snapshot", "replay"])
@pytest.mark.filterwarnings("ignore:.*That rollout is dropped")
def test_an_env_that_stops_repeating_late_is_refused_then(requested, monkeypatch):
    monkeypatch.setattr(brancher, "RECHECK_INTERVAL", 32)
    env = Scripted(lambda env, action: (np.random.default_rng().random() * (env.time > 100), False, False))
    with pytest.raises(BranchingError, match="another reward"):
        branches(env, simulator=requested, group_size=2, branch_steps=1, revisits=0).learn(600)


@pytest.mark.parametrize("hidden", [None, memoryview(b"")], ids=["snapshots", "replay"])
def test_under_the_defaults_it_then_goes_on_without_branches(hidden, monkeypatch):
    monkeypatch.setattr(brancher, "RECHECK_INTERVAL", 32)
    env = Scripted(lambda env, action: (np.random.default_rng().random() * (env.time > 300), False, False))
    env.hidden = hidden
    with pytest.warns(UserWarning, match="(?s)another reward.*real steps") as caught:
        model = every_step(env, simulator="auto").learn(600)
    assert 600 <= model.num_timesteps < 608 < model.num_simulator_steps and model.group_size == 1
    assert sum("real steps" in str(each.message) for each in caught) == 1


class Counted(gym.Wrapper):
    """Counts its steps where no branch can put the number back."""

    def step(self, action):
        sys.steps += 1
        return super().step(action)


@pytest.mark.parametrize("make", [user_envs.Walk, user_envs.Diary, case_envs.Staffing, case_envs.OpenJobs])
def test_the_check_takes_under_500_steps(make, monkeypatch):
    monkeypatch.setattr(sys, "steps", 0, raising=False)
    check_branching(Counted(make()))
    assert 50 < sys.steps < 500


def test_the_report_tells_how_long_a_run_takes():
    slow = Scripted(lambda env, action: (time.sleep(0.004) or 0.0, False, False))
    report = check_branching(slow)
    assert 0.004 * 640_000 < report.run_seconds < 0.02 * 640_000
    assert re.search(r"takes about [\d,]+ µs, and a default run about \d+ (minutes|hours)\.\n", str(report))


def test_the_report_names_the_method_the_exactness_and_the_cost():
    report = check_branching(gym.make("FrozenLake-v1"))
    assert (report.env, report.method, report.exact) == ("FrozenLake-v1", "snapshots", True)
    assert 0 < report.step_seconds < 0.1 and "snapshots (exact)" in str(report)
