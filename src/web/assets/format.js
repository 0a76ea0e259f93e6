// Numbers and times for people, in the viewer's zone.

import { now } from "./feed.js";

export const MINUTE = 60000;
export const viewerZone = Intl.DateTimeFormat().resolvedOptions().timeZone;

const CLOCK = /** @type {const} */ ({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const minutes = new Intl.DateTimeFormat(undefined, CLOCK);
const seconds = new Intl.DateTimeFormat(undefined, { ...CLOCK, second: "2-digit" });
const compact = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 });
const plain = new Intl.NumberFormat();

/** @param {number} value @returns {string} */
export function count(value) {
  return plain.format(value);
}

/** @param {number} value @returns {string} */
export function shortCount(value) {
  return compact.format(value);
}

/** @param {number} value @param {string} noun @returns {string} */
export function plural(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} ms @returns {string} */
export function duration(ms) {
  /** @type {[number, string, number][]} */
  const units = [
    [1, "ms", 999.5],
    [1000, "s", 90.5],
    [MINUTE, "min", 119.5],
    [60 * MINUTE, "h", 47.5],
  ];
  const [size, unit] = units.find(([size, , below]) => ms / size < below) ?? [1440 * MINUTE, "d"];
  const value = Math.max(0, ms / size);
  return `${count(value < 10 ? Math.round(value * 10) / 10 : Math.round(value))} ${unit}`;
}

/**
 * Such as `in 5 min` or `3 h ago`.
 * @param {string | number} time @returns {string}
 */
export function relative(time) {
  const ahead = new Date(time).getTime() - now();
  const away = Math.abs(ahead);
  if (away < 1000) return "now";
  const step = away < 90000 ? 1000 : MINUTE;
  const text = duration(Math.round(away / step) * step);
  return ahead > 0 ? `in ${text}` : `${text} ago`;
}

/** @param {string | number} time @returns {string} */
export function clock(time) {
  return minutes.format(new Date(time));
}

/**
 * In the form of a `datetime-local` input, with a `T`.
 * @param {string | number} time @returns {string}
 */
export function localIso(time) {
  const date = new Date(time);
  return new Date(date.getTime() - date.getTimezoneOffset() * MINUTE).toISOString().slice(0, 19);
}

/** @param {string | number} time @returns {string} */
export function dateTime(time) {
  return localIso(time).replace("T", " ");
}

/**
 * Without the date if that is today's.
 * @param {string | number} time @returns {string}
 */
export function moment(time) {
  return localIso(time).slice(0, 10) === localIso(now()).slice(0, 10) ? seconds.format(new Date(time)) : dateTime(time);
}

/**
 * So far, if it is running.
 * @param {Run} run @returns {number | null}
 */
export function runTime({ started_at, finished_at }) {
  return started_at ? (finished_at ? Date.parse(finished_at) : now()) - Date.parse(started_at) : null;
}

/** @param {unknown} value @returns {string} */
export function valueText(value) {
  return value === null || value === undefined ? "unset" : typeof value === "string" ? value : JSON.stringify(value);
}
