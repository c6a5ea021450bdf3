import gzip
import random

import pandas as pd
import pytest

import covey
from covey.notebook._data import read_sources
from covey.testing import call

TABLE = pd.DataFrame({"city": ["Köln", "Zürich"], "price": [1234.5, 2.25], "units": [3, 4]})


def test_three_kinds_of_file_reach_the_model_correctly_described(analysis, tmp_path):
    files = [tmp_path / name for name in ("it's 2024.csv", "book.xlsx", "lake.parquet")]
    files[0].write_bytes("\ufeffcity;price;units\r\nKöln;1.234,5;3\r\nZürich;2,25;4\r\n".encode())
    with_total = pd.DataFrame([*TABLE.values, ["Total", 1236.75, 7]], columns=TABLE.columns)
    with_total.to_excel(files[1], index=False, startrow=2, startcol=1)
    TABLE.to_parquet(files[2])
    files.append(tmp_path / "typed.csv")
    files[3].write_text("day,net\n01.02.2024,1.5\n02.02.2024,(17.75)\n")
    analysis.run(data=files, planner=["Nothing."])
    text = TABLE.city.dtype  # "object" in pandas 2
    described = f"DataFrame, 2 rows, 3 columns: 'city' {text}, 'price' float64, 'units' int64"
    for name in ("it_s_2024", "book", "lake"):
        assert f"\n{name}: {described}\n{TABLE!r}\n" in analysis.seen["planner"][0]
    warned = f"'day' {text}, 'net' {text} (looks like numbers, but is text because of "
    warned += "cells such as '(17"
    assert warned in analysis.seen["planner"][0]


def test_a_spreadsheet_error_is_missing_and_a_sparse_row_is_data(tmp_path):
    table = loaded(tmp_path / "t.csv", "a;b;c\nx;1,5;1\n\ny;;\nz;#DIV/0!;2\nw;2,5;3\nv;;\n")
    assert (list(table.a), table.b.sum()) == (list("xyzwv"), 4)


def loaded(path, text, decimal=None):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    [source] = read_sources([path], path.parent, decimal)
    return eval(source.tables["df"].replace(repr(path.name), repr(str(path))), {"pd": pd})


@pytest.mark.parametrize(
    "text",
    [
        "city,price,units\nKöln,1234.5,3\nZürich,2.25,4",
        "city, price, units\nKöln, 1234.5, 3\nZürich, 2.25, 4\n",
        'city,price,units\nKöln,"1,234.5",3\nZürich,2.25,4\n',
        "city\tprice\tunits\rKöln\t1234,5\t3\rZürich\t2,25\t4\r",
        "city;price;units\nKöln;1 234,5;3\nZürich;2,25;4\n",
        "city;price;units\nKöln;1\u202f234,5;3\nZürich;2,25;4\n",
        "sep=;\ncity;price;units\nKöln;1234,5;3\nZürich;2,25;4\n",
        "Sales, in euros;;\n;;\ncity;price;units\nKöln;1234,5;3\n;;\nZürich;2,25;4\n;;\n",
        "Sales\n\ncity,price,units,,\nKöln,1234.5,3,,\n\nZürich,2.25,4,,\n",
        "city,price,units\nKöln,1234.5,3,\nZürich,2.25,4,\n",
        "```csv\ncity,price,units\nKöln,1234.5,3\nZürich,2.25,4\n```\n",
        "city;price;units\nKöln;1234,5;3\nZürich;2,25;4\n;;\nSource: the tills;;\n",
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_same_table(tmp_path, text):
    pd.testing.assert_frame_equal(loaded(tmp_path / "t.csv", text), TABLE)


@pytest.mark.parametrize(
    ("text", "decimal", "columns"),
    [
        ("x\n1,5\n2,5\n", None, {"x": [1.5, 2.5]}),
        ("a;b\n1,5;2,5\n3,5;4,5\n", None, {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("1,2\n3,4\n", None, {0: [1, 3], 1: [2, 4]}),
        ("id;n\n007;1,234\n", ",", {"id": ["007"], "n": [1.234]}),
        ("id;n\n007;1,234\n", ".", {"id": ["007"], "n": [1234]}),
        ("day;n\n01.02.2024;1.234,5\n", None, {"day": ["01.02.2024"], "n": [1234.5]}),
    ],
)
def test_numbers_and_codes_keep_their_sense(tmp_path, text, decimal, columns):
    assert loaded(tmp_path / "t.csv", text, decimal).to_dict("list") == columns


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a;b\nx;1,234\n", 'column "b": 1,234 can be read in two ways'),
        ("t.csv", "a,b\n1,2\n3,4\n5,6,7\n", "row 4 has 3 values"),
        ("t.csv", "a,b\n", "has no rows of data"),
        ("t.csv", b"a,b\n\x81\x8d,1\n", "is not UTF-8, UTF-16 or Windows-1252. Name its"),
        ("t.csv", b"a,b\n" + "Лифляндия,1\n".encode("cp1251") * 2, "Name its encoding"),
        ("t.csv", "a,b\nx,1\n".encode("utf-16-le"), "has NUL characters"),
        ("t.csv.gz", "a,b\n1,2\n", "is not a whole gzip file"),
        ("t.json", '{"a": [{"x": 1}], "b": [{"x": 2}]}', r"several lists of records \(a, b\)"),
        ("t.json", '{"a": [1, 2', "is not JSON"),
        ("t.jsonl", " \n", "has no rows of data"),
        ("t.xlsx", "a,b\n1,2\n", "is not an Excel workbook"),
        ("t.xls", "a", "covey reads .csv"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(tmp_path, name, text, message):
    with pytest.raises(covey.UsageError, match=message):
        loaded(tmp_path / name, text)


CLEAN = TABLE.to_csv(index=False)
RECORDS = TABLE.to_json(orient="records", force_ascii=False)
LINES = TABLE.to_json(orient="records", lines=True, force_ascii=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CLEAN.encode("cp1252")),
        ("t.txt", CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16")),
        ("t.csv", b"\xfe\xff" + CLEAN.encode("utf-16-be")),
        ("t.CSV.gz", gzip.compress(CLEAN.replace(",", ";").encode("cp1252"), mtime=0)),
        ("t.json", RECORDS.encode("utf-8-sig")),
        ("t.json", LINES.encode()),
        ("t.json", TABLE.to_json(indent=1).encode()),
        ("t.json", TABLE.to_json(orient="split").encode()),
        ("t.json", TABLE.to_json(orient="table", index=False).encode()),
        ("t.json", f'{{"page": 1, "tags": [], "results": {RECORDS}}}'.encode()),
        ("t.jsonl", f"{LINES}\n".encode("utf-16")),
        ("t.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_encodings_and_formats_give_the_same_table(tmp_path, name, content):
    pd.testing.assert_frame_equal(loaded(tmp_path / name, content), TABLE)


def test_the_loading_cell_states_the_encoding_which_the_user_may_name(analysis):
    analysis.data.write_bytes("city,n\nŁódź,1\n".encode("cp1250"))
    analysis.run(encoding="Windows-1250")
    assert "encoding='cp1250')" in analysis.sources(analysis.unfinished)[3]
    assert "Łódź" in analysis.seen["planner"][0]
    with pytest.raises(covey.UsageError, match="line 2 is not utf-8"):
        analysis.run(encoding="utf-8")
    with pytest.raises(covey.UsageError, match='no encoding "excel"'):
        analysis.run(encoding="excel")


def test_utf_8_that_is_full_of_symbols_is_not_taken_for_windows_1252(tmp_path):
    chance = random.Random(1)
    words = ["Köln", "\u221217", "€5", "→", "±3", "°C", "½", "😀", "ÄÖÜ", "µg", "≥≤", "●○"]
    for _ in range(150):
        cells = chance.choices(words, k=chance.choice([1, 2, 4]))
        text = "name,n\n" + "".join(f"{cell},1\n" for cell in cells)
        assert list(loaded(tmp_path / "t.csv", text).name) == cells


@pytest.mark.slow
def test_text_in_any_of_the_detected_encodings_comes_back_wherever_its_accents_are(tmp_path):
    chance = random.Random(0)
    western = ["Köln", "café", "São Paulo", "5 €", "Straße", "“so”", "niño", "Ærø", "20 °C", "½"]
    others = ["Ниго", "汲娥", "✅ 👨\u200d💻", "Ελλάς", "\x1b[31mé"]
    for _ in range(60):
        encoding = chance.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"])
        words = chance.choices(
            western + others * (encoding != "cp1252"), k=chance.choice([1, 3, 900])
        )
        cells = ["plain text here"] * chance.choice([0, 5, 6000]) + words * chance.choice([1, 9])
        text = "name,n\n" + "".join(f"{cell},1\n" for cell in cells)
        assert list(loaded(tmp_path / "t.csv", text.encode(encoding)).name) == cells


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (",2019,2020\nKöln,1.5,2\nBonn,3,4\n", ["Unnamed: 0", "2019", "2020"]),
        ("Sales\n\n;2019;2020\nKöln;1,5;2\nBonn;3;4\n", ["Unnamed: 0", "2019", "2020"]),
        (",2019,2020\n1,1.5,2\n2,3,4\n", ["Unnamed: 0", "2019", "2020"]),
        ("2019,2020\n1.5,2\n3,4\n", ["2019", "2020"]),
        ("1990,2020\n1985,2001\n", [0, 1]),
    ],
)
def test_a_row_of_years_over_other_numbers_is_a_header(tmp_path, text, columns):
    table = loaded(tmp_path / "t.csv", text)
    assert (list(table.columns), len(table)) == (columns, 2)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "late", [[], [",,"], [",,", "x,0,0"], ["", "Source: the tills"], ["x,#REF!,0"], ["```"]]
)
def test_what_comes_late_in_a_long_file_is_still_found(tmp_path, late, end):
    table = loaded(tmp_path / "t.csv", end.join(["a,b,c", *["x,1,2"] * 6000, *late, ""]))
    assert (set(table.a), table.b.sum()) == ({"x"}, 6000)


def test_json_keeps_codes_as_they_are_written(tmp_path):
    table = loaded(tmp_path / "t.json", '[{"id": "007", "seen_at": 1700000000, "x": 0.3}]')
    assert table.to_dict("records") == [{"id": "007", "seen_at": 1700000000, "x": 0.3}]


def test_the_limit_on_size_holds_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.notebook._text_file.MAX_FILE_BYTES", 10_000)
    with pytest.raises(covey.UsageError, match="unpacks to more than 10,000 bytes"):
        loaded(tmp_path / "t.csv.gz", gzip.compress(b"a,b\n" + b"1,2\n" * 5000))


def test_unseen_differences_are_removed_and_other_doubts_are_named(analysis):
    analysis.data.write_text(
        "city ,net,day\n,kg,\n Ko\u0308ln ,1.5,31/01/2024\nKöln,2.5,01/02/2024\nKöln,3,01/02/2024\n"
    )
    analysis.run(worker=[call("exec_code", code="print(df.city.nunique(), list(df))")])
    shown = analysis.seen["worker"][1]
    assert "Output: 1 ['city', 'net', 'day']" in shown
    for doubt in ("first row may be units", "text because of 'kg'", "dates such as '31/01/2024'"):
        assert doubt in shown
        assert doubt in analysis.unfinished.read_text()


def test_an_empty_row_is_found_wherever_a_piece_of_the_file_ends(tmp_path, monkeypatch):
    for size in range(2, 24, 2):
        monkeypatch.setattr("covey.notebook._text_file._PIECE", size)
        text = "Title\r\n\r\na,b,c\r\n" + "x,1,2\r\n" * 600 + ",,\r\nx,#NUM!,0\0"
        table = loaded(tmp_path / "t.csv", text)
        assert (len(table), table.b.sum()) == (601, 600)


def test_data_that_changes_during_a_run_stops_it(analysis):
    def change_it():
        analysis.data.write_text("shop,amount\na,1.5\nb,9.5\n")
        return call("comment_result", text="Done.")

    worker = [call("exec_code", code="answer = 1"), change_it]
    result = analysis.run(worker=worker, reflector=[call("complete_reflection")])
    assert "has changed since the run began" in result.error.message


@pytest.mark.parametrize("early", ['"a, ""b"""', '"two\nlines"', '5" nail'])
def test_notes_under_a_long_table_are_found_whatever_quotes_come_before(tmp_path, early):
    rows = ['"x, y",1,2'] * 9000
    text = "\n".join(["Title", "", "a,b,c", *rows, f"{early},1,2", *rows, ",,", "Source", ""])
    table = loaded(tmp_path / "t.csv", text)
    assert (len(table), table.b.sum(), table.b.dtype) == (18001, 18001, "int64")
