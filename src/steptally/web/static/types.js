// The server's answers, as `web/answers.py` gives them. This module has only types.

/** @typedef {number | string} Numeric NaN, the infinities and very large integers come as text. */
/** @typedef {Record<string, unknown>} Fields */
/** @typedef {{ element: HTMLElement, update: () => void, onKey?: (key: string) => void }} Screen */
/**
 * @template T
 * @typedef {{ answer?: T, error?: string, notes?: string[] }} Reply
 */
/**
 * @typedef {object} Status
 * @property {string} status
 * @property {number} alerts
 * @property {number | null} last_step_time
 * @property {string | null} problem
 * @property {Record<string, string>} parts For each stream, a text that changes with its rows.
 */
/**
 * @typedef {object} Line
 * @property {string} label
 * @property {"value" | "raw" | "ahead" | "rewound" | "nan" | "band"} kind
 * @property {number[]} x
 * @property {number[]} y
 * @property {number[]} [high]
 * @property {number[]} [steps] The step of each point, where x is something else.
 * @property {number} [group]
 * @property {string} tag Names its first points.
 * @property {string | null} after The tag of the points that go before these.
 */
/** @typedef {{ lines: Line[], notes: string[] }} Chart */
/** @typedef {{ kind: string, step: number, x: number, title: string, text: string, shards: string[] }} Mark */
/**
 * @typedef {object} Keys
 * @property {number} shards
 * @property {string[]} numbers
 * @property {string[]} leading
 * @property {{ loss?: string, reward?: string }} headlines
 * @property {string} score The key that rollouts are sorted by, if any.
 * @property {string} axis
 * @property {Record<string, string>} axes
 * @property {string[]} histograms
 * @property {string[]} files
 * @property {string[]} texts
 * @property {string[]} labels Those of the texts that are short, and the shard.
 * @property {string[]} groupings The keys that rows can be grouped by.
 * @property {string} prompt The key that names a rollout's prompt, if any.
 * @property {string} [category] The key that a report's sample of rollouts is grouped by.
 */
/** @typedef {{ first: number, previous?: number | null, step: number, next?: number | null, last: number }} Place */
/**
 * @typedef {object} Value
 * @property {Numeric | null} last
 * @property {Numeric} last_step
 * @property {Numeric | null} best
 * @property {Numeric | null} best_step
 * @property {"min" | "max" | null} goal
 * @property {Numeric[] | null} range Of the shards' last values, if they have none together.
 * @property {{ step: Numeric } | null} [ahead]
 */
/**
 * @typedef {object} Attempt
 * @property {string} status
 * @property {number | null} started
 * @property {number | null} ended
 * @property {{ type: string, message: string, traceback: string } | null} error
 */
/** @typedef {{ time: number, step: Numeric | null, level: string, title: string, text: string, shard: string | null }} Alert */
/** @typedef {{ tag: string, count: number, mean: Numeric | null }} RowGroup */
/** @typedef {{ id: string, step: number, values: Fields, gists: string[], group: RowGroup | null }} Preview */
/** @typedef {{ key: string, start: number, seconds: number, step: number, task: string }} Span */
/** @typedef {{ start: number, seconds: number, step: number, stack: string, shard: string | null }} Stall */
/** @typedef {{ counts: number[], edges: number[], nan?: number, posinf?: number, neginf?: number }} Bins */
/**
 * @typedef {object} Answers
 * @property {{ watched: Record<string, Status>, listed: string, title?: string, runs?: [string, number, number][] }} runs
 * @property {{ settings: Record<string, string>, entries: string[], groups: [string, string[]][], methods: Record<string, string> }} legend
 * @property {{ config: Record<string, string>, values: Record<string, Value>, status: string, alerts: number, step: Numeric | null, time: number | null }} table
 * @property {{ config: Fields, summary: Fields, attempts: Attempt[], alerts: Alert[], streams: string[], shards: string[] }} run
 * @property {Keys} keys
 * @property {Chart} curves
 * @property {Chart} groups
 * @property {{ marks: Mark[], dropped: number }} marks
 * @property {{ place: Place, rows: Preview[], total: number | null, notes: string[], start?: number, all_steps?: boolean }} rows
 * @property {Answers["rows"]} sample
 * @property {{ row: Fields, tags: Record<string, string>, files: Record<string, string> }} row
 * @property {{ place: Place, total: number, items: { value: unknown, caption: unknown, time: unknown, shard: string | null, files: Record<string, string> }[] }} media
 * @property {{ place: Place, total: number, items: Bins[], steps: number[], edges: number[], shares: number[][], count: number }} histogram
 * @property {{ type: string, content: string }} file
 * @property {{ place: Place, lanes: { shard: string | null, spans: Span[] }[], stalls: Stall[], longest: { step: number, seconds: number }[], notes: string[] }} timeline
 */

export {};
