"""Runs a quantized Llama across ranks, each of which keeps its own part of every layer, still packed.

    torchrun --standalone --nproc-per-node 2 examples/torchrun_tensor_parallel.py [MODEL]

MODEL is anything that `tegula.torch.from_pretrained` reads; without it, a small random model is made.
For several machines, start torchrun on each with `--nnodes` and `--rdzv-endpoint`.
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tegula


def load(name):
    if name:
        return tegula.torch.from_pretrained(name, quantize="q4_0", dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return tegula.torch.accelerate(transformers.LlamaForCausalLM(config).eval(), quantize="q4_0")


def distribute(model, mesh):
    """The first layers of a block are split by outputs and the last by inputs, so it needs one all-reduce."""
    plan = {
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    if model.config.num_key_value_heads % mesh.size() == 0:
        plan |= {f"self_attn.{part}_proj": ColwiseParallel() for part in "qkv"}
        plan["self_attn.o_proj"] = RowwiseParallel()
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?")
    model = load(parser.parse_args().model)
    dist.init_process_group("gloo")
    ids = torch.arange(16)[None]
    alone = model(ids).logits
    distribute(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    difference = (model(ids).logits - alone).norm() / alone.norm()
    part = model.model.layers[0].mlp.down_proj.weight.to_local()
    print(f"rank {dist.get_rank()} holds {part}; the logits differ by {difference:.1e}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
