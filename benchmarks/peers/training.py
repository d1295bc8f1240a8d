"""Time a training step of each of `networks.py` in nbdiff and in PyTorch, and print Markdown tables.

Each contender runs in a process of its own, in alternating rounds. A figure is the median of its best round. nbdiff's
first round starts with an empty cache. It needs Linux, which can reset a process's peak memory.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from networks import NETWORKS

CONTENDERS = {"jit": ("nbdiff", True), "eager": ("nbdiff", False), "torch": ("torch", False)}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(contender, name, seconds):
    library, compiled = CONTENDERS[contender]
    layers = importlib.import_module(f"{library}_layers")
    network, batch = NETWORKS[name](layers, np.random.default_rng(0))
    step, weights = layers.training_step(network, compiled)

    def timed(batch):
        start = time.perf_counter()
        assert np.isfinite(step(*batch).item())
        return time.perf_counter() - start

    Path("/proc/self/clear_refs").write_text("5")
    before, first, samples = megabytes("VmRSS"), timed(batch), []
    while len(samples) < 3 or sum(samples) < seconds:
        samples.append(timed(batch))
    row = {
        "weights": weights,
        "step": statistics.median(samples),
        "first": first,
        "memory": megabytes("VmHWM") - before,
    }
    if compiled and len(batch[0]) > 3:
        timed([part[1:] for part in batch])
        row["third shape"] = timed([part[2:] for part in batch]) - timed([part[2:] for part in batch])
    return row


def collect(name, arguments):
    """For each contender, its rounds."""
    rounds = {contender: [] for contender in CONTENDERS}
    with tempfile.TemporaryDirectory() as cache:
        for contender in [*CONTENDERS] * arguments.rounds:
            python = arguments.torch if contender == "torch" else sys.executable
            command = [python, __file__, name, "--seconds", str(arguments.seconds), "--as", contender]
            report = subprocess.check_output(command, env=os.environ | {"NBDIFF_CACHE_DIR": cache})
            rounds[contender].append(json.loads(report.splitlines()[-1]))
    assert len({rows[0]["weights"] for rows in rounds.values()}) == 1, f"the two versions of {name} differ"
    return rounds


def print_row(name, rounds):
    jit, eager, torch = (min(row["step"] for row in rows) for rows in rounds.values())
    memory = " / ".join(f"{rows[-1]['memory']:,.0f}" for rows in rounds.values())
    empty, filled = rounds["jit"][0], rounds["jit"][-1]
    waits = f"{empty['first'] - jit:.1f} / {filled['first'] - jit:.1f}"
    third = f"{empty['third shape']:.1f}" if "third shape" in empty else ""
    times = " / ".join(f"{t * 1e3:,.0f}" for t in (jit, eager, torch))
    print(f"| {name} | {times} | {torch / jit:.2f} | {torch / eager:.2f} | {memory} | {waits} | {third} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--torch", default=sys.executable, metavar="PATH", help="the interpreter that has PyTorch")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="per contender and round")
    parser.add_argument("--as", dest="worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return print(json.dumps(measure(arguments.worker, arguments.networks[0], arguments.seconds)))
    print(
        "| | Step, ms: `jit` / eager / PyTorch | PyTorch / `jit` | PyTorch / eager | Added memory, MB |"
        " Wait, s: empty / filled cache | Wait for a third batch size, s |\n|---" + "|--:" * 6 + "|"
    )
    for name in arguments.networks:
        print_row(name, collect(name, arguments))


if __name__ == "__main__":
    main()
