"""Tile IR in, something callable out."""
