"""The swaps for diffusers: one file for each model family, with its `RULES`."""
