"""From a plant and its PID to a better controller, a report and a C file, all under runs/demo."""

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo import HybridGRPO


class Oven(gym.Env):
    """Hold 180 °C for 50 minutes, while cold trays go in. The element takes a few minutes to warm up."""

    observation_space = gym.spaces.Box(0, 400, (2,))  # °C, and the kilograms of the load
    action_space = gym.spaces.Box(0, 5000, (1,))  # watts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.celsius, self.load, self.element, self.minute = self.np_random.uniform(165, 180), 2.0, 2000.0, 0
        return np.float32([self.celsius, self.load]), {}

    def step(self, action):
        self.element += 0.5 * (float(action[0]) - self.element)
        self.celsius += self.element / 250 - (0.03 + 0.01 * self.load) * (self.celsius - 20)
        if self.np_random.random() < 0.1:
            self.load = self.np_random.uniform(0, 6)
        self.minute += 1
        info = {"overheat": max(self.celsius - 186, 0)}
        return np.float32([self.celsius, self.load]), -abs(self.celsius - 180), False, self.minute == 50, info


class PID:
    def __init__(self, kp, ki, kd):
        self.kp, self.ki, self.kd = kp, ki, kd
        self.reset()

    def reset(self):
        self.integral, self.last = 0.0, None

    def __call__(self, observation):
        error = 180 - observation[0]
        change = 0 if self.last is None else error - self.last
        self.integral, self.last = self.integral + error, error
        return 2000 + self.kp * error + self.ki * self.integral + self.kd * change


model = HybridGRPO(
    "MlpPolicy",
    Oven(),
    controller=PID(kp=80.0, ki=8.0, kd=0.0),
    tune=["kp", "ki", "kd"],
    limits={"overheat": 10},
    seed=0,
    tensorboard_log="runs/demo",
)
model.learn(simulator_steps=12_000, progress_bar=True)

report = model.evaluate(Oven())
print(report)
print(f"The return before: {report.mean - report.gain:.1f} and after: {report.mean:.1f}")
print("The tuned gains:", {name: round(value, 1) for name, value in model.tuned.items()})

report.save("runs/demo/report")
model.export("runs/demo/oven.c")
model.save("runs/demo/oven")
print(
    "Open runs/demo/report/report.html, and deploy runs/demo/oven.c. For the curves: .venv/bin/tensorboard --logdir runs/demo"
)
