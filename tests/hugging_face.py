"""Tiny random models of transformers, a tokenizer, and examples for each task."""

import functools
import random
from typing import NamedTuple

import peft
import tokenizers
import torch
import transformers as hf

WORDS = ["[PAD]", "[MASK]", *"abcdefghi"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
DECODER = {**SIZES, **TOKENS, "intermediate_size": 8, "num_key_value_heads": 1}


@functools.cache
def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]")


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[2:], k=draw.randint(2, 7))) for _ in range(count)]


def gpt2():
    rates = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(**SIZES, **TOKENS, **rates, n_positions=64, initializer_range=0.3)
    )


def lora():
    settings = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def prompted():
    return peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, initializer_range=0.3))


def mixtral():
    routing = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, **routing))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    )


def bert(head, **settings):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    return getattr(hf, f"BertFor{head}")(hf.BertConfig(**SIZES, intermediate_size=8, **rates, **settings))


def built(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def _shifted(ids):
    return ids, len(ids) - 1


def _some(ids, classes):
    return [-100 if x % 3 == 0 else x % classes for x in ids], sum(x % 3 > 0 for x in ids)


class Task(NamedTuple):
    make: object
    label: object  # from an example's tokens to its labels, and to the number of those that count


TASKS = {
    "causal": Task(gpt2, _shifted),
    "llama": Task(llama, _shifted),
    "lora": Task(lora, _shifted),
    "prompt tuning": Task(prompted, lambda ids: (ids, len(ids))),  # the prompt predicts the first
    "masked": Task(lambda: bert("MaskedLM"), lambda ids: _some(ids, len(WORDS))),
    "seq2seq": Task(t5, lambda ids: (ids[:0:-1], len(ids) - 1)),
    "tokens": Task(lambda: bert("TokenClassification", num_labels=3), lambda ids: _some(ids, 3)),
    "classes": Task(lambda: bert("SequenceClassification", num_labels=3), lambda ids: (ids[0] % 3, 1)),
    "regression": Task(lambda: bert("SequenceClassification", num_labels=1), lambda ids: (ids[0] / 4, 1)),
    "several labels": Task(
        lambda: bert("SequenceClassification", num_labels=2),
        lambda ids: ([float(x % 2) for x in ids[:2]], 1),
    ),
}


def collated(task, texts):
    """A padded batch, and the number of its labels that count."""
    batch = tokenizer()(texts, padding=True, return_tensors="pt")
    labels, counts = zip(*map(TASKS[task].label, tokenizer()(texts)["input_ids"]), strict=True)
    rows = [torch.tensor(one) for one in labels]
    batch["labels"] = (
        torch.nn.utils.rnn.pad_sequence(rows, True, padding_value=-100) if rows[0].ndim else torch.stack(rows)
    )
    return batch, sum(counts)
