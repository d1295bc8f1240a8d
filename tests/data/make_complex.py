"""Writes `complex.npz` from PyTorch: run `python -m data.make_complex` in `tests/`. It was made with version 2.13.0."""

from pathlib import Path

import numpy as np
import torch

from support.complex_cases import CASES, derivatives

arrays = {
    f"{name}/{key}": value.resolve_conj().resolve_neg().numpy()
    for name in CASES
    for key, value in derivatives(name, torch, torch.tensor, torch.func.grad, torch.func.jvp).items()
}
np.savez_compressed(Path(__file__).with_name("complex.npz"), **arrays)
