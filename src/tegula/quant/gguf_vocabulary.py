"""The tokens of a GGUF file, with the roles that llama.cpp gives them."""

from collections.abc import Mapping
from typing import Any

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_KEYS = ("bos", "eos", "eot", "eom", "unknown", "padding")
_OLD_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}

# Files name few of their special tokens, so llama.cpp knows the rest by their spelling.
_ENDS = (
    "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|endoftext|> <|end_of_text|> </s> "
    "<|return|> <|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> "
    "<EOT> _<EOT> [EOT] [EOS] [e~[ <\uff5cend▁of▁sentence\uff5c>"
)
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    "<|plamo:fim_prefix|> <\uff5cfim▁begin\uff5c>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    "<|plamo:fim_suffix|> <\uff5cfim▁hole\uff5c>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <|middle|> "
    "<|plamo:fim_middle|> <\uff5cfim▁end\uff5c>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SHOWN = "<|channel|> <|message|> <|start|> <|constrain|>"


class Vocabulary:
    """A damaged vocabulary raises `ValueError` or `TypeError`. A file without one gives an empty one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self.tokens: list[str] = [
            token or f"[EMPTY_{number}]" for number, token in enumerate(self.fields.get("tokens", ()))
        ]
        count = len(self.tokens)
        self.ids = dict(zip(self.tokens, range(count), strict=True))
        self.kinds: list[int] = list(self.fields.get("token_type", [NORMAL] * count)[:count])
        if len(self.kinds) < count:
            raise ValueError(f"it has {count} tokens, but only {len(self.kinds)} token types")
        self.roles = self._roles()
        """The ids of `bos`, `eos` and the like."""
        self.stop_ids = self._stop_ids()
        self.suppressed_ids = frozenset(
            int(number) for number in self.fields.get("suppress_tokens", ()) if 0 <= number < count
        )
        """Tokens that are never sampled."""

    def _spelt(self, spellings: str) -> list[int]:
        return [self.ids[token] for token in spellings.split() if token in self.ids]

    def _roles(self) -> dict[str, int]:
        roles, valid = {}, range(len(self.tokens))
        defaults = _DEFAULT_IDS.get(self.fields.get("model", ""), {})
        for role in (*_KEYS, *_INFILL):
            named = (self.fields.get(f"{key}_token_id") for key in (_OLD_KEYS.get(role, role), role))
            if found := [x for x in (*named, defaults.get(role)) if type(x) is int and x in valid]:
                roles[role] = found[0]
            elif found := self._spelt(_INFILL.get(role, "")):
                roles[role], self.kinds[found[0]] = found[0], CONTROL
        return roles

    def _stop_ids(self) -> frozenset[int]:
        stops = set(self._spelt(_ENDS))
        for number in stops:
            self.kinds[number] = CONTROL
        for number in self._spelt(_SHOWN):
            self.kinds[number] = USER_DEFINED
        stops.update(self.roles[role] for role in _ENDING_ROLES if role in self.roles)
        # In gpt-oss's format, one answer is several messages. In Gemma 4, `</s>` is HTML.
        has_channels = self._spelt("<|call|> <|calls|>") and self._spelt("<|return|> <|flush|>")
        has_html = "<|tool_response>" in self.ids or '<rfl:parameter name="' in self.ids
        for token, kind, applies in (("<|end|>", USER_DEFINED, has_channels), ("</s>", NORMAL, has_html)):
            if applies and token in self.ids:
                stops.remove(self.ids[token])
                self.kinds[self.ids[token]] = kind
        return frozenset(stops)
