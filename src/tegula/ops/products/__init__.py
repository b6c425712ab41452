"""The ways to multiply rows with a weight. `linear`, `expert_linear` and `moe` share them."""
