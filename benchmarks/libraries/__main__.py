"""Audit a program on each library, and again with a slip of 2% in each rule."""

import argparse
import subprocess
import sys
import time

import chainrax as cr
from benchmarks.libraries import programs, slips

PROGRAMS = {x.__name__: x for x in programs.DEVELOPED_ON + programs.HELD_OUT}


def score(name, *, with_slips):
    ignore, start = programs.IGNORED.get(name, ()), time.process_time()
    result = cr.audit(PROGRAMS[name], ignore=ignore)
    print(f"{name}, {time.process_time() - start:.0f} CPU-s: {result}", flush=True)
    rules = [x for x in result.reports if not x.name.startswith("gradient of")]
    sound = {(x.name, x.location) for x in rules if x.status != "fail"}
    if sound and with_slips:
        with slips.planted({name for name, _ in sound}):
            slipped = cr.audit(PROGRAMS[name], ignore=ignore)
        caught = {(x.name, x.location) for x in slipped.reports if x.status == "fail"}
        missed = ", ".join(sorted(name for name, _ in sound - caught))
        print(f"  slips caught: {len(sound & caught)} of {len(sound)}  {missed}")
        if missed:
            print(slipped)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(PROGRAMS)}")
    parser.add_argument("--no-slips", action="store_true")
    options = parser.parse_args()
    if len(options.names) == 1:
        return score(options.names[0], with_slips=not options.no_slips)
    # A library may change JAX's settings when it is imported.
    for name in options.names or PROGRAMS:
        words = [sys.executable, "-m", __package__, name]
        if subprocess.run(words + ["--no-slips"] * options.no_slips).returncode:
            print(f"{name}: crashed", flush=True)


if __name__ == "__main__":
    main()
