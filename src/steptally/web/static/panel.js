// One key's chart: the lines of several runs or groups, their marks, and what is not drawn.

/** @import { Chart, Fields, Line, Mark } from "./types.js" */
/** @import { PlotEvent } from "./plot.js" */
import { get, getNumber, go } from "./address.js";
import { button, colour, fill, grouped, h, hasChanged, showTip, spell, swatch } from "./dom.js";
import { draw, erase, isInSight, plotly, themed } from "./plot.js";

/** @typedef {{ run: string, name: string, colour: string, chart: Chart, marks?: Mark[] }} Series */
/** @typedef {{ series: Series, line: Line, colour: string, marks?: Mark[] }} Drawn */
/**
 * @typedef {object} Looks
 * @property {number} [from]
 * @property {number} [to]
 * @property {boolean} [logX]
 * @property {boolean} [logY]
 * @property {boolean} [isSplit] Each line has a colour of its own, whatever its run.
 * @property {number} [cursor] An x to point at.
 */

const DOUBLE_CLICK_MS = 280;
const MAX_TIP_LINES = 12;
const STYLES = {
  value: { opacity: 1, line: { width: 1.6 } },
  raw: { opacity: 0.2, line: { width: 1 }, hoverinfo: "skip" },
  ahead: { opacity: 0.8, line: { width: 1.6, dash: "dot" } },
  rewound: { opacity: 0.35, line: { width: 1.2, dash: "dash" } },
};
/** @type {Record<string, string>} */
const SYMBOLS = { ending: "square", alert: "triangle-up" };

/** @param {string} axis */
export function nameOfAxis(axis) {
  return { step: "step", row: "own step", time: "minutes" }[axis] ?? axis.replace(/^key:/, "");
}

/** @param {string} axis A zoom moves all the panels that have its x axis. */
export function zoomOf(axis) {
  return (get("zoom") || "step") === axis ? { from: getNumber("from"), to: getNumber("to") } : {};
}

/**
 * @param {string} title
 * @param {string} axis
 * @param {(run: string, step: number) => void} onPick
 */
export function createPanel(title, axis, onPick) {
  const chart = h("div", { className: "chart", role: "img", "aria-label": `A chart of ${title}` });
  const notes = h("div", "notes");
  const enlarge = () => go({ large: get("large") === title ? null : title });
  const element = h(
    "figure",
    { className: "panel", "data-key": title },
    h(
      "figcaption",
      {},
      h("span", { className: "name", title }, title),
      axis !== "step" && h("span", "faint", `by ${nameOfAxis(axis)}`),
      button("⤢", enlarge, { className: "plain", "aria-label": `Enlarge ${title}` }),
    ),
    chart,
    notes,
  );
  /** @type {Drawn[]} */
  let drawn = [];
  /** @type {Looks} */
  let looks = {};
  let click = 0;

  const handlers = {
    hover: (/** @type {PlotEvent} */ { points: [point], event }) => {
      if (point) showTip(event, describe(drawn, point.curveNumber, point.pointNumber, axis));
    },
    unhover: () => showTip(),
    click: (/** @type {PlotEvent} */ { points: [point] }) => {
      const { series, line, marks } = drawn[point.curveNumber];
      // On another axis, a group's point has no one step.
      const steps = marks?.map((mark) => mark.step) ?? (axis === "step" ? line.x : line.steps);
      const step = steps?.[point.pointNumber];
      clearTimeout(click);
      if (step !== undefined) click = setTimeout(() => onPick(series.run, step), DOUBLE_CLICK_MS);
    },
    doubleclick: () => {
      setTimeout(() => clearTimeout(click));
      go({ zoom: null, from: null, to: null });
    },
    relayout: (/** @type {Fields} */ changes) => {
      const ends = [0, 1].map((end) => Number(changes[`xaxis.range[${end}]`]));
      const [from, to] = ends.map((x) => (looks.logX ? 10 ** x : x));
      // A drag is good to about a thousandth of its width.
      const digits = 3 + Math.ceil(Math.log10(1 + Math.abs(to) / (to - from)));
      const rounded = (/** @type {number} */ x) => Number(x.toPrecision(digits));
      if (from < to)
        go({ zoom: axis === "step" ? null : axis, from: rounded(from), to: rounded(to) });
    },
  };

  /**
   * While `get` finds nothing, the last drawing stays.
   * @param {(width: number) => Series[] | undefined} find Called only while the panel is in sight.
   * @param {Looks} wanted
   */
  function update(find, wanted) {
    element.classList.toggle("large", get("large") === title);
    if (!isInSight(element)) {
      element.classList.remove("loading");
      if (hasChanged(chart, [])) erase(chart);
      return;
    }
    const all = find(chart.clientWidth);
    element.classList.toggle("loading", !(all && plotly()));
    if (!(all && plotly())) return;
    const inputs = all.flatMap((series) => [series.chart, series.marks, series.colour]);
    if (
      !hasChanged(chart, [
        ...inputs,
        JSON.stringify(wanted),
        themed("grid"),
        chart.clientWidth,
        chart.clientHeight,
      ])
    )
      return;
    looks = wanted;
    const labels = [
      ...new Set(all.flatMap((series) => series.chart.lines.map((line) => line.label))),
    ];
    const pairs = all.flatMap((series) => tracesOf(series, looks.isSplit ? labels : undefined));
    drawn = pairs.map(([own]) => own);
    draw(
      chart,
      pairs.map(([, trace]) => trace),
      layoutOf(drawn, looks),
      handlers,
    );
    fill(notes, [drawn], () =>
      [
        looks.isSplit && labels.map((label, at) => h("span", "key", swatch(colour(at)), label)),
        footnotes(all, looks),
      ].flat(),
    );
  }
  return { element, update };
}

/**
 * @param {Series} series
 * @param {string[]} [labels] Of the lines of a split.
 * @returns {[Drawn, Fields][]}
 */
function tracesOf(series, labels) {
  const { lines } = series.chart;
  const base = { type: "scatter", hoverinfo: "none" };
  /** @type {[Drawn, Fields][]} */
  const traces = lines.map((line, at) => {
    const color = labels ? colour(labels.indexOf(line.label)) : series.colour;
    const own = { series, line, colour: color };
    const { x, y, kind } = line;
    if (kind === "band") {
      const outline = {
        x: [...x, ...x.toReversed()],
        y: [...y, ...(line.high ?? []).toReversed()],
      };
      const filled = { mode: "none", fill: "toself", fillcolor: color, opacity: 0.16 };
      return [own, { ...base, ...outline, ...filled, hoverinfo: "skip" }];
    }
    if (kind === "nan") {
      const marker = { symbol: "x-thin", size: 7, line: { color, width: 1.6 } };
      return [own, { ...base, x, y: x.map(() => 0.96), yaxis: "y2", mode: "markers", marker }];
    }
    const gaps = lines.slice(at).find((each) => each.kind === "nan" && each.label === line.label);
    own.line = gaps ? withGaps(line, gaps) : line;
    const { y: values } = own.line;
    // A point with no neighbour has no line that would show it.
    const isAlone = (/** @type {number} */ n) =>
      !Number.isFinite(values[n - 1]) && !Number.isFinite(values[n + 1]);
    const hasDots =
      values.some((value, n) => Number.isFinite(value) && isAlone(n)) || x.length < 16;
    const style = { ...STYLES[kind], line: { ...STYLES[kind].line, color, simplify: false } };
    const mode =
      hasDots && kind !== "raw" && (kind !== "rewound" || x.length === 1)
        ? "lines+markers"
        : "lines";
    return [own, { ...base, x: own.line.x, y: values, mode, marker: { size: 4, color }, ...style }];
  });
  const { marks } = series;
  if (marks?.length && lines.length) {
    const marker = {
      symbol: marks.map((mark) => SYMBOLS[mark.kind]),
      size: 8,
      color: series.colour,
    };
    const points = { x: marks.map((mark) => mark.x), y: marks.map(() => 0.03), yaxis: "y2" };
    traces.push([
      { series, line: lines[0], colour: series.colour, marks },
      { ...base, ...points, mode: "markers", marker },
    ]);
  }
  return traces;
}

/**
 * Break a line where its values are not finite, so that none seems to have been logged there.
 * @param {Line} line
 * @param {Line} gaps
 * @returns {Line}
 */
function withGaps(line, gaps) {
  const points = [line, gaps]
    .flatMap((own) =>
      own.x.map((x, at) => [x, own === line ? own.y[at] : NaN, own.steps?.[at] ?? NaN]),
    )
    .sort(([one], [other]) => one - other);
  const [x, y, steps] = [0, 1, 2].map((column) => points.map((point) => point[column]));
  return { ...line, x, y, steps: line.steps && steps };
}

/**
 * @param {Drawn[]} drawn
 * @param {Looks} looks
 */
function layoutOf(drawn, { from, to, logX, logY, cursor }) {
  const ends = drawn.flatMap(({ line }) => [line.x[0], line.x[line.x.length - 1]]);
  const scaled = (/** @type {number} */ x) => (logX ? Math.log10(x) : x);
  const [lowest, highest] = [Math.min(...ends), Math.max(...ends)].map(scaled);
  const margin = (highest - lowest) / 50 || 1;
  const range = [from, to].map((end, at) => {
    const own = scaled(end ?? NaN);
    return Number.isFinite(own) ? own : at ? highest + margin : lowest - margin;
  });
  const rule = (
    /** @type {number} */ x,
    /** @type {string} */ color,
    /** @type {number} */ opacity,
  ) => {
    return {
      type: "line",
      yref: "paper",
      x0: x,
      x1: x,
      y0: 0,
      y1: 1,
      opacity,
      line: { color, width: 1 },
    };
  };
  const shapes = drawn.flatMap(({ line, marks, colour: color }) => {
    const places = marks?.map((mark) => mark.x) ?? (line.kind === "nan" ? line.x.slice(0, 1) : []);
    return places.map((x) => rule(x, color, 0.35));
  });
  return {
    hoverdistance: 40,
    shapes: [
      ...shapes.slice(0, 40),
      ...(cursor === undefined ? [] : [rule(cursor, themed("text"), 0.8)]),
    ],
    xaxis: { type: logX ? "log" : "linear", range },
    yaxis: { type: logY ? "log" : "linear" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
}

/**
 * Return a tooltip for a point, with the values that other lines have at its x.
 * @param {Drawn[]} drawn
 * @param {number} index
 * @param {number} at
 * @param {string} axis
 */
function describe(drawn, index, at, axis) {
  const { series, line, marks, colour: color } = drawn[index];
  const mark = marks?.[at];
  if (mark) {
    const head = h(
      "b",
      {},
      swatch(color),
      `${series.name}: ${mark.title} at step ${grouped(mark.step)}`,
    );
    const shards = mark.shards.join(", ").slice(0, 300);
    return [head, h("div", "faint", shards), h("div", {}, mark.text.slice(0, 300))];
  }
  const x = line.x[at];
  const others = drawn.filter(
    (each) => !each.marks && each.line.kind === "value" && each.line.x.includes(x),
  );
  const shown = new Set([drawn[index], ...others].slice(0, MAX_TIP_LINES));
  const rows = drawn
    .filter((each) => shown.has(each))
    .map((each) => {
      const { label, kind, y, x: xs } = each.line;
      const value = y[each === drawn[index] ? at : xs.indexOf(x)];
      const name = [
        each.series.name,
        label !== each.series.name && label,
        kind === "rewound" && "rewound",
      ];
      return h(
        "div",
        each === drawn[index] ? "point near" : "point",
        swatch(each.colour),
        h("span", "name", name.filter(Boolean).join(" · ")),
        kind === "nan" || Number.isNaN(value) ? "not finite" : spell(value),
      );
    });
  const step = axis !== "step" && line.steps ? `, step ${grouped(line.steps[at])}` : "";
  return [h("b", {}, `${nameOfAxis(axis)} ${grouped(x)}${step}`), ...rows];
}

/**
 * Say in words what a line's style means, and what is not drawn.
 * @param {Series[]} all
 * @param {Looks} looks
 */
function footnotes(all, { logY }) {
  const texts = all.flatMap(({ name, chart }) => [
    ...chart.lines.flatMap(({ kind, label, x, y, steps }) => {
      const where = `step ${grouped((steps ?? x)[0])}${x.length > 1 ? " and others" : ""}`;
      if (kind === "nan") return `${name} is NaN or infinite at ${where} (×).`;
      if (kind === "ahead")
        return `${name}: a shard lags. The dotted end has only the shards ahead.`;
      if (kind === "value" && / of \d+ (shards|runs)| not drawn\)$/.test(label))
        return `${name}: ${label}.`;
      return logY && kind === "value" && y.some((value) => value <= 0)
        ? `${name}: values not above zero are not drawn.`
        : [];
    }),
    ...chart.notes.map((note) => (note.includes(name) ? note : `${name}: ${note}`)),
  ]);
  const [first, ...rest] = new Set(texts);
  if (!rest.length) return first && h("p", {}, first);
  return h(
    "details",
    {},
    h("summary", {}, `${first} And ${rest.length} more.`),
    rest.map((text) => h("p", {}, text)),
  );
}
