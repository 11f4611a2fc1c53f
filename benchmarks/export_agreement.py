"""The share of sentences on which CTranslate2's greedy output from an exported model equals purefit's."""

import tempfile
from pathlib import Path

import ctranslate2
import tokenizers
import tyro

from purefit import translation
from purefit.translation.corpus import reading


def main(run_dir: Path, source: Path, /) -> None:
    """Print the count.

    Args:
        run_dir: A folder that `purefit train` made.
        source: Sentences to translate.
    """
    ours, sentences = translation.load(run_dir), list(reading.lines(source))
    with tempfile.TemporaryDirectory() as folder:
        translation.export(ours, folder)
        tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        inputs = [encoding.tokens for encoding in tokenizer.encode_batch(sentences, add_special_tokens=False)]
        results = ctranslate2.Translator(folder).translate_batch(inputs, beam_size=1, max_batch_size=64)
    served = [
        tokenizer.decode(list(map(tokenizer.token_to_id, one.hypotheses[0]))).strip() for one in results
    ]
    equal = sum(a == b for a, b in zip(served, ours.translate(sentences, beam=1), strict=True))
    print(f"equal on {equal:,} of {len(sentences):,} sentences ({equal / len(sentences):.1%})")


if __name__ == "__main__":
    tyro.cli(main)
