"""The real trajectory, as PPO collects it."""

from typing import Any

import numpy as np

from sb3_hybrid_grpo.collect.base import Collector, Step, read_signal
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.data import Experience, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.distributions import held
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.vec.normalization import Normalization, Normalizers
from sb3_hybrid_grpo.vec.observations import Observations, as_batch, stack


class RealCollector(Collector[HybridOptions, Rollout]):
    _noise: np.ndarray | None = None

    def open(self, options: HybridOptions, will_reset: bool) -> None:
        super().open(options, will_reset)
        shows_statistics = self.host.estimator().remembers and not isinstance(self.venv, ControlledEnv)
        self._normalizers = Normalizers(self.venv) if shows_statistics else None

    def act(self, learner: Learner, inputs: Observations, annotate: bool) -> tuple[np.ndarray, Any, Any]:
        if not self.settings.noise_hold:
            return super().act(learner, inputs, annotate)
        sampler, rng = learner.distribution(inputs), self.host.rng()
        noise = sampler.noise(rng, self.venv.num_envs)
        self._noise = noise if self._noise is None else held(np.stack([self._noise, noise]), self.settings.noise_hold, rng)[1]
        actions = sampler.squash(sampler.sample(self._noise))
        values = log_probs = None
        if annotate:
            values = learner.as_tensors(learner.values(inputs)[:, None])
            log_probs = learner.as_tensors(learner.log_probs(inputs, actions[:, None])[:, 0])
        return actions.reshape(-1, *(self.venv.action_space.shape or ())), values, log_probs

    def begin(self, observations: Observations) -> None:
        self.full = False
        self.steps: list[Step] = []
        self._taken: list[np.ndarray] = []
        self._signals: dict[str, list[np.ndarray]] = {key: [] for key in self.signal_keys}
        self.normalizations: list[Normalization] = []
        self._note_normalization()

    def _note_normalization(self) -> None:
        normalization = None if self._normalizers is None else self._normalizers.read()
        if normalization is not None:
            self.normalizations.append(normalization)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self._note_normalization()
        if self.batched:
            self._taken.append(self.batched.taken)
        for key, rows in self._signals.items():
            rows.append(read_signal(self.venv, step.infos, key))
        self.full = len(self.steps) >= self.settings.n_steps and (not self._taken or bool(np.any(self._taken)))

    def finish(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        return Rollout(self.real_experience(), normalizations=self.normalizations)

    def real_experience(self) -> Experience:
        steps = self.steps
        dones = np.array([step.dones for step in steps], dtype=bool)
        truncated, finals = np.zeros_like(dones), []
        for step, env in np.argwhere([getattr(step.infos, "truncated", step.dones) for step in steps]):
            info = steps[step].infos[env]
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                truncated[step, env] = True
                finals.append(info["terminal_observation"])
        return Experience(
            stack([step.inputs for step in steps]),
            np.array([step.actions for step in steps]).reshape(*dones.shape, -1),
            np.array([step.rewards for step in steps]),
            dones,
            truncated,
            as_batch(finals, self.venv.observation_space),
            steps[-1].next_observations,
            taken=np.array(self._taken) if self.batched else None,
            signals={key: np.array(rows) for key, rows in self._signals.items()},
        )
