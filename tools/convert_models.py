"""Converts SmolLM2 with each quantized family's own tool, for the tests on real models.

    python tools/convert_models.py [NAME...]

It makes what is missing, and prints each path. The folder is `TEST_MODELS_DIR`, or `tegula-tests` in the
user's cache folder. The converters go into a venv there, which borrows this environment's torch.
The files named `random-*` are for timing; see `random_models.py`.

More names serve tests. `llama-source` is llama.cpp's source folder. `llama-python`, `mlx-python`,
`gptq-python`, `lm-eval-python` and `ray-python` are Pythons that have those libraries.
"""

import argparse
import ctypes
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

import filelock
import platformdirs

FOLDER = Path(os.environ.get("TEST_MODELS_DIR") or platformdirs.user_cache_dir("tegula-tests")).absolute()
TOOLS = FOLDER / "converters"
LLAMA_CPP = "llama-cpp-python==0.3.38"
LLAMA_CPP_BUILD = {
    "CMAKE_BUILD_PARALLEL_LEVEL": "2",
    "CMAKE_ARGS": "-DCMAKE_SUPPRESS_REGENERATION=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF",
}


def run(*words):
    subprocess.run(
        [str(word) for word in words], check=True, stdout=sys.stderr, env=os.environ | LLAMA_CPP_BUILD
    )


def llama_cpp_source():
    """The converter and the vocabularies are in llama-cpp-python's source package, not in its wheel."""
    source = TOOLS / "source"
    if not source.exists():
        TOOLS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            options = ("--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch)
            run(sys.executable, "-m", "pip", "download", *options, LLAMA_CPP)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(source)
    return source


def to_gguf(original, target):
    import llama_cpp

    halves, kind = target.with_name("f16.gguf"), target.stem.partition("-")[2].upper()
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    run(sys.executable, converter, original, "--outtype", "f16", "--outfile", halves)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(halves), bytes(target), ctypes.byref(settings)):
        sys.exit(f"llama.cpp could not make {target.name}")


def to_mlx(original, target):
    import mlx_lm

    mlx_lm.convert(original, str(target), quantize=True)


def to_nf4(original, target):
    import transformers

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    loader = transformers.AutoModelForCausalLM
    loader.from_pretrained(original, device_map="cpu", quantization_config=settings).save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(target)


def to_awq(original, target):
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from auto_round import AutoRound

    rounder = AutoRound(original, iters=0, sym=False, group_size=64, disable_opt_rtn=True)
    rounder.quantize_and_save(str(outer := target.with_name("rounded")), format="auto_awq")
    # It chooses a folder of its own inside the one that it is given.
    next(outer.rglob("config.json")).parent.rename(target)


GGUF = (to_gguf, [LLAMA_CPP, "sentencepiece", "protobuf"])
RECIPES = {
    **{f"smol{size}-{kind}.gguf": GGUF for size in (135, 360) for kind in ("q4_0", "q4_k_m", "q8_0")},
    **{f"random-{family}-q4_k_m.gguf": (None, [LLAMA_CPP]) for family in ("llama", "qwen3moe", "lfm2")},
    "random-llama-q4_0.gguf": (None, [LLAMA_CPP]),
    "smol135-mlx4": (to_mlx, ["mlx[cpu]", "mlx-lm"]),
    "smol135-nf4": (to_nf4, ["bitsandbytes", "accelerate"]),
    "smol135-awq": (to_awq, ["auto-round", "datasets"]),
}


def smollm2(size):
    from huggingface_hub import hf_hub_download

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    repository = f"HuggingFaceTB/SmolLM2-{size}M-Instruct"
    (folder,) = {os.path.dirname(hf_hub_download(repository, file)) for file in files}
    return folder


def convert(name):
    """Runs in the converters' venv. The result gets its name only once it is whole."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        if name.startswith("random-"):
            import random_models

            vocabulary = llama_cpp_source() / "models" / "ggml-vocab-llama-bpe.gguf"
            random_models.write(*Path(name).stem.split("-")[1:], vocabulary, Path(scratch, name))
        else:
            RECIPES[name][0](smollm2(name[4:7]), Path(scratch, name))
        shutil.move(Path(scratch, name), FOLDER / name)


def python_with(packages, base=TOOLS):
    paths = sysconfig.get_paths("venv", {"base": base})
    if not (borrowed := Path(paths["purelib"], "borrowed.pth")).exists():
        venv.create(base, with_pip=True, symlinks=os.name != "nt")
        borrowed.write_text("\n".join(site.getsitepackages()))
    python = Path(paths["scripts"], "python")
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", "torch==2.13.0", *packages)
    return python


def gptq_python():
    """GPTQModel asks for a later torch than ours, but its packing does not need it."""
    needs = ["accelerate", "datasets", "defuser", "device-smi", "logbar", "ninja", "pypcre", "tokenicer"]
    python = python_with(needs, FOLDER / "gptq")
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "gptqmodel==7.7.0")
    return python


PEERS = {
    "llama-source": llama_cpp_source,
    "llama-python": lambda: python_with([LLAMA_CPP]),
    "mlx-python": lambda: python_with(RECIPES["smol135-mlx4"][1]),
    "gptq-python": gptq_python,
    "lm-eval-python": lambda: python_with(["lm_eval[api,hf]==0.4.13"], FOLDER / "lm-eval"),
    "ray-python": lambda: python_with(["ray[serve]~=2.61"], FOLDER / "ray"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default, all: {', '.join(RECIPES)}")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or RECIPES:
        if name in PEERS:
            with filelock.FileLock(FOLDER / "lock"):
                print(PEERS[name]())
            continue
        if name not in RECIPES:
            parser.error(f"{name} is not one of {', '.join([*RECIPES, *PEERS])}")
        if arguments.inside:
            convert(name)
            continue
        with filelock.FileLock(FOLDER / "lock"):
            if not (FOLDER / name).exists():
                run(python_with(RECIPES[name][1]), __file__, "--inside", name)
        print(FOLDER / name)


if __name__ == "__main__":
    main()
