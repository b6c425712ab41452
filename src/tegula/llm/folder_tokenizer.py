"""Builds the tokenizer that transformers' `AutoTokenizer` makes of a folder's files.

That is more than `tokenizer.json`: the other files add tokens, and a tokenizer class replaces its rules.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tegula.llm.schemes import SCHEMES
from tegula.llm.tokenization import Codec, check_size, try_rules
from tegula.quant import files

_GENERIC = "TokenizersBackend"
_CLASS_OF_FAMILY = {
    family: name
    for name, families in {
        "Qwen2Tokenizer": "qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next",
        "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
        "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text",
        _GENERIC: "mistral mistral3 ministral ministral3 mixtral phi3 granite granitemoe granitemoehybrid",
    }.items()
    for family in families.split()
}
_OVERRULING_FAMILIES = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "Qwen3_5Tokenizer": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "GemmaTokenizer": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}
"""Of each class that has rules of its own."""
_SPACE = "\u2581"
_DECODER_STEP_LIMIT = 8
# It gives one token for each character, so it measures what the rules make of a text.
_NO_MODEL = {"type": "BPE", "vocab": {"?": 0}, "merges": [], "unk_token": "?"}


def optional_json(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.exists() else {}


def build(folder: Path, settings: dict[str, Any], config: Mapping[str, Any]) -> tuple[Codec, dict[str, str]]:
    """`settings` are tokenizer_config.json's. Also gives the named tokens, such as `bos_token`."""
    description = files.read_json(folder / "tokenizer.json")
    description.update(truncation=None, padding=None)
    name = _class_name(settings, config, description)
    defaults = {f"{role}_token": token for role, token in _DEFAULT_TOKENS.get(name, {}).items()}
    if "added_tokens_decoder" not in settings:
        settings = settings | optional_json(folder / "special_tokens_map.json")
    named, extra = _special_tokens(defaults | settings)
    description["added_tokens"] = _added_tokens(folder, description, settings, named, extra)
    if name in _DEFAULT_TOKENS and description["model"].get("type", "BPE") == "BPE":
        description |= _rules_of(name, settings, description["model"], named)
    model = description["model"]
    check_size(
        [token for token, _ in model["vocab"]] if isinstance(model["vocab"], list) else model["vocab"],
        [token["content"] for token in description["added_tokens"]],
        len(model.get("merges", ())),
    )
    _check_decoder(description.get("decoder"))
    try_rules(rules := json.dumps(description | {"model": _NO_MODEL}), "")
    tokenizer = Tokenizer.from_str(json.dumps(description))
    return Codec(tokenizer, rules), {key: token["content"] for key, token in named.items()}


def _class_name(
    settings: Mapping[str, Any], config: Mapping[str, Any], description: Mapping[str, Any]
) -> str:
    declared = (settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    own = _CLASS_OF_FAMILY.get(family := config.get("model_type", ""))
    if own and (not declared or own == _GENERIC or family in _OVERRULING_FAMILIES):
        return own
    is_byte_level = '"ByteLevel"' in json.dumps([description.get(x) for x in ("pre_tokenizer", "decoder")])
    return _GENERIC if declared == "LlamaTokenizer" and is_byte_level else declared


def _entry(token: str | Mapping[str, Any], *, special: bool) -> dict[str, Any]:
    """An added token as tokenizer.json lists it."""
    given = {"content": token} if isinstance(token, str) else token
    special = special or bool(given.get("special"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"id": 0, "content": given["content"], "special": special} | {
        flag: given.get(flag, default) for flag, default in flags.items()
    }


def _special_tokens(settings: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    """Those that have a name, and those that have none."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {key: settings.get(key) for key in _ROLES} | {
        key: token for key, token in settings.items() if key.endswith("_token")
    }
    if isinstance(extra, dict):
        named, extra = named | extra, []
    return (
        {key: _entry(x, special=True) for key, x in named.items() if x and isinstance(x, str | dict)},
        [_entry(token, special=True) for token in extra],
    )


def _added_tokens(
    folder: Path,
    description: Mapping[str, Any],
    settings: Mapping[str, Any],
    named: Mapping[str, dict[str, Any]],
    extra: list[dict[str, Any]],
) -> list[dict[str, Any]]:
    """In the order of their ids, since a new token gets the next free one."""
    by_id = {token["id"]: token for token in description.get("added_tokens", ())}
    special = {token["content"] for token in (*named.values(), *extra)}
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"].items()
        by_id |= {int(number): _entry(token, special=False) for number, token in listed}
    else:
        listed = optional_json(folder / "added_tokens.json").items()
        by_id = {number: _entry(token, special=token in special) for token, number in listed} | by_id
    tokens = {token["content"]: token for _, token in sorted(by_id.items())}
    for token in named.values():
        tokens[token["content"]] = tokens.get(token["content"], token) | {"special": True}
    for token in extra:
        tokens.setdefault(token["content"], token)
    return list(tokens.values())


def _rules_of(
    name: str, settings: Mapping[str, Any], model: Mapping[str, Any], named: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """A class keeps the file's vocabulary, merges and post-processor, and brings the rest."""
    bare = {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]}
    prefixes = settings.get("add_prefix_space")
    if name not in ("LlamaTokenizer", "GemmaTokenizer"):
        byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefixes), "trim_offsets": True}
        rules = {"model": bare, "normalizer": None, "pre_tokenizer": byte_level, "decoder": byte_level}
        if name == "GPT2Tokenizer":
            return rules
        (pattern,) = SCHEMES["qwen2" if name == "Qwen2Tokenizer" else "qwen35"].patterns
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        cuts = {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
        return rules | {"normalizer": {"type": "NFC"}, "pre_tokenizer": cuts}
    bare |= {"fuse_unk": True, "byte_fallback": True}
    steps = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    rules = {"model": bare, "decoder": {"type": "Sequence", "decoders": steps}}
    if name == "GemmaTokenizer":
        bare["unk_token"] = named.get("unk_token", {}).get("content")
        return rules | {"normalizer": _replace(" ", _SPACE), "pre_tokenizer": None}
    scheme = "never" if prefixes is False else "always" if settings.get("legacy") else "first"
    if scheme != "never":
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return rules | {"normalizer": None, "pre_tokenizer": metaspace}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _check_decoder(decoder: Mapping[str, Any] | None) -> None:
    """It runs on every token, too often for the sandbox, so it may neither search nor lengthen."""
    steps = [decoder] if decoder else []
    for step in steps:
        steps += step.get("decoders", ())
        if len(steps) > _DECODER_STEP_LIMIT:
            raise ValueError(f"its decoder has more than {_DECODER_STEP_LIMIT} steps")
        if "pattern" in step and len(step["pattern"].get("String", "")) < max(1, len(step["content"])):
            raise ValueError("its decoder may only replace a string by one that is no longer")
