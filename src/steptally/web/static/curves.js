// The Curves screen: a panel for each key, in sections by the keys' first parts.

/** @import { Series } from "./panel.js" */
/** @import { Keys, Screen } from "./types.js" */
import { get, getAll, getNumber, go } from "./address.js";
import { checkBox, menu, numberBox, smoothing, textBox, toolbar } from "./controls.js";
import {
  arrange,
  button,
  colour,
  counted,
  fill,
  h,
  hasChanged,
  kept,
  message,
  plainName,
  swatch,
} from "./dom.js";
import { createPanel, zoomOf } from "./panel.js";
import { chosenRuns, colourOf, fits, labelOf, legend, partsOf } from "./selection.js";
import { report, use, versionOf } from "./source.js";

/** @typedef {{ stream: string, key: string, label: string, axis: string, runs: string[], hasTexts?: boolean }} Topic */
/** @typedef {{ run: string, stream: string, keys: Keys }[]} Parts */

const LEADING = 6;
const PANELS_AT_ONCE = 24;
const SECTIONS_AT_ONCE = 20;
// plotly slows down with the number of points, so many runs each get fewer.
const SLICES_OF_A_PANEL = 5000;
const FIRST = "Overview";

/**
 * Return a key's lines for each run that has it, or nothing while all of them are on their way.
 * @param {Topic} topic
 * @param {Record<string, unknown>} view
 * @returns {Series[] | undefined}
 */
export function seriesOf({ stream, key, axis, runs }, view) {
  // Another key may come from another stream.
  const source = axis.startsWith("key:") ? undefined : stream;
  const replies = runs.map((run) =>
    use("curves", { run, stream, ...view }, versionOf(run, source), key),
  );
  const found = runs.flatMap((run, at) => {
    const chart = replies[at].answer;
    return chart ? { run, name: run, colour: colourOf(run), chart, marks: marksOf(run, axis) } : [];
  });
  return found.length || replies.every((reply) => reply.error) ? found : undefined;
}

/**
 * The same answer tells of dropped rows, so it is asked for even where no mark has a place.
 * @param {string} run
 * @param {string} axis
 */
function marksOf(run, axis) {
  const { answer } = use("marks", { run, x: axis === "row" ? "step" : axis }, versionOf(run));
  return axis !== "row" && answer?.marks.length ? answer.marks : undefined;
}

/**
 * @param {Topic} topic
 * @param {Record<string, unknown>} view
 * @returns {Series[] | undefined}
 */
function groupsOf({ stream, key }, view) {
  const [runs, groups] = [chosenRuns(), legend()?.groups];
  const versions = runs.map((run) => versionOf(run, stream)).join();
  const fields = { runs, stream, by: getAll("by"), stat: get("stat") || "mean", ...view };
  const { answer, error } = use("groups", fields, versions, key);
  if (!(answer && groups)) return error ? [] : undefined;
  for (const run of runs) marksOf(run, "step");
  return kept(seriesOfGroups, answer, () =>
    groups.map(([name, own], at) => {
      const lines = answer.lines.filter((line) => line.group === at);
      const notes = answer.notes.filter(
        (note) => note.includes(name) || !(at || groups.some(([each]) => note.includes(each))),
      );
      return { run: own[0], name, colour: colour(at), chart: { lines, notes } };
    }),
  );
}
const seriesOfGroups = /** @type {Map<object, Series[]>} */ (new WeakMap());

/**
 * Return the sections, each with its topics. The first has a loss and a reward, if there are any.
 * @param {Parts} parts
 * @param {string} search
 * @param {string} x The axis for all, or "" for each key's own.
 */
function sectionsOf(parts, search, x) {
  /** @type {Map<string, Topic>} */
  const topics = new Map();
  const topicOf = (/** @type {Parts[0]} */ { stream, keys }, /** @type {string} */ key) => {
    const own = Object.hasOwn(keys.axes, key) && `key:${labelOf(stream, keys.axes[key].slice(4))}`;
    const [label, axis] = [labelOf(stream, key), x || own || keys.axis];
    return kept(topics, `${stream}\0${key}\0${axis}`, () => ({
      stream,
      key,
      label,
      axis,
      runs: [],
      hasTexts: keys.texts.length > 0 && !stream.startsWith("_"),
    }));
  };
  for (const part of parts)
    for (const key of part.keys.numbers) topicOf(part, key).runs.push(part.run);

  const logged = parts.filter((part) => !part.stream.startsWith("_"));
  const headlines = /** @type {const} */ (["loss", "reward"]).flatMap((name) => {
    const part = logged.find((each) => each.keys.headlines[name]);
    return part ? [topicOf(part, part.keys.headlines[name] ?? "")] : [];
  });
  const leading = logged.flatMap((part) => part.keys.leading.map((key) => topicOf(part, key)));
  const first = search
    ? []
    : [...new Set([...headlines, ...leading])]
        .filter((topic) => topic.runs.length)
        .slice(0, LEADING);
  /** @type {Map<string, Topic[]>} */
  const sections = new Map(first.length ? [[FIRST, first]] : []);
  for (const topic of topics.values()) {
    const prefix = topic.key.includes("/") && !topic.stream ? topic.key.split("/")[0] : "";
    const name = search ? "Matching keys" : topic.stream ? `${topic.stream}:` : `${prefix}/`;
    if (topic.runs.length && fits(topic.label, search) && !first.includes(topic))
      kept(sections, name, () => []).push(topic);
  }
  // The run's own keys come before its streams', and steptally's own streams come last.
  const rank = (/** @type {string} */ name) =>
    name === FIRST ? 0 : name.endsWith("/") ? 1 : name.startsWith("_") ? 3 : 2;
  return [...sections].sort(
    ([one], [other]) => rank(one) - rank(other) || one.localeCompare(other),
  );
}

/** @returns {Screen} */
export function createCurves() {
  const unzoom = { zoom: null, from: null, to: null };
  const zoomed = () => ({ zoom: get("zoom") || get("x") });
  const search = textBox("find", "Search keys");
  const smooth = smoothing();
  const xAxis = menu("x", "X axis", unzoom);
  const [from, to] = [numberBox("from", "From", zoomed), numberBox("to", "To", zoomed)];
  const reset = button("Reset zoom", () => go(unzoom));
  const [logX, logY] = [checkBox("logx", "Log x"), checkBox("logy", "Log y")];
  const [by, stat] = [menu("by", "Group by", { split: null }), menu("stat", "Centre")];
  const split = menu("split", "Split by", { by: null });
  const shards = checkBox("shards", "Each shard");
  const caption = h("div", "caption");
  const [list, end] = [h("div"), h("div")];
  const live = [smooth, xAxis, logX];
  const bar = toolbar(
    search,
    ...(report ? [] : live),
    logY,
    ...(report ? [] : [by, stat, split, shards]),
    from,
    to,
    { element: reset },
  );

  /** @type {Map<string, ReturnType<typeof createPanel>>} */
  const panels = new Map();
  /** @type {Map<string, ReturnType<typeof createSection>>} */
  const shownSections = new Map();
  /** @type {[string, Topic[]][]} */
  let sections = [];
  /** @type {[string, string][]} */
  let axes = [];
  let sectionLimit = SECTIONS_AT_ONCE;
  // A stream can take long to index, so it waits until the runs' own curves are there.
  let wantsStreams = false;

  /** @param {Topic} topic */
  function show(topic) {
    const { stream, label, axis, runs } = topic;
    const own = stream && topic.hasTexts ? { stream } : {};
    const fresh = { all: null, same: null, open: null, start: null };
    const pick = (/** @type {string} */ focus, /** @type {number} */ step) =>
      go({ screen: "rollouts", focus, step, ...own, ...fresh });
    const panel = kept(panels, `${label}\0${axis}`, () => createPanel(label, axis, pick));
    const isGrouped = getAll("by").length > 0;
    const splitLabel = getAll("split").find((each) => stream && each.startsWith(`${stream}:`));
    const splitBy = axis === "step" && splitLabel ? splitLabel.slice(stream.length + 1) : "";
    const looks = {
      ...zoomOf(axis),
      logX: Boolean(get("logx")),
      logY: Boolean(get("logy")),
      isSplit: Boolean(splitBy),
    };
    panel.update((width) => {
      const lines = isGrouped ? (legend()?.groups.length ?? 1) : chosenRuns().length;
      const slices = Math.max(
        64,
        Math.min(Math.ceil(width / 200) * 400, Math.round(SLICES_OF_A_PANEL / lines), 4000),
      );
      const view = {
        x: axis,
        start: looks.from,
        end: looks.to,
        slices,
        smooth: getNumber("smooth"),
        log_x: looks.logX,
        log_y: looks.logY,
      };
      const found = isGrouped
        ? groupsOf(topic, view)
        : seriesOf(topic, { ...view, by_shard: Boolean(get("shards")), split_by: splitBy });
      wantsStreams ||= Boolean(found && found.length >= (isGrouped ? 0 : runs.length - 1));
      return found;
    }, looks);
    return panel.element;
  }

  function update() {
    const runs = chosenRuns();
    const hasStreams = wantsStreams;
    const { parts, isComplete } = partsOf(runs, hasStreams);
    if (
      hasChanged(list, [get("find"), get("x"), ...parts.flatMap((part) => [part.run, part.keys])])
    ) {
      sections = sectionsOf(parts, get("find").trim(), get("x"));
      const labels = new Set(
        parts.flatMap(({ stream, keys }) =>
          keys.numbers.slice(0, 500).map((key) => labelOf(stream, key)),
        ),
      );
      axes = [...labels].map((label) => [`key:${label}`, label]);
    }
    wantsStreams ||= isComplete && !sections.length;
    const shown = sections.slice(0, sectionLimit);
    const folds = shown.map(([name]) => kept(shownSections, name, () => createSection(name)));
    arrange(
      list,
      folds.map((section) => section.element),
    );
    for (const [at, [, topics]] of shown.entries()) folds[at].update(topics, show);
    fill(
      end,
      [sections.length - shown.length, isComplete && !sections.length, runs.length, get("find")],
      () => {
        if (sections.length > shown.length)
          return more(sections.length - shown.length, "section", () => {
            sectionLimit += SECTIONS_AT_ONCE;
          });
        if (!runs.length) return message("No run is chosen. Tick some in the list of runs.");
        return (
          isComplete &&
          !sections.length &&
          message(get("find") ? "No key has those words." : "These runs have logged no numbers.")
        );
      },
    );
    updateControls(parts);
    if (wantsStreams !== hasStreams) update();
  }

  /** @param {Parts} parts */
  function updateControls(parts) {
    for (const control of [search, smooth, logX, logY, shards, from, to]) control.update();
    reset.hidden = !(get("from") || get("to"));
    xAxis.update([["", "Step"], ["row", "A stream's own step"], ["time", "Minutes"], ...axes]);
    const { entries = [], groups = [], methods = {} } = legend() ?? {};
    by.update([["", "None"], ...entries]);
    stat.update(groups.length ? Object.keys(methods) : [], get("stat") || "mean");
    const labels = parts.flatMap(({ stream, keys }) =>
      stream ? keys.labels.map((key) => labelOf(stream, key)) : [],
    );
    split.update([["", "None"], ...new Map(labels.map((label) => [label, plainName(label)]))]);
    shards.element.hidden = groups.length > 0 || !parts.some((part) => part.keys.shards > 1);
    const smoothed = report && getNumber("smooth") ? `Smoothed by ${get("smooth")}.` : "";
    fill(caption, [groups.length && groups, get("stat"), smoothed, chosenRuns().join()], () => [
      // In a narrow window, the list of runs is put away.
      ...(groups.length ? [] : chosenRuns().slice(0, 12)).map((run) =>
        h("span", "key if-narrow", swatch(colourOf(run)), run),
      ),
      ...groups.map(([name, own], at) =>
        h("span", "key", swatch(colour(at)), `${name} (${counted(own.length, "run")})`),
      ),
      h("span", "faint", groups.length > 0 && `${methods[get("stat") || "mean"]}. `, smoothed),
    ]);
  }

  const onKey = (/** @type {string} */ key) => key === "Escape" && go({ ...unzoom, large: null });
  bar.classList.add("pinned");
  return { element: h("div", {}, bar, caption, list, end), update, onKey };
}

/** @param {string} name */
function createSection(name) {
  const [grid, count, end] = [h("div", "grid"), h("span", "faint"), h("div")];
  const title = name === "/" ? "Other keys" : name.replace(/[/:]$/, "");
  const kind =
    name.endsWith(":") && h("span", "faint", "a stream: each point pools the rows of a step");
  const element = h(
    "details",
    { className: "section", open: true },
    h("summary", {}, title, kind, count),
    grid,
    end,
  );
  let limit = PANELS_AT_ONCE;
  /**
   * @param {Topic[]} topics
   * @param {(topic: Topic) => HTMLElement} show
   */
  function update(topics, show) {
    count.textContent = name === FIRST ? "" : counted(topics.length, "key");
    arrange(grid, topics.slice(0, limit).map(show));
    const rest = topics.length - limit;
    fill(
      end,
      [rest],
      () =>
        rest > 0 &&
        more(rest, "key", () => {
          limit += PANELS_AT_ONCE;
        }),
    );
  }
  return { element, update };
}

/**
 * @param {number} count
 * @param {string} noun
 * @param {() => void} grow
 */
function more(count, noun, grow) {
  const onclick = () => {
    grow();
    dispatchEvent(new Event("outdated"));
  };
  return button(`Show more of the other ${counted(count, noun)}`, onclick, { className: "more" });
}
