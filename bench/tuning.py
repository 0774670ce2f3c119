"""A step of LoRA on SmolLM2-135M beside PyTorch and PEFT: its time and its memory."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import smollm
from learning import fresh, result
from measure import MODELS, Setting, Tables, command, milliseconds, peak_of_command, ratio, rotate
from overload import ALLOWANCE_MIB, UNOPTIMISED_MIB

RANK, BATCH, TOKENS, THREADS = 8, 8, 128, 2
FOLDER = MODELS / "SmolLM2-135M-Instruct"
BUDGETS_MIB = {"ample memory": 4096, "128 MiB": 128}


def chat_model(setting: Setting) -> Path:
    command("seal", smollm.fetch(FOLDER), "-o", model := setting.folder / "smollm.sealed")
    return model


def length(setting: Setting) -> int:
    return 16 if setting.short else TOKENS


def texts(setting: Setting) -> Path:
    """Texts that fill their length, so that neither side has padding."""
    chance, path = random.Random(0), setting.folder / "texts.jsonl"
    with path.open("w") as lines:
        for _ in range(64):
            pairs = [chance.sample(range(10), 2) for _ in range(TOKENS // 4)]
            text = " ".join(f"Shelf {shelf} has {jars} jars." for shelf, jars in pairs)
            print(json.dumps({"text": text}), file=lines)
    flags = "--for", FOLDER, "--length", length(setting), "--truncate"
    return Path(json.loads(command("data", "seal", path, *flags))["sealed"])


def in_pytorch(steps: int, batch: int, tokens: int) -> None:
    """Prints the seconds of a step after the first, and the process's peak RSS in MiB."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    base = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype="float32")
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], 2e-4)
    ids, ends = torch.randint(base.config.vocab_size, (batch, tokens)), []
    for _ in range(steps + 1):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([(ends[-1] - ends[0]) / steps, int(status["VmHWM"].split()[0]) / 1024]))


def main(setting: Setting) -> Tables:
    model, data = chat_model(setting), texts(setting)
    steps, batch, peaks = setting.rounds(3), setting.rounds(BATCH), {}

    def line(budget: int) -> list[object]:
        flags = f"--lora={RANK}", f"--batch={batch}", f"--threads={THREADS}", f"--steps={steps}"
        return fresh(setting, model, data, *flags, f"--memory={budget}MiB")

    def own(budget: int) -> float:
        return float(result(line(budget))["seconds"]["steps"] / steps)

    def theirs() -> float:
        sizes = map(str, (steps, batch, length(setting)))
        seconds, peaks["PyTorch"] = json.loads(
            subprocess.check_output([sys.executable, __file__, *sizes]).splitlines()[-1]
        )
        return float(seconds)

    runs: dict[str, Callable[[], float]] = {"PyTorch": theirs}
    runs |= {name: partial(own, budget) for name, budget in BUDGETS_MIB.items()}
    seconds = rotate(runs, setting.rounds(5))
    rows = [["a step of LoRA", "ms", "over PyTorch's", "peak RSS in MiB"]]
    rows.append(
        ["PyTorch with PEFT", milliseconds(seconds["PyTorch"]), "", f"{peaks['PyTorch']:,.0f}"]
    )
    for name, budget in BUDGETS_MIB.items():
        peak = peak_of_command(*line(budget))
        if peak > budget + ALLOWANCE_MIB + (UNOPTIMISED_MIB if setting.short else 0):
            sys.exit(f"in {name}, it peaked at {peak:.1f} MiB")
        share = f"**{ratio(seconds[name], seconds['PyTorch']):.2f}**"
        rows.append([f"Cloister in {name}", milliseconds(seconds[name]), share, f"{peak:,.0f}"])
    return {"lora": rows}


if __name__ == "__main__":
    in_pytorch(*map(int, sys.argv[1:]))
