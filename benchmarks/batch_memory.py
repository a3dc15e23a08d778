"""Memory and pace of `llmbus batch`, and Redis's memory meanwhile, as the input grows.

python -m benchmarks.batch_memory 10000 100000            # a model that costs nothing
python -m benchmarks.batch_memory --embed 100000          # real embeddings
python -m benchmarks.batch_memory --xlsx 10000 100000     # from a workbook to a workbook
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support.commands import LLMBUS, running
from tests.support.servers import RedisServer
from tests.support.workers import Bus, ProcessWorker

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MIB = 1 << 20


def write_input(source: Path, rows: int) -> None:
    lines = ((f"say {number}", f"{number} {'x' * 200}") for number in range(rows))
    if source.suffix == ".csv":
        with source.open("w") as file:
            file.write("text,notes\n")
            file.writelines(f"{text},{notes}\n" for text, notes in lines)
        return
    import xlsxwriter

    with xlsxwriter.Workbook(source) as book:  # with shared texts, as Excel saves them
        sheet = book.add_worksheet()
        for row, cells in enumerate([("text", "notes"), *lines]):
            sheet.write_row(row, 0, cells)


def read_output(output: Path) -> Iterator[dict[str, object]]:
    if output.suffix == ".jsonl":
        with output.open() as file:
            for record in map(json.loads, file):
                yield {"reply": record["text"], "embedding": record.get("embeddings")}
        return
    import openpyxl

    rows = openpyxl.load_workbook(output, read_only=True).active.values
    names = next(rows)
    yield from (dict(zip(names, cells, strict=False)) for cells in rows)


def measure(bus: Bus, folder: Path, rows: int, flags: argparse.Namespace) -> str:
    source = folder / f"in-{rows}.{'xlsx' if flags.xlsx else 'csv'}"
    output = folder / f"out-{rows}.{'xlsx' if flags.xlsx else 'jsonl'}"
    # A child's peak begins at this process's size, so this one must stay small.
    writer = multiprocessing.Process(target=write_input, args=(source, rows))
    writer.start()
    writer.join()

    def in_redis() -> float:
        return bus.redis.info("memory")["used_memory"] / MIB

    began, samples = time.monotonic(), [in_redis()]
    with running("batch", source, "-o", output, *["--op", "embed"] * flags.embed, bus=bus) as batch:
        while not (ended := os.wait4(batch.pid, os.WNOHANG))[0]:
            samples.append(in_redis())
            time.sleep(0.1)
    seconds, after, (_, status, usage) = time.monotonic() - began, in_redis(), ended
    right = sum(
        bool(record["embedding"]) if flags.embed else record["reply"] == str(number)
        for number, record in enumerate(read_output(output))
    )
    output.unlink()
    if status or right != rows:
        sys.exit(f"only {right:,} of {rows:,} rows are right")
    peak, half = usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024), len(samples) // 2
    return (
        f"{rows:>9,} rows: peak {peak:.0f} MiB, {rows / seconds:,.0f} rows a second. "
        f"Redis: {samples[0]:.1f} MiB before, at most {max(samples[:half]):.1f} in the first half "
        f"and {max(samples[half:]):.1f} in the second, {after:.1f} after"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10_000, 100_000])
    parser.add_argument("--embed", action="store_true", help=f"with {EMBEDDER}")
    parser.add_argument("--xlsx", action="store_true", help="read and write workbooks")
    flags = parser.parse_args()
    real = {"command": (*LLMBUS, "serve", EMBEDDER)} if flags.embed else {}
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        bus = Bus(server.url)
        with ProcessWorker(*bus.flags, **real) as worker:
            worker.ready()
            lines = [measure(bus, Path(folder), rows, flags) for rows in flags.rows]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
