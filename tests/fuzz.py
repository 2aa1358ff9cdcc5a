"""Random cases against the reference loop: `python -m tests.fuzz COUNT [FIRST_SEED]`.

Set NUMBA_BOUNDSCHECK=1 to have every index and vector access checked as well.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning

from perceptron_xp._engines.cpu.dense import dense_prediction, dense_trainer, near_ties

from .cases import (
    check_multiclass,
    check_partial_fit,
    check_sign_perceptron,
    make_margin_case,
    make_random_case,
)

INPUT_CONVERTERS = (np.asarray, np.asarray, np.asarray, np.asfortranarray, csr_array)
# Each entry is (modules that read the constant, name, value). With these values, small
# cases take the code paths of large ones, and search for outlier features.
NO_COPY_CONSTANTS = [
    ([dense_trainer], "_MAX_COPY_BYTES", 0),
    ([dense_trainer], "_SERIAL_PACK_ELEMENTS", 2**11),
    ([dense_trainer, near_ties], "CPU_CACHE_BYTES", 0),
]
OUTLIER_SEARCH_CONSTANTS = [
    ([near_ties], "_TIES_PER_OUTLIER_CHECK", 1),
    ([dense_prediction], "_OUTLIER_CHECK_MIN_PRODUCTS", 0),
    ([dense_prediction], "_OUTLIER_CHECK_MIN_ROWS", 0),
]


def check_seed(seed):
    """Check the case of `seed`, and return the names of the code paths it covers."""
    rng = np.random.default_rng([seed, 1])
    dtype, convert = rng.choice([np.float32, np.float64]), rng.choice(INPUT_CONVERTERS)
    check_case = rng.choice(
        [check_multiclass, check_sign_perceptron, check_partial_fit],
        p=[0.65, 0.2, 0.15],
    )
    k = rng.integers(2, 80) if rng.random() < 0.2 else None
    make_case = (
        make_margin_case
        if check_case is not check_sign_perceptron and seed % 2
        else make_random_case
    )
    case = make_case(seed, dtype, 70, k=2 if check_case is check_sign_perceptron else k)
    constants = [entry for entry in NO_COPY_CONSTANTS if rng.random() < 0.5]
    engine = "portable" if rng.random() < 0.3 else "cpu"
    if rng.random() < 0.3:
        constants += OUTLIER_SEARCH_CONSTANTS
    with pytest.MonkeyPatch.context() as monkeypatch:
        for modules, name, value in constants:
            for module in modules:
                monkeypatch.setattr(module, name, value)
        check_case(case, convert, engine)
    coverage = {name: case.options.get(name) for name in ("margin", "standardize")}
    coverage["sparse"] = convert is csr_array
    coverage["batches"] = check_case is check_partial_fit
    coverage["portable"] = engine == "portable"
    return [name for name in coverage if coverage[name]]


def main(count, first_seed=0):
    warnings.simplefilter("ignore", ConvergenceWarning)
    path_counts = Counter()
    for seed in range(first_seed, first_seed + count):
        try:
            path_counts.update(check_seed(seed))
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    print(f"{count} cases equal the reference.")
    return path_counts


if __name__ == "__main__":
    print("Cases per code path:", dict(main(*map(int, sys.argv[1:]))))
