"""Three small envs, registered when the package is imported."""

import gymnasium as gym

gym.register("LostSales-v0", entry_point="sb3_hybrid_grpo.envs.lost_sales:LostSalesEnv", max_episode_steps=1000)
gym.register("Maze-v0", entry_point="sb3_hybrid_grpo.envs.maze:MazeEnv", max_episode_steps=64)
gym.register("Largest-v0", entry_point="sb3_hybrid_grpo.text.largest:LargestEnv")
