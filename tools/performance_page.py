"""Writes the figures in the README and docs/performance.md, and their plot, from docs/performance.json.

make bench && cp build/bench/performance.json docs/ && python tools/performance_page.py
"""

import re
from pathlib import Path

from tegula.bench import record, report
from tegula.runtime.timing import duration

ROOT = Path(__file__).parents[1]
RESULTS, PLOT = ROOT / "docs/performance.json", ROOT / "docs/performance.png"
# For each floor, its rows: the start of the work's name in the results, and its name for a reader.
FLOORS = {
    "Models": {
        "random-llama-q4_0, decoding": "1B Q4_0, decoding",
        "random-llama-q4_0, a prompt": "1B Q4_0, a prompt",
        "random-llama-q4_k_m, decoding": "1B Q4_K_M, decoding",
        "random-llama-q4_k_m, a prompt": "1B Q4_K_M, a prompt",
        "random-llama-q4_k_m, decoding at a depth of 2048": "1B Q4_K_M, decoding after 2,048 tokens",
        "random-llama-q4_k_m, eight streams": "1B Q4_K_M, a token of eight streams",
        "random-llama-q4_k_m, a second turn": "1B Q4_K_M, a second turn's first token",
        "random-llama-q4_k_m, command to first token": "1B Q4_K_M, command to first token",
        "random-llama-q4_k_m, the same with no kernel cached": "The same, the very first time",
        "random-lfm2-q4_k_m, decoding": "LFM2-1.2B Q4_K_M, decoding",
        "random-qwen3moe-q4_k_m, decoding": "4 layers of Qwen3-30B-A3B Q4_K_M, decoding",
        "smol135-q4_0, an answer of 32 tokens": "SmolLM2-135M Q4_0, a new answer of 32 tokens",
    },
    "Graphs": {
        "MiniLM, 1x16, frozen": "MiniLM, 1x16 tokens",
        "MiniLM, 1x16, lowered": "The same, as a Module",
        "MiniLM, 32x128, frozen": "MiniLM, 32x128 tokens",
        "BERT, 1x128, frozen": "BERT-base, 1x128 tokens",
        "ViT, frozen": "ViT-base",
        "Whisper's encoder, frozen": "Whisper-tiny's encoder",
        "ResNet-50, frozen": "ResNet-50",
        "MobileNetV2, frozen": "MobileNetV2",
        "The encoders in q8_0": "The five encoder rows in q8_0, mean",
        "SmolLM2-135M, a LoRA step on 256 tokens, float32": "SmolLM2-135M, a LoRA step on 256 tokens",
        "SmolLM2-135M Q4_0, a token of": "SmolLM2-135M Q4_0, a token of transformers' generate",
        "MiniLM, a cold compile": "MiniLM, a cold compile",
    },
    "Ops": {
        "bf16 linear": "bfloat16 linear, 512x4096x4096",
        "f32 matmul": "float32 matmul, sizes 256 to 4,096, mean",
        "iq3_xxs linear": "One row by an IQ3_XXS weight of 4096x4096",
        "causal attention (1, 16, 1024, 64)": "Causal attention, 1,024 tokens",
        "causal attention (1, 8, 4096, 128)": "Causal attention, 4,096 tokens",
        "ResNet-50's convolutions, 4x224x224, NCHW": "ResNet-50's convolutions in NCHW, mean",
    },
    "Kernels": {
        "Triton's kernels": "Four Triton kernels, unchanged, mean",
        "GPU-style cuTile kernels": "Six cuTile kernels in a GPU's style, mean",
    },
}
HEADLINES = (
    "1B Q4_K_M, decoding",
    "1B Q4_K_M, a prompt",
    "1B Q4_K_M, a token of eight streams",
    "1B Q4_K_M, command to first token",
    "MiniLM, 1x16 tokens",
    "ResNet-50",
    "Causal attention, 1,024 tokens",
    "float32 matmul, sizes 256 to 4,096, mean",
    "Four Triton kernels, unchanged, mean",
)
FIGURES = re.compile(
    r"(?s)(?<=<!-- tools/performance_page.py writes from here. -->\n).*(?=<!-- To here. -->)"
)


def rows_of(measured):
    results = [result for group in measured.groups.values() for result in group.results]
    return {
        label: next(result for result in results if result.work.startswith(work))
        for rows in FLOORS.values()
        for work, label in rows.items()
    }


def table(titles, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def figures(measured):
    """For each page, the text between its markers."""
    rows, machine, groups = rows_of(measured), measured.machine, measured.groups.values()
    limits = report.typical_limits(measured)
    bandwidth, peak = limits.read_bytes_per_second, limits.float32_flops_per_second
    full = [
        f"Measured on {max(group.date for group in groups)}, on {machine.threads} threads of an "
        f"{machine.cpu} ({machine.model}) that reads {bandwidth / 1e9:.0f} GB/s and peaks at "
        f"{peak / 1e9:.0f} GFLOP/s.\n"
        f"{report.versions(measured)}.\n"
    ]
    for floor, labels in FLOORS.items():
        own = ((label, rows[label]) for label in labels.values())
        cells = ((label, duration(x.seconds), x.peer, f"{x.ratio:.2f}") for label, x in own)
        full += [f"## {floor}\n", table(("Work", "Tegula", "Fastest peer", "Its time over ours"), cells)]
    short = ((x, rows[x].peer.partition(",")[0], f"{rows[x].ratio:.2f}") for x in HEADLINES)
    headlines = table(("Work", "Fastest peer", "Its time over ours"), short)
    return {ROOT / "README.md": f"\n{headlines}\n", ROOT / "docs/performance.md": "\n".join(["", *full, ""])}


def plot(rows):
    from matplotlib.figure import Figure

    ratios = [rows[label].ratio for label in HEADLINES]
    names = [f"{label}, beside {rows[label].peer.partition(',')[0]}" for label in HEADLINES]
    axes = Figure((8, 3), layout="constrained").subplots()
    colours = ["#0072b2" if ratio >= 1 else "#d55e00" for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, size=9)
    axes.set(xscale="log", xlim=(min(ratios) / 1.4, max(ratios) * 1.4))
    axes.set_xlabel("The peer's time over ours; above 1, Tegula is faster")
    axes.set_xticks((0.5, 1, 2), ("0.5", "1", "2"))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.tick_params(labelsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(PLOT, dpi=110)


if __name__ == "__main__":
    measured = record.read(RESULTS)
    for page, text in figures(measured).items():
        before, after = FIGURES.split(page.read_text("utf-8"))
        page.write_text(before + text + after, "utf-8")
    plot(rows_of(measured))
