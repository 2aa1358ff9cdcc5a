"""Seeded random tables with every column type."""

import numpy as np
import pandas as pd

TOPICS = {
    "card": ["card", "pin", "lost", "wallet", "stolen"],
    "loan": ["loan", "rate", "borrow", "interest", "repay"],
    "cash": ["cash", "machine", "notes", "withdraw", "café"],
}
COMMON_WORDS = [
    "my",
    "the",
    "please",
    "Why",
    "is",
    "it's",
    "not,",
    "today",
    "50%",
    '"so"',
]


def make_text_table(n_rows, seed):
    rng = np.random.default_rng(seed)
    topics = rng.choice(list(TOPICS), n_rows)
    words = ([*rng.choice(TOPICS[t], 2), *rng.choice(COMMON_WORDS, 4)] for t in topics)
    texts = [" ".join(rng.permutation(row_words)) for row_words in words]
    return pd.DataFrame({"text": texts, "topic": topics})


def make_random_table(seed, n_rows=80, min_columns=2):
    """Return `X` and `y`. `X` has at least `min_columns` columns, in random order.

    About half of the columns contain missing values.
    """
    rng, text = np.random.default_rng(seed), make_text_table(n_rows, seed)
    seconds = rng.integers(10**9, 2 * 10**9, n_rows).astype("M8[s]")
    words = ["red", "dark, blue", "it's", 'a "b"', "é", "x;y", "50% off"]
    columns = {
        "size": rng.normal(size=n_rows) * 10.0 ** rng.integers(-3, 6),
        "count": pd.array(rng.integers(-5, 500, n_rows), "Int64"),
        "is new": pd.array(rng.random(n_rows) < 0.5, "boolean"),
        "colour": rng.choice(words, n_rows),
        "shop": pd.Categorical(
            [f"s{i}" for i in rng.integers(n_rows // 4, size=n_rows)]
        ),
        "kids": rng.permutation(np.resize(["1", "2", "more"], n_rows)),
        "day": seconds.astype("M8[D]").astype("M8[s]"),
        "moment": seconds,
        "text": text.text,
    }
    column_names = rng.permutation(list(columns))[
        : rng.integers(min_columns, len(columns) + 1)
    ]
    X = pd.DataFrame({str(name): columns[name] for name in column_names})
    for name in X.columns[rng.random(len(column_names)) < 0.5]:
        X[name] = X[name].mask(rng.random(n_rows) < 0.15)
    return X, text.topic
