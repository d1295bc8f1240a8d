"""Time value and gradient in nbdiff and in other libraries, check that they agree, and print Markdown tables.

Each library runs in a process of its own, in alternating rounds. A figure is the median of its best round.
"""

import argparse
import gc
import importlib.metadata
import importlib.util
import json
import statistics
import subprocess
import sys
import time
import timeit

import numpy as np
from contenders import MODES
from problems import LARGE, SMALL, SPECTRAL


def groups_of(mode):
    return {"spectral": SPECTRAL} if mode == "spectral" else {"small": SMALL, "large": LARGE}


def measure(contender, problems, seconds):
    rows = {}
    for name, make in problems:
        call = contender(*make(np.random.default_rng(0)))
        value, gradient = (np.asarray(x, float) for x in call())
        number, samples, end = 1 + int(0.005 / timeit.timeit(call, number=1)), [], time.perf_counter() + seconds
        while len(samples) < 3 or time.perf_counter() < end:
            samples.append(timeit.timeit(call, gc.enable, number=number) / number)
        digest = [float(value), float(np.abs(gradient).ravel() @ np.linspace(1, 2, gradient.size))]
        rows[name] = statistics.median(samples), digest
    return rows


def collect(mode, interpreters, rounds, seconds):
    times, digests, versions = {}, {}, {}
    for library in [*MODES[mode]] * rounds:
        command = [
            interpreters.get(library, sys.executable),
            __file__,
            "--seconds",
            str(seconds),
            "--as",
            mode,
            library,
        ]
        if not (report := json.loads(subprocess.check_output(command).splitlines()[-1])):
            continue
        versions[library] = report["version"]
        for name, (duration, digest) in report["rows"].items():
            np.testing.assert_allclose(digest, digests.setdefault(name, digest), 1e-3, err_msg=f"{library} on {name}")
            row = times.setdefault(name, {})
            row[library] = min(duration, row.get(library, duration))
    if len(versions) < 2:
        sys.exit(f"install one of {', '.join([*MODES[mode]][1:])}, or name its interpreter with --python")
    return times, versions


def print_table(mode, times, versions):
    ratios = {name: min(t for x, t in row.items() if x != "nbdiff") / row["nbdiff"] for name, row in times.items()}
    print(f"\n| {mode}, microseconds | {' | '.join(map(' '.join, versions.items()))} | fastest peer / nbdiff |")
    print("|---" + "|--:" * (len(versions) + 1) + "|")
    for label, group in groups_of(mode).items():
        for name in group:
            print(f"| {name} | {' | '.join(f'{times[name][x] * 1e6:,.0f}' for x in versions)} | {ratios[name]:.2f} |")
        mean = statistics.geometric_mean(ratios[name] for name in group)
        print(f"| **{label}: geometric mean** {'| ' * len(versions)}| **{mean:.2f}** |")
    return ratios


def draw(path, ratios):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(ratios), figsize=(9, 3.8), sharey=True, layout="constrained", squeeze=False)
    for axes, (mode, found) in zip(panels[0], ratios.items()):
        widths = np.array(list(found.values())) - 1
        bars = axes.barh(list(found), widths, left=1, color=["C0" if width > 0 else "C3" for width in widths])
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in found.values()], padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.4, 16), title=mode, xlabel="fastest peer's time / nbdiff's")
        axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        axes.minorticks_off()
    panels[0, 0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", action="append", default=[], metavar="LIBRARY=PATH", help="a peer's interpreter")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["compiled", "eager"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="per problem and round")
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--as", dest="worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        mode, library = arguments.worker
        if not importlib.util.find_spec(library):
            return print("null")
        problems = [entry for group in groups_of(mode).values() for entry in group.items()]
        rows = measure(MODES[mode][library], problems, arguments.seconds)
        version = importlib.metadata.version("nbdiff-numba" if library == "nbdiff" else library)
        return print(json.dumps({"version": version, "rows": rows}))
    interpreters = dict(entry.split("=", 1) for entry in arguments.python)
    ratios = {
        mode: print_table(mode, *collect(mode, interpreters, arguments.rounds, arguments.seconds))
        for mode in arguments.modes
    }
    if arguments.chart:
        draw(arguments.chart, ratios)


if __name__ == "__main__":
    main()
