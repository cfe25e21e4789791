"""Keeps what is slow to make, under a description of everything that it was made from."""
