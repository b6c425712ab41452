"""Whole models under `torch.compile`, beside ONNX Runtime, OpenVINO, Inductor and eager mode."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tegula import dispatch
from tegula.bench import harness, runtimes
from tegula.bench.harness import Result
from tegula.errors import TegulaError
from tegula.ops.products.integers import INT8_ERROR
from tegula.runtime.arrays import as_numpy

_MINI, _SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOLERANCE, _OVER_EAGER, _ROUNDS = 1e-4, 1.15, 5
_NEW_TOKENS, _LORA_TOKENS = 64, 256


def _text(batch: int, length: int) -> dict[str, Any]:
    """In a batch, the sentences have from half the length to all of it."""
    torch = harness.peer("torch")
    lengths = torch.linspace(length, length // 2, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, (batch, length)) * mask, "attention_mask": mask}


def _noise(name: str, *shape: int) -> dict[str, Any]:
    return {name: harness.peer("torch").randn(shape)}


def _pretrained(name: str, loader: str = "AutoModel") -> Any:
    return getattr(harness.peer("transformers"), loader).from_pretrained(name, dtype="float32")


def _mobilenet() -> Any:
    """Random weights, scaled so that the activations neither vanish nor grow."""
    library = harness.peer("transformers")
    model = library.MobileNetV2ForImageClassification(library.MobileNetV2Config(num_labels=1000))
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
    return model


class Work(NamedTuple):
    model: Callable[[], Any]
    inputs: Callable[[], dict[str, Any]]
    target: float
    is_encoder: bool = True


_image = functools.partial(_noise, "pixel_values", 1, 3, 224, 224)
WORKS = {
    "MiniLM, 1x16": Work(lambda: _pretrained(_MINI), lambda: _text(1, 16), 1.4),
    "MiniLM, 32x128": Work(lambda: _pretrained(_MINI), lambda: _text(32, 128), 1.15),
    "BERT, 1x128": Work(lambda: _pretrained("google-bert/bert-base-uncased"), lambda: _text(1, 128), 1.1),
    "ViT": Work(
        lambda: _pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification"), _image, 1.1
    ),
    "Whisper's encoder": Work(
        lambda: _pretrained("openai/whisper-tiny").encoder, lambda: _noise("input_features", 1, 80, 3000), 1.1
    ),
    "ResNet-50": Work(
        lambda: _pretrained("microsoft/resnet-50", "AutoModelForImageClassification"), _image, 1.0, False
    ),
    "MobileNetV2": Work(_mobilenet, _image, 1.0, False),
}


def _error(found: Any, expected: Any) -> float:
    found, expected = (as_numpy(x, "a result").astype(np.float64) for x in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def measure(name: str, folder: Path, with_inductor: bool = True) -> Iterator[Result]:
    """Frozen, then not frozen, and then in q8_0 if it is an encoder."""
    torch, work = harness.peer("torch"), WORKS[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs = work.model().eval(), work.inputs()
    expected, path = model(**inputs)[0], runtimes.export_onnx(model, inputs, folder / "model.onnx")
    frozen, plain = (runtimes.compiled(model, inputs, "tegula", freeze=flag) for flag in (True, False))
    peers = {"ONNX Runtime": runtimes.onnx_runtime(path, inputs), "OpenVINO": runtimes.openvino(path, inputs)}
    if with_inductor:
        peers["Inductor"] = runtimes.compiled(model, inputs, "inductor", freezing=True)
    for label, run in {"frozen": frozen, "not frozen": plain, **peers}.items():
        harness.check(f"{name}, {label}", run(), expected, _TOLERANCE)
    yield harness.compare(f"{name}, frozen", frozen, peers, work.target, rounds=_ROUNDS)
    eager = {"eager mode": lambda: model(**inputs)}
    yield harness.compare(f"{name}, not frozen", plain, eager, _OVER_EAGER, rounds=_ROUNDS)
    if work.is_encoder:
        ours, theirs = (
            runtimes.compiled(model, inputs, "tegula", quantize="q8_0"),
            runtimes.onnx_runtime_int8(path, inputs),
        )
        with dispatch.policy(op="linear", max_error=INT8_ERROR):
            errors = _error(ours(), expected), _error(theirs(), expected)
            if errors[0] > errors[1]:
                raise TegulaError(
                    f"{name}: the error in q8_0 is {errors[0]:.2g}, above the peer's {errors[1]:.2g}"
                )
            label = f"{name}, q8_0 (error {errors[0]:.1%}, the peer's {errors[1]:.1%})"
            yield harness.compare(label, ours, {"ONNX Runtime, int8": theirs}, None, rounds=_ROUNDS)


def generation() -> Result:
    torch = harness.peer("torch")
    path = Path(os.environ.get("TEGULA_BENCH_MODELS", ""), "smol135-q4_0.gguf")
    if not path.exists():
        raise harness.MissingPeer(f"TEGULA_BENCH_MODELS names no folder with {path.name}")
    model, prompt = harness.peer("tegula.torch").from_pretrained(path), torch.arange(100, 108)[None]
    settings = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    expected = model.generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="tegula", options={"freeze": True})
    ours = functools.partial(model.generate, prompt, cache_implementation="static", **settings)
    harness.check("generate", ours()[:, :16], expected[:, :16], 0)

    def answer(llama: Any) -> list[int]:
        llama.reset()
        tokens = llama.generate(prompt[0].tolist(), temp=0)
        return [next(tokens) for _ in range(_NEW_TOKENS)]

    theirs = {name: functools.partial(answer, each) for name, each in runtimes.llama_cpp(path, 512).items()}
    with dispatch.policy(op="linear", max_error=INT8_ERROR):
        label = "SmolLM2-135M Q4_0, a token of transformers' generate"
        return harness.compare(label, ours, theirs, 1.0, rounds=3).per(_NEW_TOKENS)


def lora_step() -> Result:
    torch, peft = harness.peer("torch"), harness.peer("peft")
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(_pretrained(_SMOL, "AutoModelForCausalLM"), settings)
    ids, fast = _text(1, _LORA_TOKENS)["input_ids"], torch.compile(model, backend="tegula")

    def step(run: Any) -> Any:
        model.zero_grad()
        run(ids, labels=ids, use_cache=False).loss.backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    label = f"SmolLM2-135M, a LoRA step on {_LORA_TOKENS} tokens"
    harness.check(label, step(fast), step(model), 1e-3)
    return harness.compare(label, lambda: step(fast), {"eager mode": lambda: step(model)}, 1.6, rounds=3)


_COLD_COMPILE = f"""
import sys, time, torch, transformers
model, ids = transformers.AutoModel.from_pretrained({_MINI!r}), torch.arange(1000, 1016)[None]
start = time.perf_counter()
with torch.no_grad():
    torch.compile(model, backend=sys.argv[1], options={{sys.argv[2]: True}})(ids, torch.ones_like(ids))
print(time.perf_counter() - start)
"""


def cold_compile() -> Result:
    def seconds(*words: str) -> list[float]:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("TEGULA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
            command = [sys.executable, "-c", _COLD_COMPILE, *words]
            return [
                float(
                    subprocess.run(command, env=os.environ | caches, capture_output=True, check=True).stdout
                )
            ]

    times = seconds("tegula", "freeze"), seconds("inductor", "freezing")
    return harness.result_of("MiniLM, a cold compile", "Inductor", *times, 2.5)


def run() -> Iterator[Result]:
    harness.peer("transformers").logging.disable_progress_bar()
    quantized = []
    with harness.peer("torch").no_grad():
        for name in WORKS:
            with tempfile.TemporaryDirectory() as folder:
                results = list(measure(name, Path(folder)))
            yield from results[:2]
            quantized += results[2:]
    yield harness.geometric_mean("The encoders in q8_0", quantized, 1.1)
    yield cold_compile()
    yield lora_step()
    yield generation()
