"""Federated averaging: three sites train in PyTorch, and an enclave averages their models."""

import argparse
import copy
import warnings
from pathlib import Path
from typing import Any

import digits
import guests
import onnx
import torch
from onnx import numpy_helper
from torch import nn

import cloister

SITES = {"east": slice(0, 2000), "north": slice(2000, 3200), "west": slice(3200, 4000)}
ROUNDS = 3


def train(start: Any, images: Any, classes: Any) -> Any:
    model = copy.deepcopy(start)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in torch.randperm(len(classes)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), classes[batch]).backward()
        optimizer.step()
    return model


def export(model: Any, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(1, 1, 28, 28),), path, dynamo=False)


def example(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    (images, classes), (queries, truth) = (
        (torch.from_numpy(pixels) / 255, torch.from_numpy(labels))
        for pixels, labels in digits.split()
    )
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1152, 10)
    shared = nn.Sequential(*layers)
    keys = guests.identities(folder, *SITES)
    program = guests.build(
        folder / "average.wasm", guests.HERE / "call.c", "-DCALL=cloister_average"
    )

    for number in range(1, ROUNDS + 1):
        policy = guests.fill(
            "federated.toml", folder / "policy.toml", round=str(number), average=program, **keys
        )
        if number == 1:
            print(cloister.jobs.check(policy))
        with cloister.jobs.dev(policy) as url:
            sites = {
                name: cloister.jobs.connect(url, policy, folder / f"{name}.identity")
                for name in SITES
            }
            for name, own in SITES.items():
                export(train(shared, images[own], classes[own]), folder / f"{name}.onnx")
                sites[name].put("/in/", folder / f"{name}.onnx")
            sites["east"].put("/programs/", folder / "average.wasm")
            sites["east"].run()
            sites["west"].save("/out/mean.onnx", folder)

        mean = onnx.load(folder / "mean.onnx").graph.initializer
        shared.load_state_dict(
            {each.name: torch.tensor(numpy_helper.to_array(each)) for each in mean}
        )
        right = int((shared(queries).argmax(1) == truth).sum())
        print(f"round {number}: the mean gets {right} of {len(truth)} right")


if __name__ == "__main__":
    guests.main(argparse.ArgumentParser(description=__doc__), example)
