"""Tiny language models, built from a config, and a task that they can learn."""

import torch as th
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, Lfm2Config, LlamaConfig, MistralConfig, PreTrainedTokenizerFast

from sb3_hybrid_grpo.text import TextEnv

LETTERS = "abcdef:"
SIZES = {
    "vocab_size": len(LETTERS) + 1,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
SIZES |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32}
DECODER = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2}
CONFIGS = {
    "rotary": lambda: LlamaConfig(**DECODER, attention_dropout=0.3),
    "absolute positions and dropout": lambda: GPT2Config(**SIZES),
    "sliding window": lambda: MistralConfig(**DECODER, sliding_window=4),
    "convolutions": lambda: Lfm2Config(**DECODER, layer_types=["conv", "full_attention"]),
}
ROWS = [{"prompt": f"{'f' * place}{letter}:", "letter": letter} for place, letter in enumerate("abcd")]


def save_tiny(folder, kind="rotary", eos_token="<end>"):
    """Its tokenizer has no pad token, as GPT-2's has none."""
    th.manual_seed(0)
    config = CONFIGS[kind]()
    config.eos_token_id = eos_token and 0
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({token: place for place, token in enumerate(["<end>", *LETTERS])}, "<end>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos_token, chat_template=template).save_pretrained(folder)
    return str(folder)


def has_it(completion, letter):
    return float(letter in completion)


def repeats_it(completion, letter):
    return float(completion[:1] == letter)


def writer(algorithm, folder, env=None, policy_kwargs=None, **options):
    options = {"seed": 0, "learning_rate": 0.003, "group_size": 8} | options
    return algorithm(
        "CausalLMPolicy", env or TextEnv(ROWS, has_it, 6), policy_kwargs={"model": folder, **(policy_kwargs or {})}, **options
    )
