"""The fusions as a `--plugin-dir` for `polygraphy plugin`: a folder each, over one adapter."""
