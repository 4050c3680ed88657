"""Times a step with `row_l2` beside one without. The two take turns step by step."""

from __future__ import annotations

import argparse
import gc

from keyed import Trainer, compare
from runners import LEARNING_RATE
from workloads import WORKLOADS

import tf_embag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default="cached,skewed,criteo,many")
    parser.add_argument("--optimizers", default="Adagrad,RowwiseAdagrad")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    for name in args.workloads.split(","):
        batches = WORKLOADS[name].batches(args.steps)
        for rule in args.optimizers.split(","):
            make = getattr(tf_embag.optimizers, rule)
            trainers = {
                label: Trainer(
                    WORKLOADS[name], None, optimizer=make(LEARNING_RATE, row_l2=strength)
                )
                for label, strength in (("plain", 0.0), ("row_l2", 1e-5))
            }
            compare(f"{name}, {rule}", trainers, batches)
            del trainers
            gc.collect()


if __name__ == "__main__":
    main()
