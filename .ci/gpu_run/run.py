"""What every stage knows of the run that it is part of."""

import dataclasses
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_run import ROOT
from gpu_run.records import Records
from jaxconv._tools.bench.layers import Layer, custom_layer, shipped_layers
from jaxconv._tools.bench.models import Model, shipped_models, vae_decoder_block

REHEARSAL_CARD = "simulator"
UNKNOWN = "unknown"

_COMMAND_SECONDS = 300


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

    def execute(self, command: Sequence[str | Path], **settings: str) -> tuple[str, str | None]:
        """A command's output, and its failure if any. Several may share the GPU."""
        settings |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        try:
            done = subprocess.run(
                command,
                cwd=ROOT,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=min(_COMMAND_SECONDS, self.deadline - time.time()),
                encoding="utf-8",
                errors="replace",
            )
        except subprocess.TimeoutExpired:
            if time.time() >= self.deadline:
                raise OutOfTime from None
            return "", f"no answer within {_COMMAND_SECONDS} s"
        except OSError as error:
            return "", str(error)
        with (self.out / "log.txt").open("a", encoding="utf-8") as log:
            log.write(f"$ {' '.join(map(str, command))}\n{done.stdout[-100_000:]}\n")
        failure = f"exit code {done.returncode}: {done.stdout[-600:]}" if done.returncode else None
        return done.stdout, failure
