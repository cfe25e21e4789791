"""The swaps for transformers: one file for each model family, with its `RULES`."""
