"""Rebuilds a tokenizer from the vocabulary that a GGUF file carries."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_CONTROL, _USER_DEFINED = 3, 4
_SPACE = "\u2581"
# A file names only one of a model's stop tokens, and it need not be the one that ends a turn.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")

# How text is cut into words before merging is not in the file: it only names the scheme.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _WORDS % r"\p{N}{1,3}")
_PATTERNS |= dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _WORDS % r"\p{N}")


def build(fields: Mapping[str, Any]) -> Tokenizer:
    """`fields` are the `tokenizer.ggml.*` keys, without that prefix."""
    tokens = fields["tokens"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if fields["model"] not in ("gpt2", "llama"):
        raise ValueError(f"the kind {fields['model']!r} is not supported; expected gpt2 or llama")
    tokenizer = (_byte_level if fields["model"] == "gpt2" else _sentencepiece)(fields, vocabulary)
    kinds = zip(tokens, fields.get("token_type", ()), strict=False)
    tokenizer.add_tokens(
        [
            AddedToken(x, normalized=False, special=kind == _CONTROL)
            for x, kind in kinds
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    if fields.get("add_bos_token", fields["model"] == "llama" or fields.get("pre", "").startswith("llama")):
        start = {"id": "start", "ids": [fields["bos_token_id"]], "tokens": [tokens[fields["bos_token_id"]]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    return tokenizer


def turn_ends(tokenizer: Tokenizer) -> set[int]:
    return {number for token in _TURN_ENDS if (number := tokenizer.token_to_id(token)) is not None}


def _byte_level(fields: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    scheme = fields.get("pre", "gpt-2")
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=scheme not in _PATTERNS)]
    if scheme in _PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(_PATTERNS[scheme]), "isolated"))
    elif scheme == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif scheme not in ("gpt-2", "default"):
        raise ValueError(
            f"the pre-tokenizer {scheme!r} is not supported; expected gpt-2, smollm, {', '.join(_PATTERNS)}"
        )
    merges = [merge.partition(" ")[::2] for merge in fields["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=scheme.startswith("llama")))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if "qwen" in scheme:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(fields: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """SentencePiece joins whichever pair makes the token with the best score, so that orders the merges."""
    scores = fields["scores"]
    cuts = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in vocabulary and pair[1] in vocabulary]
    merges.sort(key=lambda pair: -scores[vocabulary["".join(pair)]])
    unknown = fields["tokens"][fields.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefixes = fields.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
    )
    steps: list[Any] = [
        decoders.Replace(_SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", int(prefixes), 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
