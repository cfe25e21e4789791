"""Gives linear layers a low-rank branch whose factors are inputs, so a LoRA needs no rebuild."""
