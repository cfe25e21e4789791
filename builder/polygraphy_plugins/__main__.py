"""`python -m trt_fuse.builder.polygraphy_plugins`: prints the folder to pass as `--plugin-dir`."""

from pathlib import Path

if __name__ == "__main__":
    print(Path(__file__).resolve().parent)
