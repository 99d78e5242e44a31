// The Media screen: each run's images, video, sound, texts and histograms at one step.

/** @import { Answers, Place, Screen } from "./types.js" */
import { get, getNumber, go } from "./address.js";
import { stepper, textBox, toolbar } from "./controls.js";
import {
  arrange,
  counted,
  fill,
  grouped,
  h,
  hasChanged,
  kept,
  message,
  spell,
  swatch,
} from "./dom.js";
import { draw, isInSight, plotly, themed } from "./plot.js";
import { chosenRuns, colourOf, fits, labelOf, partsOf } from "./selection.js";
import { use, versionOf } from "./source.js";
import { createFile, showValue } from "./values.js";

const MAX_KEYS = 40;

/** @returns {Screen} */
export function createMedia() {
  const search = textBox("media", "Search keys");
  const steps = stepper();
  const [list, end] = [h("div"), h("div")];
  /** @type {Map<string, { element: HTMLElement, grid: HTMLElement }>} */
  const sections = new Map();
  /** @type {Map<string, ReturnType<typeof createCard>>} */
  const cards = new Map();

  function update() {
    search.update();
    const { parts, isComplete } = partsOf(chosenRuns());
    /** @type {Map<string, ReturnType<typeof createCard>[]>} */
    const byLabel = new Map();
    for (const kind of /** @type {const} */ (["files", "histograms", "texts"])) {
      // A stream's texts are rollouts, which have a screen of their own.
      for (const { run, stream, keys } of parts.filter(
        (part) => kind !== "texts" || !part.stream,
      )) {
        for (const key of keys[kind].filter(
          (own) => fits(labelOf(stream, own), get("media")) && !own.endsWith("/caption"),
        )) {
          const own =
            byLabel.has(labelOf(stream, key)) || byLabel.size < MAX_KEYS
              ? kept(byLabel, labelOf(stream, key), () => [])
              : undefined;
          own?.push(
            kept(cards, JSON.stringify([run, stream, key, kind]), () =>
              createCard(run, stream, key, kind === "histograms"),
            ),
          );
        }
      }
    }
    const shown = [...byLabel].map(([label, own]) => {
      const { element, grid } = kept(sections, label, () => {
        const inside = h("div", "grid cards");
        return {
          element: h(
            "details",
            { className: "section", open: true },
            h("summary", {}, label),
            inside,
          ),
          grid: inside,
        };
      });
      arrange(
        grid,
        own.map((card) => card.element),
      );
      return element;
    });
    arrange(list, shown);
    steps.update(together([...byLabel.values()].flat().flatMap((card) => card.update() ?? [])));
    steps.element.hidden = !shown.length;
    fill(end, [isComplete, shown.length, get("media")], () => {
      if (shown.length === MAX_KEYS)
        return message(`Only the first ${MAX_KEYS} keys show. Search for the others.`);
      return (
        isComplete &&
        !shown.length &&
        message(
          get("media")
            ? "No key has those words."
            : "These runs have no images, video, sound, texts or histograms.",
        )
      );
    });
  }
  return { element: h("div", {}, toolbar(search, steps), list, end), update, onKey: steps.onKey };
}

/**
 * Each card shows its own nearest step. The arrows go to the next step that any of them has.
 * @param {Place[]} places
 * @returns {Place | undefined}
 */
function together(places) {
  if (!places.length) return undefined;
  const all = places.flatMap((place) => Object.values(place).flatMap((step) => step ?? []));
  const known = all.sort((one, other) => one - other);
  const [first, last] = [known[0], known[known.length - 1]];
  const step = Math.min(getNumber("step") ?? last, last);
  return {
    first,
    previous: known.findLast((own) => own < step),
    step,
    next: known.find((own) => own > step),
    last,
  };
}

/**
 * @param {string} run
 * @param {string} stream
 * @param {string} item
 * @param {boolean} isHistogram
 */
function createCard(run, stream, item, isHistogram) {
  const [step, body] = [h("span", "faint"), h("div", "body")];
  const element = h(
    "figure",
    "panel",
    h(
      "figcaption",
      {},
      swatch(colourOf(run)),
      h("span", { className: "name", title: run }, run),
      step,
    ),
    body,
  );
  const charts = [h("div", "chart"), h("div", "chart low")];
  /** @type {ReturnType<typeof createFile>[]} */
  let files = [];

  /** @param {Answers["media"]} answer */
  function showMedia({ items }) {
    files = [];
    return items.flatMap(({ value, caption, shard, files: paths, time }) => {
      const named = Object.values(paths).map((path) =>
        createFile({ run, stream, shard, item: path }, time),
      );
      files.push(...named);
      const words = [shard, caption]
        .flatMap((each) => (each === null ? [] : spell(each)))
        .join(": ");
      return [
        ...(named.length ? named.map((file) => file.element) : [showValue(value)]),
        words && h("p", "faint", words),
      ];
    });
  }

  /** @param {Answers["histogram"]} answer */
  function showHistogram({ place, items, steps, edges, shares }) {
    const colorscale = [
      [0, themed("surface")],
      [1, colourOf(run)],
    ];
    const heat = {
      type: "heatmap",
      x: steps,
      y: edges,
      z: shares,
      colorscale,
      zmin: 0,
      showscale: false,
    };
    const cursor = {
      type: "line",
      yref: "paper",
      x0: place.step,
      x1: place.step,
      y0: 0,
      y1: 1,
      line: { color: themed("text"), width: 1 },
    };
    const hovertemplate = "step %{x}, near %{y:.3g}: %{z:.1%}<extra></extra>";
    const click = (/** @type {{ points: { x: number }[] }} */ { points }) =>
      go({ step: points[0].x });
    draw(
      charts[0],
      [{ ...heat, hovertemplate }],
      { shapes: [cursor], xaxis: { fixedrange: true } },
      { click },
    );
    const bars = items.map(({ counts, edges: own }) => ({
      type: "bar",
      x: own.slice(0, -1),
      y: counts,
      width: counts.map((_, at) => own[at + 1] - own[at]),
      offset: 0,
      marker: { color: colourOf(run), opacity: items.length > 1 ? 0.5 : 0.85 },
      hovertemplate: "from %{x:.4g}: %{y}<extra></extra>",
    }));
    draw(charts[1], bars, {
      barmode: "overlay",
      xaxis: { fixedrange: true },
      yaxis: { nticks: 3 },
    });
  }

  /** @param {Answers["histogram"]} answer */
  function footnote({ items, steps, count }) {
    const lost = items.flatMap((bins) =>
      /** @type {const} */ (["nan", "posinf", "neginf"]).flatMap((name) =>
        bins[name] ? `${bins[name]} ${name}` : [],
      ),
    );
    const sample =
      steps.length < count ? `${steps.length} of its ${counted(count, "step")}` : "all steps";
    return h(
      "p",
      "notes",
      `Above, ${sample}; below, this step.`,
      lost.length > 0 && ` In no bin: ${lost.join(", ")}.`,
    );
  }

  function update() {
    element.classList.remove("loading");
    if (!isInSight(element)) return undefined;
    const fields = { run, stream, item, step: getNumber("step") };
    const { answer, error } = use(
      isHistogram ? "histogram" : "media",
      fields,
      versionOf(run, stream),
    );
    element.classList.toggle("loading", !(answer || error));
    if (error) fill(body, [error], () => message(error));
    if (answer) {
      const { place, items, total } = answer;
      const some = total > items.length ? `, ${items.length} of ${counted(total, "row")}` : "";
      step.textContent = `step ${grouped(place.step)}${some}`;
    }
    if (answer && "shares" in answer) {
      fill(body, [answer], () => [...charts, footnote(answer)]);
      if (plotly() && hasChanged(charts, [answer, themed("surface"), body.clientWidth]))
        showHistogram(answer);
    } else if (answer) {
      fill(body, [JSON.stringify(answer.items)], () => showMedia(answer));
    }
    for (const file of files) file.update();
    return answer?.place;
  }
  return { element, update };
}
