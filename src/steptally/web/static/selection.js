// Which runs are shown, in which colours, and which keys they have.

/** @import { Keys } from "./types.js" */
import { get, getAll, go } from "./address.js";
import { colour } from "./dom.js";
import { catalog, report, statusOf, use, versionOf } from "./source.js";

export const MAX_CHOSEN = 200;
const DEFAULT_RUNS = 12;
const MAX_STREAMS = 40;
const NONE = "/"; // No run has this name.

export const allRuns = () => [...(catalog.runs?.keys() ?? [])];

/** Return the runs that the address names, or else the latest few. */
export function chosenRuns() {
  const named = getAll("run");
  if (named.length) return named.filter((run) => catalog.runs?.has(run)).slice(0, MAX_CHOSEN);
  const latest = [...(catalog.runs ?? [])].sort(
    ([, one], [, other]) => other.modified - one.modified,
  );
  const few = new Set(latest.slice(0, report ? MAX_CHOSEN : DEFAULT_RUNS).map(([run]) => run));
  return allRuns().filter((run) => few.has(run));
}

/** @param {string[]} runs */
export function choose(runs) {
  const wanted = new Set(runs);
  go({
    run: runs.length
      ? allRuns()
          .filter((run) => wanted.has(run))
          .slice(0, MAX_CHOSEN)
      : NONE,
  });
}

/** @param {string} run */
export function toggle(run) {
  const chosen = chosenRuns();
  choose(chosen.includes(run) ? chosen.filter((each) => each !== run) : [...chosen, run]);
}

/** Return the run of a screen that shows only one. */
export function focusedRun() {
  return catalog.runs?.has(get("focus")) ? get("focus") : (chosenRuns()[0] ?? allRuns()[0]);
}

/** @param {string} run */
export const colourOf = (run) => colour(catalog.runs?.get(run)?.number ?? 0);

export function legend() {
  const runs = chosenRuns();
  // A run's config is there once its files are.
  const version = runs.map((run) => Object.keys(statusOf(run)?.parts ?? {}).length > 0).join();
  return runs.length ? use("legend", { runs, by: getAll("by") }, version).answer : undefined;
}

/** @param {string} run Its own rows come first, as the stream "". */
export function streamsOf(run) {
  const names = Object.keys(statusOf(run)?.parts ?? {}).filter((name) => name !== "_trace");
  const rank = (/** @type {string} */ name) => (name ? 1 + Number(name.startsWith("_")) : 0);
  return names.sort((one, other) => rank(one) - rank(other)).slice(0, MAX_STREAMS);
}

/**
 * @param {string} run
 * @param {string} stream
 */
export function keysOf(run, stream) {
  return use("keys", { run, stream }, versionOf(run, stream));
}

/**
 * Return what is known of the keys of some runs and their streams.
 * @param {string[]} runs
 * @returns {{ parts: { run: string, stream: string, keys: Keys }[], isComplete: boolean }}
 */
export function partsOf(runs, withStreams = true) {
  const names = runs.flatMap((run) => streamsOf(run).map((stream) => ({ run, stream })));
  const asked = [
    ...names.filter((each) => !each.stream),
    ...names.filter((each) => each.stream && withStreams),
  ];
  const replies = asked.map((part) => ({ ...part, reply: keysOf(part.run, part.stream) }));
  return {
    parts: replies.flatMap(({ reply, ...part }) =>
      reply.answer ? [{ ...part, keys: reply.answer }] : [],
    ),
    isComplete: runs.every(statusOf) && replies.every(({ reply }) => reply.answer || reply.error),
  };
}

/**
 * @param {string} stream
 * @param {string} key
 */
export const labelOf = (stream, key) => (stream ? `${stream}:${key}` : key);

/**
 * Say whether a text has each word of a search, in any case.
 * @param {string} text
 * @param {string} search
 */
export function fits(text, search) {
  const lower = text.toLowerCase();
  return search
    .toLowerCase()
    .split(/\s+/)
    .every((word) => lower.includes(word));
}
