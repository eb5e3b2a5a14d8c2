"""The `config.json` of each published model that the benchmarks and `launch doctor` build with random weights."""

from pathlib import Path

SHAPES = Path(__file__).parent.parent / "bench" / "shapes"
"""Users name these folders on the command line."""
