"""The files that the last release wrote, for tests that need an engine and no build."""

import json
import shutil
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "compatibility/4971ec9"


def released_engine(folder, **fields):
    """Copies a real plan, from x and skip [1..4, 8] to y, and its record with `fields` changed."""
    record = json.loads((RELEASE / "small.plan.json").read_text())
    (folder / "small.plan.json").write_text(json.dumps(record | fields))
    return Path(shutil.copy(RELEASE / "small.plan", folder))
