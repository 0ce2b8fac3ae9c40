"""The rollouts of GRPO and MaxRL: whole episodes, each judged as it ends."""
