// The bridge to plotly. It reads some HTML in names, so it is only ever given numbers and colours.

/** @import { Fields } from "./types.js" */

/** @typedef {{ curveNumber: number, pointNumber: number }} PlotPoint */
/** @typedef {{ points: PlotPoint[], event: MouseEvent }} PlotEvent */
/** @typedef {HTMLElement & { on?: (name: string, handle: (event: any) => void) => void }} PlotElement */

const OPTIONS = { displayModeBar: false, doubleClick: false, showTips: false };

/** It loads while the first answers are fetched. */
export const plotly = () => Reflect.get(window, "Plotly");

/** @param {string} name One of the theme's colours. */
export const themed = (name) =>
  getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

/**
 * @param {PlotElement} element
 * @param {Fields[]} traces
 * @param {{ xaxis?: Fields, yaxis?: Fields } & Fields} layout
 * @param {Record<string, (event: any) => void>} [handlers] They are added at the first drawing.
 */
export function draw(element, traces, layout, handlers = {}) {
  const axis = {
    gridcolor: themed("grid"),
    zeroline: false,
    ticks: "",
    exponentformat: "SI",
    nticks: 6,
  };
  const whole = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 48, r: 12, t: 6, b: 24 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: themed("faint") },
    showlegend: false,
    hovermode: "closest",
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: {
      ...axis,
      exponentformat: "e",
      ticklabelstandoff: 4,
      nticks: Math.round(element.clientHeight / 36),
      fixedrange: true,
      automargin: true,
      ...layout.yaxis,
    },
  };
  const isNew = !element.on;
  plotly().react(element, traces, whole, OPTIONS);
  for (const [name, handle] of isNew ? Object.entries(handlers) : [])
    element.on?.(`plotly_${name}`, handle);
}

/** @param {PlotElement} element */
export function erase(element) {
  if (element.on) plotly().purge(element);
}

/** @type {WeakSet<Element>} */
const inSight = new WeakSet();
const sight = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      if (isIntersecting) inSight.add(target);
      else inSight.delete(target);
    }
    dispatchEvent(new Event("outdated"));
  },
  { rootMargin: "150px" },
);

/** @param {Element} element Only what is in sight is fetched and drawn. */
export function isInSight(element) {
  sight.observe(element);
  return inSight.has(element);
}
