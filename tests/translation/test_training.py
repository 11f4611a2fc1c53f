import pytest

from purefit import translation
from purefit.translation import PRESETS, Corpus
from purefit.translation.config import changed

TINY = {
    "vocabulary": 270,
    "width": 4,
    "heads": 2,
    "feed_forward": 4,
    "encoder_layers": 1,
    "decoder_layers": 1,
}


@pytest.mark.parametrize(
    ("own", "source", "target"), [(None, "ein Hund", "a dog"), (("en", "de"), "a dog", "ein Hund")]
)
def test_a_table_is_read_in_the_runs_languages_unless_it_has_its_own(tmp_path, capsys, own, source, target):
    table = tmp_path / "pairs.tsv"
    table.write_text("en\tde\na dog\tein Hund\n", "utf-8")
    config = changed(PRESETS["multi30k"], **TINY, languages=("de", "en"), steps=1, tokenize="char")
    corpus, folder, told = Corpus([table], own), tmp_path / "run", []
    translation.train(config, corpus, folder, corpus, compile=False, report=told.append)
    assert f"  {source}  ->" in capsys.readouterr().err  # the validation's sample
    translation.resume(folder, steps=2, report=told.append)
    assert told.count(f"the first pair: {source} -> {target}") == 2
