"""Peak memory and pace of `llmbus batch` as its input grows, on a model that costs nothing.

python -m benchmarks.batch_memory 10000 100000
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.support.commands import running
from tests.support.servers import RedisServer
from tests.support.workers import Bus, ProcessWorker


def measure(bus: Bus, folder: Path, rows: int) -> str:
    source, output = folder / f"{rows}.csv", folder / f"{rows}.jsonl"
    with source.open("w") as file:
        file.write("text,notes\n")
        file.writelines(f"say {number},{'x' * 200}\n" for number in range(rows))
    began = time.monotonic()
    with running("batch", source, "-o", output, bus=bus) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    with output.open() as file:
        right = sum(json.loads(line)["text"] == str(number) for number, line in enumerate(file))
    if status or right != rows:
        sys.exit(f"only {right:,} of {rows:,} rows are right")
    peak = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return f"{rows:>9,} rows: peak {peak:.0f} MiB, {rows / seconds:,.0f} rows a second"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        bus = Bus(server.url)
        with ProcessWorker(*bus.flags) as worker:
            worker.ready()
            lines = [measure(bus, Path(folder), int(n)) for n in sys.argv[1:] or (10_000, 100_000)]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
