// The Timeline screen: a few steps' spans on their lanes, under the stalls of the event loop.

/** @import { Answers, Screen, Span } from "./types.js" */
import { get, getNumber, link } from "./address.js";
import { menu, runMenu, stepper, toolbar } from "./controls.js";
import { colour, duration, fill, grouped, h, message, showTip, swatch } from "./dom.js";
import { focusedRun } from "./selection.js";
import { report, use, versionOf } from "./source.js";

const ROW_PX = 17;
const LONGEST_STALLS = 5;

/** @returns {Screen} */
export function createTimeline() {
  const [runs, steps] = [runMenu({}), stepper()];
  const [count, scale] = [menu("count", "Steps shown"), menu("scale", "Zoom")];
  const body = h("div");

  function update() {
    const run = focusedRun();
    const fields = { run, step: getNumber("step"), count: getNumber("count") ?? 1 };
    const { answer, error } = use("timeline", fields, versionOf(run));
    runs.update();
    steps.update(answer?.place);
    count.update([["", "1"], "2", "5", "10", "20", "50"]);
    scale.update([
      ["", "1×"],
      ...["2", "5", "20", "100"].map(
        (each) => /** @type {[string, string]} */ ([each, `${each}×`]),
      ),
    ]);
    for (const control of [steps, count, scale]) control.element.hidden = Boolean(error);
    body.classList.toggle("loading", !(answer || error));
    if (answer || error)
      fill(body, [answer, error, get("scale")], () => (answer ? build(answer) : message(error)));
  }
  return {
    element: h("div", {}, toolbar(runs, steps, !report && count, scale), body),
    update,
    onKey: steps.onKey,
  };
}

/** @param {Answers["timeline"]} timeline */
function build({ lanes, stalls, longest, notes }) {
  const spans = lanes.flatMap((lane) => lane.spans);
  const timed = [...spans, ...stalls];
  const start = Math.min(...timed.map((each) => each.start));
  const length = Math.max(...timed.map((each) => each.start + each.seconds - start), 1e-6);
  const keys = [...new Set(spans.map((span) => span.key))].sort();
  const placed = (/** @type {{ start: number, seconds: number }} */ own) =>
    `left: ${((own.start - start) / length) * 100}%; width: ${(own.seconds / length) * 100}%;`;
  const withTip = (/** @type {string} */ title, /** @type {string} */ text) => ({
    onmousemove: (/** @type {MouseEvent} */ event) =>
      showTip(event, [h("b", {}, title), h("pre", {}, text)]),
    onmouseleave: () => showTip(),
  });

  const rows = lanes.map(({ shard, spans: own }, at) => {
    const depths = depthsOf(own);
    const bars = own.map((span, n) => {
      const style = `${placed(span)} top: ${depths[n] * ROW_PX}px; background: ${colour(keys.indexOf(span.key))}`;
      const tip = withTip(
        `${span.key}: ${duration(span.seconds)}`,
        `${span.task}, step ${grouped(span.step)}`,
      );
      return h("div", { className: "span", style, ...tip }, span.key);
    });
    const lane = h(
      "div",
      { className: "lane", style: `height: ${(Math.max(...depths) + 1) * ROW_PX + 3}px` },
      bars,
    );
    return [shard !== lanes[at - 1]?.shard && shard && h("b", "shard", shard), lane];
  });
  const blocks = stalls.map((stall) =>
    h("div", {
      className: "stall",
      style: placed(stall),
      ...withTip(`The loop stalled for at least ${duration(stall.seconds)}`, stall.stack),
    }),
  );
  const scale = getNumber("scale") ?? 1;
  const sheet = h(
    "div",
    { className: "sheet", style: `width: ${scale * 100}%` },
    ruler(length, 6 * scale),
    blocks,
    rows.flat(),
  );
  const jumps = longest
    .slice(0, LONGEST_STALLS)
    .map(({ step, seconds }) =>
      h("a", { href: link({ step }) }, `${duration(seconds)} at step ${grouped(step)}`),
    );
  return [
    h(
      "div",
      "caption",
      keys.map((key, at) => h("span", "key", swatch(colour(at)), key)),
      notes.map((note) => h("span", "faint", note)),
      jumps.length > 0 &&
        !report &&
        h("span", "jumps", h("span", "faint", "Longest stalls"), jumps),
    ),
    ...stalls.map((stall) =>
      h(
        "details",
        "card",
        h(
          "summary",
          {},
          h("b", "bad", `The loop stalled for at least ${duration(stall.seconds)}`),
          ` at step ${grouped(stall.step)}`,
          stall.shard && ` of ${stall.shard}`,
          h("span", "faint", `, ${stall.stack.replace(/^.*(?=\bin \S+$)/s, "")}`),
        ),
        h("pre", {}, stall.stack),
      ),
    ),
    timed.length
      ? h("div", "scroller", sheet)
      : message("These steps have no spans, and the loop did not stall in them."),
  ];
}

/** @param {Span[]} spans One lane's, in which an outer span comes before those within it. */
function depthsOf(spans) {
  /** @type {number[]} */
  const ends = [];
  return spans.map((span) => {
    // Half a microsecond allows for the rounding of a sum of Unix times.
    while (ends.length && ends[ends.length - 1] <= span.start + 5e-7) ends.pop();
    return ends.push(span.start + span.seconds) - 1;
  });
}

/**
 * @param {number} length
 * @param {number} count About so many ticks, at round times.
 */
function ruler(length, count) {
  const power = 10 ** Math.floor(Math.log10(length / count));
  const gap = power * ([1, 2, 5].find((factor) => power * factor >= length / count) ?? 10);
  const unit = gap < 1 ? { name: "ms", size: 1e-3 } : { name: "s", size: 1 };
  const ticks = Array.from({ length: Math.ceil(length / gap) }, (_, at) =>
    h(
      "span",
      { style: `left: ${((at * gap) / length) * 100}%` },
      `${Number(((at * gap) / unit.size).toPrecision(10))} ${unit.name}`,
    ),
  );
  return h("div", "ruler", ticks);
}
