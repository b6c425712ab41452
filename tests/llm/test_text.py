import io

import pytest
from llm import tiny

import tegula
from tegula import llm

MESSAGES = [
    {"role": "system", "content": "Be <brief> & naïve."},
    {"role": "user", "content": " Why? "},
    {"role": "assistant", "content": "Air."},
    {"role": "user", "content": "How?"},
]
FANCY = """{% for m in messages %}
  {% if m.role == 'system' %}{{ m | tojson }}{% continue %}{% endif %}
  {%- generation -%} {{ m.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}{{ strftime_now('%%') }}"""


def gguf_text(tmp_path, fields):
    return llm.Model(tiny.write_gguf(tiny.make(), tmp_path / "m.gguf", vocabulary=fields)).text


@pytest.fixture(scope="module")
def pieces(need):
    """A SentencePiece model with Llama's settings, and its GGUF keys."""
    library, model = need.module("sentencepiece"), io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXTS[:3]),
        model_writer=model,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = library.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    return original, {
        "model": "llama",
        "tokens": [original.id_to_piece(x) for x in ids],
        "scores": [original.get_score(x) for x in ids],
        "token_type": [3 if original.is_control(x) else 6 if original.is_byte(x) else 1 for x in ids],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


@pytest.mark.parametrize("scheme", ["gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_a_byte_level_gguf_tokenizer_is_its_original(tmp_path, scheme):
    text, original = gguf_text(tmp_path, tiny.byte_level_fields(scheme)), tiny.byte_level(scheme)
    for sample in tiny.TEXTS:
        ids = original.encode(sample).ids
        assert text.encode(sample, chat=False) == ids
        assert "".join(text.stream(ids)) == original.decode(ids)
    assert text.stop_ids == {original.token_to_id(token) for token in ("</s>", "<|im_end|>")}


def test_a_sentencepiece_gguf_tokenizer_is_its_original(tmp_path, pieces):
    original, text = pieces[0], gguf_text(tmp_path, pieces[1])
    for sample in tiny.TEXTS[:4]:
        ids = original.encode(sample, add_bos=True)
        assert text.encode(sample, chat=False) == ids
        assert "".join(text.stream(ids)) == sample


def test_a_continuation_keeps_its_leading_space(tmp_path, pieces):
    text = gguf_text(tmp_path, pieces[1])
    assert "".join(text.stream(pieces[0].encode("sky"), before=pieces[0].encode("the"))) == " sky"


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_characters_stream_whole_and_as_soon_as_they_can(tmp_path, pieces, kind):
    text = gguf_text(tmp_path, tiny.byte_level_fields() if kind == "byte-level" else pieces[1])
    ids = text.encode("Ж€𝄞", chat=False)
    left = iter(ids)
    assert [(piece, left.__length_hint__()) for piece in text.stream(left)] == [("Ж", 7), ("€", 4), ("𝄞", 0)]
    assert "".join(text.stream(ids[:-3])) == "Ж€\ufffd"
    assert "".join(text.stream([*ids[:-3], *text.encode("k", chat=False)[-1:]])) == "Ж€\ufffdk"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "kind 'bert'"),
        ({"pre": "odd"}, "pre-tokenizer 'odd'"),
        ({"merges": ["q zz"]}, "zz"),
    ],
)
def test_a_gguf_tokenizer_that_cannot_be_rebuilt_is_refused(tmp_path, changes, message):
    with pytest.raises(tegula.errors.CheckpointError, match=rf"m\.gguf.*{message}"):
        gguf_text(tmp_path, tiny.byte_level_fields() | changes)


@pytest.mark.parametrize("place", ["file", "config", "list"])
@pytest.mark.parametrize("template", [tiny.TEMPLATE, FANCY], ids=["plain", "fancy"])
def test_a_chat_template_renders_as_in_transformers(folder, template, place):
    # This tokenizer adds a start token to plain text, and must not add a second one.
    (theirs := tiny.wrapped(tiny.byte_level("llama-bpe"))).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    if place != "file":
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "tools", "template": "no"}, {"name": "default", "template": template}]
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=named if place == "list" else template)
    expected = theirs.apply_chat_template(MESSAGES, chat_template=template, add_generation_prompt=True)
    assert llm.Model(folder).text.encode(MESSAGES, chat=True) == expected["input_ids"]


def test_without_a_template_a_string_is_continued_and_messages_are_refused(folder):
    (folder / "chat_template.jinja").unlink()
    model = llm.Model(folder)
    assert model.generate("the sky").prompt_tokens == len(tiny.byte_level().encode("the sky").ids)
    with pytest.raises(tegula.errors.ArgumentError, match="no chat template"):
        model.generate(MESSAGES)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "failed.*unsafe"),
        ("{% for %}", "failed"),
        ("{{ 'a'.index('b') }}", "failed"),
        ("{# nothing #}", "no tokens"),
    ],
)
def test_a_template_that_fails_is_reported(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(tegula.TegulaError, match=message):
        llm.Model(folder).generate("sky")
