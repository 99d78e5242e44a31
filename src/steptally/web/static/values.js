// Showing a logged value: chats as transcripts, tokens in colour, arrays as small charts, and files.

/** @import { Child } from "./dom.js" */
/** @import { Fields } from "./types.js" */
import { asNumber, counted, fill, h, isNumeric, message, spell } from "./dom.js";
import { use } from "./source.js";

const MAX_INLINE_CHARS = 60;
const MAX_INLINE_NUMBERS = 8;
const MAX_ITEMS = 1000;
const MAX_TOKENS = 30_000;
// Of OpenAI's, Anthropic's, Gemini's and ShareGPT's messages and their parts.
const SPEAKERS = ["role", "from"];
const BODIES = [
  "content",
  "parts",
  "value",
  "text",
  "thinking",
  "tool_calls",
  "function",
  "image_url",
];

/**
 * @param {unknown} value
 * @returns {value is Fields}
 */
const isMapping = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/**
 * @param {unknown} value
 * @returns {value is unknown[]}
 */
export const isArray = (value) =>
  Array.isArray(value) &&
  value.length > 0 &&
  value.every((item) => isNumeric(item) || typeof item === "boolean");

/** @param {unknown} value Say whether it fits in a line, beside its key. */
export function isShort(value) {
  if (typeof value === "string") return value.length <= MAX_INLINE_CHARS && !value.includes("\n");
  if (Array.isArray(value))
    return !value.length || (value.length <= MAX_INLINE_NUMBERS && isArray(value));
  return !isMapping(value);
}

/**
 * Whatever is not recognised is still shown, as keys and values.
 * @param {unknown} value
 * @returns {HTMLElement}
 */
export function showValue(value) {
  if (typeof value === "string" && /^data:image\/[\w+]+;base64,/.test(value))
    return h("img", { src: value, alt: "A logged image" });
  if (typeof value === "string" || isShort(value)) return h("div", "text", spell(value));
  if (isArray(value)) return sparkline(value.map(asNumber));
  if (isMapping(value)) return showMapping(value);
  const items = /** @type {unknown[]} */ (value);
  if (items.every((item) => typeof item === "string" && isShort(item)))
    return h("div", "text", JSON.stringify(items));
  const rest = items.length - MAX_ITEMS;
  return h(
    "div",
    "items",
    items.slice(0, MAX_ITEMS).map(showValue),
    rest > 0 && message(`And ${counted(rest, "more item")}.`),
  );
}

/** @param {Fields} mapping */
function showMapping(mapping) {
  if (mapping.type === "base64" && /^image\//.test(String(mapping.media_type)))
    return showValue(`data:${mapping.media_type};base64,${mapping.data}`);
  const speaker = SPEAKERS.find((key) => typeof mapping[key] === "string");
  const heading = speaker ?? (typeof mapping.type === "string" ? "type" : "");
  const name = String(mapping[heading] ?? "");
  // In any other mapping, a key such as `value` needs its name, and a null is news.
  const isMessage = Boolean(heading) || Object.keys(mapping).join() === "text";
  const body = Object.entries(mapping).flatMap(([key, value]) => {
    if (key === heading || (isMessage && value === null)) return [];
    if (isMessage && BODIES.includes(key)) return value === "" ? [] : showValue(value);
    const shown = key === "arguments" ? decoded(value) : value;
    return h(
      "div",
      isShort(shown) ? "field short" : "field",
      h("span", "faint", key),
      showValue(shown),
    );
  });
  if (!heading || name === "text") return h("div", "items", body);
  const properties = { className: speaker ? "turn" : "turn part", "data-role": name.toLowerCase() };
  return h("div", properties, h("div", "role", name === "function" ? "tool call" : name), body);
}

/** @param {unknown} value A tool call's arguments are JSON within JSON. */
function decoded(value) {
  try {
    // The browser would round an integer this long.
    return typeof value === "string" && !/\d{16}/.test(value) ? JSON.parse(value) : value;
  } catch {
    return value;
  }
}

/** @param {number[]} numbers */
function ends(numbers) {
  const finite = numbers.filter(Number.isFinite);
  return [
    finite.reduce((a, b) => Math.min(a, b), Infinity),
    finite.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}

/** @param {number[]} numbers */
function sparkline(numbers) {
  const [low, high] = ends(numbers);
  const height = (/** @type {number} */ number) =>
    (high > low ? (high - number) / (high - low) : 0.5).toFixed(3);
  const strokes = numbers.map((number, at) =>
    Number.isFinite(number)
      ? `${Number.isFinite(numbers[at - 1]) ? "L" : "M"}${at} ${height(number)}h0`
      : "",
  );
  const gaps = numbers.flatMap((number, at) => (Number.isFinite(number) ? [] : `M${at} 0V1`));
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("viewBox", `0 -0.05 ${numbers.length - 1} 1.1`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const commands of [strokes, gaps]) {
    svg
      .appendChild(document.createElementNS(svg.namespaceURI, "path"))
      .setAttribute("d", commands.join(""));
  }
  const range = low <= high ? `, from ${spell(low)} to ${spell(high)}` : "";
  const lost = gaps.length ? `; ${gaps.length} not finite` : "";
  return h(
    "div",
    "sparkline",
    svg,
    h("small", "faint", counted(numbers.length, "value"), range, lost),
  );
}

/**
 * Return the keys of a row's arrays that can colour these tokens, the most telling first.
 * @param {Fields} row
 * @param {unknown} tokens
 */
export function colouringsOf(row, tokens) {
  if (
    !(
      Array.isArray(tokens) &&
      tokens.length > 1 &&
      tokens.every((token) => typeof token === "string")
    )
  )
    return [];
  const rank = (/** @type {string} */ key) =>
    /(^|_)ids?$/.test(key) ? 2 : /mask/.test(key) ? 1 : 0;
  const keys = Object.keys(row).filter(
    (key) => row[key] !== tokens && isArray(row[key]) && row[key].length === tokens.length,
  );
  return keys.sort((one, other) => rank(one) - rank(other));
}

/**
 * The further a value is from zero, the stronger its token's colour.
 * @param {string[]} tokens
 * @param {unknown[]} values
 */
export function showTokens(tokens, values) {
  const numbers = values.map(asNumber);
  const [low, high] = ends(numbers);
  const shade = (/** @type {number} */ number) => {
    const share = Math.abs(number) / (Math.max(-low, high) || 1);
    const tint = Number.isFinite(number) ? (number < 0 ? "negative" : "positive") : "bad";
    return `background: color-mix(in srgb, var(--${tint}) ${Number.isFinite(number) ? Math.round(share * 70) : 70}%, transparent)`;
  };
  // Tokenizers spell a space and a line break with letters of their own.
  const readable = (/** @type {string} */ token) =>
    token.replace(/[Ġ▁]/g, " ").replaceAll("Ċ", "\n");
  const spans = tokens.slice(0, MAX_TOKENS).map((token, at) =>
    h(
      "span",
      {
        style: shade(numbers[at]),
        title: `${at}: ${JSON.stringify(token)}  ${spell(values[at])}`,
      },
      readable(token),
    ),
  );
  const scale = [...new Set([low, high])]
    .filter(Number.isFinite)
    .map((end) => h("span", { style: shade(end) }, spell(end)));
  const rest = tokens.length - MAX_TOKENS;
  return [
    h("div", "text tokens", spans),
    h("small", "scale", scale, rest > 0 && `${counted(rest, "more token")} not shown`),
  ];
}

/**
 * A file of the run. A page runs no script in its sandbox, and an image element runs none of an SVG's.
 * @param {{ run: string, stream: string, shard: unknown, item: string }} fields
 * @param {unknown} time Of the row that names it. A resumed run may write the same name again.
 */
export function createFile(fields, time) {
  const element = h("div", "file");
  const update = () => {
    const reply = use("file", fields, String(time));
    fill(element, [reply], () =>
      reply.answer ? player(reply.answer, fields.item) : reply.error && message(reply.error),
    );
  };
  return { element, update };
}

/**
 * @param {{ type: string, content: string }} file
 * @param {string} title
 * @returns {Child}
 */
function player({ type, content }, title) {
  const src = `data:${type};base64,${content}`;
  if (type.startsWith("image/")) return h("img", { src, alt: title, title });
  if (type !== "text/html")
    return h(type.startsWith("video/") ? "video" : "audio", { src, title, controls: true });
  const frame = h("iframe", { title });
  frame.setAttribute("sandbox", "");
  frame.srcdoc = new TextDecoder().decode(
    Uint8Array.from(atob(content), (each) => each.charCodeAt(0)),
  );
  return frame;
}
