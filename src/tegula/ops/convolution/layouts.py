"""Changes of layout. An image is `[N, C, H, W]`, and its pixels are the view `[N, H, W, C]`."""

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import views
from tegula.ops.views import temporary

Wide = ct.IndexedWithInt64[ct.Array]
"""With 64-bit indices, LLVM moves more of the addressing out of the loops."""


def pixels_of(image: Array) -> Array:
    return image.transpose(0, 2, 3, 1)


def is_flat(array: Array, axis: int) -> bool:
    """Whether `axis` and the next can be one, without a copy."""
    shape, strides = array.shape[axis : axis + 2], array.strides[axis : axis + 2]
    return strides[0] == strides[1] * shape[1] or 1 in shape


def move(out: Array, source: Array) -> None:
    """Copies pixels, in tiles that suit a change of layout."""
    channels = out.shape[3]
    if channels and is_flat(out, 2) and is_flat(source, 2):
        shape = *out.shape[:2], out.shape[2] * channels
        views.copy(out.reshape(shape), source.reshape(shape))
        return
    if is_flat(out, 1) and is_flat(source, 1):
        out, source = (x.reshape(x.shape[0], 1, x.shape[1] * x.shape[2], channels) for x in (out, source))
    views.copy(out, source, (128, channels if 0 < channels <= 4 else 32))


def dense_pixels(image: Array) -> Array:
    pixels = pixels_of(image)
    if pixels.flags.c_contiguous:
        return pixels
    dense = temporary(pixels.shape, image.dtype, like=image)
    move(dense, pixels)
    return dense


@ct.kernel
def _clear(out: ct.Partition) -> None:
    out.store(ct.zeros(out.tile_shape, out.dtype))


def framed_pixels(image: Array, starts: list[int], ends: list[int]) -> Array:
    """In a frame of zeros, with so many lines and columns at each end."""
    (images, channels, height, width), (above, before) = image.shape, starts
    # Kernels are compiled for how far an array's size divides 16, which this keeps the same for every batch.
    shape = (
        images,
        above + height + max(0, ends[0]),
        ct.cdiv(before + width + max(0, ends[1]), 16) * 16,
        channels,
    )
    framed = temporary(shape, image.dtype, like=image)
    _clear(ct.partition(framed.reshape(-1), 4096))
    move(framed[:, above : above + height, before : before + width], pixels_of(image))
    return framed
