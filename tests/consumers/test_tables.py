"""pandas and polars, called as the docs advise, agree with what was logged."""

import math

import pandas as pd
import polars as pl
import pytest

from steptally import EventStorage, open_run

READERS = {
    "pandas json": lambda run: pd.read_json(run / "history.json", lines=True, precise_float=True),
    "pandas csv": lambda run: pd.read_csv(run / "progress.csv"),
    "polars json": lambda run: pl.read_ndjson(run / "history.json", infer_schema_length=None),
    "polars csv": lambda run: pl.read_csv(run / "progress.csv", infer_schema_length=None),
}


@pytest.mark.parametrize("reader", READERS)
def test_table_readers_see_one_clean_history(run, reader):
    def row(n):
        return {
            "loss": 1 / (n + 3),
            "count": 2**53 + n,
            "done": n % 2 == 0,
            "text": f'é,"{n}"\n\u2028',
        }

    with EventStorage(run) as storage:
        for n in range(300):
            storage.log(row(n if n < 200 else 0))
    with EventStorage(run, resume=200) as storage:
        for n in range(200, 300):
            storage.log(row(n) | {"late": math.nan if n == 299 else 0.1 + 0.2})
    table = READERS[reader](run)
    assert table["iter"].to_list() == list(range(300))
    for key in row(0):
        assert table[key].to_list() == [row(n)[key] for n in range(300)]
    late = [value if value == value else None for value in table["late"].to_list()]
    assert late == [None] * 200 + [0.1 + 0.2] * 99 + [None]


@pytest.mark.parametrize("before", [0, 5000])
def test_tables_keep_late_keys_nan_and_64_bit_integers(run, before):
    with EventStorage(run) as storage:
        storage.log_batch({"loss": [0.5] * before})
        storage.log(
            {"loss": math.nan, "id": 2**63 - 1, "mixed": 2**53 + 1, "top": 2**64 - 1, "n": 1}
        )
        storage.log({"mixed": 0.5})
    table = open_run(run).to_pandas().tail(2)
    assert [table[key].iloc[0] for key in ("id", "mixed", "top")] == [
        2**63 - 1,
        2**53 + 1,
        2**64 - 1,
    ]
    assert table.isna().iloc[1].to_dict() == {
        key: key not in ("iter", "_time", "mixed") for key in table
    }
    assert table["n"].dtype == float
    table = open_run(run).to_polars().tail(2)
    assert repr(table["loss", "id", "n"].rows()) == repr([(math.nan, 2**63 - 1, 1), (None,) * 3])
