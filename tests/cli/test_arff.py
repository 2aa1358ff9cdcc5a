"""Parsing of ARFF files in the Weka and KEEL dialects."""

from datetime import datetime
from pathlib import Path

import pytest

from perceptron_xp.cli.readers import Dialect, ReadRequest, open_table

HEADER = "@relation r\n@attribute n numeric\n@attribute job {a,'self employed'}\n"
HEADER += "@attribute y {u,v}\n"
BODY = "@data\n0,a,u\n2,'self employed',v\n"
CANONICAL = HEADER + BODY
KEEL = (
    HEADER.replace("numeric", "real[0.0, 2.0]") + "@inputs n, job\n@outputs y\n" + BODY
)


def parse_columns(text):
    Path("t").write_text(text)
    file = open_table(Path("t"), Dialect())
    table, _ = file.read_columns(ReadRequest(range(file.n_columns)))
    columns = [table[j] for j in range(file.n_columns)]
    return {
        name: [c.texts[i] for i in c.codes] if hasattr(c, "texts") else c.tolist()
        for name, c in zip(file.names, columns, strict=True)
    }


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL,
        CANONICAL.replace("2,'", "2, '").replace("{u,v}", "{ u, v }"),
        CANONICAL.replace("'", '"'),
        CANONICAL.replace("'", ""),
        CANONICAL.replace(",", "\t"),
        CANONICAL.replace("u\n", "u % it's a comment\n"),
        "% A comment\n" * 2000 + CANONICAL,
        HEADER + "@DATA\n{}\n{0 2, 1 'self employed', 2 v}\n",
        CANONICAL.replace("{a,'self employed'}", "string"),
        KEEL,
    ],
    ids=range(10),
)
def test_syntax_variants_parse_identically(text):
    assert parse_columns(text) == {
        "n": [0, 2],
        "job": ["a", "self employed"],
        "y": ["u", "v"],
    }


def test_quoted_names_escapes_dates_and_missing_values():
    text = '@relation r\n@attribute "a b" string\n@attribute t date\n'
    text += '@attribute u date "dd/MM/yyyy HH:mm:ss"\n@data\n'
    text += "'it\\'s 5%',2024-02-03T04:05:06,'03/02/2024 04:05:06'\n'?',?,<null>\n"
    times = [datetime(2024, 2, 3, 4, 5, 6), None]
    assert parse_columns(text) == {"a b": ["it's 5%", "?"], "t": times, "u": times}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CANONICAL + "1,a,u,5\n", "line 8: the row has 4 fields, but there are 3"),
        (CANONICAL + "1,a\n", "line 8: the row has 2 fields"),
        (CANONICAL + "1,a,u,{5}\n", "line 8: the row has an instance weight"),
        (CANONICAL + "{0 1}, {5}\n", "line 8: the row has an instance weight"),
        (CANONICAL + "{3 1}\n", "line 8: a sparse row"),
        (
            CANONICAL + "1,b,u\n",
            "line 8: b does not match the declared type of the attribute 'job'",
        ),
        (CANONICAL + "1,'a,u\n", "line 8: a quote isn't closed"),
        (CANONICAL + "?,a,u\n", "line 8, column 1 ('n'): the value is missing"),
        (CANONICAL.replace("numeric", "relational"), "'relational' is not supported"),
        (KEEL.replace("@outputs y", "@outputs n"), "KEEL's @outputs"),
        (HEADER, "lacks ARFF's"),
    ],
    ids=range(11),
)
def test_invalid_arff_is_rejected(get_cli_error, text, message):
    Path("t.arff").write_text(text)
    assert message in get_cli_error("-t t.arff")
