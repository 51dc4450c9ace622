"""Audit a program on each library, and again with a slip of 2% in every rule."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks import harness
from benchmarks.libraries import programs, scoring


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the libraries with this in a name")
    parser.add_argument("--jobs", type=int, default=1, help="libraries at a time")
    options = parser.parse_args()
    chosen = [x for x in programs.ALL if options.k in x.__name__]
    # A library may change JAX's settings when it is imported.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        rows = list(pool.map(scoring.score, chosen))
    harness.show("The audit on public libraries", rows)
    right, rules, caught = (
        sum(x[k] for x in rows) for k in ("right", "rules", "caught")
    )
    print(f"Right on {right} of {len(rows)}; caught {caught} of {rules} slips.")


if __name__ == "__main__":
    main()
