// The Rollouts screen: one step's rows to filter, search, sort and group, and one or two of them whole.

/** @import { Answers, Keys, Preview, Screen } from "./types.js" */
import { get, getAll, getNumber, go, link } from "./address.js";
import { checkBox, menu, runMenu, stepper, textBox, toolbar } from "./controls.js";
import { seriesOf } from "./curves.js";
import {
  arrange,
  button,
  counted,
  fill,
  grouped,
  h,
  hasChanged,
  kept,
  message,
  plainName,
  spell,
} from "./dom.js";
import { createPanel, zoomOf } from "./panel.js";
import { focusedRun, keysOf, labelOf, streamsOf } from "./selection.js";
import { report, use, versionOf } from "./source.js";
import { colouringsOf, createFile, isShort, showTokens, showValue } from "./values.js";

const PAGE_ROWS = 50;
const MAX_CHIPS = 4;
const OWN = "/"; // In the address, these stand for the run's own rows, and for the order of the log.
const ROLLOUTS = /rollout|completion|generation|sample|trajector|episode/i;
const ANOTHER_PAGE = { start: null, open: null };

/** @param {string} run */
function streamOf(run) {
  const chosen = streamsOf(run).find((name) => (name || OWN) === get("stream"));
  const streams = streamsOf(run).filter((name) => name && !name.startsWith("_"));
  return chosen ?? streams.find((name) => ROLLOUTS.test(name)) ?? streams[0] ?? "";
}

/** @returns {Screen} */
export function createRollouts() {
  const runs = runMenu({ ...ANOTHER_PAGE, same: null });
  const streams = menu("stream", "Stream", {
    ...ANOTHER_PAGE,
    same: null,
    sort: null,
    group: null,
    where: null,
  });
  const steps = stepper({ ...ANOTHER_PAGE, all: null, same: null });
  const all = checkBox("all", "All steps", ANOTHER_PAGE);
  const search = textBox("search", "Search the texts", ANOTHER_PAGE);
  const where = textBox("where", "Filter, as reward<0.5, task=math", ANOTHER_PAGE, true);
  const [sort, group] = [
    menu("sort", "Sort by", ANOTHER_PAGE),
    menu("group", "Group by", ANOTHER_PAGE),
  ];
  const reverse = checkBox("highest", "Highest first", ANOTHER_PAGE);
  const [strip, head, list, open] = [
    h("div", "strip"),
    h("div", "toolbar"),
    h("div", "list"),
    h("div", "open"),
  ];
  /** @type {Map<string, ReturnType<typeof createPanel>>} */
  const panels = new Map();
  /** @type {Map<string, ReturnType<typeof createRollout>>} */
  let rollouts = new Map();
  /** @type {Preview[]} */
  let rows = [];
  /** @type {string[]} */
  let opened = [];
  /** @type {number | undefined} */
  let shownStep;
  // A live run's last step moves on, but not from under someone who has begun to read it.
  const stay = () => get("step") || location.replace(link({ step: shownStep }));
  const split = h(
    "div",
    { className: "split", onclick: stay, onwheel: stay },
    h("div", "listing", head, list),
    open,
  );

  function update() {
    const run = focusedRun();
    const stream = streamOf(run);
    const { answer: keys, error: keysError } = keysOf(run, stream);
    const score = keys?.score ?? "";
    const sortKey = get("sort") === OWN ? "" : get("sort") || score;
    const groupKey = keys?.category ?? get("group");
    const fields = {
      run,
      stream,
      step: getNumber("step"),
      all_steps: Boolean(get("all")),
      // A comma ends a condition only if another one follows, so that a text may hold commas.
      where: get("where")
        .split(/,\s*(?=[^\s,]+\s*[<>=!~])/)
        .filter((text) => text.trim()),
      search: get("search"),
      sort: sortKey,
      descending: Boolean(get("highest")),
      group: get("group"),
      same: getAll("same").length === 2 ? getAll("same") : undefined,
      start: getNumber("start"),
    };
    const { answer: page, error = keysError } = keys
      ? use(report ? "sample" : "rows", fields, versionOf(run, stream))
      : {};
    updateControls(run, stream, keys, sortKey);
    steps.update(page?.place);
    steps.element.hidden = Boolean(error);
    const isOneStep = !(fields.all_steps || fields.same || page?.all_steps);
    showCurve(
      run,
      stream,
      keys?.axis === "step" ? score : "",
      report || keys?.labels.includes(groupKey) ? groupKey : "",
      isOneStep ? page?.place.step : undefined,
    );

    split.classList.toggle("loading", !(page || error));
    if (!(page || error)) return;
    shownStep = page?.place.step;
    rows = page?.rows ?? [];
    const ids = rows.map((row) => row.id);
    opened = getAll("open").length ? getAll("open").slice(0, 2) : ids.slice(0, 1);
    fill(head, [page, location.hash], () => page && heading(page, isOneStep));
    fill(list, [page, error, opened.join()], () => {
      if (!page?.rows.length) return message(error ?? "No row fits the search and the filter.");
      return page.rows.flatMap((row, at) => [
        row.group &&
          row.group.tag !== page.rows[at - 1]?.group?.tag &&
          groupHeading(row, groupKey, sortKey),
        item(row, sortKey, opened, !(isOneStep || fields.same)),
      ]);
    });
    if (hasChanged(split, [JSON.stringify({ ...fields, step: isOneStep && shownStep })])) {
      const current = list.querySelector(".current");
      list.scrollTop =
        current instanceof HTMLElement ? current.offsetTop - list.clientHeight / 3 : 0;
    }
    const create = (/** @type {string} */ id) =>
      createRollout(run, stream, id, (same) => {
        const step = rows.find((row) => row.id === id)?.step ?? shownStep;
        go({ same, step, start: null, open: id });
      });
    rollouts = new Map(opened.map((id) => [run + id, rollouts.get(run + id) ?? create(id)]));
    arrange(
      open,
      [...rollouts.values()].map((each) => each.element),
    );
    for (const each of rollouts.values()) each.update(keys?.prompt || groupKey);
  }

  /**
   * @param {string} run
   * @param {string} stream
   * @param {Keys | undefined} keys
   * @param {string} sortKey
   */
  function updateControls(run, stream, keys, sortKey) {
    for (const control of [runs, all, search, where, reverse]) control.update();
    streams.update(
      streamsOf(run).map((name) => [name || OWN, name || "The run's own rows"]),
      stream || OWN,
    );
    sort.update([[OWN, "Order of the log"], ...(keys?.numbers ?? [])], sortKey || OWN);
    group.update([["", "None"], ...new Map(keys?.groupings.map((key) => [key, plainName(key)]))]);
  }

  /**
   * @param {string} run
   * @param {string} stream
   * @param {string} key
   * @param {string} splitBy
   * @param {number | undefined} cursor
   */
  function showCurve(run, stream, key, splitBy, cursor) {
    const label = labelOf(stream, key);
    const pick = (/** @type {string} */ _, /** @type {number} */ step) =>
      go({ step, ...ANOTHER_PAGE, all: null, same: null });
    const panel = key && kept(panels, label, () => createPanel(label, "step", pick));
    arrange(strip, panel ? [panel.element] : []);
    const { from, to } = zoomOf("step");
    const topic = { stream, key, label, axis: "step", runs: [run] };
    const view = { start: from, end: to, slices: 1200, split_by: splitBy };
    if (panel)
      panel.update(() => seriesOf(topic, view), { from, to, cursor, isSplit: Boolean(splitBy) });
  }

  /** @param {string} key */
  function onKey(key) {
    steps.onKey(key);
    const next = rows[rows.findIndex((row) => row.id === opened[0]) + (key === "j" ? 1 : -1)]?.id;
    if ((key === "j" || key === "k") && next) {
      go({ open: [next, ...opened.slice(1)] }, true);
      stay();
      list.querySelector(`[data-id="${CSS.escape(next)}"]`)?.scrollIntoView({ block: "nearest" });
    }
    if (key === "Escape") go({ open: opened.slice(0, 1), same: null });
  }

  const bars = [
    toolbar(runs, streams, steps, !report && all),
    !report && toolbar(search, where, sort, reverse, group),
  ];
  return { element: h("div", "rollouts", bars, strip, split), update, onKey };
}

/**
 * @param {Answers["rows"]} page
 * @param {boolean} isOneStep
 */
function heading({ rows, total, place, notes, start = 0 }, isOneStep) {
  const end = start + rows.length;
  const hasMore = total === null || end < total;
  const count = total === null ? "many rows" : counted(total, "row");
  const which = get("same")
    ? ` with this ${get("same")}`
    : isOneStep
      ? ` at step ${grouped(place.step)}`
      : "";
  return [
    h(
      "b",
      {},
      (start > 0 || hasMore) && (report ? `${end} of ` : `${start + 1} to ${end} of `),
      count,
      which,
    ),
    get("same") && button("Back to one step", () => go({ same: null, ...ANOTHER_PAGE })),
    start > 0 &&
      button("Previous", () => go({ start: Math.max(start - PAGE_ROWS, 0), open: null })),
    hasMore && !report && button("Next", () => go({ start: end, open: null })),
    ...notes.map((note) => h("span", "faint", note)),
  ];
}

/**
 * @param {Preview} row
 * @param {string} groupKey
 * @param {string} sortKey
 */
function groupHeading({ group, step, values, gists }, groupKey, sortKey) {
  const value = values[groupKey];
  const name = get("same")
    ? `Step ${grouped(step)}`
    : value === undefined
      ? gists[0]
      : `${plainName(groupKey)} = ${spell(value)}`;
  const mean = group?.mean === null ? "" : `, mean ${sortKey} ${spell(group?.mean)}`;
  return h(
    "div",
    "group",
    h("b", "name", name),
    h("span", "faint", counted(group?.count ?? 0, "row"), mean),
  );
}

/**
 * @param {Preview} row
 * @param {string} sortKey
 * @param {string[]} opened
 * @param {boolean} withStep
 */
function item({ id, step, values, gists }, sortKey, opened, withStep) {
  const others = Object.entries(values).filter(
    ([key, value]) => key !== sortKey && !gists.includes(String(value)),
  );
  const chips = [...Object.entries(withStep ? { step } : {}), ...others.slice(0, MAX_CHIPS)];
  const show = (/** @type {string[]} */ open) => () => go({ open });
  return h(
    "div",
    opened.includes(id) ? "item current" : "item",
    h(
      "button",
      {
        type: "button",
        className: "plain",
        onclick: show([id, ...opened.slice(1).filter((each) => each !== id)]),
        "data-id": id,
      },
      h(
        "span",
        "chips",
        sortKey in values && h("b", {}, `${sortKey} ${spell(values[sortKey])}`),
        chips.map(([key, value]) => h("span", "faint", `${plainName(key)} ${spell(value)}`)),
      ),
      gists.map((gist, at) => h("span", at || gists.length < 2 ? "name" : "name faint", gist)),
    ),
    id !== opened[0] &&
      button("vs", show([opened[0], id]), {
        className: "plain beside",
        title: "Show beside the other",
        "aria-label": "Show beside the other",
        "data-id": `beside ${id}`,
      }),
  );
}

/**
 * @param {string} run
 * @param {string} stream
 * @param {string} id
 * @param {(same: string[]) => void} onFollow It gets the prompt's key and the tag of its value.
 */
function createRollout(run, stream, id, onFollow) {
  const element = h("article", "rollout");
  /** @type {Map<string, ReturnType<typeof createFile>>} */
  const files = new Map();

  /**
   * @param {Answers["row"]} answer
   * @param {string} prompt
   */
  function build({ row, tags, files: paths }, prompt) {
    const names = Object.keys(row).filter((key) => key !== "_time");
    const isFile = (/** @type {unknown} */ value) =>
      typeof value === "string" && Object.hasOwn(paths, value);
    const short = names.filter(
      (key) =>
        isShort(row[key]) &&
        !isFile(row[key]) &&
        !colouringsOf(row, row[key]).length &&
        !/\s\S+\s/.test(String(row[key])),
    );
    const follow = () => onFollow([prompt, tags[prompt]]);
    const close = () => go({ open: getAll("open").filter((each) => each !== id) });
    const fileOf = (/** @type {string} */ name) =>
      kept(files, name, () =>
        createFile({ run, stream, shard: row._shard, item: paths[name] }, row._time),
      ).element;
    const step = "step" in row ? "the run's step" : "step";
    const shownAs = new Map([
      ["iter", "_root_iter" in row ? "row" : step],
      ["_root_iter", step],
    ]);
    return [
      h(
        "header",
        {},
        short.map((key) =>
          h(
            "span",
            "chip",
            h("span", "faint", shownAs.get(key) ?? plainName(key)),
            spell(row[key]),
          ),
        ),
        !report && prompt in tags && !get("same") && button("This prompt over training", follow),
        getAll("open").length > 1 && button("Close", close),
      ),
      ...names
        .filter((key) => !short.includes(key))
        .map((key) => {
          const [value, colourings] = [row[key], colouringsOf(row, row[key])];
          if ([value].flat().every(isFile) && [value].flat().length)
            return h("section", {}, h("h3", {}, key), [value].flat().map(String).map(fileOf));
          if (!colourings.length) return h("section", {}, h("h3", {}, key), showValue(value));
          const chosen = colourings.includes(get("colour")) ? get("colour") : colourings[0];
          const choice = menu("colour", "coloured by");
          choice.update(colourings, chosen);
          choice.element.hidden = false;
          return h(
            "section",
            {},
            h("h3", {}, key, choice.element),
            showTokens(/** @type {string[]} */ (value), /** @type {unknown[]} */ (row[chosen])),
          );
        }),
    ];
  }

  /** @param {string} prompt */
  function update(prompt) {
    const reply = use("row", { run, stream, item: id }, "");
    fill(element, [reply, prompt, get("colour"), get("same"), getAll("open").length > 1], () =>
      reply.answer ? build(reply.answer, prompt) : reply.error && message(reply.error),
    );
    for (const file of files.values()) file.update();
  }
  return { element, update };
}
