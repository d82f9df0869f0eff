"""Time the reading of a file shaped like the hub's DAPO-Math-17k: 17,000 problems repeated to 1.8 million rows.

python benchmarks/reading.py [--format parquet|jsonl] [--rows N]

With `--holdout FILE [--share S]`, it shows instead how fair a holdout of that file is, over five seeds.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from sgpo_core.config.data import Source
from sgpo_core.problems import find_overlap, load_problems
from sgpo_core.problems.cleaning.holdout import held_out, trained_on

PROBLEMS = 17_000
BENCHMARK_PROBLEMS = 5_000
WRAPPER = (
    "Solve the following math problem step by step. The last line of your response should be of the form Answer: "
    '$Answer.\n\n{}\n\nRemember to put your answer on its own line after "Answer:".'
)
WORDS = ["let", "the", "triangle", "circle", "integer", "such", "that", "sum", "of", "$x^2$", "radius", "prime", "and"]


def problem(index: int) -> str:
    draw = random.Random(index)
    return " ".join(" ".join(draw.choices(WORDS, k=14)) + f" is {draw.randrange(1000)}." for _ in range(4))


def write(file: Path, rows: int) -> None:
    """Every row gets an id of its own, so that only the text shows which rows repeat."""
    block = pl.DataFrame(
        {
            "data_source": "math_dapo",
            "prompt": [{"content": WRAPPER.format(problem(index)), "role": "user"}],
            "reward_model": {"ground_truth": str(index), "style": "rule"},
        }
        for index in range(PROBLEMS)
    )
    blocks = (
        block.head(rows - start).with_columns(extra_info=pl.struct(index=(pl.int_range(pl.len()) + start).cast(str)))
        for start in range(0, rows, PROBLEMS)
    )
    if file.suffix == ".parquet":
        # Row groups of a million rows, as pyarrow writes by default: the hard case for memory.
        pq.write_table(pa.concat_tables(each.to_arrow() for each in blocks), file)
        return
    with file.open("wb") as stream:
        for each in blocks:
            each.write_ndjson(stream)


def measure(file: Path) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    found = load_problems(Source(path=str(file)), 0, lambda golds: [True] * len(golds))
    figures = {"rows": found.read, "problems": found.problems.height}
    figures |= {"wall_seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    figures["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    benchmark = [problem(PROBLEMS - 100 + index) for index in range(BENCHMARK_PROBLEMS)]
    wall, cpu = time.perf_counter(), time.process_time()
    figures["overlap_found"] = len(find_overlap(found.problems, benchmark))
    figures |= {"overlap_wall_seconds": time.perf_counter() - wall, "overlap_cpu_seconds": time.process_time() - cpu}
    return {name: round(value, 2) for name, value in figures.items()}


def holdouts(file: Path, share: float) -> Iterator[dict[str, float]]:
    problems = load_problems(Source(path=str(file), strip=True), 0, lambda golds: [True] * len(golds)).problems
    lengths = problems["problem"].str.len_chars().to_numpy()
    for seed in range(5):
        held = held_out(problems, share, seed)
        counts = {"problems": len(problems), "held_out": held.sum(), "trained_on": trained_on(problems, held).sum()}
        sides = {"held_out_length": held.to_numpy(), "other_length": ~held.to_numpy()}
        yield counts | {name: round(lengths[side].mean()) for name, side in sides.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    parser.add_argument("--rows", type=int, default=1_800_000)
    parser.add_argument("--write", type=Path, help="only write the file, here")
    parser.add_argument("--holdout", type=Path)
    parser.add_argument("--share", type=float, default=0.05)
    args = parser.parse_args()
    if args.holdout:
        print(*map(json.dumps, holdouts(args.holdout, args.share)), sep="\n")
        return
    if args.write:
        write(args.write, args.rows)
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / f"problems.{args.format}"
        # In a process of its own, so that the peak memory below is the reader's.
        subprocess.run([sys.executable, __file__, "--rows", str(args.rows), "--write", str(file)], check=True)
        print(json.dumps(measure(file)))


if __name__ == "__main__":
    main()
