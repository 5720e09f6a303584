"""What .ci/gpu does.

stages ─► journal, in OUTDIR ─► records, in the repository ─► default tables, figures
  ▲__________________________________│ what is missing
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
