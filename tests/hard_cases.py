"""Structured worst cases for the error bounds. Each generator yields one family."""

import itertools
from types import SimpleNamespace

import numpy as np

from perceptron_xp._engines.cpu.error_bounds import INT16_RANGE

F32, F64 = np.float32, np.float64
FLOAT32_ROUNDOFF = 2.0**-24


def make_case(
    X, y, W, b, dtype, steps=1.0, epochs=2, intercept=True, sign=False, cast=True
):
    X = np.ascontiguousarray(X, dtype if cast else None)
    y, steps = (
        np.array(np.broadcast_to(v, len(X))) for v in (y, np.asarray(steps, F64))
    )
    initial = {"W": np.asarray(W, F64), "b": np.asarray(b, F64) * intercept}
    options = {"dtype": dtype, "epochs": epochs, "intercept": intercept, "sign": sign}
    return SimpleNamespace(X=X, y=y, steps=steps, **initial, **options)


def make_worst_rounding_vector(signs, error_signs, total_norm):
    """Return a vector that quantizes badly, and the rest of the norm `total_norm`.

    Each element is an integer of one magnitude, plus 0.49 * `error_signs`.
    """
    quantized = (
        signs * (np.floor(total_norm / len(signs) ** 0.5) - 1) + 0.49 * error_signs
    )
    return quantized, np.sqrt(total_norm**2 - quantized @ quantized)


def make_orthogonal_signs(d):
    return np.resize([1.0, -1], d), np.resize([1.0, 1, -1, -1], d)


def get_class_pairs(k):
    return [(0, 1), (1, 0)] if k == 2 else [(0, k - 1), (k - 1, k - 2)]


def generate_quantization_cases(rng):
    """Every int16 rounding of the row and of two classes lowers the top class's gap."""
    shapes = [
        (2, 128),
        (2, 1024),
        (3, 64),
        (10, 16),
        (10, 784),
        (33, 256),
        (70, 2048),
        (241, 16384),
    ]
    for (k, d), dtype, headroom in itertools.product(shapes, (F32, F64), (1 / 16, 1)):
        if d > 4096 and (dtype is F64 or headroom == 1):
            continue
        for (a, z), relative_gap in itertools.product(
            get_class_pairs(k), [2e-6, -2e-6][: 1 + (d < 2048)]
        ):
            sx, sw = make_orthogonal_signs(d)
            x, x_bias_term = make_worst_rounding_vector(sx, sw, INT16_RANGE)
            w, bias = make_worst_rounding_vector(sw, sx, INT16_RANGE / (1 + headroom))
            x /= x_bias_term
            # An extra feature would break the alignment, so w[:2] cancels x @ w.
            shift = np.round((x @ w) / (2 * abs(x[0])))
            w[0], w[1] = w[0] - shift, w[1] + shift
            size = np.sqrt(x @ x + 1) * INT16_RANGE / (1 + headroom)
            gap = relative_gap * size - x @ w
            bias = np.sqrt(max(0, (INT16_RANGE / (1 + headroom)) ** 2 - w @ w)) - abs(
                gap
            )
            W, b = np.zeros((d, k)), np.zeros(k)
            W[:, a], W[:, z], b[a], b[z] = w, -w, bias + gap, bias - gap
            yield make_case([x] * 2, a, W, b, dtype, 1e-3 if headroom < 1 else 1e3)


def generate_gram_cases(rng):
    """Worst-case int16 rounding in the Gram entry that corrects a later tile row."""
    for (k, d), dtype in itertools.product(
        [(2, 128), (2, 1024), (3, 64), (10, 256), (40, 64)], (F32, F64)
    ):
        for (a, z), relative_gap, v_position in itertools.product(
            get_class_pairs(k), (1e-6, -1e-6), (1, 15)
        ):
            sx, sw = make_orthogonal_signs(d)
            (x, x_bias_term), (v, v_bias_term) = (
                make_worst_rounding_vector(sx, sw, INT16_RANGE),
                make_worst_rounding_vector(sw, sx, INT16_RANGE),
            )
            x, v = x / x_bias_term, v / v_bias_term
            size = np.sqrt((x @ x + 1) * (v @ v + 1))
            b = np.full(k, -size / 100)
            b[a] = relative_gap * size - (x @ v + 1)
            b[z] = -b[a]
            # Correctly classified zero rows come first; then `v` is a mistake.
            X = [x * 0] * (v_position - 1) + [v, x]
            y = [z] * (v_position - 1) + [a, a]
            yield make_case(X, y, np.zeros((d, k)), b, dtype)


def generate_saturation_cases(rng):
    """One element holds the whole norm, and a step is near the int16 headroom."""
    for (k, d), dtype, first_step in itertools.product(
        [(2, 128), (3, 64), (40, 32)], (F32, F64), (1e-9, 1e3)
    ):
        headroom = 1 / 16 if first_step < 1 else 1
        for headroom_fraction in (
            0.9,
            0.99,
            0.999,
            1.001,
            1.004,
            1.01,
            1.05,
            1.2,
            1.49,
            2,
            3.1,
        ):
            X, W = np.zeros((34, d)), np.zeros((d, k))
            X[:, 5], W[5] = 1e3, 1e3
            y, steps = np.full(34, k - 1), np.full(34, first_step)
            y[:15], steps[15] = 0, headroom_fraction * headroom
            if k == 2:  # The shared column is at its largest for opposite classes.
                W[5, 0], X[:16, 5], X[:16, 6], y[:15] = -1e3, 0, 1e3, 0
                X[15, 5] = 1e-9
                yield make_case(X, y, W, np.zeros(k), dtype, steps)
                X, W = X.copy(), np.zeros((d, k))
                X[:, 5], X[:, 6], W[5] = 1e3, 0, 1e3
                steps[15] = headroom_fraction * (1 + headroom)
            yield make_case(X, y, W, np.zeros(k), dtype, steps)


def generate_absorption_cases(rng):
    """A large first term absorbs the others in a running sum, but not pairwise."""
    shapes = itertools.product((2, 3, 12, 36), (8, 64, 256, 257, 1024), (F32, F64))
    for (k, d, dtype), epochs in itertools.product(shapes, (0, 1)):
        for (a, z), unit in itertools.product(
            get_class_pairs(k), {FLOAT32_ROUNDOFF, np.finfo(dtype).eps / 2}
        ):
            small = np.sqrt(0.98 * float(unit))
            x, w = np.full(d, small), np.full(d, small)
            x[0], w[0] = 1, 0
            W, b = np.zeros((d, k)), np.zeros(k)
            W[0, [a, z]], absorbed = 1 + 2.0**-10, x @ w
            if k == 2:
                W[0, z] *= -1
                x[-1] = 1
            W[1:, a], W[1:, z] = w[1:], -w[1:]
            if k == 2:
                W[-1] = -W[0]
            b[a] = -2 * absorbed * 1024
            X = [x * 1024 * (1 + t / d) for t in (0, 3, -3)]
            for row in X:
                row[[0, -1] if k == 2 else 0] = 1024
            yield make_case([X[1], X[0], X[2]], a, W, b, dtype, epochs=epochs)


def generate_update_rounding_cases(rng):
    """Each update of a tile rounds to 0 or 1 ULP, while the corrections accumulate."""
    for k, d, dtype, x in itertools.product(
        (2, 3, 34), (1, 16, 128), (F32, F64), (0.99, 1.01)
    ):
        for score_deficit in (2, 14, 28):
            W = np.full((d, k), 2 / np.finfo(dtype).eps + 1024, F64)
            W[:, 0] += score_deficit
            yield make_case(
                np.full((40, d), 1024.0), k - 1, W, np.zeros(k), dtype, x / 1024
            )


def generate_index_tag_cases(rng):
    """Scores a few ULPs apart, in an order that the class index tags reverse."""
    for k, dtype, level in itertools.product(
        (3, 31, 32, 33, 65, 1025), (F32, F64), (1, -1, 0, 1e-40)
    ):
        for spread in (1, 31, 300):
            unit = 2.0**-23 * (abs(level) or 1e-30)
            W = level + unit * rng.integers(0, spread + 1, (1, k))
            X = rng.choice([1024, -1024, 1025, 0], (20, 1))
            yield make_case(
                X,
                rng.integers(k, size=20),
                W,
                np.zeros(k),
                dtype,
                max(unit / 1024, 1e-37),
            )


def generate_cancellation_cases(rng):
    """All classes share large weights or biases, which the two-class column cancels."""
    for k, d, dtype, magnitude in itertools.product(
        (2, 5), (3, 130), (F32, F64), (1e3, 1e7, 1e16, 1e19, 1e25)
    ):
        for in_bias in (0, 1):
            W = rng.normal(size=(d, 1)) * magnitude * (1 - in_bias) + rng.normal(
                size=(d, k)
            )
            X = rng.normal(size=(36, d)).round(1)
            yield make_case(
                X, rng.integers(k, size=36), W, np.full(k, magnitude * in_bias), dtype
            )


def generate_score_gap_cases(rng):
    """Score gaps that cross every error bound, from 1e-18 to 1e-2 of the norms."""
    shapes = [(2, 2), (2, 200), (3, 70), (13, 17), (40, 300), (2, 16385), (3, 70000)]
    for (k, d), dtype, epochs in itertools.product(shapes, (F32, F64), (0, 2)):
        n = 80 if d < 1000 else 18
        W = rng.normal(size=(d, k)) * 1e-3
        W[:, [0, -1]] *= 1e3
        weight_difference, X = (
            W[:, 0] - W[:, -1],
            rng.normal(size=(n, d)) + W[:, 0] + W[:, -1],
        )
        score_gaps = np.geomspace(1e-18, 1e-2, n) * rng.choice([-1, 1], n) * d
        X += np.outer(
            score_gaps - X @ weight_difference,
            weight_difference / (weight_difference @ weight_difference),
        )
        yield make_case(
            X, rng.choice([0, k - 1], n), W, np.zeros(k), dtype, 1e-9, epochs
        )


def generate_large_integer_cases(rng):
    """Integers that the model's dtype can't represent, near its rounding boundaries."""
    for k, dtype, power in itertools.product((2, 3), (F32, F64), (24, 31, 53, 54, 60)):
        for d in (2, 70):
            X = (
                2**power
                + rng.integers(-2, 3, (36, d))
                + (rng.integers(0, 4, (36, d)) << (power - 24))
            )
            X *= rng.choice([-1, 1], d)
            yield make_case(
                X,
                rng.integers(k, size=36),
                np.zeros((d, k)),
                np.zeros(k),
                dtype,
                2.0**-power,
                cast=False,
            )


def generate_extreme_scale_cases(rng, count=260):
    """Tie-prone rows, with norms, steps and weights from underflow to overflow."""
    for _ in range(count):
        dtype, sign = (F32, F64)[rng.integers(2)], rng.random() < 0.2
        k, d = (
            2 if sign else rng.choice([2, 3, 7, 35]),
            rng.choice([1, 5, 16, 47, 130, 260]),
        )
        n, max_exponent = (
            rng.integers(2, 50),
            rng.choice([1, 4, 10, 20, 44, 44 if dtype is F32 else 160]),
        )

        def draw_magnitudes(*shape, max_exponent=max_exponent):
            kind = rng.integers(4)
            if kind == 3:
                return np.where(
                    rng.random(shape) < 0.1,
                    10 ** rng.uniform(-max_exponent, max_exponent),
                    1,
                )
            return 10 ** (
                rng.uniform(-max_exponent, max_exponent / 2, shape if kind == 2 else ())
                * (kind > 0)
            ) * np.ones(shape)

        distinct_rows = rng.integers(-3, 4, (rng.choice([3, n]), d)) / 10 + rng.choice(
            [0, 0, 2000]
        )
        X = (
            distinct_rows[rng.integers(len(distinct_rows), size=n)]
            * draw_magnitudes(n, 1)
            * draw_magnitudes(1, d) ** 0.3
        )
        n_columns, max_value = 1 if sign else k, np.finfo(dtype).max / 2
        W = (
            rng.integers(-1, 2, (d + 1, n_columns))
            * draw_magnitudes(1, n_columns)
            * rng.integers(2)
        )
        steps = np.clip(draw_magnitudes(n), np.finfo(dtype).tiny * 2, max_value)
        X, W = np.clip(X, -max_value, max_value), np.clip(W, -max_value, max_value)
        yield make_case(
            X,
            rng.integers(k, size=n),
            W[:-1],
            W[-1],
            dtype,
            steps,
            rng.integers(1, 4),
            rng.random() < 0.7,
            sign,
        )


def generate_outlier_feature_cases(rng):
    """A large, mostly zero column, which forces a fallback from int16 tiles."""
    for (k, d), dtype, magnitude in itertools.product(
        [(2, 128), (10, 40)], (F32, F64), (1e4, 1e6)
    ):
        X = rng.normal(size=(700, d)).round(1)
        y = (X[:, 1 : k + 1] + rng.normal(size=(700, k))).argmax(1)
        X[:, 0] = magnitude * (rng.random(700) < 0.05)
        yield make_case(X, y, np.zeros((d, k)), np.zeros(k), dtype, epochs=3)


CASE_GENERATORS = (
    generate_quantization_cases,
    generate_gram_cases,
    generate_saturation_cases,
    generate_absorption_cases,
    generate_update_rounding_cases,
    generate_index_tag_cases,
    generate_cancellation_cases,
    generate_score_gap_cases,
    generate_large_integer_cases,
    generate_extreme_scale_cases,
    generate_outlier_feature_cases,
)
