"""Writes and reads what a build leaves on disk: the engine, ENGINE.json and Triton's files."""
