"""Tile IR to SIMD machine code, through LLVM."""
