"""MaxRL with a critic in the maze, with pass@k curves for TensorBoard under runs/maze."""

from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import MaxRL, PassAtKCallback, evaluate_pass_at_k

eval_env = make_vec_env("Maze-v0", n_envs=50)
model = MaxRL(
    "MlpPolicy", make_vec_env("Maze-v0", n_envs=8), critic=True, success="is_success", seed=0, tensorboard_log="runs/maze"
)
print(f"pass@8 before: {evaluate_pass_at_k(model, eval_env, k=8, n_starts=200)[8]:.2f}")
model.learn(60_000, PassAtKCallback(eval_env, k=[1, 8], eval_freq=2500, n_starts=100))
print(f"pass@8 after: {evaluate_pass_at_k(model, eval_env, k=8, n_starts=200)[8]:.2f}")
