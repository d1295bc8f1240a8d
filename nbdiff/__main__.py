"""`python -m nbdiff info` and `python -m nbdiff clear-cache`."""

import argparse
import platform

import llvmlite
import numba
import numpy
import scipy

import nbdiff
from nbdiff.runtime import cache, cores, native


def info() -> None:
    """Show versions, CPU features, threads and the cache."""
    target, sizes = native.target(), [status.st_size for status in cache.entries().values()]
    rows = {
        "Python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (nbdiff, numba, llvmlite, numpy, scipy)},
        "CPU": f"{target.cpu} ({target.triple}), {8 * target.vector_bytes}-bit vectors",
        "features": " ".join(feature[1:] for feature in target.features.split(",") if feature.startswith("+")),
        "threads": cores.thread_count(),
        "cache": f"{cache.folder()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {cache.MAX_BYTES >> 20} MiB",
    }
    for name, value in rows.items():
        print(f"{name:10}{value}")


def clear_cache() -> None:
    """Remove compiled code from the cache folder, and leave any other files."""
    try:
        print(f"Removed {cache.trim(0)} entries from {cache.folder()}")
    except OSError as error:
        raise SystemExit(f"Cannot clear the cache: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser("python -m nbdiff", description=nbdiff.__doc__)
    commands = parser.add_subparsers(required=True)
    for name, command in ("info", info), ("clear-cache", clear_cache):
        commands.add_parser(name, help=command.__doc__).set_defaults(command=command)
    parser.parse_args().command()


if __name__ == "__main__":
    main()
