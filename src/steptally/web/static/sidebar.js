// The list of runs beside the curves and the media. It is their legend too.

import { get } from "./address.js";
import { textBox } from "./controls.js";
import { button, colour, fill, grouped, h, swatch } from "./dom.js";
import { allRuns, choose, chosenRuns, colourOf, fits, legend, toggle } from "./selection.js";
import { statusOf } from "./source.js";

const MAX_OTHERS = 100;
const HELP = [
  "Click a point for its rollouts.",
  "Drag to zoom, and Esc to undo it.",
  "■ an attempt's end   ▲ an alert",
  "× not finite   - - rewound rows",
];

export function createSidebar() {
  const search = textBox("runs", "Search runs");
  const [list, count] = [h("ul"), h("span", "faint")];
  const fitting = () => allRuns().filter((run) => fits(run, get("runs")));
  const actions = h(
    "div",
    "actions",
    count,
    button("All", () => choose(fitting()), { className: "plain" }),
    button("None", () => choose([]), { className: "plain" }),
  );

  const help = h(
    "p",
    "help faint",
    HELP.map((line) => h("span", {}, line)),
  );

  function update() {
    help.hidden = get("screen") === "media";
    search.update();
    const [chosen, found, names] = [new Set(chosenRuns()), fitting(), legend()];
    const others = new Set(found.filter((run) => !chosen.has(run)).slice(0, MAX_OTHERS));
    const shown = found.filter((run) => chosen.has(run) || others.has(run));
    // In a long list, the chosen runs would be out of sight.
    if (found.length > 24)
      shown.sort((one, other) => Number(chosen.has(other)) - Number(chosen.has(one)));
    const states = shown.map((run) => (chosen.has(run) ? (statusOf(run)?.status ?? "") : "hidden"));
    const groups = (get("screen") || "curves") === "curves" ? (names?.groups ?? []) : [];
    count.textContent = `${chosen.size} of ${grouped(allRuns().length)} shown`;
    fill(list, [shown.join(), states.join(), names, groups.length], () => [
      ...shown.map((run, at) => {
        const group = groups.findIndex(([, own]) => own.includes(run));
        const box = h("input", {
          type: "checkbox",
          checked: chosen.has(run),
          onchange: () => toggle(run),
          "data-id": run,
        });
        const state =
          !["", "hidden", "finished", "unknown"].includes(states[at]) &&
          h("span", `badge ${states[at]}`, states[at]);
        const text = h(
          "span",
          "lines",
          h("span", "name", run),
          h("small", "faint", names?.settings[run]),
        );
        return h(
          "li",
          chosen.has(run) ? "" : "off",
          h(
            "label",
            { title: run },
            box,
            swatch(group < 0 ? colourOf(run) : colour(group)),
            text,
            state,
          ),
        );
      }),
      found.length > shown.length &&
        h("li", "faint", `Search for the other ${grouped(found.length - shown.length)}.`),
    ]);
  }
  return {
    element: h("aside", { "aria-label": "Runs to show" }, search.element, actions, list, help),
    update,
  };
}
