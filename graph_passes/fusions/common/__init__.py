"""Checks and rewrites that several fusions share."""
