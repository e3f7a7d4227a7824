"""The parts of `benches/compare`. Importing this makes the `harness` of interop/ importable."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "interop"))
