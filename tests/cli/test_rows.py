"""`steptally rows`, judged by SQLite's WHERE and ORDER BY."""

import json
import math
import os
import random
import sqlite3
import tracemalloc

import psutil
import pytest

from steptally import EventStorage, open_run
from steptally.analysis.splits import split_series
from steptally.integrations import wandb
from steptally.reading.reader import open_reader


def write(run, rows):
    run.mkdir()
    lines = (json.dumps({"iter": step, **row}) + "\n" for step, row in enumerate(rows))
    (run / "history.json").write_text("".join(lines))
    return run


def steps(cli, run, *arguments):
    lines = cli("rows", run, "--json", *arguments).out.splitlines()
    return [json.loads(line)["iter"] for line in lines]


@pytest.mark.parametrize("seed", range(4))
def test_random_queries(cli, run, seed):
    draw = random.Random(seed)
    choices = {
        "a": [-1, 0, 0.5, 2, 2**53, 2**53 + 1],
        "b": ["x", "x y", "", "é"],
        "c": [True, False],
    }
    rows = [{key: draw.choice([*own, None]) for key, own in choices.items()} for _ in range(60)]
    write(run, [{key: value for key, value in row.items() if value is not None} for row in rows])
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (a, b, c)")
    database.executemany("INSERT INTO t VALUES (:a, :b, :c)", rows)
    for _ in range(30):
        keys, sort = draw.choices("abc", k=2), draw.choice("abc")
        signs = draw.choices(["=", "!=", "<", "<=", ">", ">="], k=2)
        values = [draw.choice(choices[key]) for key in keys]
        limit, is_descending = draw.choice([1, 7, -1]), draw.random() < 0.5
        query = (
            f"SELECT rowid - 1 FROM t WHERE {keys[0]} {signs[0]} ? AND {keys[1]} {signs[1]} ? "
            f"ORDER BY {sort} IS NULL, {sort} {'DESC' * is_descending}, rowid LIMIT {limit}"
        )
        arguments = [f"--where={k}{s}{v}" for k, s, v in zip(keys, signs, values, strict=True)]
        arguments += [
            "--sort",
            sort,
            *["--descending"] * is_descending,
            *["-n", limit] * (limit > 0),
        ]
        if expected := [step for (step,) in database.execute(query, values)]:
            assert steps(cli, run, *arguments) == expected
        else:
            assert "no row" in cli("rows", run, *arguments, status=1).err
    database.close()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("v=42", [0, 1]),
        ('v = "42"', [1]),
        ("v==nan", [2]),
        ("v<100", [0]),
        ("v>=inf", [3]),
        ("v!=42", [2, 3, 4, 5]),
        ("v=null", [6, 7]),
        ("v=[1, 2]", [4]),
        ("v=a<=b", [5]),
        ("info/ok=True", [6]),
        ("acc>0.5=1", [7]),
        ("acc>0.5", [6]),
        ("acc>0.5>=0.5", [7]),
        ("x< = 3", [7]),
    ],
)
def test_awkward_values_and_keys(cli, run, condition, expected):
    rows = [{"v": value} for value in (42, "42", math.nan, math.inf, [1, 2], "a<=b")]
    write(run, [*rows, {"v": None, "info": {"ok": True}, "acc": 1}, {"acc>0.5": 1, "x<": 3}])
    assert steps(cli, run, "--where", condition) == expected


def test_a_condition_is_never_run(cli, run, tmp_path):
    write(run, [{"v": 1}])
    cli("rows", run, "--where", f"v<open({str(tmp_path / 'made')!r}, 'w')", status=1)
    assert not (tmp_path / "made").exists()


def test_nan_and_missing_values_sort_last_either_way(cli, run):
    write(run, [{}, {"v": math.nan}, {"v": "text"}, {"v": 2}, {"v": -math.inf}, {"v": 2}])
    assert steps(cli, run, "--sort", "v") == [4, 3, 5, 2, 1, 0]
    assert steps(cli, run, "--sort", "v", "--descending", "-n", 9) == [3, 5, 4, 2, 1, 0]
    assert "left out 1 of the rows" in cli("rows", run, "--sort", "v", "-n", 1).err
    assert (steps(cli, run, "-n", 2, "-k", "v"), steps(cli, run, "-n", 0)) == ([1, 2], [])


def test_the_worst_rollouts_of_a_step_over_all_shards(cli, run):
    for rank in range(2):
        with EventStorage(run, shard=f"rank{rank}") as storage:
            for step in range(3):
                for index in range(3):
                    reward = 10 * step - 2 * index - rank
                    storage.stream("rollouts").log({"reward": reward, "info": {"n": 1}, "z": 0})
                storage.log({"loss": 1})
    query = ("--stream", "rollouts", "--where", "_root_iter=2", "--sort", "reward", "-n", 2)
    printed = cli("rows", run, *query, "-k", "info", "-k", "rew*", "--json").out
    assert list(map(json.loads, printed.splitlines())) == [
        {"iter": 8, "_root_iter": 2, "_shard": f"rank{rank}", "reward": 16 - rank, "info/n": 1}
        for rank in (1, 0)
    ]
    assert cli("rows", run, *query).out.startswith("step 8  _root_iter=2  [rank1]\n  reward: 15\n")
    assert "(--stream): rollouts" in cli("rows", run, "--sort", "reward", status=1).err


def test_texts_and_chats_are_whole_and_cannot_steer_the_terminal(cli, run):
    image = {"type": "image_url", "image_url": "data:image/png;base64," + "A" * 200}
    call = {"name": "python", "arguments": json.dumps({"code": "if x:\n\tgo()"})}
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Hi\r\n\nthere\x1b[2J\r"}, image]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "assistant", "content": [{"type": "tool_use", "input": {"q": 1}}]},
        {"from": "gpt\n\x9b", "value": "[red]Done"},
    ]
    write(run, [{"chat": chat, "long": "word " * 400, "k\x07": 0.5, "pairs": [[1], {"a": "b"}]}])
    assert cli("rows", run).out.splitlines() == [
        "step 0",
        r"  k\x07: 0.5",
        "  chat:",
        "    [user]",
        "      Hi",
        "",
        r"      there\x1b[2J\r",
        "      [image_url]",
        "        image_url:",
        "          data:image/png;base64,... (222 characters)",
        "    [assistant]",
        "      tool_calls:",
        "        [function]",
        "          name: python",
        "          arguments:",
        "            code:",
        "              if x:",
        "                  go()",
        "    [assistant]",
        "      [tool_use]",
        "        input:",
        "          q: 1",
        r"    [gpt\n\x9b]",
        "      [red]Done",
        "  long:",
        "    " + "word " * 400,
        "  pairs:",
        "    - [1]",
        "    - a: b",
    ]
    assert json.loads(cli("rows", run, "--json").out)["chat"] == chat


def test_sorting_holds_only_the_rows_that_it_prints(cli, run):
    text = "x" * 4000
    write(run, ({"v": -step, "text": text} for step in range(12_000)))
    tracemalloc.start()
    try:
        assert steps(cli, run, "--sort", "v", "-n", 2) == [11_999, 11_998]
        assert tracemalloc.get_traced_memory()[1] < 6000 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--where rewrd<1", 1, "Did you mean 'reward'"),
        ("--sort rewrd", 1, "Did you mean 'reward'"),
        ("-k reward -k tsk", 1, "Did you mean 'task'"),
        ("--where step=1", 1, "'_root_iter'"),
        ("--where task=mth", 1, "Did you mean 'math'"),
        ("--where task=math --where reward>9", 1, "nearest values are 2, 3, 4."),
        ("--where reward", 2, "in quotes"),
        ("--descending", 2, "needs --sort"),
    ],
)
def test_what_matches_nothing_is_an_error(cli, run, arguments, status, cause):
    write(run, [*({"reward": n, "task": "math"} for n in range(5)), {"reward": 50, "task": "code"}])
    printed = cli("rows", run, *arguments.split(), status=status)
    assert cause in printed.err and not printed.out


CHATS = [
    [{"role": "user", "content": "What is the FINAL\u00a0answer?"}],
    [{"role": "assistant", "content": [{"type": "text", "text": "The Final Answer: (4.2)"}]}],
    [{"role": "user", "content": "\u00e9t\u00e9 Stra\u00dfe " * 30}, {"score": 1234}],
    "final answer a=b",
]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("messages~final answer", [1, 3]),
        ("messages!~final answer", [0, 2, 4]),
        ("messages~(4.2)", [1]),
        ("messages~\u00c9T\u00c9", [2]),
        ("messages~23", [2]),
        ("messages~stra\u00dfe", [2]),
        ("messages~ answer ", [3]),
        ("messages~a=b", [3]),
        ("info~timeout", [4]),
        ("info/error ~ time", [4]),
    ],
)
@pytest.mark.parametrize("more", [[], ["--where", "iter>=0"], ["--sort", "iter"]])
def test_a_text_is_found_at_any_depth_in_any_case(cli, run, condition, expected, more):
    write(run, [*({"messages": chat} for chat in CHATS), {"info": {"error": "Timeout"}}])
    assert steps(cli, run, "--where", condition, *more) == expected


@pytest.mark.parametrize("text", ["f.nal", "content"])
def test_a_text_is_no_pattern_and_names_are_not_searched(cli, run, text):
    write(run, [{"messages": chat} for chat in CHATS])
    assert "is no pattern" in cli("rows", run, "--where", f"messages~{text}", status=1).err


@pytest.mark.parametrize("seed", range(3))
def test_random_groups(cli, run, seed):
    draw = random.Random(seed)
    prompts = [1, 2, "1", "a long prompt " * 9, "another long prompt " * 9, None]
    rows = [{"p": draw.choice(prompts), "r": draw.randrange(9)} for _ in range(300)]
    write(run, rows)
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (p, r)")
    database.executemany("INSERT INTO t VALUES (:p, :r)", rows)
    for order, options in {
        "rowid": [],
        "r": ["--sort=r"],
        "-r": ["--sort=r", "--descending"],
    }.items():
        limit = draw.choice([1, 2, 500])
        window = f"OVER (PARTITION BY p ORDER BY {order}, rowid)"
        expected = database.execute(
            f"SELECT n FROM (SELECT rowid - 1 AS n, row_number() {window} AS place, "
            f"first_value({order}) {window} AS a, first_value(rowid) {window} AS b FROM t) "
            f"WHERE place <= {limit} ORDER BY a, b, place"
        )
        assert steps(cli, run, "--group-by=p", "-n", limit, *options) == [n for (n,) in expected]
    database.close()
    assert json.loads(cli("rows", run, "--group-by=p", "-k", "r", "--json").out.split("\n")[0]) == {
        "iter": 0,
        **rows[0],
    }


@pytest.mark.parametrize("sink", ["jsonl", "csv"])
def test_only_the_chosen_rollouts_are_read(cli, run, sink):
    draw = random.Random(0)
    for shard in (0, 1):
        with EventStorage(run, sinks=[sink], shard=shard) as storage:
            for number in range(600):
                text = f'say "{number}",\n' * 1500
                storage.log({"reward": draw.random(), "text": text}, step=number // 4)
    for path in run.rglob("*"):
        os.utime(path, (0, 0))
    rows = list(open_run(run).rows())
    queries = {
        ("--sort", "reward", "-n", 3): sorted(rows, key=lambda row: row["reward"])[:3],
        ("--where", "iter=70"): [row for row in rows if row["iter"] == 70],
        ("--where", "iter=70", "--where", 'text~"281"'): [rows[281], rows[881]],
    }
    queries["--where", 'text~SAY "281"'] = [rows[281], rows[881]]
    size = sum(path.stat().st_size for path in run.rglob("*"))
    for query, expected in queries.items():
        assert (
            list(map(json.loads, cli("rows", run, "--json", *query).out.splitlines())) == expected
        )
        before = psutil.Process().io_counters().read_chars
        cli("rows", run, *query)
        is_scan = sink == "csv" or "SAY" in str(query)
        assert is_scan or psutil.Process().io_counters().read_chars - before < size / 8


def test_a_curve_for_each_task_by_the_runs_step(cli, run, tmp_path):
    long = "a task with a long description " * 4
    for rank in range(2):
        with EventStorage(run, shard=rank) as storage:
            for step in range(3):
                for task, reward in (("math", step + rank), ("math", 4.0), (long, -1), (None, 9)):
                    if (task, rank) != (long, 1):
                        storage.stream("rollouts").log({"reward": reward, "task": task, "n": step})
                storage.log({"loss": 1.0}, step=step)
    assert split_series(open_reader(run).stream("rollouts"), "reward", "task").lines == {
        "task=math": ([0, 1, 2], [2.25, 2.75, 3.25]),
        'task="a task with a long description a t...': ([0, 1, 2], [-1, -1, -1]),
        "task not set": ([0, 1, 2], [9, 9, 9]),
    }
    printed = cli("plot", run, "-k", "rollouts:reward", "--split-by", "task").out
    assert "[task=math]  last 3.25" in printed
    assert "Did you mean 'task'" in cli("plot", run, "-k", "reward", "--split-by=tsk", status=1).err
    assert "needs --key" in cli("plot", run, "--split-by", "task", status=2).err


def test_a_split_sees_the_calls_of_one_wandb_step_as_one_row(tmp_path):
    with wandb.init(dir=tmp_path) as logged:
        for step in range(4):
            logged.log({"task": "ab"[step % 2]}, commit=False)
            logged.log({"reward": step})
    assert split_series(open_reader(tmp_path), "reward", "task").lines == {
        "task=a": ([0, 2], [0, 2]),
        "task=b": ([1, 3], [1, 3]),
    }


def test_of_many_values_the_commonest_get_curves(cli, run):
    write(run, [{"reward": 1.0, "prompt": max(number, 5)} for number in range(40)])
    printed = cli("plot", run, "-k", "reward", "--split-by", "prompt")
    assert printed.out.count("[prompt=") == 12 and "[prompt=5]" in printed.out
    assert "has 35 values of prompt" in printed.err


def test_conditions_joined_by_a_comma_get_a_hint(cli, run):
    write(run, [{"task": "math", "reward": 0}])
    assert "repeat --where" in cli("rows", run, "--where", "task=math, reward<1", status=1).err
