"""The model that trains is the one that was named, and is sampled rightly or refused."""

import shutil

import peft
import pytest
import torch as th
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from sb3_hybrid_grpo import GRPO, OptionError
from tests.helpers import weights
from tests.text.chatty import WORDS, logits, writer


def same_logits(one, other):
    return logits(one) == pytest.approx(logits(other), abs=1e-3)


@pytest.mark.parametrize("lora", [True, False, None])
def test_training_goes_on_from_exported_adapters_which_are_then_the_reference(chatty, tmp_path, lora):
    first = writer(chatty).learn(96).policy
    first.save_pretrained(tmp_path)
    second = writer(str(tmp_path), beta=0.1, lora=lora)
    assert same_logits(second.policy.lm, first.lm) and same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), first.lm)
    assert not same_logits(second.learn(32).policy.lm, first.lm)
    with second.policy.reference() as reference:
        assert same_logits(reference, first.lm)


def test_adapters_need_no_tokenizer_and_keep_their_rank(chatty, tmp_path):
    writer(chatty, lora={"r": 4}).policy.lm.save_pretrained(tmp_path)
    assert writer(str(tmp_path), lora={"r": 4}).policy.encode("a") == (1, 2)
    with pytest.raises(OptionError, match=r"holds adapters with .'r': 4"):
        writer(str(tmp_path), lora={"r": 8})


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_1", "olora"])
def test_adapters_that_change_the_base_weights(chatty, tmp_path, start):
    model = writer(chatty, beta=0.1, lora={"init_lora_weights": start, "r": 4}).learn(64)
    with model.policy.reference() as reference:
        assert same_logits(reference, AutoModelForCausalLM.from_pretrained(chatty))
    model.save(tmp_path / "model")
    model.policy.save_pretrained(tmp_path / "export")
    for lm in (GRPO.load(tmp_path / "model").policy.lm, AutoModelForCausalLM.from_pretrained(tmp_path / "export")):
        assert same_logits(lm, model.policy.lm)
    before = logits(model.policy.lm)
    assert logits(model.learn(32).policy.lm) != pytest.approx(before, abs=1e-3)


def test_a_lora_config_with_trainable_tokens(chatty, tmp_path):
    model = writer(chatty, lora=peft.LoraConfig(r=4, task_type="CAUSAL_LM", trainable_token_indices=[2, 8]))
    (tokens,) = (each for name, each in model.policy.named_parameters() if "trainable_tokens_delta" in name)
    before = tokens.detach().clone()
    model.learn(64).save(tmp_path / "model")
    assert not th.equal(tokens, before) and model.policy.lm.peft_config["default"].r == 4
    assert same_logits(GRPO.load(tmp_path / "model").policy.lm, model.policy.lm)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_steps_on_all_weights_count_in_any_dtype(chatty, dtype):
    with pytest.warns(UserWarning, match=f"kept in float32.*torch.{dtype}"):
        model = writer(chatty, 1e-6, lora=False, model_kwargs={"dtype": dtype})
    before = weights(model.policy.lm)
    assert (weights(model.learn(96).policy.lm) != before).mean() > 0.9


def test_torch_dtype_and_subfolder_count_as_in_transformers(chatty, tmp_path):
    shutil.copytree(chatty, tmp_path / "inner")
    policy = writer(str(tmp_path), model_kwargs={"torch_dtype": "bfloat16", "subfolder": "inner"}).learn(32).policy
    assert policy.lm.get_input_embeddings().weight.dtype == th.bfloat16 and policy.encode("a") == (1, 2)


SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
ATTENTION = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}
ARCHITECTURES = {
    "mamba": lambda: transformers.MambaConfig(**SIZES),
    "llama4": lambda: transformers.Llama4TextConfig(**ATTENTION, intermediate_size_mlp=32, num_local_experts=2),
    "gemma3n": lambda: transformers.Gemma3nTextConfig(
        **ATTENTION,
        **{"vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0},
        **{"layer_types": ["sliding_attention", "full_attention"], "activation_sparsity_pattern": [0.0, 0.0]},
    ),
}


def saved(kind, chatty, folder):
    th.manual_seed(0)
    AutoModelForCausalLM.from_config(ARCHITECTURES[kind]()).save_pretrained(folder)
    AutoTokenizer.from_pretrained(chatty).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_unusual_architecture_is_sampled_rightly(kind, chatty, tmp_path):
    model = writer(saved(kind, chatty, tmp_path), lora=False).learn(32)
    for each in model.policy.sample([(1, 2, 3, 4, 5, 8), (1, 8), (1, 8)]):
        plain = model.policy.lm(input_ids=th.tensor([[*each.context, *each.tokens[:-1]]])).logits[0, len(each.context) - 1 :]
        assert each.log_probs == pytest.approx(plain.log_softmax(1)[range(len(plain)), each.tokens].tolist(), abs=1e-3)


def test_a_model_that_ignores_the_padding_is_refused(chatty, monkeypatch):
    forward = transformers.LlamaModel.forward

    def unmasked(self, attention_mask, **others):
        return forward(self, attention_mask=None if attention_mask is None else th.ones_like(attention_mask), **others)

    monkeypatch.setattr(transformers.LlamaModel, "forward", unmasked)
    with pytest.raises(OptionError, match=r"cannot be sampled.*differ from those of a plain forward pass"):
        writer(chatty)


def test_layers_that_peft_refuses_are_explained(chatty, tmp_path):
    with pytest.raises(OptionError, match="target_modules"):
        writer(saved("mamba", chatty, tmp_path))
