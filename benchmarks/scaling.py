"""Times an Adagrad step as the table grows tenfold, and as the ids do, beside `limit`."""

from __future__ import annotations

import dataclasses

from race import BATCHES, median_ms
from runners import RUNNERS
from workloads import WORKLOADS

SMALL = dataclasses.replace(WORKLOADS["uniform"], rows=(1_000_000,))
CASES = {
    "1M rows": SMALL,
    "10M rows": dataclasses.replace(SMALL, rows=(10_000_000,)),
    "1M rows, 10 times the ids": dataclasses.replace(SMALL, batch=10 * SMALL.batch),
}


def main() -> None:
    first: dict[str, float] = {}
    for case, workload in CASES.items():
        batches, cells = workload.batches(BATCHES), []
        for runner in ("embag", "limit"):
            ms = median_ms(RUNNERS[runner](workload, batches, "adagrad"))
            cells.append(f"{runner} {ms:.1f} ms ({ms / first.setdefault(runner, ms):.2f}x)")
        print(f"{case}:", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
