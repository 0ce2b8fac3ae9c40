"""A tiny model with a start token and a chat template."""

import torch as th
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM

from sb3_hybrid_grpo import GRPO
from sb3_hybrid_grpo.text import TextEnv
from tests.text_models import has_it

WORDS = ["<end>", "<s>", *"abcdef:"]
ROWS = [{"prompt": f"{letter}:", "letter": letter} for letter in "abcd"]
CHAT = [{"role": "user", "content": "ab"}]


def save_chatty(folder):
    """Both its tokenizer and its chat template put <s> first, as Llama's and Gemma's do."""
    th.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), bos_token_id=1, eos_token_id=0, initializer_range=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "<end>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = (
        "{{ bos_token }}{{ lead }}{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def writer(folder, learning_rate=0.02, beta=0.0, **policy_kwargs):
    env, policy_kwargs = TextEnv(ROWS, has_it, 6), {"model": folder, **policy_kwargs}
    return GRPO("CausalLMPolicy", env, policy_kwargs=policy_kwargs, learning_rate=learning_rate, beta=beta, seed=0)


@th.no_grad()
def logits(lm):
    return lm(input_ids=th.tensor([[1, 2, 3, 8]])).logits[0, -1].float().numpy()
