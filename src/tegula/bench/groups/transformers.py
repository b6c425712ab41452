"""Decoding SmolLM2-135M in q4_0, beside transformers in float32."""

from collections.abc import Iterator

import numpy as np

from tegula import dispatch, llm
from tegula.bench import harness, models
from tegula.bench.harness import Result
from tegula.errors import TegulaError
from tegula.ops.products.integers import INT8_ERROR

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 32
# On random tokens, even a sound quantized model strays far from the original.
_TEXT = "The sky looks blue because the air scatters short waves of sunlight more than it does long ones."
_LEAST_CORRELATION = 0.8


def run() -> Iterator[Result]:
    torch, library = harness.peer("torch"), harness.peer("transformers")
    ours, theirs = (
        llm.load(_MODEL, "q4_0"),
        library.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32),
    )
    ids = models.random_ids(ours.config.vocabulary, _TOKENS)

    def decode() -> None:
        cache = library.DynamicCache()
        for token in ids:
            theirs(torch.tensor([[token]]), past_key_values=cache, use_cache=True)

    with torch.inference_mode(), dispatch.policy(max_error=INT8_ERROR):
        peers = {"transformers, f32": decode}
        result = harness.compare(
            f"SmolLM2-135M q4_0, decoding {_TOKENS} tokens",
            models.decode_run(ours, _TOKENS),
            peers,
            6,
            rounds=3,
        )
        # Four-bit weights move the logits, so this catches only a broken run.
        text = library.AutoTokenizer.from_pretrained(_MODEL).encode(_TEXT)
        logits = ours.logits(text).ravel(), theirs(torch.tensor([text])).logits.numpy().ravel()
    if not np.corrcoef(*logits)[0, 1] > _LEAST_CORRELATION:
        raise TegulaError("the quantized model's logits do not resemble the original's")
    yield result.per(_TOKENS)
