"""A model's tokenizer, chat template and stop tokens."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
from tokenizers import Tokenizer

from tegula.errors import ArgumentError, CheckpointError
from tegula.llm import gguf_tokenizer
from tegula.quant import Checkpoint, files

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: str | None
    special: Mapping[str, str]
    """The tokens that a template may name, such as `bos_token`."""
    stop_ids: frozenset[int]

    def encode(self, prompt: str | Messages, chat: bool) -> list[int]:
        if isinstance(prompt, str) and not (chat and self.template):
            text, is_raw = prompt, True
        else:
            text, is_raw = (
                self._render([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt),
                False,
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ArgumentError("the prompt is not valid Unicode text") from None
        return list(self.tokenizer.encode(text, add_special_tokens=is_raw).ids)

    def _render(self, messages: Messages) -> str:
        if self.template is None:
            raise ArgumentError("this model has no chat template; pass the prompt as a string")
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own filter escapes HTML, which no model was trained on.
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            return sandbox.from_string(self.template).render(
                messages=messages, add_generation_prompt=True, **helpers, **self.special
            )
        except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
            raise CheckpointError(f"the model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {message}")


def read_text(checkpoint: Checkpoint) -> Text:
    if not checkpoint.metadata:
        return _from_folder(
            checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent, checkpoint.config
        )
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
    named = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()
    }
    special = {
        name: token for name, token in named.items() if name.endswith("_token") and isinstance(token, str)
    }
    template = (
        _read(own_file)
        if (own_file := folder / "chat_template.jinja").exists()
        else settings.get("chat_template")
    )
    if isinstance(template, list):
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    stops = [optional("generation_config.json").get("eos_token_id"), config.get("eos_token_id")]
    stops.append(tokenizer.token_to_id(special.get("eos_token", "")))
    listed = (number for each in stops for number in (each if isinstance(each, list) else [each]))
    return Text(
        tokenizer, template, special, frozenset(number for number in listed if isinstance(number, int))
    )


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
