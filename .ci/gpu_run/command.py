"""Does the most valuable work that the repository has no record of. It may be cut at any moment.

  .ci/gpu build               beforehand: builds the extension into the work folder
  .ci/gpu OUTDIR [STAGE...]   on the GPU, without a network: adds each result to OUTDIR
  .ci/gpu fold [OUTDIR...]    afterwards: updates the records, default tables and figures

The stages, in order: check runtime timings sweep suite sanitizer probes profiles retimings
"""

import argparse
import sys
import time
from pathlib import Path

from gpu_run import ROOT, extension


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        ".ci/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("first", metavar="build|fold|OUTDIR")
    add("rest", nargs="*", metavar="...")
    add("--limit", type=float, default=540, metavar="SECONDS", help="stop then (default: 540)")
    add("--jobs", type=int, default=8, help="threads that compile (default: 8)")
    add("--rehearse", action="store_true", help="use the simulator and small shapes")
    add("--commit", help="what to record, where the checkout has no .git")
    add("--work", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER",
        help="for the extension, caches and results (default: build/gpu)")  # fmt: skip
    add("--repository", type=Path, default=ROOT, metavar="FOLDER",
        help="a copy of the checkout whose records to use, as a rehearsal must")  # fmt: skip
    return parser.parse_intermixed_args()


def main() -> int:
    start, options = time.time(), _parse()
    options.work = options.work.resolve()
    extension.put_on_path(options.work)
    try:
        if options.first == "build":
            extension.build(options.work, offline=False)
            return 0
        extension.require_fresh(options.work)
        # Only now can jaxconv be imported.
        if options.first == "fold":
            from gpu_run.fold import fold

            return fold([Path(folder) for folder in options.rest], options.repository)
        from gpu_run.schedule import run_stages

        return run_stages(Path(options.first), options.rest, start + options.limit, options)
    except (OSError, ValueError) as error:
        print(f".ci/gpu: {error}", file=sys.stderr)
        return 2
