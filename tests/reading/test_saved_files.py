"""A file as people save it gives the clean file's rows, or an error that names the cause."""

import json
import math

import pytest

from steptally import ReadError, SteptallyWarning, open_run, read_lined_json

CLEAN = "step,loss,größe\n0,1.5,café\n1000,0.25,b\n2000,-1234.125,c\n"
ROWS = [
    {"iter": 0, "loss": 1.5, "größe": "café"},
    {"iter": 1000, "loss": 0.25, "größe": "b"},
    {"iter": 2000, "loss": -1234.125, "größe": "c"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8", **options):
        path = tmp_path / "log.txt"
        path.write_bytes(text.encode(encoding))
        return open_run(path, **options)

    return save


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", separator) for separator in (",", ";", "\t", "|", " , ")),
        GERMAN,
        GERMAN.replace("1000", "1.000").replace("2000", "2.000").replace("1234", "1.234"),
        CLEAN.replace("1000", '"1,000"').replace("-1234.125", '"-1,234.125"'),
        CLEAN.replace("1.5", '"1,5"').replace("0.25", '"0,25"').replace("4.125", "4125e-3"),
        CLEAN.replace("step", "  STEP "),
        CLEAN.replace("step", "Global Step"),
        CLEAN.replace("step", "# step"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("-", "\u2212"),
        CLEAN.rstrip(),
        "My run, of May\nseed,42\n\n" + CLEAN,
        "Results,,\n" + CLEAN,
        "sep=;\n" + GERMAN,
        *(
            title + "\n" + CLEAN
            for title in (
                "Step, loss, and size",
                "Epoch,results,\nseed,42,",
                "steps,2000,of 4000\n2024,5,17",
                '"Baseline',
                "{run 7}",
                "[run 7]",
                '{"lr": 0.1}',
                "a note\n" * 120,
            )
        ),
        CLEAN.replace(",", " "),
        "# " + CLEAN.replace(",", "    ").replace("\n", "\n  ").replace("café", '"café"'),
        *(CLEAN.replace("\n1000", f"\n{stray}1000") for stray in "\0\x1a\ufeff\u200b"),
        CLEAN.replace("café", "café\0").replace("0.25", "0.25\0"),
        "\0" + CLEAN,
        LINES.replace("\n", ",\n"),
        LINES.replace("1000", '"1000"').replace("0.25", '"0.25"'),
        CLEAN.replace("1000", "\ufeffstep,loss,größe\n1000"),
        CLEAN.replace("2000,-1234.125,c", "größe,step,loss\nc,2000,-1234.125"),
        "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
        LINES.rstrip(),
        LINES.replace("\n", "\n \n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"log_history": ROWS}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_spellings(saved, text):
    assert list(saved(text).rows()) == ROWS


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
def test_encodings_and_line_ends(saved, line_end, encoding):
    document = json.dumps(ROWS, ensure_ascii=False, indent=1)
    for text in [CLEAN] if encoding == "cp1252" else [CLEAN, LINES, document]:
        assert list(saved(text.replace("\n", line_end), encoding).rows()) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step;loss\n1;1,234\n2;2,345\n", "line 2: 1,234 may be a fraction or"),
        ("step;count\n1.000;5\n2.000;6\n", "1.000 may be a fraction or"),
        ("step;a;b\n1.000;0.5;0,5\n", "1.000 may be a fraction or"),
        ("step,loss\n1,0,5\n2,0,25\n", "decimal comma"),
        ("1,0.5\n2,0.25\n", "no header"),
        ("  0/1  2.05G  0.07\n  1/1  2.05G  0.06\n", "no header"),
        ("17 0.5 3\n", "no header"),
        ("Epoch 1 loss 0.5\nEpoch 2 loss 0.25\n", "no header"),
        ("step,loss,loss\n1,2,3\n", "2 columns are named 'loss'"),
        ("Dear reader,\nthis is no log\nat all\n", "not a table"),
        ('{\n "lr": 0.1\n}\n', "not a log"),
        ("瑳灥氬獯ੳ", "not a log"),
        ("PK\x03\x04 a workbook", "save it as CSV"),
        ('{"a":' * 200 + "1" + "}" * 200 + "\n", "nested over the limit"),
        ('{"a":' + "[" * 100_000 + "\n", "nested over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(saved, text, cause):
    with pytest.raises(ReadError, match=cause):
        list(saved(text).rows())


def test_a_header_repeated_by_each_of_three_sessions(saved):
    text = "".join(f"epoch,loss,val_loss\n{n},0.5,NA\n{n + 1},0.25,0.5\n" for n in (0, 2, 4))
    assert saved(text).series("loss")[0] == [0, 1, 2, 3, 4, 5]
    assert saved(text).series("val_loss")[0] == [1, 3, 5]


@pytest.mark.parametrize("text", ["loss\n0.5\n0.25\n", "loss\n0,5\n0,25\n", "a,loss\nx,.5\ny,.25"])
def test_rows_are_numbered_without_a_step_column(saved, text):
    assert saved(text).series("loss") == ([0, 1], [0.5, 0.25])


@pytest.mark.parametrize(
    "title", ["Run, May", "A, b, c, d", "name,baseline\nseed,42", "Run 7,2024", "Run; May"]
)
@pytest.mark.parametrize("table", ["loss,a\n0.5,1\n0.25,2\n", "loss;a\n0,5;1\n0,25;2\n"])
def test_a_title_above_a_table_without_a_step_column(saved, title, table):
    assert saved(f"{title}\n{table}").series("loss") == ([0, 1], [0.5, 0.25])


def test_spaces_between_cells_are_not_thousands_separators(saved):
    assert saved("step count\n1 100\n2 200\n").series("count") == ([1, 2], [100, 200])
    assert saved("total count\n1 100\n2 200\n").series("total count")[1] == [1100, 2200]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_first_accent_comes_late(saved, encoding):
    text = "step,note\n" + "1,plain\n" * 40_000 + "2,“café” €5"
    assert saved(text, encoding).series("note")[1][-2:] == ["plain", "“café” €5"]


@pytest.mark.parametrize("name", ["потери", "损失", "Δλ", "😊"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_tiny_file_in_another_script(saved, name, encoding):
    assert saved(f"step,{name}\n1,0.5\n", encoding).series(name) == ([1], [0.5])


@pytest.mark.parametrize("count", range(1, 7))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_colour_codes_are_text_like_any_other(saved, count, encoding):
    note = "\x1b[31mx\x1b[0m"
    text = "step,loss,n\n" + "".join(f"{step},{step / 4},{note}\n" for step in range(count))
    assert saved(text, encoding).series("n") == (list(range(count)), [note] * count)


def test_step_key(saved):
    text = "step,seconds,loss\n1,0.5,3\n2,1.5,4\n"
    assert saved(text, step_key="seconds").series("loss") == ([0.5, 1.5], [3, 4])
    with pytest.raises(ReadError, match="no row has a number under 'absent'"):
        saved(text, step_key="absent").series("loss")


def test_text_that_python_would_take_for_a_number(saved):
    row = next(saved("step,id,ip,loss\n1,123_000,192.168.100.200,0.5\n").rows())
    assert (row["id"], row["ip"]) == ("123_000", "192.168.100.200")


@pytest.mark.parametrize("number", [0.5, 5])
def test_text_among_numbers_is_reported(saved, number):
    with pytest.warns(SteptallyWarning, match="line 2: '#DIV/0!' stands among the numbers"):
        _, values = saved(f"step,loss\n1,#DIV/0!\n2,{number}\n").series("loss")
    assert values == ["#DIV/0!", number]


def test_bare_nan_and_nested_rows(saved):
    run = saved('{"step": 1, "a": {"b": NaN, "c": "x\u2028y"}, "d": -Infinity}\n')
    assert math.isnan(run.series("a/b")[1][0])
    assert run.series("d") == ([1], [-math.inf])
    assert next(read_lined_json(run.path))["a"]["c"] == "x\u2028y"


def test_a_long_table_reads_alike_by_the_fast_and_the_careful_path(saved):
    cells = ["0.5", "", "7", "1e-3"]
    lines = [f"{n},{cells[n % 4]},{n / 3}" for n in range(12_000)]
    lines[11_000] = "11000,inf,0"
    run = saved("step,a,b\n" + "\n".join(lines) + "\n")
    expected = [(n, float(line.split(",")[1])) for n, line in enumerate(lines) if n % 4 != 1]
    assert list(zip(*run.series("a"), strict=True)) == expected
    assert [(row["iter"], row["a"]) for row in run.rows() if "a" in row] == expected


@pytest.mark.parametrize("above", ["lr,batch\n0.1,32\n", "My run\nlr,batch\n0.1,32\n\n"])
@pytest.mark.parametrize("count", [1, 5])
def test_settings_above_a_table_without_steps(saved, above, count):
    with pytest.warns(SteptallyWarning, match="read as a new header"):
        settings, *rows = saved(above + "loss,acc\n" + "1.5,0.25\n" * count).rows()
    assert settings == {"iter": 0, "lr": 0.1, "batch": 32}
    assert rows == [{"iter": n + 1, "loss": 1.5, "acc": 0.25} for n in range(count)]


def test_a_table_without_steps_may_change_its_header(saved):
    read = saved("loss,acc\n3,0.1\nNA,None\n2,0.2\nreward,length\n7,200\n")
    with pytest.warns(SteptallyWarning, match="line 5: these words"):
        assert (read.series("loss")[1], read.series("reward")[1]) == ([3, 2], [7])


def test_a_config_keeps_a_seed_of_128_bits(tmp_path):
    (tmp_path / "result.json").write_text('{"training_iteration": 1, "loss": 0.5}\n')
    (tmp_path / "params.json").write_text(json.dumps({"seed": 2**127 + 1}))
    assert open_run(tmp_path).config == {"seed": 2**127 + 1}


@pytest.mark.parametrize(
    "text",
    [
        '{"loss": 2.5, "epoch": 0.005, "global_step/max_steps": "1/438"}\n'
        '{"loss": 1.5, "epoch": 0.05, "global_step/max_steps": "10/438"}\n',
        "loss,epoch,global_step/max_steps\n2.5,0.005,1/438\n1.5,0.05,10/438\n",
        "epoch,loss\n1 / 20,2.5\n10 / 20,1.5\n",
        '{"step": "1/20", "loss": "2.5"}\n{"step": "10/20", "loss": "1.5"}\n',
    ],
    ids=["ms-swift", "ms-swift as a table", "epochs", "all in quotes"],
)
def test_a_step_written_with_its_total(saved, text):
    assert saved(text).series("loss") == ([1, 10], [2.5, 1.5])


def test_the_error_about_unequal_lists_names_the_odd_one(saved):
    lists = {"step": [1, 2, 3]} | {f"metric_{n}": [0.5] * 3 for n in range(50)} | {"val": [1, 2]}
    with pytest.raises(ReadError, match=r"\('val' has 2, and the rest have 3\)"):
        saved(json.dumps(lists)).keys()
