"""The wider set: 24 image networks of many families, and six encoders of text and speech.

Both halves were fixed before any tuning. Profile and tune only on the first, so that the second
keeps showing how Cloister does on networks that it has not seen.
"""

import statistics
import subprocess
import sys
from pathlib import Path

import speed
import zoo
from measure import MODELS, Setting, Tables, milliseconds
from peers import OPENVINO, RUNTIME

import cloister

HALVES = {
    "tuned on": [
        "mobilenetv3_large_100",
        "efficientnet_b0",
        "ghostnet_100",
        "regnety_016",
        "resnet34",
        "res2net50_26w_4s",
        "convnext_tiny",
        "poolformer_s12",
        "mixer_s32_224",
        "mobilevit_xs",
        "deit_small_patch16_224",
        "swin_tiny_patch4_window7_224",
        "DistilBERT",
        "MobileBERT",
        "Whisper-tiny",
    ],
    "held out": [
        "mobilenetv2_100",
        "tf_efficientnetv2_b0",
        "mixnet_m",
        "regnetx_008",
        "seresnext26d_32x4d",
        "dla34",
        "convnextv2_pico",
        "edgenext_x_small",
        "resmlp_12_224",
        "levit_128",
        "pvt_v2_b0",
        "maxvit_pico_rw_256",
        "ELECTRA-small",
        "T5-small",
        "wav2vec2-base",
    ],
}
BUDGET = "32MiB"
SECONDS = 2


def export(names: list[str]) -> None:
    """In one process, since importing PyTorch takes longer than most exports."""
    if missing := [name for name in names if not (MODELS / f"{name}.onnx").exists()]:
        MODELS.mkdir(parents=True, exist_ok=True)
        line = [sys.executable, "wide_networks.py", str(MODELS), *missing]
        subprocess.run(line, check=True, cwd=Path(__file__).parent, stdout=sys.stderr)


def fits(sealed: Path) -> bool:
    try:
        model = cloister.Model(sealed, BUDGET)
        model.run(zoo.inputs(model))
    except cloister.BudgetError:
        return False
    return True


def row(name: str, setting: Setting) -> tuple[list[str], list[float]]:
    sealed = zoo.seal(name, setting)
    budgets = [speed.RESIDENT, BUDGET] if fits(sealed) else [speed.RESIDENT]
    seconds, ratios, error = speed.race(name, sealed, budgets, setting, span=SECONDS)
    times = [milliseconds(seconds[peer]) for peer in (RUNTIME, OPENVINO)]
    figures = [*(f"{own:.2f}" for own in ratios), "does not fit"][:2]
    cells = [name, *times, *figures, f"{error:.0e}"]
    print(" | ".join(cells), file=sys.stderr)
    return cells, ratios


def means(label: str, ratios: list[list[float]]) -> list[str]:
    columns = [[own[at] for own in ratios if at < len(own)] for at in range(2)]
    return [label, "", "", *(f"**{statistics.geometric_mean(own):.2f}**" for own in columns), ""]


def main(setting: Setting) -> Tables:
    halves = {"tuned on": HALVES["tuned on"][:1]} if setting.short else HALVES
    export([name for names in halves.values() for name in names])
    rows, ratios = [], {}
    for half, names in halves.items():
        for name in names:
            cells, ratios[name] = row(name, setting)
            rows.append(cells)
        rows.append(means(f"**geometric mean, {half}**", [ratios[name] for name in names]))
    head = ["model", f"{RUNTIME} ms", f"{OPENVINO} ms", "resident", "in 32 MiB", "largest error"]
    return {"wide": [head, *rows, means("**geometric mean of all**", list(ratios.values()))]}
