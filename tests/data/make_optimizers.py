"""Writes optimizers.json: where PyTorch's optimizers end after 100 steps. Run it in a Python that has torch."""

import json
from pathlib import Path

import torch

STEPS = 100
START = [1.5, -0.7, 0.3, 2.0, -1.1]
# Each case has nbdiff's class and arguments, and then PyTorch's arguments.
CASES = [
    ("SGD", {}, {}),
    ("SGD", {"learning_rate": 0.01, "momentum": 0.9}, {"lr": 0.01, "momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "nesterov": True}, {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}, {}),
    ("Adam", {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3}, {"betas": (0.5, 0.9), "eps": 1e-3}),
    (
        "Adam",
        {"learning_rate": 0.05, "beta_2": 0.9, "amsgrad": True},
        {"lr": 0.05, "betas": (0.9, 0.9), "amsgrad": True},
    ),
    ("AdamW", {}, {}),
    ("AdamW", {"learning_rate": 0.02, "weight_decay": 0.3}, {"lr": 0.02, "weight_decay": 0.3}),
    ("Adamax", {}, {}),
    ("Adamax", {"beta_1": 0.7, "beta_2": 0.9, "epsilon": 1e-2}, {"betas": (0.7, 0.9), "eps": 1e-2}),
    ("RMSprop", {}, {}),
    ("RMSprop", {"rho": 0.9, "momentum": 0.5, "centered": True}, {"alpha": 0.9, "momentum": 0.5, "centered": True}),
    ("Adagrad", {}, {}),
    ("Adagrad", {"initial_accumulator_value": 0.1, "epsilon": 1e-3}, {"initial_accumulator_value": 0.1, "eps": 1e-3}),
]


def run(name, arguments):
    weights = torch.tensor(START, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weights], **arguments)
    for step in range(STEPS):
        optimizer.zero_grad()
        (weights**4 / 4 + torch.sin(weights + 0.7 * step)).sum().backward()
        optimizer.step()
    return weights.tolist()


if __name__ == "__main__":
    cases = [{"name": name, "arguments": ours, "end": run(name, theirs)} for name, ours, theirs in CASES]
    content = {"torch": torch.__version__, "steps": STEPS, "start": START, "cases": cases}
    Path(__file__).with_name("optimizers.json").write_text(json.dumps(content, indent=1) + "\n")
