// Where answers come from: the server, or the report that carries them.
//
// A screen calls `use` for all that it shows, each time it is drawn. It gets what is there so far.
// What is missing or outdated is then fetched, and the page is drawn again.

/** @import { Answers, Chart, Fields, Line, Reply, Status } from "./types.js" */
import { fixed } from "./address.js";
import { kept } from "./dom.js";

/**
 * @typedef {object} Entry
 * @property {keyof Answers} name
 * @property {Fields} fields
 * @property {string} question The name and the fields. Its entries for several keys are one request.
 * @property {string} [key]
 * @property {Reply<any>} reply
 * @property {string} [version] That of the reply.
 * @property {string} [wanted]
 * @property {number} [size] Of the reply, in characters.
 * @property {number} restsUntil
 * @property {AbortController} [request]
 */

const POLL_MS = 1500;
const PARALLEL = 3;
const MAX_KEYS = 48;
const MAX_UNUSED = 600;
const MAX_UNUSED_CHARS = 50e6;
// Following a live run takes at most about a fifth of the server's time.
const REST = 4;

export const catalog = {
  title: "",
  /** @type {Map<string, { number: number, modified: number }> | undefined} */
  runs: undefined,
  /** @type {Map<string, Status>} */
  statuses: new Map(),
  isCut: false, // The server does not answer.
  error: "", // Why the runs cannot be listed.
};
/** @type {{ notes: string[], answers: Map<string, Reply<any>[]> } | undefined} */
export let report;

/** @type {Map<string, Entry>} The one that was used longest ago comes first. */
const entries = new Map();
/** @type {Set<Entry>} */
let used = new Set();
/** @type {Set<string>} */
let watched = new Set();
/** @type {Map<AbortController, Entry[]>} */
const requests = new Map();
let listed = "";
let pollNow = () => {};

const redraw = () => dispatchEvent(new Event("outdated"));

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {Fields} fields
 * @param {string | null | undefined} version With null any will do. With undefined, wait for it.
 * @param {string} [key] For a question about several keys.
 * @returns {Reply<Answers[Name]>}
 */
export function use(name, fields, version, key) {
  const question = JSON.stringify([name, fields]);
  const id = question + (key ?? "");
  const entry = entries.get(id) ?? { name, fields, question, key, reply: {}, restsUntil: 0 };
  entries.delete(id);
  entries.set(id, entry);
  used.add(entry);
  entry.wanted = version === null ? (entry.version ?? "") : (version ?? entry.version);
  if (report && entry.version === undefined) {
    entry.reply = ownPart(entry, fromReport(name, fields));
    entry.version = entry.wanted = "";
  }
  return entry.reply;
}

/** @param {string} run Its status is kept up to date for as long as it is asked for. */
export function statusOf(run) {
  watched.add(run);
  return catalog.statuses.get(run);
}

/**
 * Return a text that changes with the rows of a stream; or, without one, with anything in the run.
 * @param {string} run
 * @param {string} [stream]
 */
export function versionOf(run, stream) {
  const status = statusOf(run);
  if (!status) return undefined;
  return stream === undefined
    ? JSON.stringify([status.status, status.alerts, status.parts])
    : (status.parts[stream] ?? "");
}

/**
 * Draw the page, fetch what it lacks, and drop the requests that it no longer needs.
 * @param {() => void} draw
 */
export function drawing(draw) {
  [used, watched] = [new Set(), new Set()];
  draw();
  for (const [request, own] of requests) if (!own.some((each) => used.has(each))) request.abort();
  let size = 0;
  for (const [at, [id, entry]] of [...entries].reverse().slice(used.size).entries()) {
    size += entry.size ?? 0;
    if (at >= MAX_UNUSED || size > MAX_UNUSED_CHARS) entries.delete(id);
  }
  if ([...watched].some((run) => !catalog.statuses.has(run))) pollNow();
  fetchMore();
}

/** Return the replies that the page uses, and how many of them it has never had. */
export function inUse() {
  const all = [...used];
  return { all, missing: all.filter((entry) => entry.version === undefined).length };
}

function fetchMore() {
  const now = performance.now();
  const isDue = (/** @type {Entry} */ entry) =>
    entry.wanted !== entry.version && !entry.request && entry.restsUntil <= now;
  while (!(report || catalog.isCut) && requests.size < PARALLEL) {
    const due = [...used].filter(isDue);
    const missing = due.filter((entry) => entry.version === undefined);
    // A run's curves must not wait until all the other runs have been indexed for their keys.
    const first = missing.find((entry) => entry.name === "curves") ?? missing[0] ?? due[0];
    if (!first) return;
    fetchTogether(first, due.filter((each) => each.question === first.question).slice(0, MAX_KEYS));
  }
}

/**
 * @param {Entry} first
 * @param {Entry[]} batch
 */
async function fetchTogether(first, batch) {
  const [request, start] = [new AbortController(), performance.now()];
  const versions = batch.map((entry) => entry.wanted);
  const keys = batch.map((entry) => entry.key);
  /** @type {Line[]} A line may go on from another key's, which the same reply replaces. */
  const held = batch.flatMap((entry) => entry.reply.answer?.lines ?? []);
  const have = held.map((line) => line.tag);
  requests.set(request, batch);
  for (const entry of batch) entry.request = request;
  const fields = first.key === undefined ? first.fields : { ...first.fields, keys, have };
  const reply = await ask(first.name, fields, request.signal);
  const now = performance.now();
  batch.forEach((entry, at) => {
    entry.request = undefined;
    if (!reply) return;
    const own = ownPart(entry, reply, held);
    const text = JSON.stringify(own);
    // An equal reply stays the same object, so that nothing is built again.
    if (text !== JSON.stringify(entry.reply)) entry.reply = own;
    entry.size = text.length;
    entry.restsUntil = now + REST * (entry.version === undefined ? 0 : now - start);
    entry.version = versions[at];
  });
  requests.delete(request);
  fetchMore();
  redraw();
}

/**
 * Return an entry's part of a reply. A line that came as only its new points is made whole.
 * @param {Entry} entry
 * @param {Reply<any>} reply
 * @param {Line[]} held The lines that the page had when it asked.
 */
function ownPart(entry, reply, held = []) {
  if (entry.key === undefined || !reply.answer) return reply;
  /** @type {Chart} */
  const chart = reply.answer[entry.key] ?? { lines: [], notes: [] };
  const lines = chart.lines.map((line) => {
    const old = line.after && held.find((each) => each.tag === line.after);
    const whole = { ...line, after: null };
    for (const name of /** @type {const} */ (["x", "y", "high", "steps"])) {
      const [before, after] = [old ? old[name] : undefined, line[name]];
      if (before && after)
        whole[name] = [...before.slice(0, Number.parseInt(line.after ?? "", 10)), ...after];
    }
    return whole;
  });
  return { ...reply, answer: { ...chart, lines } };
}

/**
 * Return nothing if the request was dropped, or if the server is gone.
 * @param {string} name
 * @param {Fields} fields
 * @param {AbortSignal} [signal]
 * @returns {Promise<Reply<any> | undefined>}
 */
async function ask(name, fields, signal) {
  try {
    const query = new URLSearchParams({ q: JSON.stringify(fields) });
    const response = await fetch(`api/${name}?${query}`, { signal });
    if (response.ok) return await response.json();
    if (response.status === 500) return { error: "The server failed. Its terminal says why." };
  } catch {
    if (signal?.aborted) return undefined;
  }
  catalog.isCut = true;
  return undefined;
}

/** @param {Answers["runs"]} answer */
function takeRuns(answer) {
  if (answer.runs) {
    catalog.title = answer.title ?? "";
    catalog.runs = new Map(
      answer.runs.map(([run, number, modified]) => [run, { number, modified }]),
    );
  }
  listed = answer.listed;
  for (const [run, status] of Object.entries(answer.watched)) catalog.statuses.set(run, status);
}

async function poll() {
  for (;;) {
    const start = performance.now();
    const watch = [...watched];
    const reply = document.hidden && catalog.runs ? {} : await ask("runs", { watch, listed });
    catalog.error = reply?.error ?? "";
    if (reply?.answer) {
      catalog.isCut = false;
      takeRuns(reply.answer);
    }
    const hasAll = !reply?.answer || watch.every((run) => catalog.statuses.has(run));
    await new Promise((resolve) => {
      pollNow = () => hasAll && !catalog.isCut && !document.hidden && resolve(undefined);
      setTimeout(resolve, Math.max(POLL_MS, REST * (performance.now() - start)));
      redraw();
    });
  }
}

/** @param {unknown[]} parts */
const nameInReport = (parts) => JSON.stringify(parts.map((part) => part ?? ""));

/**
 * A report has each answer once, or for a few steps, of which this returns the nearest.
 * @param {string} name
 * @param {Fields} fields
 * @returns {Reply<any>}
 */
function fromReport(name, { run, stream, split_by, item = split_by, shard, step }) {
  const found = report?.answers.get(nameInReport([name, run, stream, item, shard])) ?? [];
  const wanted = typeof step === "number" ? step : Number.MAX_SAFE_INTEGER;
  const distance = (/** @type {Reply<any>} */ reply) =>
    Math.abs(reply.answer?.place?.step - wanted);
  const [nearest] = [...found].sort((one, other) => distance(one) - distance(other));
  return nearest ?? { error: "This was left out of the report." };
}

export async function start() {
  const packed = document.getElementById("answers")?.textContent;
  if (!packed) return poll();
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const content = await new Response(text).json();
  report = { notes: content.notes, answers: new Map() };
  for (const [parts, reply] of content.answers) {
    kept(report.answers, nameInReport(parts), () => /** @type {Reply<any>[]} */ ([])).push(reply);
  }
  Object.assign(fixed, content.fixed);
  takeRuns(fromReport("runs", {}).answer);
  redraw();
}
