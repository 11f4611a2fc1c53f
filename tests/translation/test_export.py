import dataclasses
import json

import ctranslate2
import pytest
import tokenizers
import torch

import purefit as pf
from purefit.errors import ConfigError
from purefit.translation import PRESETS, ModelConfig, Tokenizer, Translator, export, feeding, packing
from purefit.translation import model as transformer

TEXTS = ["a dog runs", "ein Hund läuft schnell", "two cats", "zwei </s> Katzen 猫"]


def random_translator(**options):
    tokenizer = Tokenizer.train(TEXTS, 280)
    model = ModelConfig(len(tokenizer), 16, 2, 24, 2, 1, **options)
    keys = iter(pf.random.split(pf.random.key(1), 99))
    params = transformer.init(pf.random.key(0), model)
    params = pf.tree.map(lambda leaf: leaf + pf.random.normal(next(keys), leaf.shape) / 4, params)
    return Translator(params, dataclasses.replace(PRESETS["multi30k-quick"], model=model), tokenizer)


@pytest.mark.parametrize(("norm", "activation"), [("post", "gelu"), ("pre", "relu")])
def test_ctranslate2_gives_our_scores_and_our_greedy_output(tmp_path, norm, activation):
    ours = random_translator(norm=norm, activation=activation)
    export(ours, tmp_path / "model")
    served = ctranslate2.Translator(str(tmp_path / "model"))
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "model" / "tokenizer.json"))
    source, target = (tokenizer.encode(text) for text in TEXTS[:2])

    batch = packing.make_batch([[(source.ids, target.ids)]])
    logits = transformer.apply(ours.params, ours.config.model, batch.source, batch.target)[0]
    logits[:, : packing.EOS] = -torch.inf
    expected = logits.log_softmax(-1).gather(1, batch.labels.T)[:, 0].tolist()
    assert served.score_batch([source.tokens], [target.tokens])[0].log_probs == pytest.approx(
        expected, abs=1e-4
    )

    for text, translation in zip(TEXTS, ours.translate(TEXTS, beam=1), strict=True):
        tokens = tokenizer.encode(text).tokens
        [result] = served.translate_batch([tokens], beam_size=1, max_decoding_length=len(tokens) + 50)
        assert ours.tokenizer.decode([list(map(tokenizer.token_to_id, result.hypotheses[0]))]) == [
            translation
        ]


def test_a_folder_with_files_is_not_overwritten(tmp_path):
    (tmp_path / "model.bin").write_text("the user's own")
    with pytest.raises(ConfigError, match="not empty"):
        export(random_translator(), tmp_path)


def test_a_sentencepiece_models_unknown_token_is_exported_and_counted(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    options = {
        "vocab_size": 40,
        "hard_vocab_limit": False,
        "minloglevel": 2,
        "model_prefix": tmp_path / "own",
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a dog runs", "a cat sleeps"]), **options
    )
    tokenizer = Tokenizer.read(tmp_path / "own.model")
    model = ModelConfig(len(tokenizer), 16, 2, 24, 1, 1)
    config = dataclasses.replace(PRESETS["multi30k-quick"], model=model)
    export(Translator(transformer.init(pf.random.key(0), model), config, tokenizer), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["unk_token"] == "<unk>"
    with pytest.warns(UserWarning, match="50% of the target tokens"):
        feeding.warn_of_unknown_text([tokenizer.encode(["a dog", "\u72d7"])], tokenizer.unknown)
