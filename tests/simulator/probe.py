"""Runs every probe on a Hopper GPU and writes OUTDIR/probes.json.xz.

Once that record is committed next to this file, test_probes.py holds the simulator to it.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import probes_8bit
import probes_matrix
import probes_scalar
import probes_tma
from cuda_api import Driver, DriverError

RECORD = "probes.json.xz"
GROUPS = [probes_tma.PROBES, probes_matrix.PROBES, probes_scalar.PROBES, probes_8bit.PROBES]
PROBES = {name: p for group in [*GROUPS, probes_tma.RISKY_PROBES] for name, p in group.items()}


def work(names, simulate):
    """Prints a line for each probe. A fault ruins a GPU context, so the first one ends it."""
    driver = Driver.simulator() if simulate else Driver.gpu()
    if simulate:
        from jaxconv._native import simulator

        simulator.configure(unconfirmed=True)
    print(json.dumps(driver.describe()), flush=True)
    for name in names:
        try:
            result = PROBES[name](driver).ravel().tolist()
        except DriverError as error:
            result = str(error)
        print(json.dumps(result), flush=True)
        if isinstance(result, str) and not simulate:
            return


def supervise(names, deadline):
    """Each result is a list of integers, or the text of a fault. What time runs out on has none."""
    results = {}
    while names and time.monotonic() < deadline:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", *names]
        try:
            done = subprocess.run(
                command, stdout=subprocess.PIPE, timeout=deadline - time.monotonic()
            )
        except subprocess.TimeoutExpired as expired:
            done = expired
        lines = (done.stdout or b"").split(b"\n")[:-1]
        results |= zip(["device", *names], map(json.loads, lines), strict=False)
        names = [name for name in names if name not in results]
        if getattr(done, "returncode", 0):  # The harness itself broke, and has said why.
            break
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--simulator", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--timeout", type=float, default=40, help="seconds in all")
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker, options.simulator)

    batches = [*map(list, GROUPS), *([name] for name in probes_tma.RISKY_PROBES)]
    results, deadline = {}, time.monotonic() + options.timeout
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        work_list = [list(PROBES)] if options.simulator else batches
        for found in pool.map(lambda names: supervise(names, deadline), work_list):
            results |= found
    if "device" not in results:
        sys.exit("the probes need a Hopper GPU and its driver")
    record = {"device": results.pop("device"), "results": results}
    if (version := Path("/proc/driver/nvidia/version")).exists():
        record["driver"] = version.read_text().splitlines()[0]
    options.outdir.mkdir(parents=True, exist_ok=True)
    (options.outdir / RECORD).write_bytes(lzma.compress(json.dumps(record).encode()))
    print(f"{len(results)} probes on {record['device']}; these were refused or failed:")
    for name in PROBES:
        if isinstance(result := results.get(name, "no result"), str):
            print(f"  {name}: {result}")


if __name__ == "__main__":
    main()
