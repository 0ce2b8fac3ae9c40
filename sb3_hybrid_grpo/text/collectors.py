"""Rollouts of text. All completions are generated in one batch, and then each is played as one real step of the env."""

import math
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.collect.base import Collector, Host, Step
from sb3_hybrid_grpo.collect.episodes.judge import Judge
from sb3_hybrid_grpo.data import Episode, EpisodeGroups, Experience, Played, Rollout, Scores
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.groups import has_signal
from sb3_hybrid_grpo.maths.pass_at_k import pass_at_k
from sb3_hybrid_grpo.simulators.base import Verdict
from sb3_hybrid_grpo.text.passes import Completion, Tokens
from sb3_hybrid_grpo.vec.observations import take

# A point of the curve takes this many prompts for each episode that it asks for: their rewards are mostly 0 or 1.
PROMPTS_PER_EPISODE = 8
SAMPLES_SHOWN = 3
# Groups without signal from the start of training, after which the user hears of it.
PATIENCE = 50


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _draw_seeds(rng: np.random.Generator, count: int) -> list[int]:
    """With room for each env to add its index."""
    return rng.integers(2**31 - 2**16, size=count).tolist()


def prompts_at(venv: VecEnv, seed: int) -> Any:
    """Reset each env to the prompt of this seed plus its index."""
    venv.seed(seed)
    return venv.reset()


def as_episode(prompt: Any, text: str, reward: float, info: dict[str, Any]) -> Episode:
    return Episode(objects([prompt, prompt]), objects([str(text)]), np.array([reward], float), [info], terminated=True)


def _score_ahead(policy: Any, venv: VecEnv, seeds: Sequence[int], written: Sequence[Sequence[int]]) -> None:
    """:param written: the tokens of each completion, by seed, then by env, then within the group"""
    if venv.has_attr("score_ahead"):
        for env, of_env in enumerate(objects(written).reshape(len(seeds), venv.num_envs, -1).swapaxes(0, 1)):
            groups = zip(seeds, of_env, strict=True)
            completions = [(seed + env, policy.decode(tokens)) for seed, group in groups for tokens in group]
            venv.env_method("score_ahead", completions, indices=env)


def play(policy: Any, venv: VecEnv, seeds: Sequence[int], size: int, greedy: bool) -> tuple[list[list[Episode]], int]:
    """:return: ``size`` episodes for each env at each seed, and the tokens that they took"""
    contexts = [policy.encode(prompt) for seed in seeds for prompt in prompts_at(venv, seed)]
    limit = venv.action_space.max_new_tokens  # type: ignore[attr-defined]
    # An env for evaluation may allow other lengths than the policy's own.
    completions = policy.sample([context for context in contexts for _ in range(size)], greedy, [limit] * len(contexts) * size)
    texts = objects([policy.decode(each.tokens) for each in completions]).reshape(len(seeds), venv.num_envs, size)
    _score_ahead(policy, venv, seeds, [each.tokens for each in completions])
    groups: list[list[Episode]] = []
    for seed, of_seed in zip(seeds, texts, strict=True):
        steps = [map(as_episode, prompts_at(venv, seed), each, *venv.step(each)[1::2]) for each in of_seed.T]
        groups += map(list, zip(*steps, strict=True))
    return groups, sum(len(each.tokens) for each in completions)


class Root(NamedTuple):
    """Where the groups of one seed start: for each env, the tokens that its completions begin with."""

    seed: int
    prefixes: list[Tokens]


class Turn(NamedTuple):
    """One real step: a completion for each env."""

    root: Root
    completions: np.ndarray


class Result(NamedTuple):
    prefix: Tokens
    completion: Completion
    episode: Episode


class TextCollector(Collector):
    def __init__(self, venv: VecEnv, options: Any, host: Host) -> None:
        super().__init__(venv, options, host)
        self.policy, self.rng = host.policy(), host.rng
        self.groups_seen, self.had_signal = 0, False
        if unwrap_vec_normalize(venv) is not None:
            raise OptionError("A TextEnv cannot go under VecNormalize. Scale its rewards in their functions.")
        if venv.has_attr("longest_prompt"):
            for prompt in venv.get_attr("longest_prompt"):
                self.policy.encode(prompt)

    def begin(self, observations: Any) -> None:
        self.full, self.rounds, self.simulated_steps = False, 0, 0
        self.turns: deque[Turn] = deque()
        self.groups: list[list[Result]] = []
        self._open_groups: list[list[Result]] = [[] for _ in range(self.venv.num_envs)]

    def _roots(self, count: int) -> list[Root]:
        return [Root(seed, [()] * self.venv.num_envs) for seed in _draw_seeds(self.rng(), count)]

    def _generate(self) -> None:
        size = self.options.group_size
        roots = self._roots(math.ceil(self.options.n_steps / size))
        starts = [start for root in roots for start in zip(prompts_at(self.venv, root.seed), root.prefixes, strict=True)]
        contexts = [self.policy.encode(prompt) + prefix for prompt, prefix in starts]
        limits = [self.policy.action_space.max_new_tokens - len(prefix) for _, prefix in starts for _ in range(size)]
        completions = self.policy.sample([context for context in contexts for _ in range(size)], limits=limits)
        written = [[*starts[place // size][1], *each.tokens] for place, each in enumerate(completions)]
        _score_ahead(self.policy, self.venv, [root.seed for root in roots], written)
        # Each real step counts as one already.
        self.simulated_steps += sum(len(each.tokens) - 1 for each in completions)
        for root, of_root in zip(roots, objects(completions).reshape(len(roots), -1, size), strict=True):
            self.turns.extend(Turn(root, each) for each in of_root.T)
        self.rounds += 1

    def present(self, observations: Any) -> Any:
        if not self.turns:
            self._generate()
        return prompts_at(self.venv, self.turns[0].root.seed)

    def act(self, learner: Learner, inputs: Any, annotate: bool) -> tuple[np.ndarray, None, None]:
        root, completions = self.turns[0]
        pairs = zip(root.prefixes, completions, strict=True)
        return objects([self.policy.decode([*prefix, *each.tokens]) for prefix, each in pairs]), None, None

    def add(self, step: Step) -> None:
        root, completions = self.turns.popleft()
        episodes = map(as_episode, step.observations, step.actions, step.rewards, step.infos)
        for group, result in zip(self._open_groups, map(Result, root.prefixes, completions, episodes), strict=True):
            group.append(result)
        if len(self._open_groups[0]) == self.options.group_size:
            self._end_groups(root, self._open_groups)
            self._open_groups = [[] for _ in completions]
        self.full = not self.turns and self._has_enough()

    def _end_groups(self, root: Root, groups: list[list[Result]]) -> None:
        self.groups += groups

    def _has_enough(self) -> bool:
        return True

    @abstractmethod
    def _wins(self, group: list[Result]) -> list[Any]: ...

    def statistics(self) -> dict[str, Any]:
        """Of the completions that began at their prompts."""
        groups = [group for group in self.groups if not group[0].prefix]
        results, size = [each for group in groups for each in group], len(groups[0])
        stats: dict[str, Any] = {
            "text/mean_length": float(np.mean([len(each.completion.tokens) for each in results])),
            "text/cut_share": float(np.mean([each.completion.tokens[-1] not in self.policy.stops for each in results])),
            "text/samples": "\n\n".join(
                f"    {take(episode.observations, 0)!r:.300} → {episode.actions[0]!r} ({episode.rewards[0]:g})"
                for _, _, episode in [group[0] for group in groups[:SAMPLES_SHOWN]]
            ),
        }
        wins = [sum(map(bool, self._wins(group))) for group in groups]
        stats |= {f"text/pass@{k}": float(pass_at_k(size, wins, k).mean()) for k in (1, size)}
        scores = [each.episode.infos[0].get("rewards", {}) for each in results]
        return stats | {f"rewards/{name}": float(np.mean([each[name] for each in scores])) for name in scores[0]}

    def _warn_if_stuck(self, outcomes: np.ndarray) -> None:
        before = self.groups_seen
        self.groups_seen += len(outcomes)
        self.had_signal |= bool(outcomes.min() < outcomes.max())
        if not self.had_signal and before < PATIENCE <= self.groups_seen:
            warnings.warn(
                f"All {self.groups_seen} groups so far got the same reward, so there is nothing to learn from. "
                "Look at text/samples, and try a larger max_new_tokens, easier prompts, or a reward for the format.",
                stacklevel=2,
            )

    def _score(self, episode: Episode) -> float:
        return episode.rewards[0]

    def sampled_scores(self) -> list[tuple[float, float]]:
        self._ended = []
        return [(self._score(each.episode), 1) for group in self.groups for each in group if not each.prefix]

    def greedy_scores(self, episodes: int, rng: np.random.Generator) -> Scores:
        seeds = _draw_seeds(rng, math.ceil(episodes * PROMPTS_PER_EPISODE / self.venv.num_envs))
        groups, tokens = play(self.policy, self.venv, seeds, 1, greedy=True)
        return Scores(np.array([self._score(group[0]) for group in groups]), np.ones(len(groups)), tokens)


def _states(completions: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(("completion", "position"), np.broadcast_arrays(completions, positions), strict=True))


class EpisodeTexts(TextCollector):
    """For GRPO and MaxRL: a completion is an episode, and a token a step."""

    def begin(self, observations: Any) -> None:
        super().begin(observations)
        self.judge, self.played = Judge(self.options), dict[Completion, Played]()

    def _end_groups(self, root: Root, groups: list[list[Result]]) -> None:
        super()._end_groups(root, groups)
        for _, completion, episode in (each for group in groups for each in group):
            states = _states(objects([completion]), np.arange(len(completion.tokens)))
            self.played[completion] = Played(states, np.reshape(completion.tokens, (-1, 1, 1)), *self.judge(episode))

    def _score(self, episode: Episode) -> float:
        return self.judge(episode)[0]

    def _record(self) -> EpisodeGroups:
        groups = [[self.played[each.completion] for each in group] for group in self.groups]
        return EpisodeGroups(groups, self.policy.action_space.max_new_tokens)

    def _has_enough(self) -> bool:
        options = self.options
        useful = has_signal(self._record().outcomes).sum() * options.group_size
        return (
            not options.dynamic_sampling
            or useful >= options.n_steps * self.venv.num_envs
            or self.rounds > options.max_resamples
        )

    def _wins(self, group: list[Result]) -> list[Any]:
        return [self.played[each.completion].won for each in group]

    def finish(self, learner: Learner, rng: np.random.Generator) -> EpisodeGroups:
        self._warn_if_stuck((record := self._record()).outcomes)
        return record


class BranchTexts(TextCollector):
    """For HybridGRPO: a completion is a branch. Some groups start at prompts, the others within earlier completions."""

    def __init__(self, venv: VecEnv, options: Any, host: Host) -> None:
        super().__init__(venv, options, host)
        self.pool: list[Root] = []

    def verdict(self, observations: Any) -> Verdict:
        return Verdict("prefixes of completions", True, "a language model is its own simulator", "", replays=False)

    def _roots(self, count: int) -> list[Root]:
        """Only the last rollout's prefixes are taken, so that the policy is still likely to write them."""
        pool, self.pool = self.pool, []
        revisits = min(count - math.ceil(count / (1 + self.options.revisits)), len(pool))
        return super()._roots(count - revisits) + [pool[place] for place in self.rng().choice(len(pool), revisits, False)]

    def _end_groups(self, root: Root, groups: list[list[Result]]) -> None:
        super()._end_groups(root, groups)
        if any(root.prefixes):
            return
        for results in zip(*groups, strict=True):
            written = [each.completion.tokens for each in results]
            prefixes = [tuple(tokens[: self.rng().integers(1, len(tokens))]) if len(tokens) > 1 else () for tokens in written]
            if any(prefixes):
                self.pool.append(Root(root.seed, prefixes))

    def _wins(self, group: list[Result]) -> list[Any]:
        return [each.episode.infos[0].get("is_success") for each in group]

    def finish(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        results = [each for group in self.groups for each in group]
        lengths, earned = np.transpose([(len(each.completion.tokens), each.episode.rewards[0]) for each in results])
        self._warn_if_stuck(earned.reshape(len(self.groups), -1))
        depths = np.arange(int(lengths.max()))[:, None]
        states, taken = _states(objects([each.completion for each in results]), depths), depths < lengths
        actions, dones = np.zeros((*taken.shape, 1), np.int64), depths >= lengths - 1
        actions.swapaxes(0, 1)[taken.T, 0] = np.concatenate([each.completion.tokens for each in results])
        last = take(states, -1)
        return Rollout(
            None, branches=Experience(states, actions, earned * (dones & taken), dones, dones & False, last, last, taken)
        )
