"""Checks and measures sgpo's own engines on one GPU, within ten minutes.

It needs only torch and transformers, and no network, since its models have random weights. Each part runs in a process
of its own, so the others go on after one that fails, crashes or hangs.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from time import monotonic

PARTS = ("update", "learning", "save", "learner-1.5b", "sampler-1.5b", "learner-7b", "sampler-7b", "drafts")
PART_SCRIPT = Path(__file__).with_name("gpu_check_parts.py")
PART_SECONDS, TOTAL_SECONDS = 180, 570


def run_part(part, options, seconds):
    """Returns what went wrong, if anything did."""
    if seconds <= 0:
        return "no time was left"
    try:
        status = subprocess.run([sys.executable, "-u", PART_SCRIPT, part, *options], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    return f"exit status {status}" if status else None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="use tiny models, on a CPU if there is no GPU")
    parser.add_argument("--device", help="cuda or cpu")
    parser.add_argument("--peak-tflops", type=float, help="the device's dense bfloat16 rate, if it is not known")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    given = parser.parse_args(arguments)
    options = ["tiny" if given.tiny else "full", given.device or "", str(given.peak_tflops or 0)]
    deadline, failed = monotonic() + TOTAL_SECONDS, []
    for part in given.only:
        started = monotonic()
        print(f"== {part}", flush=True)
        fault = run_part(part, options, min(PART_SECONDS, deadline - started))
        print(f"FAILED: {fault}" if fault else f"passed in {monotonic() - started:.0f} s", flush=True)
        failed += [part] if fault else []
    return f"Failed: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
