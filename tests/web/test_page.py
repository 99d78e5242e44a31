"""Each screen's main job, in Chromium."""

import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from steptally import EventStorage, open_run

from support import wait_until

pytestmark = pytest.mark.slow

RUNS = ["lr1e-06-seed0", "lr1e-06-seed1", "lr3e-06-seed0", "lr3e-06-seed1"]
MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b></script>%{x}'


def wait_for_chart(page, key, condition):
    """`condition` is JavaScript about `lines`, the values' traces, and `range`, the x axis's."""
    code = f"""key => {{
        const panel = [...document.querySelectorAll(".panel")].find((p) => p.dataset.key === key);
        const chart = panel?.querySelector(".chart");
        if (!chart?.data) return false;
        const lines = chart.data.filter((trace) => trace.opacity === 1);
        const range = chart.layout.xaxis.range;
        return ({condition}) && lines.map(({{ x, y }}) => [x, y]);
    }}"""
    return page.wait_for_function(code, arg=key).json_value()


def pixel(page, key, x, y):
    code = """(chart, [x, y]) => {
        const { xaxis, yaxis } = chart._fullLayout;
        const { left, top } = chart.getBoundingClientRect();
        return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + yaxis.d2p(y)];
    }"""
    return page.locator(f'[data-key="{key}"] .chart').evaluate(code, [x, y])


def wait_until_calm(page):
    page.wait_for_function("() => !document.querySelector('[aria-busy=true], .loading')")


def test_from_a_dip_in_reward_to_the_rollouts_behind_it(page, serve, sweep):
    page.goto(f"{serve(sweep)}#run={RUNS[2]}")
    ((steps, rewards),) = wait_for_chart(page, "reward/mean", "lines.length === 1")
    assert (steps, rewards) == open_run(sweep / RUNS[2]).series("reward/mean")
    wait_until_calm(page)
    page.mouse.click(*pixel(page, "reward/mean", 35, rewards[35] + 0.01), delay=50)
    expect(page.locator(".listing")).to_contain_text("16 rows at step 35")
    page.keyboard.press("/")
    page.keyboard.type("error 503")
    expect(page).to_have_url(re.compile(r"search=error\+503"))
    rows = open_run(sweep / RUNS[2]).stream("rollouts").rows()
    failed = sum(row["used_tool"] for row in rows if row["_root_iter"] == 35)
    expect(page.locator(".listing")).to_contain_text(f"{failed} rows at step 35")
    expect(page.locator('.turn[data-role="tool"]')).to_contain_text("Error 503")
    expect(page.locator('.turn[data-role="function"]')).to_contain_text("expression")
    expect(page.locator(".tokens")).to_contain_text("The calculator says Error 503")
    expect(page.locator(".sparkline")).to_contain_text("values, from -")
    page.get_by_label("Show beside the other").first.click()
    expect(page.locator(".rollout .tokens")).to_have_count(2)
    page.reload()
    expect(page.locator(".rollout .tokens")).to_have_count(2)
    page.get_by_label("Search the texts").fill("")
    expect(page.locator(".listing")).to_contain_text("16 rows at step 35")
    page.get_by_label("Group by").select_option("prompt_id")
    expect(page.locator(".group")).to_have_count(4)
    page.get_by_text("This prompt over training").click()
    expect(page.locator(".listing")).to_contain_text("rows with this prompt_id")
    page.go_back()
    expect(page.locator(".listing")).to_contain_text("16 rows at step 35")
    page.locator(".brand").click()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".listing")).to_contain_text("16 rows at step 36")
    page.get_by_label("Filter, as").fill("rewrd<1")
    page.keyboard.press("Enter")
    expect(page.locator(".list")).to_contain_text("no key 'rewrd'")
    page.get_by_label("Stream").select_option("_health")
    expect(page.locator(".rollout")).to_contain_text("loop_lag_s")


def test_the_first_screen_a_zoom_and_groups(page, serve, sweep):
    page.goto(serve(sweep))
    wait_for_chart(page, "loss", "lines.length === 4")
    wait_until_calm(page)
    assert page.locator(".panel .name").all_inner_texts()[:2] == ["loss", "reward/mean"]
    expect(page.locator("aside")).to_contain_text("lr=3e-06, seed=1")
    expect(page.locator('[data-key="loss"]')).to_contain_text(
        "NaN or infinite at step 52 and others"
    )
    page.mouse.move(*pixel(page, "loss", 10, 0.5))
    page.mouse.down()
    page.mouse.move(*pixel(page, "loss", 30, 0.5), steps=4)
    page.mouse.up()
    wait_for_chart(page, "reward/mean", "range[0] > 9 && range[1] < 31 && lines[0].x.length < 25")
    page.go_back()
    wait_for_chart(page, "reward/mean", "range[1] > 59 && lines[0].x.length === 60")
    colour = page.locator("aside .swatch").last.get_attribute("style")
    page.locator("aside input[type=checkbox]").first.uncheck()
    wait_for_chart(page, "loss", "lines.length === 3")
    assert page.locator("aside .swatch").last.get_attribute("style") == colour
    page.get_by_label("Group by").select_option("lr")
    wait_for_chart(page, "loss", "lines.length === 2 && chart.data.some((t) => t.fill)")
    expect(page.locator(".caption")).to_contain_text("lr=3e-06 (2 runs)")
    page.get_by_label("Light or dark").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.set_viewport_size({"width": 700, "height": 800})
    wait_for_chart(page, "loss", "chart.layout.width === chart.clientWidth && innerWidth === 700")
    assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")


def test_the_table_the_media_and_the_timeline(page, serve, sweep, stalled):
    page.goto(f"{serve(sweep)}#screen=runs")
    expect(page.locator("tbody .badge")).to_have_text([*["finished"] * 4, "1 alert"])
    last = {run: open_run(sweep / run).series("loss")[1][-1] for run in RUNS[:3]}
    page.locator('[data-id="last:loss"]').click()
    expect(page.locator("tbody a")).to_have_text([*sorted(last, key=last.get), RUNS[3]])
    expect(page.locator("tbody")).to_contain_text(f"{last[RUNS[0]]:.6g}")
    page.get_by_label("Filter: name").fill("lr=1")
    expect(page.locator("main")).to_contain_text("No run fits")
    page.get_by_label("Filter: name").fill("lr=1e-06")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_text("Choose only these").click()
    page.get_by_role("link", name=RUNS[0]).click()
    expect(page.locator(".record")).to_contain_text("MemoryError: tried to allocate")
    expect(page.locator(".record h3").first).to_have_text("Alerts")
    page.keyboard.press("4")
    expect(page.locator(".file img")).to_have_count(2)
    expect(page.locator(".heatmaplayer image")).to_have_count(2)
    page.wait_for_function("() => document.querySelector('.file img').naturalWidth === 64")
    page.get_by_label("Step", exact=True).fill("44")
    page.keyboard.press("Enter")
    expect(page.locator("figcaption .faint")).to_have_text(["step 40"] * 2 + ["step 44"] * 2)
    page.get_by_role("link", name="timeline").click()
    expect(page.locator(".span")).to_have_count(48)
    page.get_by_label("Run", exact=True).select_option(stalled)
    page.get_by_label("Next step").click()
    expect(page.locator(".card summary", has_text="in save_checkpoint")).to_be_visible()


def test_a_live_run_from_an_empty_folder_to_a_stopped_server(page, serve, tmp_path):
    (top := tmp_path / "runs").mkdir()
    page.goto(serve(top))
    expect(page.locator("main")).to_contain_text("There is no run in this folder")
    values = np.random.default_rng(0).random(700)
    with EventStorage(top / "live") as storage:
        storage.log_batch({"loss": values[:600]})
        storage.flush_sync()
        wait_for_chart(page, "loss", "lines[0]?.x.length === 600")
        expect(page.locator("aside .badge")).to_have_text("running")
        with page.expect_response(re.compile("api/curves")) as reply:
            storage.log_batch({"loss": values[600:]})
            storage.flush_sync()
        assert wait_for_chart(page, "loss", "lines[0].x.length === 700")[0][1] == values.tolist()
        assert len(reply.value.json()["answer"]["loss"]["lines"][0]["y"]) < 200
    with EventStorage(top / "live", resume=300) as storage:
        storage.log({"loss": 5})
    assert wait_for_chart(page, "loss", "lines[0].y.at(-1) === 5")[0][1] == [*values[:300], 5]
    for name in ("broken", "doomed"):
        shutil.copytree(top / "live", tmp_path / name)
    (tmp_path / "broken/.steptally/run.json").write_text('{"format": 99}')
    for name in ("broken", "doomed"):
        (tmp_path / name).rename(top / name)
    expect(page.get_by_role("alert")).to_contain_text("broken")
    wait_for_chart(page, "loss", "lines.length === 2")
    page.evaluate("location.hash = 'screen=rollouts&focus=broken'")
    expect(page.locator(".list")).to_contain_text("format version 99")
    wait_until_calm(page)
    page.go_back()
    shutil.rmtree(top / "doomed")
    expect(page.get_by_role("alert")).to_contain_text("doomed is no longer there.")
    wait_for_chart(page, "loss", "lines.length === 1")
    serve.last.kill()
    expect(page.get_by_role("alert")).to_contain_text("The server has stopped")
    wait_for_chart(page, "loss", "lines.length === 1")


def test_curves_appear_before_every_run_has_been_read(page, serve, tmp_path):
    for number in range(9):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/metrics.csv").write_text("step,loss\n0,2\n1,1\n")
    held = []  # These questions stand for long indexing.
    page.route(re.compile("api/keys"), lambda route: held.append(route))
    page.goto(serve(tmp_path))
    for shown in (".panel.loading", ".js-line"):
        wait_until(lambda: page.wait_for_timeout(10) or held)
        held.pop(0).continue_()
        expect(page.locator(shown).first).to_be_attached()
    expect(page.get_by_role("status").first).to_contain_text("Reading")
    page.unroute_all(behavior="ignoreErrors")


def test_a_live_runs_rollouts_stay_while_they_are_read(page, serve, run):
    picture = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    chat = [{"role": "user", "content": [{"type": "image", "source": picture}]}]
    with EventStorage(run) as storage:

        def log_a_step():
            for name in ("rollouts", "tests"):
                storage.stream(name).log({"reward": 1, "chat": chat, "x": [{"value": 2, "n": 3}]})
            storage.step()
            storage.flush_sync()

        log_a_step()
        log_a_step()
        page.goto(serve(run))
        wait_for_chart(page, "tests:reward", "lines.length === 1")
        wait_until_calm(page)
        page.mouse.click(*pixel(page, "tests:reward", 1, 1), delay=50)
        expect(page.get_by_label("Stream")).to_have_value("tests")
        expect(page.locator(".rollout img")).to_have_attribute("src", "data:image/png;base64,AAAA")
        expect(page.locator(".field.short")).to_have_text(["value2", "n3"])
        page.evaluate("location.hash = 'screen=rollouts'")
        log_a_step()
        expect(page.locator(".listing")).to_contain_text("at step 2")
        page.locator(".item button").click()
        log_a_step()
        expect(page.locator(".stepper")).to_contain_text("of 3")
        expect(page.locator(".listing")).to_contain_text("at step 2")


def test_a_line_that_comes_as_the_rest_of_another_keys_is_whole(page, serve, tmp_path):
    def write(count, b):
        rows = "".join(f"{step},1.5,{b}\n" for step in range(count))
        (tmp_path / "new").write_text(f"step,a,b\n{rows}")
        (tmp_path / "new").replace(tmp_path / "metrics.csv")

    write(600, 2.5)
    page.goto(serve(tmp_path / "metrics.csv"))
    wait_for_chart(page, "b", "lines[0]?.x.length === 600")
    write(700, 1.5)
    assert wait_for_chart(page, "b", "lines[0].x.at(-1) === 699")[0][1] == [1.5] * 700


@pytest.mark.parametrize("kind", ["server", "report"])
def test_markup_stays_text(page, serve, tmp_path, kind):
    script = "<script>parent.ran = 1; document.body.id = 'ran'</script>"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">{script}</svg>'
    for seed in range(2):
        path, config = tmp_path / f"runs/<i>{seed}", {MARKUP: f"{MARKUP}{seed}"}
        with suppress(KeyError), EventStorage(path, config=config, trace=True) as storage:
            with storage.timer(f"time {MARKUP}"):
                chat = [{"role": MARKUP, "content": MARKUP}]
                row = {"messages": chat, "tokens": [MARKUP] * 2, MARKUP: [1, 2], "reward": 1}
                storage.stream("rollouts").log(row)
            storage.put_text("note", MARKUP)
            storage.put_audio("tone", np.zeros(4000), sample_rate=8000)
            storage.alert(MARKUP, MARKUP)
            storage.put_artifact(
                "page", ".html", lambda p: Path(p).write_text(f"<p>Hi</p>{script}")
            )
            storage.put_artifact("drawing", ".svg", lambda p: Path(p).write_text(svg))
            storage.log({MARKUP: seed, "__proto__": 1})
            raise KeyError(MARKUP)
    if kind == "report":
        report = tmp_path / "report.html"
        subprocess.run([sys.executable, "-m", "steptally", "report", path.parent, "-o", report])
    url = report.as_uri() if kind == "report" else serve(path.parent)
    page.set_viewport_size({"width": 1400, "height": 2000})  # Only what is in sight is drawn.
    page.goto(url)
    wait_for_chart(page, MARKUP, "lines.length === 2")
    wait_for_chart(page, "__proto__", "lines.length === 2")
    for screen in ("curves", "runs&about=<i>0", "rollouts", "timeline", "media"):
        page.goto(f"{url}#screen={screen}")
        expect(page.locator("nav [aria-current=page]")).to_have_text(screen.partition("&")[0])
        expect(page.locator("main")).to_contain_text(MARKUP)
        wait_until_calm(page)
        assert page.locator("img[src=x], i, b:text-is('bold')").count() == 0
    expect(page.frame_locator("iframe >> nth=0").locator("body:not(#ran) p")).to_have_text("Hi")
    page.wait_for_function("() => document.querySelector('.file img')?.naturalWidth === 9")
    page.wait_for_function("() => document.querySelector('audio')?.duration === 0.5")
    assert page.evaluate("() => window.ran") is None


def test_a_report_names_the_task_at_fault_and_splits_as_asked(page, ties, tmp_path):
    command = [sys.executable, "-m", "steptally", "report", ties, "-o"]
    subprocess.run([*command, tmp_path / "plain.html"])
    page.goto(f"{(tmp_path / 'plain.html').as_uri()}#screen=rollouts&step=24")
    expect(page.locator(".group").first).to_have_text("task = lookup64 rows, mean reward 0")
    expect(page.locator(".rollout")).to_contain_text("HTTP 429")
    wait_for_chart(page, "rollouts:reward", "lines.length === 4")
    subprocess.run([*command, tmp_path / "split.html", "--split-by", "shard"])
    page.goto((tmp_path / "split.html").as_uri())
    wait_for_chart(page, "rollouts:reward", "lines.length === 2")
    expect(page.locator('[data-key="rollouts:reward"]')).to_contain_text("shard=rank1")


def test_finding_the_shard_at_fault(page, serve, ties):
    page.goto(url := serve(ties))
    page.get_by_label("Split by").select_option(label="rollouts:shard")
    wait_for_chart(page, "rollouts:reward", "lines.length === 2")
    page.goto(f"{url}#screen=runs&about=job")
    expect(page.locator(".card", has_text="Slow")).to_contain_text(["shard rank1", "shard rank0"])
    page.goto(f"{url}#screen=rollouts")
    options = ["None", "task", "text", "shard", "prompt_id", "reward"]
    expect(page.get_by_label("Group by").locator("option")).to_have_text(options)
    page.get_by_label("Group by").select_option(label="shard")
    page.get_by_label("Filter, as").fill("step=24, shard=rank1, task=lookup")
    page.keyboard.press("Enter")
    expect(page.locator(".group")).to_have_text("shard = rank132 rows, mean reward 0")


@pytest.mark.parametrize("size", [(1500, 950), (920, 600), (400, 700)])
def test_a_prompts_list_opens_at_its_rollout_with_its_buttons_in_reach(page, serve, ties, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto(f"{serve(ties)}#screen=rollouts&step=28")
    page.get_by_text("This prompt over training").click()
    expect(page.locator(".listing button:text('Next')")).to_be_attached()
    expect(page.locator(".listing")).to_contain_text("of 320 rows with this prompt_id")
    page.locator(".listing").scroll_into_view_if_needed()
    expect(page.locator(".item.current")).to_be_in_viewport(ratio=0.9)
    assert page.locator(".listing .toolbar").evaluate("e => e.scrollHeight <= e.clientHeight")
    page.get_by_text("Back to one step").click()
    expect(page.locator(".listing")).to_contain_text("rows at step 28")
    assert page.locator(".toolbar").first.evaluate("e => e.scrollWidth <= e.clientWidth")
    page.get_by_role("link", name="curves").click()
    wait_for_chart(page, "rollouts:reward", "lines.length === 1")
    expect(page.get_by_label("Light or dark")).to_be_in_viewport(ratio=1)


def test_a_report_works_with_no_server_and_no_network(page, sweep, tmp_path):
    report, options = tmp_path / "report.html", ["--group-by", "lr", "--smooth", "0.5", "-k", "r*"]
    subprocess.run([sys.executable, "-m", "steptally", "report", sweep, "-o", report, *options])
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    wait_for_chart(page, "reward/mean", "lines.length === 2 && chart.data.some((t) => t.fill)")
    expect(page.locator(".caption")).to_contain_text("Smoothed by 0.5")
    expect(page.get_by_role("alert")).to_contain_text("have no curve")
    expect(page.locator('[data-key="loss"]')).to_have_count(0)
    page.goto(f"{report.as_uri()}#screen=rollouts&step=33&focus={RUNS[2]}")
    expect(page.locator(".listing")).to_contain_text(re.compile("of 16 rows at step 3[456]"))
    expect(page.get_by_role("alert")).to_contain_text("no sample of rollouts at step 33")
    expect(page.locator(".rollout")).to_contain_text("my final answer")
    page.get_by_label("Next step").click()
    expect(page.locator(".listing")).to_contain_text("at step 59")
    expect(page.get_by_role("alert")).not_to_contain_text("no sample")
    page.keyboard.press("1")
    expect(page.locator("tbody tr")).to_have_count(4)
    page.keyboard.press("4")
    expect(page.locator(".file img")).to_have_count(4)
    assert {url for url in requests if not url.startswith("data:")} == {report.as_uri()}
