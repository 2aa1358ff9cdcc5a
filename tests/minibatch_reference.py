"""The mini-batch rule of docs/algorithm.md in plain loops, with Python's integers.

It shares no arithmetic with the package. The batches, the preconditioner and the step
rule are inputs, which tests/test_minibatch.py checks separately.
"""

import numpy as np

F32 = np.float32


def encode_row(row, shift, scale):
    values = ((row.astype(shift.dtype) - shift) * scale).astype(F32)
    return [round(min(127, max(-127, 16 * float(value)))) for value in values] + [16]


def quantize_class(weights):
    """Return one class's integer weights, their unit, and its bias."""
    *features, bias = weights
    limit = min(127, 2**24 // (127 * len(features)))
    unit = max(map(abs, features)) * (1 / limit) + 2.0**-100
    return [round(w * (1 / unit)) for w in features] + [0], F32(unit), F32(16 * bias)


def compute_coefficients(codes, label, classes):
    """Return the multiple of the row that each class gains."""
    scores = [
        F32(sum(w * x for w, x in zip(weights, codes, strict=True))) * unit + bias
        for weights, unit, bias in classes
    ]
    ramps = [(15 + round(max(-15, float(s - max(scores))))) ** 2 for s in scores]
    factor = 64 * 2**17 // sum(ramps)
    return [
        64 * (index == label) - round(ramp * factor / 2**17)
        for index, ramp in enumerate(ramps)
    ]


def compute_update(all_codes, labels, classes):
    """Return the sums of a batch, and its number of rows with an update."""
    sums, n_mistakes = [[0] * len(all_codes[0]) for _ in classes], 0
    for codes, label in zip(all_codes, labels, strict=True):
        coefficients = compute_coefficients(codes, label, classes)
        n_mistakes += coefficients[label] > 0
        for class_sums, coefficient in zip(sums, coefficients, strict=True):
            for j, code in enumerate(codes):
                class_sums[j] += coefficient * code
    return sums, n_mistakes


def train_weights(
    all_codes, labels, n_classes, batches, preconditioner, step_size, momentum
):
    """Return the average weights, in levels per code, and each batch's mistakes."""
    width = len(preconditioner)
    weights, steps, totals = np.zeros((3, n_classes, width))
    sum_unit = 2 ** max(0, (127 * 64 * len(batches[0])).bit_length() - 22)
    all_mistakes = []
    for t, rows in enumerate(batches, 1):
        classes = [quantize_class(row.tolist()) for row in weights]
        batch = [all_codes[i] for i in rows], [labels[i] for i in rows]
        sums, n_mistakes = compute_update(*batch, classes)
        all_mistakes.append(n_mistakes)
        for c, j in np.ndindex(weights.shape):
            product = sum(
                round(sums[c][i] / sum_unit) * int(preconditioner[i][j])
                for i in range(width)
            )
            steps[c, j] = product * (step_size * sum_unit) + steps[c, j] * momentum
            weights[c, j] += steps[c, j]
            totals[c, j] += weights[c, j] * t**2
    return totals * (1 / sum(t**2 for t in range(1, len(batches) + 1))), all_mistakes
