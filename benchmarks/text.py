"""A language model on Largest-v0: held-out pass@k before and after five minutes on one core."""

from statistics import mean

import gymnasium as gym
import torch as th

from benchmarks.harness import FIRST_SEED, MODEL
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import hardware, print_table
from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, evaluate_pass_at_k

SECONDS, PROMPTS = 300, 64
ALGORITHMS = {"GRPO": GRPO, "MaxRL": MaxRL, "HybridGRPO": HybridGRPO}


def scores(model):
    """:return: pass@1, pass@16, and the share of completions that name one of the three numbers"""
    formats = []

    def success(episode):
        formats.append(episode.infos[0]["rewards"]["one_of_them"])
        return episode.infos[0]["is_success"]

    passes = evaluate_pass_at_k(model, gym.make("Largest-v0", split="test"), [1, 16], PROMPTS, success=success)
    return [*passes.values(), mean(formats)]


@cached
def run(algorithm, seed, seconds):
    model = ALGORITHMS[algorithm]("CausalLMPolicy", "Largest-v0", policy_kwargs={"model": MODEL}, seed=seed, device="cpu")
    model.learn(seconds=seconds)
    return [*scores(model), model.num_timesteps, model.num_simulator_steps]


def row(name, runs):
    firsts, best_of_16, formats, completions, tokens = zip(*runs, strict=True)
    shares = [firsts, best_of_16, formats, [right / named for right, named in zip(firsts, formats, strict=True)]]
    cells = [", ".join(f"{each:.2f}" for each in share) for share in shares]
    return [name, *cells, f"{mean(completions):,.0f}", f"{mean(tokens):,.0f}"]


if __name__ == "__main__":
    th.set_num_threads(1)
    print(hardware())
    rows = [row("before training", [run("GRPO", FIRST_SEED, 0)])]
    rows += [row(name, [run(name, FIRST_SEED + place, SECONDS) for place in range(3)]) for name in ALGORITHMS]
    print_table(["", "pass@1", "pass@16", "Names one of the three", "Right, of those", "Completions", "Tokens"], rows)
