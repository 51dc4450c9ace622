"""The audit's verdict on one program, and how many planted slips it catches."""

import time

import jax
import numpy as np

import chainrax as cr
from benchmarks.libraries import programs, slips


def rules_of(result, *statuses):
    rules = (x for x in result.reports if not x.name.startswith("gradient of"))
    return {(x.name, x.location) for x in rules if x.status in statuses}


def score(program):
    name, start = program.__name__, time.process_time()
    ignore = programs.IGNORED.get(name, ())
    result = cr.audit(program, ignore=ignore)
    seconds = time.process_time() - start
    print(f"{name}: {result}", flush=True)
    # The one fault among the programs is a NaN, which takes no audit to confirm.
    is_faulty = any(np.isnan(x).any() for x in jax.tree.leaves(result.value))
    sound, caught = rules_of(result, "pass"), set()
    if sound:
        with slips.planted({name for name, _ in sound}):
            caught = rules_of(cr.audit(program, ignore=ignore), "fail") & sound
    return {
        "library": name,
        "verdict": result.status,
        "right": int(result.status == ("fail" if is_faulty else "pass")),
        "CPU-s": seconds,
        "rules": len(sound),
        "caught": len(caught),
        "missed": ", ".join(name for name, _ in sound - caught),
    }
