"""Where the tests find files."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
RELEASED = ROOT / "tests" / "released" / "files"
