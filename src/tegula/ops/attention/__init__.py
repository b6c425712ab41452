"""`attention`: its contract, then its kernels for prompts and for decoding."""

from tegula.ops.attention import decode, prompt
from tegula.ops.attention.contract import attention

__all__ = ["attention", "decode", "prompt"]
