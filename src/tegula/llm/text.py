"""A model's tokenizer, chat template and stop tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
from tokenizers import Tokenizer

from tegula.errors import ArgumentError, CheckpointError
from tegula.llm import gguf_tokenizer
from tegula.quant import Checkpoint, files

Messages = Sequence[Mapping[str, Any]]

_BROKEN = "\ufffd"
# transformers' own tag marks the answers for training, and changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: str | None
    special: Mapping[str, str]
    """The tokens that a template may name, such as `bos_token`."""
    stop_ids: frozenset[int]

    def encode(self, prompt: str | Messages, *, chat: bool) -> list[int]:
        """Messages always go through the chat template, which writes the special tokens itself."""
        if not prompt:
            raise ArgumentError("the prompt is empty")
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ArgumentError("the prompt is not valid Unicode text") from None
        if not (ids := self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids):
            raise ArgumentError("the prompt has no tokens")
        return list(ids)

    def stream(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Text as soon as its characters are whole: a token may hold only some of a character's bytes.

        Tokens are decoded after the ones before them, which decide whether a leading space is kept.
        """
        old, new, piece = list(before), [], ""
        for token in tokens:
            new.append(token)
            known, text = self.tokenizer.decode(old), self.tokenizer.decode(old + new)
            # One bad byte in a run of byte tokens spoils the characters before it too.
            piece = text[len(known) :] if text.startswith(known) else self.tokenizer.decode(new)
            if piece and not piece.endswith(_BROKEN):
                yield piece
                old, new, piece = new, [], ""
        if piece:
            yield piece

    def _render(self, messages: Messages) -> str:
        if self.template is None:
            raise ArgumentError("this model has no chat template; pass the prompt as a string")
        if not isinstance(messages, Sequence) or not all(isinstance(each, Mapping) for each in messages):
            raise ArgumentError("a prompt is a string, or a list of messages with a role and a content")
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own filter escapes HTML, which no model was trained on.
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            source = _GENERATION_TAG.sub(
                lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.template
            )
            return sandbox.from_string(source).render(
                messages=messages, add_generation_prompt=True, **helpers, **self.special
            )
        except ArgumentError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise CheckpointError(f"the model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {message}")


def read_text(checkpoint: Checkpoint) -> Text:
    if not checkpoint.metadata:
        folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
        return _from_folder(folder, checkpoint.config)
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in checkpoint.metadata.items()}
    try:
        tokenizer = gguf_tokenizer.build(fields)
        ids = {
            name: fields[f"{name}_token_id"]
            for name in ("bos", "eos", "eot", "eom")
            if f"{name}_token_id" in fields
        }
        special = {f"{name}_token": fields["tokens"][number] for name, number in ids.items()}
    except Exception as error:  # The tokenizers library raises nothing more specific.
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{checkpoint.path}: cannot build its tokenizer: {problem}") from None
    stop_ids = {number for name, number in ids.items() if name != "bos"} | gguf_tokenizer.turn_ends(tokenizer)
    return Text(tokenizer, fields.get("tokenizer.chat_template"), special, frozenset(stop_ids))


def _from_folder(folder: Path, config: Mapping[str, Any]) -> Text:
    def optional(name: str) -> dict[str, Any]:
        return files.read_json(folder / name) if (folder / name).exists() else {}

    source = _read(folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise CheckpointError(f"{folder / 'tokenizer.json'} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = optional("tokenizer_config.json")
    special = {}
    for name, value in (optional("special_tokens_map.json") | settings).items():
        token = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(token, str):
            special[name] = token
    own_file = folder / "chat_template.jinja"
    template = _read(own_file) if own_file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        defaults = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(defaults, {}).get("template")
    stops = [optional("generation_config.json").get("eos_token_id"), config.get("eos_token_id")]
    stops.append(tokenizer.token_to_id(special.get("eos_token", "")))
    listed = (number for each in stops for number in (each if isinstance(each, list) else [each]))
    return Text(tokenizer, template, special, frozenset(number for number in listed if type(number) is int))


def _read(path: Path) -> str:
    with files.opened(path) as (_, size):
        if size > files.JSON_LIMIT:
            raise CheckpointError(
                f"{path} is too large: it has {size} bytes, and the limit is {files.JSON_LIMIT}"
            )
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from None
