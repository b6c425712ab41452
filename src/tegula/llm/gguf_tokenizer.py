"""Rebuilds llama.cpp's tokenizer from the vocabulary that a GGUF file carries."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tegula.llm.schemes import SCHEMES
from tegula.llm.tokenization import MERGE_LIMIT, Codec, check_size
from tegula.quant.gguf_vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, Vocabulary

_SPACE = "\u2581"
_KINDS = ("gpt2", "llama", "gemma4")
_PATTERN_LIMIT = 1 << 16
_SEARCH_LIMIT = 1 << 25
"""Of the summed squares of a SentencePiece vocabulary's token lengths. Gemma's has a third of it."""


def build(vocabulary: Vocabulary) -> Codec:
    fields, tokens = vocabulary.fields, vocabulary.tokens
    if fields["model"] not in _KINDS:
        raise ValueError(f"the kind {fields['model']!r} is not supported; expected {', '.join(_KINDS)}")
    if not tokens:
        raise KeyError("tokens")
    unusual = {number: kind for number, kind in enumerate(vocabulary.kinds) if kind not in (NORMAL, BYTE)}
    added = {tokens[x]: kind for x, kind in unusual.items() if kind in (UNKNOWN, CONTROL, USER_DEFINED)}
    check_size(tokens, added, len(fields.get("merges", ())))
    tokenizer = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}[fields["model"]](vocabulary)
    tokenizer.add_tokens(
        [AddedToken(x, normalized=False, special=kind != USER_DEFINED) for x, kind in added.items()]
    )
    start, end = frame(vocabulary)
    ends = {name: number for name, number in (("start", start), ("end", end)) if number is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[name for name in ("start", "$A", "end") if name in (*ends, "$A")],
        special_tokens=[{"id": name, "ids": [x], "tokens": [tokens[x]]} for name, x in ends.items()],
    )
    # User-defined tokens are stored as they are spelt, and unused ones have no text.
    verbatim = {
        number: tokens[number] if kind == USER_DEFINED else ""
        for number, kind in unusual.items()
        if kind not in (UNKNOWN, CONTROL)
    }
    return Codec(tokenizer, verbatim=verbatim, swallowing=_swallowing(vocabulary, added))


def _swallowing(vocabulary: Vocabulary, added: Iterable[str]) -> re.Pattern[str] | None:
    """llama.cpp knows Phi-3 by name, and drops ASCII spaces after its tokens. `rstrip` drops others too."""
    if not re.search("phi-?3", str(vocabulary.fields.get("general.name")).lower()):
        return None
    tokens = "|".join(re.escape(token) for token in added if token not in ("<unk>", "<s>", "<|endoftext|>"))
    if len(tokens) > _PATTERN_LIMIT:
        raise ValueError("it has too many added tokens for Phi-3")
    return re.compile(rf"({tokens or '(?!)'})\s+", re.ASCII)


def frame(vocabulary: Vocabulary) -> tuple[int | None, int | None]:
    """The tokens that llama.cpp puts before and after every prompt."""
    fields = vocabulary.fields
    default = fields["model"] != "gpt2" or SCHEMES[fields.get("pre") or "default"].adds_start
    adds_start = fields.get("add_bos_token", default) or fields["model"] == "gemma4"
    return (
        vocabulary.roles["bos"] if adds_start else None,
        vocabulary.roles["eos"] if fields.get("add_eos_token") else None,
    )


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Of two equal merges llama.cpp keeps the first, and the tokenizers library the last."""
    cuts = ((merge, merge.find(" ", 1)) for merge in dict.fromkeys(vocabulary.fields["merges"]))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level(vocabulary: Vocabulary) -> Tokenizer:
    if (name := vocabulary.fields.get("pre") or "default") not in SCHEMES:
        raise ValueError(f"the pre-tokenizer {name!r} is not supported")
    scheme = SCHEMES[name]
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, _merges(vocabulary), ignore_merges=scheme.whole_words))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _gemma4(vocabulary: Vocabulary) -> Tokenizer:
    tokenizer = _over_characters(vocabulary, _merges(vocabulary), prefixes=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    """SentencePiece joins whichever pair makes the token with the best score, so that orders the merges."""
    ids, scores = vocabulary.ids, vocabulary.fields.get("scores", [0] * len(vocabulary.tokens))
    if sum(len(token) ** 2 for token in ids) > _SEARCH_LIMIT:
        raise ValueError("its tokens are too long to search for merges")
    # Among equal scores it takes the leftmost pair, which is the one that has grown the longest.
    ordered = sorted(ids, key=lambda token: (-scores[ids[token]], -len(token)))
    pairs = (
        (left, right)
        for token in ordered
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in ids and (right := token[cut:]) in ids
    )
    check_size((), (), len(merges := list(itertools.islice(pairs, MERGE_LIMIT + 1))))
    return _over_characters(
        vocabulary, merges, prefixes=bool(vocabulary.fields.get("add_space_prefix", True))
    )


def _over_characters(vocabulary: Vocabulary, merges: list[tuple[str, str]], *, prefixes: bool) -> Tokenizer:
    unknown = vocabulary.tokens[vocabulary.roles.get("unknown", 0)]
    tokenizer = Tokenizer(
        models.BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
    )
    steps: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixes)
    return tokenizer
