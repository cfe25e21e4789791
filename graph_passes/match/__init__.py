"""The pattern matcher, the guards on its matches, and the patterns that several fusions share.

Each shared pattern reads a computation, however it was exported, into one dataclass. Nothing here
changes the graph.
"""
