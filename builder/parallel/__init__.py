"""Runs many jobs at once: in processes here, or on a Ray cluster."""
