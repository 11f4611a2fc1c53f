"""Fine-tune distilgpt2 with LoRA on Multi30k's English, compiled, and generate from the result.

Needs `transformers`, `peft` and `datasets`.
"""

from pathlib import Path

import datasets
import peft
import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import purefit as pf

NAME, PROMPTS = "distilbert/distilgpt2", ("A man", "Two dogs", "A little girl in")


def main(data: Path, steps: int = 200, compile: bool = True, adapter: Path | None = None):
    """Print the validation loss and a few continuations, before training and after it.

    Args:
        data: A folder with Multi30k's train.en and val.en.
        steps: Updates, each of 32 sentences.
        compile: Compile the step.
        adapter: A folder to save the trained adapter in.
    """
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token

    def tokenized(name):
        lines = (data / name).read_text("utf-8").splitlines()
        tokens = tokenizer([line + tokenizer.eos_token for line in lines])
        return datasets.Dataset.from_dict({**tokens, "labels": tokens["input_ids"]})

    train, valid = tokenized("train.en"), tokenized("val.en")
    # It pads the labels with -100. DataCollatorForLanguageModeling would take a sentence's end for padding.
    batching = {"batch_size": 16, "loader": {"collate_fn": DataCollatorForSeq2Seq(tokenizer)}}

    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    net = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)
    net.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    def show(module, loss):
        print(f"validation loss {loss:.3f}")
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt").to(module.device)
            tokens = module.generate(**inputs, max_new_tokens=20, pad_token_id=tokenizer.pad_token_id)
            print(" ", repr(tokenizer.decode(tokens[0], skip_special_tokens=True)))

    show(net, pf.evaluate(net, "model", valid, **batching)["loss"])

    optimizer = pf.optim.chain(pf.optim.clip_by_global_norm(1.0), pf.optim.adamw(1e-3))
    run = pf.fit(
        net, optimizer, "model", train, valid, steps=steps, micro_batches=2, compile=compile, **batching
    )

    show(trained := run.module(), run.history[-1]["val_loss"])
    if adapter is not None:
        trained.save_pretrained(adapter)


if __name__ == "__main__":
    tyro.cli(main)
