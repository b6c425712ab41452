"""Real models from the hub, against transformers. Run with `-s` to see the figures."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from llm.test_real_models import converted
from torch_models import accelerated, error, watched

from tegula.torch import PackedTensor, dequantize, from_pretrained, restore

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("inference")]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is Paris. The capital of Germany is", "Water boils at"]


def text_inputs(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def on_text(model):
    inputs = text_inputs(model.name_or_path)
    return model(**inputs)[0][inputs["attention_mask"].bool()]


def noise(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(model.dtype)


MODELS = {
    SMOL: ("AutoModelForCausalLM", on_text),
    "openai-community/gpt2": ("AutoModelForCausalLM", on_text),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", on_text),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda x: (
            x(noise(x, 1, 80, 3000) / 2, decoder_input_ids=torch.tensor([[50258, 50259, 50359]])).logits
        ),
    ),
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda x: x(noise(x, 1, 3, 96, 96)).logits),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_transformers_within_its_dtype_s_rounding(name, everywhere):
    loader, run = MODELS[name]
    stock = getattr(transformers, loader).from_pretrained(name, dtype=torch.bfloat16)
    rounded, found_rounded = run(stock), run(accelerated(stock))
    truth = run(stock.float())
    found, ran = watched(run, accelerated(stock))
    errors = [error(each, truth) for each in (found, found_rounded, rounded)]
    print(
        f"\n{name}: float32 {errors[0]:.1e}, bfloat16 {errors[1]:.1e}, stock bfloat16 {errors[2]:.1e}; {ran}"
    )
    assert "linear" in ran and errors[0] < 1e-4 and errors[1] < 2 * errors[2]


@pytest.mark.parametrize("name", ["smol135-q4_k_m.gguf", "smol135-mlx4", "smol135-nf4", "smol135-awq"])
def test_a_quantized_model_stays_packed_and_works_in_a_pipeline(name):
    model, inputs = from_pretrained(converted(name), dtype=torch.float32), text_inputs(SMOL)
    layers = [x for x in model.model.layers.parameters() if x.ndim == 2]
    assert all(isinstance(x, PackedTensor) for x in layers) and sum(x.nbytes for x in layers) < 80e6
    dense = restore(dequantize(copy.deepcopy(model)))
    assert error(model(**inputs).logits[0], dense(**inputs).logits[0]) < 1e-3
    generate = transformers.pipeline("text-generation", model, tokenizer=SMOL, device="cpu")
    assert generate(TEXTS[0], max_new_tokens=1, do_sample=False)[0]["generated_text"].endswith("Berlin")


def test_a_plain_model_loads_by_its_name_on_the_hub_and_is_quantized():
    model = from_pretrained("openai-community/gpt2", quantize="q8_0", revision="main")
    assert isinstance(model.transformer.h[0].mlp.c_fc.weight, PackedTensor)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model.name_or_path)
    assert error(on_text(model), on_text(stock)) < 0.05


def test_the_manual_s_script_changes_by_one_line_and_says_the_same(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "torch.md").read_text()
    (lines,) = (block.splitlines() for block in re.findall(r"```diff\n(.*?)```", page, re.DOTALL))
    assert [line[0] for line in lines if line.strip() and line[0] != " "] == ["+"]

    def output(kept):
        script = "\n".join(line[1:] for line in lines if line[:1] in kept)
        return subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout

    assert "Paris" in output(" +") and "Paris" in output(" ")
