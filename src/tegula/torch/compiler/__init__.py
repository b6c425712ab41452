"""Turns torch's graphs into Tegula's: the `torch.compile` back end, and `lower` for exported programs."""
