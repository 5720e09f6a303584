"""What every stage knows of the run that it is part of."""

import contextlib
import dataclasses
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from gpu_run import ROOT
from gpu_run.journal import NOTE, Finding
from gpu_run.records import Records
from jaxconv._tools.bench.layers import Layer, custom_layer, shipped_layers
from jaxconv._tools.bench.models import Model, shipped_models
from jaxconv._tools.bench.networks import vae_decoder_block

REHEARSAL_CARD = "simulator"
UNKNOWN = "unknown"


class OutOfTime(BaseException):  # Not an Exception, which a step would take for its own.
    """The run's limit has come. What was under way is neither a pass nor a failure."""


def checked_out_commit() -> str:
    described = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True
    )
    return described.stdout.strip() or UNKNOWN


@dataclasses.dataclass(frozen=True)
class Run:
    card: str
    implementation: str
    jobs: int
    deadline: float
    out: Path
    repository: Path
    records: Records  # With the journal's entries so far.
    # What the journal holds of these sources on this card. A failure is not tried again.
    attempted: set[tuple[str, str]]

    @property
    def is_rehearsal(self) -> bool:
        return self.implementation == "simulator"

    def layers(self) -> list[Layer]:
        if not self.is_rehearsal:
            return shipped_layers(gpu_sized=True)
        small = custom_layer((1, 6, 6, 16), (3, 3, 16, 16), (1,), "SAME", (1,), (1,), 1)
        return [dataclasses.replace(small, name="rehearsal", kind="narrow")]

    def models(self) -> list[Model]:
        if not self.is_rehearsal:
            return shipped_models(gpu_sized=True)
        return [Model("vae_decoder_block", "inference", vae_decoder_block, (1, 4, 4, 16))]

    def missing(self, test: str, sources: dict[str, str]) -> dict[str, str]:
        """The statuses of the subjects that have yet to pass this test, as they are now."""
        return {
            subject: status
            for subject, status in self.records.statuses(self.card, test, sources).items()
            if status != "passed" and ("outcomes", f"{test} {subject}") not in self.attempted
        }

    def timed(self, finding: Finding, clocks: Iterable[str | None]) -> Finding:
        """Keeps the host's clock, which counts launches and waits too, out of a GPU's records."""
        if self.is_rehearsal or "host" not in clocks:
            return finding
        return Finding(NOTE, finding.name, finding.value, "the profiler gave no times")

    def execute(
        self, command: Sequence[str | Path], seconds: float = math.inf, **settings: str
    ) -> tuple[str, str | None]:
        """A command's output, and its failure if any. Several may share the GPU."""
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as file:
            try:
                code = self._wait_for(command, file, seconds, settings)
            finally:
                file.seek(0)
                output = file.read()
                with (self.out / "log.txt").open("a", encoding="utf-8") as log:
                    log.write(f"$ {' '.join(map(str, command))}\n{output[-100_000:]}\n")
        return output, f"{code}: {output[-600:]}" if code else None

    def _wait_for(
        self, command: Sequence[str | Path], file: IO[str], seconds: float, settings: dict[str, str]
    ) -> str | None:
        """How it ended, unless well. None of its children outlives it."""
        environment = os.environ | settings | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        try:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=ROOT, env=environment, process_group=0
            )
        except OSError as error:
            return str(error)
        try:
            code = process.wait(min(seconds, self.deadline - time.time()))
            return f"exit code {code}" if code else None
        except subprocess.TimeoutExpired:
            if time.time() >= self.deadline:
                raise OutOfTime from None
            return f"no answer within {seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
