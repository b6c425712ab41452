"""Two-dimensional convolutions, plain and transposed."""

from tegula.ops.convolution.conv2d import conv2d
from tegula.ops.convolution.conv_transpose2d import conv_transpose2d

__all__ = ["conv2d", "conv_transpose2d"]
