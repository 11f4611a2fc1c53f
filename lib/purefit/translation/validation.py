"""Scoring a model while it trains, and remembering the best."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import purefit as pf
from purefit.errors import CheckpointError, DataError
from purefit.translation import model as transformer
from purefit.translation import packing, runs, scores
from purefit.translation.config import TrainConfig
from purefit.translation.corpus import cache
from purefit.translation.packing import EOS, PAD
from purefit.translation.tokenizer import Tokenizer
from purefit.translation.translator import Translator

_TOKENS_AT_ONCE = 2048


class Validation:
    """A hook that scores the averaged weights after each epoch, for `best` to choose among them."""

    def __init__(
        self,
        texts: Sequence[tuple[str, str]],
        config: TrainConfig,
        tokenizer: Tokenizer,
        run_dir: Path,
        best: pf.hooks.Best,
        say: Callable[[str], None],
    ) -> None:
        self._config, self._tokenizer, self._say = config, tokenizer, say
        self._run_dir, self._best = run_dir, best
        self._hook = pf.hooks.validation(self._validate)
        self._sources, self._references = zip(*texts, strict=True)
        self._tokenize = scores.choose_tokenizer(self._references, config.tokenize)
        self._best_tokenize = self._tokenize
        # Teacher forcing leaves out what training would. Real translation takes every line.
        usable = [
            (list(cache.usable_pairs(tokenizer, [text], config.max_length, Counter())), text)
            for text in texts
        ]
        self._forced = sorted(
            ((found[0], text[1]) for found, text in usable if found), key=lambda x: len(x[0][1])
        )
        if not self._forced:
            raise DataError(
                f"every validation pair is blank, or longer than max_length ({config.max_length} tokens)"
            )
        if scores.are_too_short(self._references, self._tokenize) and pf.distributed.is_main():
            warnings.warn(
                "validation BLEU will be 0, and the newest checkpoint will count as the best: BLEU counts "
                f"runs of 4 tokens, and with the tokenizer {self._tokenize} no reference is that long",
                stacklevel=1,
            )

    def __call__(self, event: pf.hooks.Event) -> Any:
        return self._hook(event)

    def state_dict(self) -> dict[str, Any]:
        return {"tokenize": self._best_tokenize}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # Up to 0.3.0 the tokenizer was not saved, and "13a" was the default.
        earlier = "13a" if self._config.tokenize == "auto" else self._config.tokenize
        self._best_tokenize = saved["tokenize"] or earlier

    def _validate(self, state: pf.TrainState, epoch: int) -> dict[str, float]:
        params = pf.distributed.whole(pf.optim.averaged_params(state.opt_state))
        values = pf.distributed.on_main(lambda: self._measure(params))
        if self._best_tokenize != self._tokenize:
            self._best.score = pf.distributed.on_main(lambda: self._score_best_again(state))
            self._best_tokenize = self._tokenize
        return values

    def _score_best_again(self, state: Any) -> float:
        """Scores by two tokenizers cannot be compared, so the best checkpoint gets one by today's."""
        if self._best.step is None:
            return -math.inf
        try:
            best = runs.load(self._run_dir, self._best.step, device=state.params["embedding"].device)
        except CheckpointError:  # it was removed or damaged, so it cannot stay the best
            return -math.inf
        value = scores.bleu(best.translate(self._sources, beam=1), self._references, self._tokenize)
        self._say(
            f"BLEU now splits words by {self._tokenize}, not {self._best_tokenize}; "
            f"the best checkpoint so far, step {self._best.step:,}, scores {value:.2f}"
        )
        return value

    def _measure(self, params: Any) -> dict[str, float]:
        loss, guesses = self._teacher_forced(params)
        translations = Translator(params, self._config, self._tokenizer).translate(self._sources, beam=1)
        values = {
            "loss": loss,
            "perplexity": float(torch.tensor(loss, dtype=torch.float64).exp()),
            "forced_bleu": scores.bleu(guesses, [reference for _, reference in self._forced], self._tokenize),
            "bleu": scores.bleu(translations, self._references, self._tokenize),
        }
        sample = next(index for index, source in enumerate(self._sources) if source.strip())
        self._say(f"  {self._sources[sample]}  ->  {translations[sample]}")
        return values

    @torch.inference_mode()
    def _teacher_forced(self, params: Any) -> tuple[float, list[str]]:
        """The loss without smoothing, and the likeliest token after each prefix of each reference."""
        tally, guesses, height = pf.metrics.Tally(), [], max(1, _TOKENS_AT_ONCE // self._config.max_length)
        for start in range(0, len(self._forced), height):
            batch = packing.make_batch([[pair] for pair, _ in self._forced[start : start + height]])
            batch = pf.tree.to_device(batch, params["embedding"].device)
            logits = transformer.apply(params, self._config.model, batch.source, batch.target)
            tally.add(pf.losses.cross_entropy(logits, batch.labels, ignore_index=PAD))
            guesses += logits.argmax(-1).masked_fill(batch.labels == PAD, EOS).tolist()
        return tally.values()["loss"], self._tokenizer.decode(guesses)
