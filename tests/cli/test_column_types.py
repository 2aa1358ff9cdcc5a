"""--column_types, the summary of types, and a schema that grows with -m and -t."""

from pathlib import Path

from perceptron_xp import load

TABLE = "id,zip,day,size,kind\n" + "".join(
    f"n{i},{75001 + i % 2},0{1 + i % 9}/02/2024,{i},{i % 2}\n" for i in range(30)
)


def test_column_types_flag(run_cli):
    Path("t.csv").write_text(TABLE)
    flags = "--column_types zip=category 3=%d/%m/%Y id=ignore"
    result = run_cli(f"-t t.csv --accurate -M m.npz {flags}")
    assert "Columns: category (zip); %d/%m/%Y (day); number (size)" in result.out
    assert load("m.npz").column_types == {"zip": "category", "day": "%d/%m/%Y"}
    assert "Test accuracy: 100.00%" in run_cli("-m m.npz -T t.csv -P p.csv").out


def test_messages_name_the_flag(run_cli, get_cli_error):
    Path("t.csv").write_text(TABLE)
    assert "with --column_types" in get_cli_error("-t t.csv --ignore_columns id")
    result = run_cli("-t t.csv --accurate --column_types day=%d/%m/%Y")
    assert "column 1 ('id'): no value recurs" in result.err
    assert "ignore (id)" in result.out


def test_continued_training_learns_new_categories(run_cli):
    Path("old.csv").write_text("colour,kind\n" + "red,a\nblue,b\n" * 9)
    Path("new.csv").write_text("colour,kind\n" + "pink,a\ngrey,b\n" * 9)
    run_cli("-t old.csv --accurate -M m.npz")
    run_cli("-m m.npz -t new.csv -M m.npz")
    for name in ("old.csv", "new.csv"):
        assert "Test accuracy: 100.00%" in run_cli(f"-m m.npz -T {name} -P p.csv").out
