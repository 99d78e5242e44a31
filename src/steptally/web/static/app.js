// The page's frame: its tabs, its messages, the theme and the keyboard.

/** @import { Screen } from "./types.js" */
import { get, getAll, go, link } from "./address.js";
import { createCurves } from "./curves.js";
import { arrange, button, counted, fill, h, kept, message, showTip } from "./dom.js";
import { createMedia } from "./media.js";
import { createRollouts } from "./rollouts.js";
import { createRuns } from "./runs.js";
import { chosenRuns } from "./selection.js";
import { createSidebar } from "./sidebar.js";
import { catalog, drawing, inUse, report, start } from "./source.js";
import { createTimeline } from "./timeline.js";

/** @type {Record<string, () => Screen>} */
const SCREENS = {
  runs: createRuns,
  curves: createCurves,
  rollouts: createRollouts,
  media: createMedia,
  timeline: createTimeline,
};
// The other questions' errors are shown in the place of their answers.
const SHARED_QUESTIONS = ["keys", "curves", "groups", "legend", "marks", "table"];
const SHOWN_NOTICES = 2;

/** @type {Map<string, Screen>} */
const screens = new Map();
const sidebar = createSidebar();
const [title, tabs, work] = [
  h("span", "title name"),
  h("nav"),
  h("span", { className: "faint", role: "status" }),
];
const [notices, stage, blank] = [h("div", { role: "alert" }), h("div"), h("div")];
const progress = h("progress", { hidden: true });
const drawer = button("Runs to show", () => document.body.classList.toggle("drawer"), {
  className: "drawer-button",
});
const theme = button("◐", switchTheme, {
  className: "plain",
  title: "Light or dark",
  "aria-label": "Light or dark",
});
const main = h("main", {}, notices, stage);
const dark = matchMedia("(prefers-color-scheme: dark)");

const screenName = () => (Object.hasOwn(SCREENS, get("screen")) ? get("screen") : "curves");
const themeName = () => get("theme") || (dark.matches ? "dark" : "light");

function switchTheme() {
  go({ theme: themeName() === "dark" ? "light" : "dark" });
}

function draw() {
  const name = screenName();
  document.documentElement.dataset.theme = themeName();
  document.title = `${catalog.title || "steptally"} · ${name}`;
  title.textContent = catalog.title;
  fill(tabs, [location.hash], () =>
    Object.keys(SCREENS).map((own, at) =>
      h(
        "a",
        {
          href: link({ screen: own }),
          title: `Key ${at + 1}`,
          "aria-current": own === name ? "page" : "false",
          "data-id": own,
        },
        own,
      ),
    ),
  );
  const screen = catalog.runs?.size ? kept(screens, name, SCREENS[name]) : undefined;
  drawer.hidden = sidebar.element.hidden =
    !(screen && ["curves", "media"].includes(name)) ||
    Boolean(report && name === "curves" && get("by"));
  if (stage.firstChild !== (screen?.element ?? blank)) showTip();
  arrange(stage, [screen?.element ?? blank]);
  fill(blank, [Boolean(catalog.runs)], () =>
    message(
      catalog.runs
        ? "There is no run in this folder. One will appear here as soon as it starts."
        : "Looking for runs…",
    ),
  );
  screen?.update();
  if (!sidebar.element.hidden) sidebar.update();

  const { all, missing } = inUse();
  Object.assign(progress, {
    hidden: !missing || catalog.isCut,
    max: all.length,
    value: all.length - missing,
  });
  work.textContent =
    missing && !catalog.isCut ? `Reading: ${all.length - missing} of ${all.length}` : "";
  main.setAttribute("aria-busy", String(missing > 0 || !catalog.runs));
  const texts = [...new Set(problems(all))];
  fill(notices, [texts.join(), report], () => [
    ...texts.slice(0, SHOWN_NOTICES).map((text) => h("p", "notice", text)),
    texts.length > SHOWN_NOTICES &&
      folded(counted(texts.length - SHOWN_NOTICES, "more message"), texts.slice(SHOWN_NOTICES)),
    report && folded("This is a report. See what it leaves out.", report.notes),
  ]);
}

/**
 * @param {string} summary
 * @param {string[]} texts
 */
function folded(summary, texts) {
  return h(
    "details",
    "notice calm",
    h("summary", {}, summary),
    texts.map((text) => h("p", {}, text)),
  );
}

/** @param {ReturnType<typeof inUse>["all"]} entries */
function* problems(entries) {
  if (catalog.isCut)
    yield "The server has stopped, or cannot be reached. What is shown is no longer kept up to date.";
  if (catalog.error) yield catalog.error;
  for (const run of [...getAll("run"), ...seen]) {
    if (catalog.runs && !catalog.runs.has(run) && run !== "/") yield `${run} is no longer there.`;
  }
  for (const run of chosenRuns()) {
    seen.add(run);
    const problem = catalog.statuses.get(run)?.problem;
    if (problem) yield problem;
  }
  for (const { name, fields, reply } of entries) {
    if (reply.error && SHARED_QUESTIONS.includes(name)) yield reply.error;
    if (name === "marks" && reply.answer?.dropped)
      yield `${fields.run} dropped ${counted(reply.answer.dropped, "row")} from a full queue.`;
    const step = reply.answer?.place?.step ?? fields.step;
    if (report && fields.step !== undefined && step !== fields.step)
      yield `This report has no sample of ${fields.item ?? fields.stream ?? name} at step ${fields.step}, so it shows the nearest step.`;
    yield* reply.notes ?? [];
  }
}
/** @type {Set<string>} The runs that have been shown, so that none of them vanishes in silence. */
const seen = new Set();

let isDue = false;
let lastCostMs = 0;

/** While answers pour in, most of the time must go to fetching them, and not to drawing. */
function drawSoon() {
  if (isDue) return;
  isDue = true;
  const drawNow = () => {
    // A click is lost if its element is replaced between the press and the release.
    if (document.querySelector(":is(a, button, [type=checkbox]):active")) {
      setTimeout(drawNow, 20);
      return;
    }
    const begun = performance.now();
    isDue = false;
    drawing(draw);
    lastCostMs = performance.now() - begun;
  };
  setTimeout(drawNow, inUse().missing ? 10 + 2 * lastCostMs : 0);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target instanceof HTMLElement && target.matches("select, input:not([type=checkbox])")) {
    if (key === "Escape") target.blur();
    return;
  }
  const search = key === "/" && stage.querySelector("input[type=search]");
  if (search instanceof HTMLElement) {
    event.preventDefault();
    search.focus();
  } else if (/^[1-5]$/.test(key)) go({ screen: Object.keys(SCREENS)[Number(key) - 1] });
  else screens.get(screenName())?.onKey?.(key);
}

const brand = h("span", "brand", "steptally");
document.body.append(
  h("header", "top", brand, title, tabs, work, drawer, theme, progress),
  h("div", "frame", sidebar.element, main),
);
for (const name of ["outdated", "resize", "visibilitychange"]) addEventListener(name, drawSoon);
document.getElementById("plotly")?.addEventListener("load", drawSoon);
dark.addEventListener("change", drawSoon);
addEventListener("keydown", onKey);
drawSoon();
start();
