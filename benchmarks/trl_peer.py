"""Beside TRL's GRPOTrainer: the same update from the same completions."""

import re
import tempfile

import peft
import torch as th
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

from benchmarks.harness import FIRST_SEED
from benchmarks.harness.measuring import print_table, run_parts
from sb3_hybrid_grpo import GRPO
from sb3_hybrid_grpo.text import TextEnv
from sb3_hybrid_grpo.text.loading import LORA

GROUP, COMPLETIONS, RATE = 8, 32, 0.3
ROWS = [{"prompt": prompt, "letter": prompt[-2]} for prompt in ("a:", "fb:", "ffc:", "fffd:")]


def save_tiny(folder):
    """A random model that writes single letters. Its window is shorter than a prompt with its completion."""
    th.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 32, "sliding_window": 4}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MistralConfig(**sizes, bos_token_id=None, eos_token_id=0, initializer_range=0.2)
    MistralForCausalLM(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({token: place for place, token in enumerate(["<end>", *"abcdef:"])}, "<end>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return folder


def trainer_of(folder, reward, rollout_func=None, **settings):
    shared = {"num_generations": GROUP, "per_device_train_batch_size": COMPLETIONS, "lr_scheduler_type": "constant"}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "disable_dropout": True}
    config = trl.GRPOConfig(folder, **shared, **plain, **quiet, **settings)
    adapters = peft.LoraConfig(**LORA)
    return trl.GRPOTrainer(folder, reward, config, Dataset.from_list(ROWS), peft_config=adapters, rollout_func=rollout_func)


def adapters_of(lm):
    return {name: parameter.detach().clone() for name, parameter in lm.named_parameters() if "lora_" in name}


def differences(folder, loss_type, level, beta):
    """Two steps of plain gradient descent on one batch, so that the second has ratios to clip."""
    shared = {"loss_type": loss_type, "beta": beta, "learning_rate": RATE, "max_grad_norm": 1e9, "seed": FIRST_SEED}
    model = GRPO(
        *("CausalLMPolicy", TextEnv(ROWS, lambda completion, letter: float(letter in completion), 6)),
        **{"policy_kwargs": {"model": folder, "optimizer_class": th.optim.SGD}, "n_epochs": 2, **shared},
        importance_sampling_level={"token": "step", "sequence": "episode"}[level],
    )
    for name, parameter in model.policy.named_parameters():
        if "lora_B" in name:  # Away from the reference, and from a gradient of 0 for lora_A.
            parameter.detach().normal_(std=0.05)
    start, rewards = adapters_of(model.policy.lm), []
    model.learn(COMPLETIONS, lambda names, _: rewards.append(float(names["rewards"][0])) or True)
    states, logs = model.rollout_buffer.observations, model.logger.name_to_value
    completions = states["completion"][states["position"] == 0]
    given = {
        "prompt_ids": [list(each.context) for each in completions],
        "completion_ids": [each.tokens for each in completions],
        "logprobs": [each.log_probs for each in completions],
    }
    settings = {"max_completion_length": 6, "num_iterations": 2, "max_steps": 2, "optim": "sgd"}
    settings |= {"importance_sampling_level": level, "use_bias_correction_kl": False}
    trainer = trainer_of(folder, lambda **_: rewards, lambda *_: given, **settings, **shared)
    trainer.model.load_state_dict(start, strict=False)
    trainer.train()
    ours, theirs = (
        th.cat([(each[name] - start[name]).ravel() for name in start])
        for each in map(adapters_of, (model.policy.lm, trainer.model))
    )
    error, loss = float((ours - theirs).norm() / theirs.norm()), trainer.state.log_history[1]["loss"]
    assert error < 1e-3 and abs(logs["train/loss"] - loss) < 1e-4, (error, logs["train/loss"], loss)
    return [f"{logs['train/loss']:.6f}", f"{loss:.6f}", f"{logs['train/clip_fraction']:.2f}", f"{error:.0e}"]


def agreement():
    cases = [(kind, "token", beta) for kind in ("grpo", "dapo", "dr_grpo") for beta in (0.0, 0.1)]
    cases.append(("grpo", "sequence", 0.0))
    with tempfile.TemporaryDirectory() as folder:
        rows = [[*case, *differences(save_tiny(folder), *case)] for case in cases]
    print_table(["loss_type", "Ratio", "beta", "Our second loss", "TRL's", "Clipped", "Relative error of the update"], rows)


def letters_first(completions, letter, **kwargs):
    """A reward for the format, in the manner of TRL's documentation."""
    return [float(bool(re.match(f"^[a-f]*{wanted}", each))) for each, wanted in zip(completions, letter, strict=True)]


def rewards():
    """TRL generates and scores, and our env then scores the same completions with the same function."""
    calls = []

    def noted(**arguments):
        calls.append((arguments, letters_first(**arguments)))
        return calls[-1][1]

    with tempfile.TemporaryDirectory() as folder:
        trainer_of(save_tiny(folder), noted, max_completion_length=6, max_steps=1).train()
    ((arguments, theirs),), env, ours = calls, TextEnv(ROWS, letters_first), []
    for prompt, completion in zip(arguments["prompts"], arguments["completions"], strict=True):
        env.reset(seed=[row["prompt"] for row in ROWS].index(prompt))
        ours.append(env.step(completion)[1])
    assert ours == theirs
    print_table(["Completions", "Our rewards' sum", "TRL's"], [[len(ours), sum(ours), sum(theirs)]])


if __name__ == "__main__":
    th.set_num_threads(1)
    print(f"TRL {trl.__version__}")
    run_parts(agreement, rewards)
