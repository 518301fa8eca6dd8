"""Runs the pageloom command that $PAGELOOM names, or the one in target/debug."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = os.environ.get("PAGELOOM", str(ROOT / "target/debug/pageloom"))


def pageloom(*arguments: str | Path, data: bytes = b"") -> tuple[int, str, str]:
    """Returns the exit status, the output and the notes."""
    done = subprocess.run(
        [PROGRAM, *arguments],
        input=data,
        capture_output=True,
        env={**os.environ, "PAGELOOM_BACKEND": "host"},
        timeout=600,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()
