"""Tiny models of Hugging Face architectures with random weights, and data for them."""

import peft
import torch
import transformers

VOCABULARY_SIZE = 30


def build_gpt2(**options):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE,
        n_positions=8,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
        **options,
    )
    return transformers.GPT2LMHeadModel(config)


def build_mixtral(**options):
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY_SIZE,
        num_hidden_layers=1,
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_key_value_heads=2,
        **options,
    )
    return transformers.MixtralForCausalLM(config)


def add_lora(model, target_modules=("c_attn",), is_trained=True, **options):
    """An untrained adapter has B = 0, so it does not change the model's output."""
    options.setdefault("fan_in_fan_out", "c_attn" in target_modules)
    config = peft.LoraConfig(r=2, target_modules=list(target_modules), **options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if is_trained and "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    return model


def generate_text_items(count):
    return [{"input_ids": row, "labels": row} for row in torch.randint(1, VOCABULARY_SIZE, (count, 8))]
