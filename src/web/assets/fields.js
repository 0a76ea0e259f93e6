// The editor's fields: one for each column that people write.

import { ApiError, messageOf, parseJson } from "./api.js";
import { h } from "./dom.js";
import { localIso, viewerZone } from "./format.js";

/**
 * What `command` is for each kind, and an example.
 * @type {Record<string, [string, string]>}
 */
export const KINDS = {
  sql: ["SQL", "VACUUM ANALYZE events"],
  http: ["URL", "https://example.com/hooks/nightly"],
  shell: ["Command line", "pg_dump app > /backups/app.sql"],
  handler: ["Handler name", "send-digest"],
  agent: ["Instruction", "Summarise yesterday's failed runs."],
};

/**
 * The columns of which a job has at most one.
 * @type {Record<string, string>}
 */
export const SCHEDULES = { cron_expr: "Cron", every: "Interval", run_at: "Once", none: "On demand" };

const YOUR_TIME = `In your zone, ${viewerZone}.`;

/** @param {Choices} choices @returns {Record<string, Field[]>} */
export function sections(choices) {
  return {
    Job: [
      { name: "name", label: "Name", placeholder: "nightly-vacuum" },
      { name: "kind", label: "Kind", options: Object.keys(KINDS) },
      { name: "description", label: "Description", type: "lines" },
      { name: "command", label: "Command", type: "lines" },
      { name: "task_data", label: "Options, as JSON", type: "json", placeholder: '{"args": {"days": 30}}' },
    ],
    Schedule: [
      {
        name: "cron_expr",
        label: "Cron expression",
        placeholder: "30 2 * * *",
        help: "minute hour day month weekday, or a macro such as @daily.",
      },
      { name: "every", label: "Every", placeholder: "5 minutes", help: "Such as 90s, 5 minutes or 1h30m." },
      { name: "run_at", label: "Run at", type: "time", help: YOUR_TIME },
      { name: "timezone", label: "Time zone", placeholder: "UTC", suggestions: Intl.supportedValuesOf("timeZone") },
    ],
    "Failures and retries": [
      { name: "timeout", label: "Timeout", help: "Unset means none, but 1 minute for http and 10 for agent." },
      { name: "on_crash", label: "When its node dies", options: ["retry", "fail"] },
      { name: "max_attempts", label: "Attempts", type: "number", placeholder: "1" },
      { name: "retry_backoff", label: "First backoff", placeholder: "10s", help: "It doubles, up to an hour." },
      { name: "suspend_after", label: "Suspend after failures in a row", type: "number", placeholder: "never" },
      { name: "suspend_for", label: "Suspend for", placeholder: "5m" },
      { name: "repair_window", label: "Repair window", help: "Slots this recent that had no success run again." },
    ],
    "Overlap and timing": [
      { name: "max_instances", label: "Slots in progress at once", type: "number", placeholder: "1" },
      { name: "overlap", label: "At that limit", options: ["queue", "skip", "replace"] },
      { name: "catch_up", label: "Of several waiting slots, run", options: ["latest", "all"] },
      { name: "misfire_grace", label: "Miss a slot later than", placeholder: "no limit" },
      { name: "jitter", label: "Jitter", placeholder: "0s" },
      { name: "on_change", label: "An edit lets a run", options: ["finish", "cancel"] },
      { name: "starts_at", label: "Starts at", type: "time", help: YOUR_TIME },
      { name: "ends_at", label: "Ends at", type: "time", help: YOUR_TIME },
    ],
    "Placement and lifetime": [
      { name: "shards", label: "Shards", type: "number", placeholder: "1" },
      { name: "concurrency_group", label: "Concurrency group", suggestions: choices.concurrency_groups },
      { name: "run_on", label: "Only on nodes with the label", suggestions: choices.labels },
      { name: "owner", label: "Owner", help: "The role whose rights the job has." },
      { name: "delete_after", label: "Remove a finished one-shot after", placeholder: "never" },
    ],
  };
}

/** A field's control, with its label, help and complaint. */
export class Control {
  /** @param {Field} field */
  constructor(field) {
    const { name, type, options, suggestions, placeholder } = field;
    const shared = {
      id: name,
      name,
      placeholder,
      spellcheck: "false",
      autocomplete: "off",
      autocapitalize: "off",
      "aria-describedby": `${name}-complaint ${name}-help`,
    };
    const list =
      suggestions &&
      h(
        "datalist",
        { id: `${name}-list` },
        suggestions.map((value) => h("option", { value })),
      );
    const typed = type === "time" ? { type: "datetime-local", step: 1 } : { type: type ?? "text", list: list?.id };
    this.field = field;
    this.input = options
      ? h(
          "select",
          shared,
          options.map((option) => h("option", {}, option)),
        )
      : type === "lines" || type === "json"
        ? h("textarea", shared)
        : h("input", { ...shared, ...typed });
    this.label = h("span", {}, field.label);
    this.help = h("div", { id: `${name}-help`, class: "help" }, field.help);
    this.complaint = h("p", { id: `${name}-complaint`, class: "complaint", role: "alert" });
    const label = h("label", { for: name }, this.label, h("code", {}, name));
    this.element = h("div", { class: `field ${type ?? ""}` }, label, this.input, list, this.complaint, this.help);
    /** Its text as the stored job has it. */
    this.stored = this.text;
  }

  /**
   * A hidden control counts as blank.
   * @returns {string}
   */
  get text() {
    return this.element.hidden ? "" : this.input.value;
  }

  /** @returns {boolean} */
  get edited() {
    return this.text !== this.stored;
  }

  /**
   * Takes a column's stored value, and shows it unless `keepTyped`.
   * @param {unknown} value @param {boolean} keepTyped
   */
  store(value, keepTyped) {
    const typed = this.input.value;
    const { type } = this.field;
    const json = type === "json" && JSON.stringify(value, null, 2).replace(/^\{\}$/, "");
    this.input.value =
      value === null ? "" : type === "time" ? localIso(String(value)) : json === false ? String(value) : json;
    // Read back, because controls tidy line ends and times.
    this.stored = this.input.value;
    if (keepTyped) this.input.value = typed;
  }

  /**
   * What to send.
   * @returns {unknown}
   */
  value() {
    const { text, field } = this;
    if (!text.trim()) return null;
    if (field.type === "number") return Number(text);
    try {
      return field.type === "time" ? new Date(text).toISOString() : field.type === "json" ? parseJson(text) : text;
    } catch (error) {
      throw new ApiError({ error: messageOf(error), column: field.name });
    }
  }

  /** @param {string} text Empty when all is well. */
  complain(text) {
    if (this.complaint.textContent !== text) this.complaint.textContent = text;
    this.input.setAttribute("aria-invalid", String(text !== ""));
  }
}
