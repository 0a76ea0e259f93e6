// Small pieces that several pages show.

import { messageOf, query, session } from "./api.js";
import { byId, h } from "./dom.js";
import { dateTime, relative, viewerZone } from "./format.js";

/** @type {Record<string, string[]>} */
const TONES = {
  good: ["succeeded", "scheduled", "live"],
  bad: ["failed", "timed_out", "lost", "invalid", "failing"],
  warn: ["missed", "overdue", "suspended", "blocked", "behind", "polling", "draining"],
  busy: ["running"],
};

/**
 * The class that colours a run's status or a job's state.
 * @param {string} word @returns {string}
 */
export function tone(word) {
  return Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "idle";
}

/** @param {string} word @returns {HTMLElement} */
export function badge(word) {
  return h("span", { class: `badge ${tone(word)}` }, word.replace("_", " "));
}

/**
 * The one word that says most about a job.
 * @param {Pick<JobSummary, "state" | "overdue" | "failures_in_a_row" | "problem">} job @returns {string}
 */
export function condition({ state, overdue, failures_in_a_row, problem }) {
  if (!["scheduled", "manual"].includes(state)) return state;
  if (overdue) return "overdue";
  if (failures_in_a_row > 0) return "failing";
  return problem?.startsWith("no live node") ? "blocked" : state;
}

/** @param {string | number | null} time @param {(time: string | number) => string} [format] @returns {HTMLElement} */
export function when(time, format = relative) {
  if (time === null) return h("span", { class: "muted" }, "–");
  return h(
    "time",
    { datetime: new Date(time).toISOString(), title: `${dateTime(time)} (${viewerZone})` },
    format(time),
  );
}

/** @param {number} id @param {string} name @returns {HTMLElement} */
export function jobLink(id, name) {
  return h("a", { href: `#/jobs/${id}`, class: "name", title: name }, name);
}

/** @param {string} title @param {Child} aside @param {...Child} body @returns {HTMLElement} */
export function card(title, aside, ...body) {
  const header = h("header", {}, h("h2", {}, title), h("div", { class: "aside" }, aside));
  return h("section", { class: "card", "data-key": title, "aria-label": title }, header, body);
}

/** @param {string} title @param {...Child} help @returns {HTMLElement} */
export function empty(title, ...help) {
  return h("div", { class: "empty" }, h("strong", {}, title), h("div", {}, help));
}

/** @param {string} toneName @param {...Child} content @returns {HTMLElement} */
export function notice(toneName, ...content) {
  return h("div", { class: `notice ${toneName}` }, content);
}

/** @param {string} label @param {Child} value @param {Child} note @param {string} [toneName] @returns {HTMLElement} */
export function tile(label, value, note, toneName = "") {
  const parts = [h("span", {}, label), h("strong", {}, value), h("small", {}, note)];
  return h("div", { class: `card tile ${toneName}` }, parts);
}

/**
 * Leaves out those without a value.
 * @param {[string, Child][]} pairs @returns {HTMLElement}
 */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== null && value !== undefined && value !== false);
  return h(
    "dl",
    { class: "facts" },
    known.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]),
  );
}

/** @param {string} text @param {string} [toneName] @returns {HTMLElement} */
export function code(text, toneName = "") {
  return h("pre", { class: toneName, tabindex: 0 }, text);
}

/** @param {string} name @param {string[]} headings @param {Child} rows @returns {HTMLElement} */
export function table(name, headings, rows) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      headings.map((heading) => h("th", { scope: "col" }, heading)),
    ),
  );
  return h("table", { class: name }, head, h("tbody", {}, rows));
}

/**
 * Links that set one parameter of the page.
 * @param {string} path @param {Record<string, string>} parameters @param {string} name @param {[string, string][]} choices
 * @returns {HTMLElement}
 */
export function chips(path, parameters, name, choices) {
  const links = choices.map(([value, label]) => {
    const href = path + query({ ...parameters, after: null, before: null, [name]: value });
    return h("a", { href, "aria-current": (parameters[name] ?? "") === value && "true" }, label);
  });
  return h("nav", { class: "chips", "aria-label": `Filter by ${name}` }, links);
}

/**
 * @param {string} path @param {Record<string, string>} parameters @param {string} cursor
 * @param {string | number | null} next @returns {Child}
 */
export function pager(path, parameters, cursor, next) {
  const onclick = (/** @type {Event} */ event) =>
    /** @type {Element} */ (event.target).closest(".card, body")?.scrollIntoView();
  const link = (/** @type {string} */ label, /** @type {unknown} */ value) =>
    h(
      "a",
      { class: "button", "data-key": label, onclick, href: path + query({ ...parameters, [cursor]: value }) },
      label,
    );
  const links = [cursor in parameters && link("First page", null), next !== null && link("Next page", next)];
  return links.some(Boolean) && h("nav", { class: "pager", "aria-label": "Paging" }, links);
}

/** @param {string} text @param {string} [toneName] */
export function toast(text, toneName = "good") {
  const shown = byId("toasts").appendChild(notice(toneName, text));
  setTimeout(() => shown.remove(), toneName === "bad" ? 12000 : 4000);
}

const underWay = new Set();

/**
 * A button that acts, once for a double click, and then refreshes the page. A read-only token gets none.
 * @param {string} label @param {() => Promise<string | undefined>} act Returns what to tell the viewer.
 * @param {string} [style] @returns {Child}
 */
export function action(label, act, style = "") {
  const onclick = async (/** @type {Event} */ event) => {
    if (underWay.has(label) || (event instanceof MouseEvent && event.detail > 1)) return;
    underWay.add(label);
    try {
      const told = await act();
      if (told) toast(told);
    } catch (error) {
      toast(messageOf(error), "bad");
    }
    underWay.delete(label);
    dispatchEvent(new Event("acted"));
  };
  return !session.read_only && h("button", { type: "button", class: style, onclick }, label);
}

/** @param {string} label @param {string} href @param {string} [style] @returns {Child} */
export function editLink(label, href, style = "") {
  return !session.read_only && h("a", { class: `button ${style}`, href }, label);
}
