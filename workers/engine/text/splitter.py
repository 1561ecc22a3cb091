"""Find places where a text can be cut, and the pieces tokenized apart, with no change of ids."""

import re
from collections.abc import Iterator
from itertools import pairwise

from tokenizers import Tokenizer, normalizers

from workers.engine.text.escaping import own_normalizers

PIECE_CHARACTERS = 512

_LETTER = "[A-Za-z\u0410-\u044f\u3041-\u3096\u4e00-\u9fa5]"
_WORD_END = re.compile(f"(?<={_LETTER})(?: (?={_LETTER})|[\u3002\uff0c])")
_PROBE = (
    "It's a b\nCD ef, 12 x Yz \u0434\u0430 \u043d\u0435 \u4e2d\u6587\u3002\u304b\u306a\uff0cq r"
)


class TextSplitter:
    """Splits text at special tokens and, where the tokenizer allows it, at word ends."""

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        specials = map(re.escape, _lone_specials(tokenizer, template_text))
        self._special = re.compile("|".join(specials) or "(?!)")
        self._splits_words = _stops_at_words(tokenizer)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The pieces of `text`. Texts with a common prefix are split alike within that prefix."""
        turns = [0, *(cut.start() for cut in self._special.finditer(text, 1)), len(text)]
        starts = [at for start, end in pairwise(turns) for at in self._starts(text, start, end)]
        return list(pairwise([*starts, len(text)]))

    def _starts(self, text: str, start: int, end: int) -> Iterator[int]:
        yield start
        while self._splits_words and (cut := _WORD_END.search(text, start + PIECE_CHARACTERS, end)):
            start = cut.start()
            yield start


def _lone_specials(tokenizer: Tokenizer, template_text: str) -> list[str]:
    """The template's special tokens that stand alone, whatever text comes before them."""
    added = tokenizer.get_added_tokens_decoder().values()
    tails = {token.content[i:] for token in added for i in range(1, len(token.content))}
    return [
        token.content
        for token in added
        if token.special
        and token.content in template_text
        and not (token.lstrip or token.single_word or token.normalized)
        and not any(token.content.startswith(t) or t.startswith(token.content) for t in tails)
    ]


def _stops_at_words(tokenizer: Tokenizer) -> bool:
    """Merges stay inside the pre-tokenizer's words, so it is enough that those end at the cuts."""
    if tokenizer.pre_tokenizer is None:
        return False
    if not all(isinstance(step, normalizers.NFC) for step in own_normalizers(tokenizer)):
        return False
    for token in tokenizer.get_added_tokens_decoder().values():
        text = token.content
        reaches_out = token.rstrip or token.lstrip or token.single_word
        if _WORD_END.search(f"a{text}a" if text.strip() else text) or (
            reaches_out and re.search(f"^{_LETTER}|{_LETTER}$", text)
        ):
            return False

    def words(text: str) -> list[str]:
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    cuts = (cut.start() for cut in _WORD_END.finditer(_PROBE))
    return all(words(_PROBE[:at]) + words(_PROBE[at:]) == words(_PROBE) for at in cuts)
