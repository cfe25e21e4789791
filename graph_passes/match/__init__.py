"""Reads each computation, however it was spelled, into the one form that fusions match.

A form describes nodes and changes none, so a spelling that no fusion takes is left as it was.
"""
