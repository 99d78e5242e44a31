// Building elements and spelling values. Logged text only ever becomes a text node.

/** @typedef {Node | string | number | false | null | undefined} Child */

/**
 * Make an element. A property with a dash is set as an attribute.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown> | string} properties Or just its class.
 * @param {...(Child | Child[])} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  const all = typeof properties === "string" ? { className: properties } : properties;
  for (const [name, value] of Object.entries(all)) {
    if (name.includes("-")) element.setAttribute(name, String(value));
    else Object.assign(element, { [name]: value });
  }
  element.append(...nodes(children.flat()));
  return element;
}

/** @param {Child[]} children */
function nodes(children) {
  return children.flatMap((child) => {
    if (child instanceof Node) return [child];
    return child || child === 0 ? [new Text(String(child))] : [];
  });
}

/** @type {WeakMap<object, unknown[]>} */
const lastInputs = new WeakMap();

/**
 * Say whether any of the inputs is another than at the last call for this owner.
 * @param {object} owner
 * @param {unknown[]} inputs
 */
export function hasChanged(owner, inputs) {
  const last = lastInputs.get(owner);
  lastInputs.set(owner, inputs);
  return last?.length !== inputs.length || inputs.some((input, at) => input !== last[at]);
}

/**
 * Build an element's content anew, but only if its inputs have changed. So a selection or a scroll
 * survives the updates of a live run. The focus returns to the element with the same `data-id`.
 * @param {HTMLElement} element
 * @param {unknown[]} inputs
 * @param {() => Child | Child[]} build
 */
export function fill(element, inputs, build) {
  if (!hasChanged(element, inputs)) return;
  const focused = element.querySelector(":focus")?.getAttribute("data-id");
  element.replaceChildren(...nodes([build()].flat()));
  const heir = focused && element.querySelector(`[data-id="${CSS.escape(focused)}"]`);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * Give a parent these children. Those that it has already are not moved, and so keep their state.
 * @param {HTMLElement} parent
 * @param {HTMLElement[]} children
 */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(/** @type {HTMLElement} */ (child))) child.remove();
  }
  children.forEach((child, at) => {
    if (parent.children[at] !== child) parent.insertBefore(child, parent.children[at] ?? null);
  });
}

/**
 * Return what a map has under a key, and make it first if need be.
 * @template K, V
 * @param {Map<K, V>} map
 * @param {K} key
 * @param {() => V} make
 */
export function kept(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return /** @type {V} */ (map.get(key));
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {Record<string, unknown>} [properties]
 */
export function button(label, onclick, properties = {}) {
  return h("button", { type: "button", onclick, "data-id": label, ...properties }, label);
}

/** @param {Child} text */
export const message = (text) => h("p", "message", text);

/** @param {string} colour */
export const swatch = (colour) => h("span", { className: "swatch", style: `color: ${colour}` });

/** @param {string} status */
export const badge = (status) => h("span", `badge ${status}`, status);

/**
 * Spell a value as the command line does: a fraction has six digits.
 * @param {unknown} value
 * @returns {string}
 */
export function spell(value) {
  if (typeof value === "string") return value;
  if (typeof value !== "number") return JSON.stringify(value) ?? "";
  if (Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(6));
  const size = Math.abs(rounded);
  if (size >= 1e-4 && size < 1e6) return String(rounded);
  return rounded.toExponential().replace(/([+-])(\d)$/, "$10$2");
}

/** @param {string} label A key, with or without its stream. */
export const plainName = (label) => label.replace(/(^|:)_shard$/, "$1shard");

/** @param {unknown} value A step or a count. */
export function grouped(value) {
  return Number.isInteger(value) ? Number(value).toLocaleString("en") : spell(value ?? "");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} seconds */
export function duration(seconds) {
  /** @type {[string, number][]} */
  const units = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 0.5],
    ["ms", 0],
  ];
  const [unit, size] = units.find(([, own]) => seconds >= 2 * own) ?? ["ms", 0];
  const amount = unit === "ms" ? seconds * 1000 : seconds / Math.max(size, 1);
  return `${Number(amount.toPrecision(3))} ${unit}`;
}

/** @param {number} seconds Unix time. */
export const date = (seconds) => new Date(seconds * 1000).toLocaleString();

/** @type {Record<string, number>} */
const NOT_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity };

/** @param {unknown} value */
export function isNumeric(value) {
  return (
    typeof value === "number" || (typeof value === "string" && Object.hasOwn(NOT_FINITE, value))
  );
}

/** @param {unknown} value */
export const asNumber = (value) => (isNumeric(value) && NOT_FINITE[String(value)]) || Number(value);

const PALETTE = "3b7ddd e8793a 2fa373 d64f6b 8d6bd9 b8962e 22a7bd c763b9 7c9a2c 8f7b6e".split(" ");

/** @param {number} number Neighbouring numbers get colours that are far apart. */
export function colour(number) {
  if (number < PALETTE.length) return `#${PALETTE[number]}`;
  return `hsl(${Math.round((number * 137.508) % 360)}, 58%, ${44 + (number % 3) * 7}%)`;
}

const tip = h("div", { className: "tip", hidden: true });

/**
 * Show a tooltip beside the pointer; or, with no arguments, hide it.
 * @param {MouseEvent} [event]
 * @param {Child[]} [content]
 */
export function showTip(event, content = []) {
  tip.hidden = !event;
  if (!event) return;
  tip.replaceChildren(...nodes(content));
  document.body.append(tip);
  const fitsRight = event.clientX + tip.offsetWidth + 24 < innerWidth;
  const left = event.clientX + (fitsRight ? 16 : -16 - tip.offsetWidth);
  const top = Math.min(event.clientY + 12, innerHeight - tip.offsetHeight - 8);
  tip.style.translate = `${Math.max(left, 0)}px ${Math.max(top, 0)}px`;
}
