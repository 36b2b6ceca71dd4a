"""A tiny random model in a folder, with a byte-level tokenizer and a chat template."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|end|>"
END_ID = 256
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CONFIG = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": END_ID,
}


def perturb_vectors(model):
    """transformers starts biases at zero and norms at one, which would hide a mistake in either."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("bias")):
            tensor.add_(torch.randn_like(tensor) * 0.3)


def write(folder, seed=0, reverse_vocabulary=False, family="llama", edit=None, shard_size="1GB", **config):
    """Writes a model whose greedy completions soon fall into loops, in which the suffix drafter's tokens are accepted.

    `edit` is called with the transformers model, and may change its weights.
    """
    write_tokenizer(folder, reverse_vocabulary)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **CONFIG | config))
        if edit:
            edit(model)
        model.bfloat16().save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_tokenizer(folder, reverse_vocabulary=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse_vocabulary)
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|start|>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE).save_pretrained(folder)
