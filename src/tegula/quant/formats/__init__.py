"""Every format by name. A format describes its arrays; no kernel knows about any of them."""

from tegula.quant.formats import affine, awq, dense, ggml, normalized
from tegula.quant.formats.base import Format

BY_NAME: dict[str, Format] = {
    format.name: format for family in (ggml, affine, normalized, awq, dense) for format in family.FORMATS
}
FORMATS = tuple(BY_NAME)
