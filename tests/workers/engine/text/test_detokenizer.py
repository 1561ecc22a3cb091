"""No half of a character or of a stop string is ever shown."""

import pytest
from tokenizers import Tokenizer, decoders, models

from workers.engine.text.detokenizer import Detokenizer
from workers.engine.text.stop_strings import StopStrings


def pieces(tokenizer, tokens, stop=()):
    detokenizer, stops, shown = Detokenizer(tokenizer), StopStrings(stop), []
    for count, token in enumerate(tokens, 1):
        shown.append(stops.add(detokenizer.add(token), count))
        if stops.matched:
            return shown
    return [*shown, stops.add(detokenizer.finish(), len(tokens), flush=True)]


def test_characters_that_span_tokens_come_whole(vocabulary):
    text = "naïve 🦜🦜 日本語のテキスト."
    tokens = vocabulary.tokenizer.encode(text).ids
    shown = pieces(vocabulary.tokenizer, tokens)
    assert "".join(shown) == text
    assert "" in shown[:-1]
    for cut in range(len(tokens)):
        assert text.startswith("".join(pieces(vocabulary.tokenizer, tokens[:cut])))


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("one two three four", ["o thr"], "one tw"),
        ("one two three four", ["four", "two"], "one "),
        ("one two three", ["three!"], "one two three"),
        ("a a a b c", ["a a b"], "a "),
        ("fly 🦜 away", ["🦜 a"], "fly "),
    ],
)
def test_stop_strings(vocabulary, text, stop, expected):
    tokens = vocabulary.tokenizer.encode(text).ids
    assert "".join(pieces(vocabulary.tokenizer, tokens, stop)) == expected


def test_special_tokens_have_no_text_wherever_they_fall(vocabulary):
    tokens = vocabulary.tokenizer.encode("a 🦜 b").ids
    spaced = [each for token in tokens for each in (2, 2, 2, token)]
    assert "".join(pieces(vocabulary.tokenizer, spaced)) == "a 🦜 b"


def test_a_long_run_of_tokens_that_each_end_inside_a_character():
    spellings = {"\xe0\xb8": 0, "\u0123\xe0\xb8": 1, "\u0123": 2}  # \u0123 spells the byte 0x81
    tokenizer = Tokenizer(models.WordLevel(spellings, unk_token="\u0123"))
    tokenizer.decoder = decoders.ByteLevel()
    assert "".join(pieces(tokenizer, [0, *[1] * 39, 2])) == "\u0e01" * 40


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(pieces(tokenizer, [0, 1, 0])) == "a b a"
    assert Detokenizer(tokenizer, after=0).add(1) == " b"
