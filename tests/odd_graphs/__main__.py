"""Checks many odd graphs, and lists those that fail: python -m tests.odd_graphs onnx|keras FIRST_SEED COUNT."""

import importlib
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

kind, first, count = sys.argv[1], *map(int, sys.argv[2:])
check_seed = importlib.import_module(f"tests.odd_graphs.test_{kind}").check_seed
outcomes = Counter()
for seed in range(first, first + count):
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = check_seed(seed, Path(folder))
        except Exception as error:
            outcome, place = "failed", traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(str(error).split())[:300]
            print(
                f"seed {seed}: {type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {text}", flush=True
            )
    if outcome == "warned":
        print(f"seed {seed}: vaikit warns that int8 is not to be trusted", flush=True)
    outcomes[outcome] += 1
print(dict(outcomes))
sys.exit(bool(outcomes["failed"]))
