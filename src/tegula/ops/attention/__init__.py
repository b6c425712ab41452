"""Attention: dense and paged, with kernels for prompts and for decoding, and its gradients."""

from tegula.ops.attention import decode, prompt
from tegula.ops.attention.backward import attention_backward
from tegula.ops.attention.contract import attention
from tegula.ops.attention.paged import paged_attention
from tegula.ops.attention.write_pages import write_pages

__all__ = ["attention", "attention_backward", "decode", "paged_attention", "prompt", "write_pages"]
