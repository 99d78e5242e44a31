// The toolbars' controls. Each shows one name of the address, and changes it.

/** @import { Changes } from "./address.js" */
/** @import { Place } from "./types.js" */
import { get, getNumber, go } from "./address.js";
import { button, fill, grouped, h } from "./dom.js";
import { allRuns, chosenRuns, focusedRun } from "./selection.js";

const TYPING_MS = 250;
const MAX_OPTIONS = 500;

/**
 * @param {string} text
 * @param {...HTMLElement} inside
 */
const labelled = (text, ...inside) => h("label", "control", h("span", {}, text), ...inside);

/**
 * @param {string} name
 * @param {string} placeholder
 * @param {Changes} [resets] What else changes with it.
 * @param {boolean} [isSent] Whether it waits for Enter, since half of it would be an error.
 */
export function textBox(name, placeholder, resets = {}, isSent = false) {
  const element = h("input", {
    type: "search",
    placeholder,
    spellcheck: false,
    "aria-label": placeholder,
  });
  let timer = 0;
  const send = () => {
    clearTimeout(timer);
    timer = 0;
    if (element.value !== get(name)) go({ [name]: element.value, ...resets }, true);
  };
  element.onchange = send;
  element.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(send, isSent && element.value ? 2 ** 30 : TYPING_MS);
  };
  const update = () => {
    if (!timer) element.value = get(name);
  };
  return { element, update };
}

/**
 * @param {string} name
 * @param {string} text
 * @param {Changes} [resets]
 */
export function checkBox(name, text, resets = {}) {
  const box = h("input", {
    type: "checkbox",
    onchange: () => go({ [name]: box.checked, ...resets }),
  });
  const update = () => {
    box.checked = Boolean(get(name));
  };
  return { element: h("label", "control", box, text), update };
}

/**
 * @param {string} name
 * @param {string} text
 * @param {Changes} [resets]
 */
export function menu(name, text, resets = {}) {
  const select = h("select", {
    "aria-label": text,
    onchange: () => go({ [name]: select.value, ...resets }),
  });
  const element = labelled(text, select);
  /**
   * It is hidden while there is nothing to choose.
   * @param {(string | [string, string])[]} options Values, or values with their texts.
   */
  const update = (options, value = get(name)) => {
    const pairs = options
      .slice(0, MAX_OPTIONS)
      .map((each) => (Array.isArray(each) ? each : [each, each]));
    if (!pairs.some(([own]) => own === value)) pairs.push([value, value]);
    fill(select, [JSON.stringify(pairs)], () =>
      pairs.map(([own, shown]) => new Option(shown, own)),
    );
    select.value = value;
    element.hidden = pairs.length < 2;
  };
  return { element, update };
}

/** @param {Changes} resets */
export function runMenu(resets) {
  const { element, update } = menu("focus", "Run", resets);
  return {
    element,
    update: () => update([...new Set([...chosenRuns(), ...allRuns()])], focusedRun()),
  };
}

export function smoothing() {
  // The slider's last third is from 0.9 to 0.999, where the differences are.
  const weights = [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];
  const slider = h("input", { type: "range", max: weights.length - 1, "aria-label": "Smoothing" });
  const shown = h("output");
  slider.oninput = () => go({ smooth: weights[slider.valueAsNumber] || null }, true);
  const update = () => {
    const weight = getNumber("smooth") ?? 0;
    slider.valueAsNumber = weights.filter((own) => own < weight).length;
    shown.value = String(weight);
  };
  return { element: labelled("Smoothing", slider, shown), update };
}

/**
 * @param {string} name
 * @param {string} text
 * @param {() => Changes} [others]
 */
export function numberBox(name, text, others = () => ({})) {
  const box = h("input", { type: "number", step: "any", "aria-label": text });
  box.onchange = () => go({ [name]: box.value, ...others() });
  let shown = "";
  const update = (value = get(name)) => {
    if (value !== shown || document.activeElement !== box) box.value = value;
    shown = value;
  };
  return { element: labelled(text, box), update };
}

/**
 * Moves among the steps that have something to show. Without a step in the address, the last shows.
 * @param {Changes} [resets]
 */
export function stepper(resets = {}) {
  /** @type {Place | undefined} */
  let place;
  const move = (/** @type {number | null | undefined} */ step, isMinor = false) => {
    if (typeof step === "number") go({ step, ...resets }, isMinor);
  };
  const box = numberBox("step", "Step", () => resets);
  const previous = button("‹", () => move(place?.previous), { "aria-label": "Previous step" });
  const next = button("›", () => move(place?.next), { "aria-label": "Next step" });
  const slider = h("input", { type: "range", "aria-label": "Move through the steps" });
  slider.oninput = () => move(slider.valueAsNumber, true);
  const last = h("span", "faint");
  const update = (/** @type {Place | undefined} */ now) => {
    place = now ?? place;
    if (!place) return;
    box.update(String(now ? now.step : get("step") || place.step));
    Object.assign(slider, {
      min: place.first,
      max: place.last,
      value: getNumber("step") ?? place.step,
    });
    previous.disabled = typeof place.previous !== "number";
    next.disabled = typeof place.next !== "number";
    last.textContent = `of ${grouped(place.last)}`;
  };
  const onKey = (/** @type {string} */ key) => {
    if (key === "ArrowLeft") move(place?.previous);
    if (key === "ArrowRight") move(place?.next);
  };
  return { element: h("div", "stepper", box.element, last, previous, slider, next), update, onKey };
}

/** @param {...({ element: HTMLElement } | false)} controls */
export function toolbar(...controls) {
  return h(
    "div",
    "toolbar",
    controls.map((control) => (control ? control.element : null)),
  );
}
