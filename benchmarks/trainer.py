"""`fit` beside the Hugging Face Trainer: distilgpt2 with LoRA on Multi30k's English, with a padding collator.

Both sides take the same batches with dropout off, each in a new process with empty compiler caches, so their
weights must agree. Speed leaves out the first updates, in which `fit` compiles. Memory is the most that the
process has held, less what it held after its imports, so it includes the model and the compiler.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import datasets
import peft
import torch
import transformers as hf
import tyro

import purefit as pf
from benchmarks.memory import resident
from benchmarks.peers.turns import caches_in

NAME, TOLERANCE = "distilbert/distilgpt2", 1e-5
RATE = 5e-5  # the Trainer's default. Adam turns rounding into a difference that grows with the rate.
UNTIMED = 5  # updates


class Settings(NamedTuple):
    data: Path
    updates: int
    batch_size: int
    micro_batches: int
    compile: bool


class Result(NamedTuple):
    first: dict
    last: dict
    starting: float  # seconds until the end of the untimed updates
    tokens_per_second: float
    peak: int


def by_purefit(net, data, collator, settings, tick):
    run = pf.fit(
        net,
        pf.optim.chain(pf.optim.clip_by_global_norm(1.0), pf.optim.adamw(RATE, weight_decay=0.0)),
        "model",
        data,
        steps=settings.updates,
        batch_size=settings.batch_size,
        micro_batches=settings.micro_batches,
        shuffle=False,
        loader={"collate_fn": collator},
        compile=settings.compile,
        hooks=[lambda event: tick() if isinstance(event, pf.hooks.BatchEnd) else None],
        progress=False,
    )
    assert run.compiled == settings.compile
    return run.module()


def by_trainer(net, data, collator, settings, tick):
    class Clock(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            tick()

    # The Trainer cannot tell from GPT-2's name that it shifts its labels, and would count too many.
    net.get_base_model().loss_type = "ForCausalLM"
    arguments = hf.TrainingArguments(
        "trainer",
        max_steps=settings.updates,
        per_device_train_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.micro_batches,
        train_sampling_strategy="sequential",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = hf.Trainer(net, arguments, collator, data, callbacks=[Clock()])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return net


def trained_weights(net):
    return {name: x.detach().numpy().copy() for name, x in net.named_parameters() if x.requires_grad}


def measure(train, settings: Settings, folder: str) -> Result:
    os.chdir(folder)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    _ = pf.fit, hf.Trainer, hf.GPT2LMHeadModel  # both libraries import lazily
    before = resident("VmRSS")

    tokenizer = hf.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    each = settings.batch_size * settings.micro_batches
    tokens = tokenizer(
        (settings.data / "train.en").read_text("utf-8").splitlines()[: settings.updates * each]
    )
    torch.manual_seed(0)
    net = hf.AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    net = peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, fan_in_fan_out=True))

    first, times = trained_weights(net), [time.perf_counter()]
    data, collator = (
        datasets.Dataset.from_dict(tokens),
        hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trained = train(net, data, collator, settings, lambda: times.append(time.perf_counter()))
    assert len(times) == settings.updates + 1
    speed = sum(map(len, tokens["input_ids"][UNTIMED * each :])) / (times[-1] - times[UNTIMED])
    return Result(
        first, trained_weights(trained), times[UNTIMED] - times[0], speed, resident("VmHWM") - before
    )


def in_new_process(train, settings: Settings) -> Result:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, caches_in(folder)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(measure, train, settings, folder).result()


def distance(one: dict, other: dict) -> float:
    return max(float(abs(one[name] - other[name]).max()) for name in one)


def main(data: Path, updates: int = 20, batch_size: int = 16, micro_batches: int = 2, compile: bool = True):
    """Print both sides' speed and memory, and fail if their weights differ.

    Args:
        data: A folder with Multi30k's train.en.
        updates: More than five.
        batch_size: Sentences in a micro-batch.
        micro_batches: In an update.
        compile: For `fit`.
    """
    if updates <= UNTIMED:
        raise SystemExit(f"the first {UNTIMED} updates are not timed, so ask for more")
    settings = Settings(data.resolve(), updates, batch_size, micro_batches, compile)
    ours, theirs = (in_new_process(train, settings) for train in (by_purefit, by_trainer))

    print(f"| | first {UNTIMED} updates | tokens a second after them | peak memory |\n|---|---|---|---|")
    for name, one in ("Trainer", theirs), ("purefit", ours):
        print(f"| {name} | {one.starting:.1f} s | {one.tokens_per_second:,.0f} | {one.peak / 1e6:,.0f} MB |")
    ratios = [mine / other for mine, other in zip(ours[2:], theirs[2:], strict=True)]
    print("| ratio |", *(f"{ratio:.2f}\N{MULTIPLICATION SIGN} |" for ratio in ratios))
    apart, moved = distance(ours.last, theirs.last), distance(theirs.last, theirs.first)
    print(f"\nIn {updates} updates, weights moved by up to {moved:.1e}, and differ by up to {apart:.1e}.")
    if not apart <= TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    tyro.cli(main)
