"""What makes two runs the same, and the mistakes that are refused before any."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import sb3_contrib

import sb3_hybrid_grpo
from sb3_hybrid_grpo import HybridGRPO, cli
from sb3_hybrid_grpo.compare import Variant
from sb3_hybrid_grpo.compare.fingerprint import fingerprint
from sb3_hybrid_grpo.zoo.budgets import budget_of
from tests.comparison_helpers import SHORT, job_of, stamps


def test_an_entry_without_a_length_has_that_of_a_bare_learn(project):
    ours, ppo = (job_of(Variant("a", algo, conf={})) for algo in ("hybrid_grpo", "ppo"))
    assert budget_of(ours.entry).is_default and budget_of(ppo.entry).timesteps == 1_000_000


def test_only_the_same_settings_are_the_same_run(project):
    def name(params=SHORT, algo="hybrid_grpo", **others):
        return job_of(Variant(str(np.random.rand()), algo, params), **others).name

    def scaled(factor):
        return SHORT | {"reward_transform": lambda rewards: factor * rewards}

    endless = {key: value for key, value in SHORT.items() if key != "n_timesteps"}
    assert name() == name(timesteps=9) == name(endless | {"branch_steps": "2"}, timesteps=320) and name(scaled(2)) == name(
        scaled(2)
    )
    names = [
        name(),
        name(SHORT | {"gamma": 0.9}),
        name(endless, timesteps=321),
        name(eval_episodes=9),
        name(curve_episodes=4),
    ]
    names += [name(scaled(2)), name(scaled(3)), name(metrics=lambda model: {"a": 1}), name({}), name({}, "grpo")]
    gym.spec("Guess-v0").kwargs["gate"] = "other"
    names.append(name())
    # The env's code, and code that it imports only as it runs.
    with open("my_envs.py", "a") as file:
        file.write("def later():\n    from physics import GRAVITY\n")
    for gravity in (9.8, 1.6):
        Path("physics.py").write_text(f"GRAVITY = {gravity}")
        sys.path_importer_cache.clear()
        names.append(name())
    assert len(set(names)) == len(names)


def test_an_edit_to_this_package_renews_the_runs_that_use_it(tmp_path, monkeypatch):
    def names():
        pairs = [("hybrid_grpo", "CartPole-v1"), ("ppo", "LostSales-v0"), ("ppo", "CartPole-v1")]
        return [job_of(Variant("a", algo, conf={}), env).name for algo, env in pairs]

    before = names()
    copy = shutil.copytree(Path(sb3_hybrid_grpo.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(sb3_hybrid_grpo, "__file__", str(copy / "__init__.py"))
    assert names() == before
    with open(copy / "maths" / "losses.py", "a") as file:
        file.write("MAX_LOG_RATIO = 1.0\n")
    assert [new == old for new, old in zip(names(), before, strict=True)] == [False, False, True]


@pytest.mark.slow
def test_an_env_in_a_plain_script_is_resumed_until_it_changes(project):
    """The script has no `if __name__ == "__main__"`, as a notebook has none."""
    call = f"compare('Guess-v0', Variant('a', 'hybrid_grpo', {SHORT}), seeds=1, out='out')"
    script = f"{Path('my_envs.py').read_text()}\nfrom sb3_hybrid_grpo.compare import *\nprint({call}.runs.score[0])\n"

    def score(text):
        return float(subprocess.run([sys.executable, "-c", text], check=True, stdout=subprocess.PIPE).stdout)

    first, before = score(script), stamps("out")
    assert score("# a comment\n" + script) == first and stamps("out") == before
    assert score(script.replace("PRIZE = 1.0", "PRIZE = 10.0")) > 5 * first and len(stamps("out")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algo hybrid-grpo", "Did you mean 'hybrid_grpo'"),
        ("--algo ppo ppo", "Two variants are called 'ppo'"),
        ("", "no algorithm"),
        ("--algo ppo --env CartPol-v1", "Did you mean: `CartPole`"),
        ("--algo ppo --gym-packages absent", "absent cannot be imported"),
        ("--algo ppo --seeds 0", "seeds='0' is not valid"),
        ("--algo ppo --jobs 0", "jobs='0' is not valid"),
        ("--algo ppo --conf absent.yml", "absent.yml: No such file"),
        ("--algo ppo --threshold 475", "must name its env"),
        ("--algo ppo --threshold CartPole=475", "Did you mean 'CartPole-v1'"),
        ("--algo ppo --threshold CartPole-v1=high", "must be a number"),
        ("--variant a", "needs an algorithm"),
        ("--variant a ppo n_step:8", "a: ppo has no option 'n_step'. Did you mean 'n_steps'"),
        ("--variant a ppo learning_rate:0,001", 'a number or "lin_START"'),
        ("--variant a ppo learning_rate:lin_0.003_0.001", 'a number or "lin_START"'),
        ("--variant a ppo ent_coef:lin_0.01", "it must be a number"),
        ("--variant a ppo use_sde:maybe", "True or False"),
        ("--variant a grpo group_size=4", "neither KEY:VALUE"),
        ("--variant a grpo group_size:many", "a: group_size='many' is not valid"),
        ("--variant a grpo defaults b.yml", "only one"),
        ("--algo ppo --out .", "holds files, but no comparison.json"),
        ("--algo ppo --out my_envs.py", "cannot be written to"),
    ],
)
def test_mistakes_are_refused_before_any_run(project, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(f"compare --env CartPole-v1 --out out {arguments}".split())
    assert not Path("out").exists()


def test_words_for_the_zoos_algorithms_mean_what_they_say():
    params = {"use_sde": "False", "normalize": "False", "ent_coef": "auto"}
    assert (
        job_of(Variant("a", "sac", params, {}), "Pendulum-v1").entry.items()
        > {"use_sde": False, "normalize": False, "ent_coef": "auto"}.items()
    )
    with pytest.raises(ValueError, match="A file goes in conf="):
        job_of(Variant("a", "ppo", "mine.yml"), "Pendulum-v1")


def test_the_engine_and_the_algorithms_library_are_watched():
    watched = job_of(Variant("a", "trpo", conf={}), "Hopper-v5").settings["other_versions"]
    assert watched == {"mujoco": mujoco.__version__, "sb3_contrib": sb3_contrib.__version__}


SCRIPT = """
import dataclasses, enum, functools, gymnasium as gym

class Kind(enum.Enum):
    EASY = 1

@dataclasses.dataclass
class Settings:
    gravity: float = 9.8

def is_edge(place, width):
    return place in {"left", "right", "top", "bottom"}

SETTINGS, MOVES, at_edge = Settings(), {"left": -1, "right": 1}, functools.partial(is_edge, width=3)

class Env(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def reset(self):
        return SETTINGS.gravity, Kind.EASY

    def step(self, action):
        return SETTINGS.gravity, at_edge(list(MOVES)[action])
"""


def test_a_scripts_objects_count_by_their_content():
    def describe(text):
        names = {"__name__": "__main__"}
        exec(text, names)
        return fingerprint({"env": names["Env"]}, HybridGRPO)[0]

    assert describe(SCRIPT) == describe(SCRIPT + "Env.action_space.sample()")
    edits = [("9.8", "1.6"), ("EASY = 1", "EASY = 2"), ("width=3", "width=4"), ("Discrete(2)", "Discrete(3)")]
    for old, new in [*edits, ('"left": -1, "right": 1', '"right": 1, "left": -1')]:
        assert describe(SCRIPT.replace(old, new)) != describe(SCRIPT)
