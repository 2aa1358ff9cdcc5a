"""Titles, literal quotes, unquoted commas, fastText, name case, Zstandard and dates."""

import re
from datetime import datetime
from pathlib import Path

import pytest

from perceptron_xp import load
from perceptron_xp.cli.readers import Dialect, ReadRequest, open_table
from perceptron_xp.cli.readers.java_dates import create_date_parser

NUMBERS = "1,lo\n2,lo\n8,hi\n"
MESSAGES = [
    ("spam", "free tickets, call now"),
    ("ham", "see you at home"),
    ("spam", "win a prize, free, call today"),
    ("ham", "are you at work"),
    ("ham", "well, see you there"),
    ("spam", "call now for free tickets"),
]


def write_file(text, name="t.csv"):
    Path(name).write_text(text, "utf-8")
    return Path(name)


def format_messages(template):
    return "".join(template.format(label=label, text=text) for label, text in MESSAGES)


def read_messages(content, text_column=1, label_column=0):
    """Return the (label, text) pairs of a file with the given `content`."""
    file = open_table(write_file(content), Dialect())
    table, labels = file.read_columns(ReadRequest([text_column], label_column))
    columns = ([column.texts[i] for i in column.codes] for column in (labels, table[0]))
    return list(zip(*columns, strict=True))


@pytest.mark.parametrize(
    ("train_prefix", "test_prefix", "skip_lines"),
    [
        ("", "My data\n", 1),
        ("", "My data\n\nMay, 2024\n\n", 4),
        ("x,y\n", "My data\n\n", 2),
        ("My data,\n", "", 1),
        ('My "data\n2024\n', "", 2),
        ("Title\nTitle\n", "Title\n", 2),
        ("x,y\nkg,class\n", "x,y\nkg,class\n", 2),
    ],
)
@pytest.mark.parametrize("test_rows", [NUMBERS, "1\n2\n8\n"])
def test_skip_lines_drops_no_data_row(
    run_cli, train_prefix, test_prefix, skip_lines, test_rows
):
    write_file(train_prefix + NUMBERS, "train.csv")
    write_file(test_prefix + test_rows, "test.csv")
    result = run_cli(f"-t train.csv -T test.csv --skip_lines {skip_lines}")
    assert "Training accuracy: 100.00% (3 of 3 rows)" in result.err
    assert result.out.split() == ["lo", "lo", "hi"]


def test_skip_lines_keeps_the_header_and_rows_of_a_text_table(run_cli):
    table = "label\ttext\n" + format_messages("{label}\t{text}\n")
    write_file(table, "train.tsv")
    write_file("My messages\n\n" + table, "test.tsv")
    result = run_cli("-t train.tsv -T test.tsv --skip_lines 2 --label_column label")
    assert result.err.count("of 6 rows") == 2


def test_skip_lines_is_exact_for_a_single_table(run_cli):
    write_file("9,lo\n" + NUMBERS)
    assert "(3 of 3 rows)" in run_cli("-t t.csv --skip_lines 1").out


@pytest.mark.parametrize(
    "texts",
    [
        ['"Free" tickets for you', "see you", "call now"],
        ['"Free tickets', "see you", "call now"],
        ['"Free tickets', "see you", 'a screen of 5"'],
        ['"Free tickets', 'he said "hi"', '"a" or "b"'],
        ['"', '" no', 'yes "'],
    ],
)
def test_quotes_in_a_tsv_are_text(texts):
    rows = list(zip(["spam", "ham", "spam"], texts, strict=True))
    assert read_messages("".join(f"{y}\t{x}\n" for y, x in rows)) == rows
    assert read_messages("".join(f"{x}\t{y}\n" for y, x in rows), 0, 1) == rows


def test_quoted_fields_of_a_tsv_keep_tabs_and_newlines():
    content = 'a\t"one\ntwo"\nb\t"x\ty"\na\t"say ""hi"""\nb\t5" disk\n'
    expected = [("a", "one\ntwo"), ("b", "x\ty"), ("a", 'say "hi"'), ("b", '5" disk')]
    assert read_messages(content) == expected


def test_paired_quotes_at_the_start_of_a_csv_field_are_text():
    expected = [("a", '"Free" tickets'), ("a", "x, y")]
    assert read_messages('a,"Free" tickets\na,"x, y"\n') == expected


@pytest.mark.parametrize(
    ("header", "template", "columns"),
    [
        ("label,text\n", "{label},{text}\n", (1, 0)),
        ("label,text,,\n", "{label},{text},\n", (1, 0)),
        ("id,label,text,,,\n", "7,{label},{text},\n", (2, 1)),
        ("text,label\n", "{text},{label}\n", (0, 1)),
        ("text,label,,\n", "{text},{label},,\n", (0, 1)),
    ],
)
def test_unquoted_commas_stay_in_the_text(header, template, columns):
    assert read_messages(header + format_messages(template), *columns) == MESSAGES


@pytest.mark.parametrize("text", ['a "film and dinner," he said', '"So, so" he said'])
def test_unquoted_comma_between_literal_quotes(text):
    content = f"label,text\na,see you\nb,call now\na,{text}\n"
    assert read_messages(content)[-1] == ("a", text)


def test_padded_header_above_only_overflowing_rows():
    content = "label,text,,\nspam,free tickets, call now,\n"
    assert read_messages(content) == MESSAGES[:1]


def test_unquoted_commas_in_training_and_test_tables(run_cli):
    write_file("label,text,,\n" + format_messages("{label},{text},\n"))
    write_file("TEXT\n" + format_messages("{text}\n"), "test.csv")
    result = run_cli("-t t.csv --label_column label --feature_columns text -T test.csv")
    assert result.out.split() == [label for label, _ in MESSAGES]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("text,label\nsee you,ham\ncall now,spam\nhi there,ham,note\n", (0, 1)),
        ("by,label,text\nAl,a,see you\nBo,b,call now\nLi, J,a,hi there\n", (2, 1)),
    ],
)
def test_surplus_field_of_uncertain_origin_is_rejected(content, columns):
    with pytest.raises(ValueError, match=r"line 4 has \d fields"):
        read_messages(content, *columns)


def test_unnamed_columns_require_feature_columns(run_cli):
    path = write_file("a,b,y,,\n1,2,lo,,\n2,1,lo,check,\n8,9,hi,,\n")
    with pytest.raises(ValueError, match="line 3 has a value in column 4"):
        open_table(path, Dialect()).read_columns(ReadRequest([0, 1], 2))
    assert "(3 of 3 rows)" in run_cli("-t t.csv --feature_columns a,b").out


@pytest.mark.parametrize(
    "template", ["__label__{label} {text}\n", "\n{text} __label__{label}\r\n"]
)
def test_fasttext(run_cli, template):
    assert read_messages(format_messages(template), 0, 1) == MESSAGES
    write_file(format_messages("{text}\n"), "test.txt")
    run_cli("-t t.csv -M m.npz")
    result = run_cli("-m m.npz -T test.txt --delimiter tab")
    assert result.out.split() == [label for label, _ in MESSAGES]


def test_fasttext_line_with_several_labels_is_rejected():
    with pytest.raises(ValueError, match="line 2 has several labels"):
        read_messages("__label__a fine film\n__label__a __label__b dull film\n")


def test_fasttext_labels_in_a_delimited_table_stay_a_column():
    content = "__label__a,a fine film\n__label__a,a dull film\n"
    assert read_messages(content)[0] == ("__label__a", "a fine film")


@pytest.mark.parametrize("header", ["KIND,NET SIZE,COLOR", "Kind,Net  Size,color"])
def test_test_header_matches_in_any_case(run_cli, header):
    write_file("color,net size,kind\n" + "red,1,lo\nblue,8,hi\n" * 3)
    write_file(f"{header}\nhi,8,blue\nlo,1,red\n", "test.csv")
    result = run_cli("-t t.csv -T test.csv")
    assert "Test accuracy: 100.00% (2 of 2 rows)" in result.err


def test_names_that_differ_only_in_case_stay_distinct(run_cli, get_cli_error):
    write_file("x,X,y\n1,0,a\n0,1,b\n")
    write_file("X,x\n1,0\n0,1\n", "test.csv")
    assert run_cli("-t t.csv -T test.csv").out.split() == ["b", "a"]
    write_file("x,z\n1,0\n", "test.csv")
    assert "has no column 'X'" in get_cli_error("-t t.csv -T test.csv")


@pytest.mark.parametrize("prefix", [b"", b"\x50\x2a\x4d\x18\x04\0\0\0size"])
def test_zstandard(run_cli, prefix):
    zstd = pytest.importorskip("compression.zstd")
    compressed = prefix + zstd.compress(Path("iris.csv").read_bytes())
    Path("t.csv.zst").write_bytes(compressed)
    run_cli("-t iris.csv -n 3 -M expected.npz")
    run_cli("-t t.csv.zst -n 3 -M m.npz")
    assert load("m.npz").weights_.tolist() == load("expected.npz").weights_.tolist()
    Path("t.csv.zst").write_bytes(compressed[:-9])
    with pytest.raises(ValueError, match="can't be decompressed"):
        open_table(Path("t.csv.zst"), Dialect())


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("yyyy-MM-dd HH:mm z", "2024-02-03 04:05 UTC", "2024-02-03 04:05"),
        ("yyyy-MM-dd HH:mm z", "2024-02-03 04:05 GMT+1:00", "2024-02-03 03:05"),
        ("yyyy-MM-dd HH:mm z", "2024-02-03 04:05 -0130", "2024-02-03 05:35"),
        ("EEE MMM dd HH:mm zzz yyyy", "Sat Feb 03 04:05 PST 2024", "2024-02-03 12:05"),
        ("yyyy-MM-dd'T'HH:mmX", "2024-02-03T04:05+01", "2024-02-03 03:05"),
        ("yyyy-MM-dd'T'HH:mmXX", "2024-02-03T04:05Z", "2024-02-03 04:05"),
        ("EEEE, MMMM d, y", "Saturday, February 3, 2024", "2024-02-03"),
        ("d/M/yy H:m:s", "3/2/24 4:5:6", "2024-02-03 04:05:06"),
        ("yyyyMMdd HH:mm:ss.S", "20240203 04:05:06.125", "2024-02-03 04:05:06.125"),
        ("yyyy-DDD h 'o''clock' aa %", "2024-034 4 o'clock PM %", "2024-02-03 16:00"),
        ("dd-MMM", "03-Mar", "1900-03-03"),
        ("dd-MMM", "29-Feb", "1900-02-28"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_java_date_patterns(pattern, text, expected):
    assert create_date_parser(pattern)(text) == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("yyyy-ww", "line 2: the field 'ww' of the date pattern 'yyyy-ww' is not"),
        ("yyyy-mm HH:mm", "line 2: the field 'mm' of the date pattern"),
        ("HH:mm z", "line 4: '04:05 IST' does not match"),
        ("HH:mm z", "pattern is HH:mm z. Write an ambiguous or rare time zone as an"),
    ],
)
def test_arff_date_errors_name_the_cause(pattern, message):
    content = f"@relation r\n@attribute t date \"{pattern}\"\n@data\n'04:05 IST'\n"
    with pytest.raises(ValueError, match=re.escape(message)):
        open_table(write_file(content), Dialect())


@pytest.mark.parametrize("group_names", ["Size,,Result\n", "Report\nSize,,Result\n"])
def test_group_names_above_the_header_are_skipped(group_names):
    path = write_file(group_names + "a,b,y\n1,2,lo\n8,9,hi\n")
    file = open_table(path, Dialect())
    assert file.names == ("a", "b", "y")
    assert file.read_columns(ReadRequest([0, 1]))[0].matrix.tolist() == [[1, 2], [8, 9]]


def test_single_word_among_numeric_labels_is_rejected(run_cli, get_cli_error):
    write_file("x,y\n" + "1,0\n8,1\n" * 3 + "4,#DIV/0!\n")
    assert re.search(r"line 8.*'#DIV/0!' occurs only once", get_cli_error("-t t.csv"))
    assert "3 classes" in run_cli("-t t.csv -n 1 --classes 0 1 '#DIV/0!'").out
