"""The files that the operator's guides name."""

import shutil
from pathlib import Path

from product import shared


def tees():
    """A quote from a real TDX machine, and what `cloister collateral` would download for it."""
    recordings = shared("attestation/tdx")
    Path("files").mkdir()
    shutil.copy(recordings / "phala_quote.bin", "quote.bin")
    shutil.copy(recordings / "phala_collateral.json", "files/collateral.json")
