"""Runs the CPU benchmarks, or those that are named, one after another. Nothing else should be running."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = ("commands", "step", "operators", "sampling", "drafts", "scaling", "schedules", "asynchrony")
BENCHMARKS += ("grading", "reading", "estimate", "estimate_memory", "sharding", "routing", "agents")

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n== {name}", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
