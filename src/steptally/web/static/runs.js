// The Runs screen: a table to sort, filter and choose from, and one run's record.

/** @import { Answers, Attempt, Fields, Screen, Value } from "./types.js" */
import { get, go, link } from "./address.js";
import { checkBox, textBox, toolbar } from "./controls.js";
import {
  asNumber,
  badge,
  button,
  counted,
  date,
  duration,
  fill,
  grouped,
  h,
  message,
  spell,
  swatch,
} from "./dom.js";
import { allRuns, choose, chosenRuns, colourOf, fits, toggle } from "./selection.js";
import { report, statusOf, use, versionOf } from "./source.js";

/** @typedef {{ run: string, error?: string } & Partial<Answers["table"]>} Line */
/** @typedef {{ id: string, title: string, hint?: string, of: (line: Line) => unknown, cell?: (line: Line) => HTMLElement }} Column */

const PAGE_LINES = 100;
const MAX_SETTINGS = 12;
const MAX_KEYS = 6;

/** @returns {Screen} */
export function createRuns() {
  const filter = textBox("filter", "Filter: name, status, lr=0.1", { page: null });
  const match = textBox("columns", "Find other keys or settings");
  const best = checkBox("best", "Every best value");
  const [table, record, footer] = [h("div", "scroller"), h("div", "record"), h("div", "toolbar")];
  /** @type {Set<string>} Only the lines that are shown are kept up to date. */
  let shown = new Set(allRuns().slice(0, PAGE_LINES));

  function update() {
    for (const control of [filter, match, best]) control.update();
    const runs = [...shown, ...allRuns().filter((run) => !shown.has(run))];
    const replies = new Map(
      runs.map((run) => [
        run,
        use(
          "table",
          { run, match: report ? "" : get("columns") },
          shown.has(run) ? versionOf(run) : null,
        ),
      ]),
    );
    /** @type {Line[]} */
    const all = allRuns().map((run) => ({
      run,
      error: replies.get(run)?.error,
      ...replies.get(run)?.answer,
    }));
    const lines = all.filter((line) => passes(line, get("filter")));
    const { columns, left } = columnsOf(lines);
    const order = columns.find((column) => column.id === get("order"));
    if (order)
      lines.sort((one, other) => compare(order.of(one), order.of(other), Boolean(get("reverse"))));
    const first =
      Math.min(Number(get("page")) || 0, Math.floor(Math.abs(lines.length - 1) / PAGE_LINES)) *
      PAGE_LINES;
    const page = lines.slice(first, first + PAGE_LINES);
    shown = new Set(page.map((line) => line.run));
    const ages = page.map((line) => age(line.run)).join();
    fill(
      table,
      [
        location.hash,
        ages,
        columns.map((each) => each.id).join(),
        ...page.flatMap((line) => [line.run, replies.get(line.run)]),
      ],
      () => (page.length ? tableOf(page, columns) : message("No run fits the filter.")),
    );
    fill(footer, [location.hash, left, lines.map((line) => line.run).join()], () => [
      h(
        "span",
        "faint",
        lines.length > PAGE_LINES && `${first + 1} to ${first + page.length} of `,
        counted(lines.length, "run"),
      ),
      first > 0 && button("Previous", () => go({ page: first / PAGE_LINES - 1 })),
      first + PAGE_LINES < lines.length &&
        button("Next", () => go({ page: first / PAGE_LINES + 1 })),
      button("Choose only these", () => choose(lines.map((line) => line.run))),
      left && h("span", "faint", `Some ${left} have no column. The second box finds them.`),
    ]);
    const run = get("about");
    const reply = run ? use("run", { run }, versionOf(run) ?? null) : undefined;
    record.hidden = !run;
    fill(record, [run, reply], () => [
      h(
        "h2",
        {},
        swatch(colourOf(run)),
        h("span", "name", run),
        button("Close", () => go({ about: null })),
      ),
      ...(reply?.answer ? recordOf(reply.answer) : [message(reply?.error ?? "Reading…")]),
    ]);
  }

  const onKey = (/** @type {string} */ key) => key === "Escape" && go({ about: null });
  const element = h(
    "div",
    {},
    toolbar(filter, match, best),
    h("div", "split", h("div", "wide", table, footer), record),
  );
  return { element, update, onKey };
}

/**
 * Each word must occur. A setting's number must be whole, so that seed=1 is not seed=10.
 * @param {Line} line
 * @param {string} filter
 */
function passes({ run, status, config = {} }, filter) {
  const settings = Object.entries(config).map(
    ([key, value]) => `${key}=${value.replaceAll('"', "")}`,
  );
  const text = `${[run, status, ...settings].join("\0 ")}\0`;
  return fits(text, filter.replace(/(?<==[-\d.e+]*\d)(?=\s|$)/g, "\0"));
}

/** @param {string} run */
function age(run) {
  const status = statusOf(run);
  const time = status?.last_step_time;
  if (!time) return "";
  const seconds = Math.max(Date.now() / 1000 - time, 0);
  return seconds < 10 ? "just now" : `${duration(seconds).replace(/\.\d+/, "")} ago`;
}

/**
 * Return the columns, and the words for what has none.
 * @param {Line[]} lines
 */
function columnsOf(lines) {
  const read = lines.filter((line) => line.config);
  const union = (/** @type {"config" | "values"} */ name) => [
    ...new Set(read.flatMap((line) => Object.keys(line[name] ?? {}))),
  ];
  const wanted = get("columns").toLowerCase();
  const isWanted = (/** @type {string} */ key) => key.toLowerCase().includes(wanted);
  const differs = (/** @type {string} */ key) =>
    read.some((line) => line.config?.[key] !== read[0].config?.[key]);
  const settings = union("config").filter((key) => differs(key) || (wanted && isWanted(key)));
  /** @type {Column[]} */
  const columns = [
    { id: "run", title: "Run", of: (line) => line.run, cell: nameCell },
    { id: "status", title: "Status", of: (line) => line.status, cell: statusCell },
    {
      id: "step",
      title: "Step",
      of: (line) => line.step,
      cell: (line) => h("td", "number", grouped(line.step)),
    },
    {
      id: "age",
      title: "Last step",
      of: (line) => -(line.time ?? NaN) || undefined,
      cell: (line) => h("td", "faint", age(line.run)),
    },
  ];
  for (const key of settings
    .sort((one, other) => Number(isWanted(other)) - Number(isWanted(one)))
    .slice(0, MAX_SETTINGS)) {
    columns.push({
      id: `config:${key}`,
      title: key,
      hint: "setting",
      of: (line) => line.config?.[key]?.replace(/^"(?=\D)(.*)"$/, "$1"),
    });
  }
  const [keys, most] = [union("values").filter(isWanted), wanted ? 2 * MAX_KEYS : MAX_KEYS];
  for (const key of keys.slice(0, most)) {
    const goal = read.find((line) => line.values?.[key])?.values?.[key].goal;
    const hint = goal === "min" ? "lowest" : "highest";
    columns.push({
      id: `last:${key}`,
      title: key,
      hint: "last",
      of: (line) => line.values?.[key]?.last,
      cell: (line) => lastCell(line.values?.[key]),
    });
    if (get("best") || (goal && !columns.some((each) => each.hint === hint))) {
      const cell = (/** @type {Value | undefined} */ value) =>
        h(
          "td",
          {
            className: "number",
            title: value?.best_step === null ? "" : `at step ${grouped(value?.best_step)}`,
          },
          spell(value?.best ?? ""),
        );
      columns.push({
        id: `best:${key}`,
        title: key,
        hint,
        of: (line) => line.values?.[key]?.best,
        cell: (line) => cell(line.values?.[key]),
      });
    }
  }
  const left = [
    settings.length > MAX_SETTINGS && "settings that differ",
    keys.length > most && "keys",
  ];
  return { columns, left: left.filter(Boolean).join(" and ") };
}

/** @param {Line} line */
function nameCell({ run }) {
  const box = h("input", {
    type: "checkbox",
    checked: chosenRuns().includes(run),
    onchange: () => toggle(run),
    "aria-label": `Show ${run}`,
    "data-id": `show ${run}`,
  });
  const name = h(
    "a",
    { href: link({ about: run }), title: run, className: "name", "data-id": run },
    run,
  );
  return h("td", {}, h("div", "run", box, swatch(colourOf(run)), name));
}

/** @param {Line} line */
function statusCell({ status, error, alerts }) {
  const warning = alerts ? h("span", "badge warning", counted(alerts, "alert")) : null;
  return h(
    "td",
    { title: error ?? "" },
    error ? badge("unreadable") : status && badge(status),
    warning,
  );
}

/** @param {Value | undefined} value */
function lastCell(value) {
  if (!value) return h("td");
  const ahead = value.ahead ? `; some shards are ahead, at step ${grouped(value.ahead.step)}` : "";
  const text = value.range ? `${value.range.map(spell).join(" to ")} by shard` : spell(value.last);
  const className = Number.isFinite(asNumber(value.last)) ? "number" : "number bad";
  return h(
    "td",
    { className, title: `at step ${grouped(value.last_step)}${ahead}` },
    text,
    ahead && " *",
  );
}

/**
 * Numbers come first, then text. What is missing or NaN comes last, in either direction.
 * @param {unknown} one
 * @param {unknown} other
 * @param {boolean} isReversed
 */
function compare(one, other, isReversed) {
  const [a, b] = [one, other].map((value) =>
    value === undefined || value === null || value === "nan" ? undefined : value,
  );
  if (a === undefined || b === undefined) return Number(a === undefined) - Number(b === undefined);
  const [x, y] = [asNumber(a), asNumber(b)];
  const byKind = Number(Number.isNaN(x)) - Number(Number.isNaN(y));
  const order = byKind || x - y || String(a).localeCompare(String(b), "en", { numeric: true });
  return isReversed ? -order : order;
}

/**
 * @param {Line[]} lines
 * @param {Column[]} columns
 */
function tableOf(lines, columns) {
  const head = columns.map(({ id, title, hint }) => {
    const isSorted = get("order") === id;
    const direction = isSorted ? (get("reverse") ? "descending" : "ascending") : "none";
    const sort = () => go({ order: id, reverse: isSorted && !get("reverse"), page: null });
    const isNumber = id === "step" || /^(last|best):/.test(id);
    return h(
      "th",
      { className: isNumber ? "number" : "", "aria-sort": direction },
      h("small", {}, hint),
      button(title, sort, { className: "plain", title, "data-id": id }),
    );
  });
  const body = lines.map((line) =>
    h(
      "tr",
      line.run === get("about") ? "current" : "",
      columns.map((column) => column.cell?.(line) ?? h("td", {}, spell(column.of(line) ?? ""))),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/** @param {Fields} values */
function entries(values) {
  const whole = (/** @type {unknown} */ value) =>
    typeof value === "string" ? value : JSON.stringify(value);
  return h(
    "dl",
    {},
    Object.entries(values).flatMap(([key, value]) => [h("dt", {}, key), h("dd", {}, whole(value))]),
  );
}

/** @param {Answers["run"]} record */
function recordOf({ config, summary, attempts, alerts, streams, shards }) {
  const section = (/** @type {string} */ title, /** @type {HTMLElement[]} */ content) =>
    content.length ? [h("h3", {}, title), ...content] : [];
  const listed = (/** @type {Fields} */ values) =>
    Object.keys(values).length ? [entries(values)] : [];
  const parts = Object.fromEntries(
    Object.entries({ streams, shards }).flatMap(([name, own]) =>
      own.length ? [[name, own.join(", ")]] : [],
    ),
  );
  const warnings = alerts
    .toReversed()
    .map(({ level, title, text, step, time, shard }) =>
      h(
        "div",
        "card",
        h("div", {}, badge(level), h("b", {}, title)),
        h(
          "div",
          "faint",
          shard && `shard ${shard}, `,
          step !== null && `step ${grouped(step)}, `,
          date(time),
        ),
        text && h("pre", {}, text),
      ),
    );
  return [
    ...section("Alerts", warnings),
    ...section("Attempts", attempts.toReversed().map(attemptOf)),
    ...section("Summary", listed(summary)),
    ...section("Config", listed(config)),
    ...section("Parts", listed(parts)),
  ];
}

/** @param {Attempt} attempt */
function attemptOf({ status, started, ended, error, ...others }) {
  const times = started && `${date(started)}${ended ? `, for ${duration(ended - started)}` : ""}`;
  const known = Object.entries(others).flatMap(([key, value]) =>
    value === null ? [] : [[key, Array.isArray(value) ? value.join(" ") : value]],
  );
  return h(
    "div",
    "card",
    h("div", {}, badge(status), h("span", "faint", times)),
    error && h("pre", {}, error.traceback || `${error.type}: ${error.message}`),
    entries(Object.fromEntries(known)),
  );
}
