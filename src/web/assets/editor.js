// Creating and editing a job. The form is built once, so that no update disturbs what is being typed.

import { ApiError, get, messageOf, send, session } from "./api.js";
import { h, update } from "./dom.js";
import { Control, KINDS, SCHEDULES, sections } from "./fields.js";
import { dateTime, relative, valueText } from "./format.js";
import { statement } from "./sql.js";
import { card, code, empty, facts, notice, toast } from "./widgets.js";

const TIMING = ["cron_expr", "every", "run_at", "timezone", "starts_at", "ends_at"];

class Editor {
  /** @param {Choices} choices @param {Job} [job] */
  constructor(choices, job) {
    this.choices = choices;
    this.job = job;
    /** @type {Record<string, Control>} */
    this.controls = {};
    this.modes = Object.keys(SCHEDULES).map((value) =>
      h("input", { type: "radio", name: "mode", value, checked: value === "cron_expr" }),
    );
    this.notice = h("div", { role: "alert", tabindex: -1 });
    this.preview = h("div", { id: "preview" });
    this.sql = code("");
    this.submit = h("button", { class: "primary" }, job ? "Save" : "Create job");
    /** The draft whose preview was last asked for. */
    this.previewed = "";
    /** @type {Promise<Preview | ApiError> | undefined} */
    this.answer = undefined;

    const cards = Object.entries(sections(choices)).map(([title, fields]) => this.section(title, fields));
    const cancel = h("a", { class: "button", href: job ? `#/jobs/${job.id}` : "#/jobs" }, "Cancel");
    const side = [
      card("Next slots", null, this.preview),
      card("The same in SQL", null, this.sql),
      h("div", { class: "actions" }, this.submit, cancel),
    ];
    this.form = h(
      "form",
      {
        class: "editor columns",
        "data-kept": true,
        oninput: (event) => this.typed(event),
        onsubmit: (event) => this.save(event),
      },
      h("div", { class: "stack" }, this.notice, cards),
      h("div", { class: "stack side" }, side),
    );
    // The browser cannot point at a field in a closed section, and would refuse in silence.
    this.form.addEventListener("invalid", (event) => reveal(/** @type {Element} */ (event.target)), true);
    if (job) this.store(job);
    this.refresh();
  }

  /** @param {string} title @param {Field[]} fields @returns {HTMLElement} */
  section(title, fields) {
    for (const field of fields) this.controls[field.name] = new Control(field);
    const grid = h(
      "div",
      { class: "fields" },
      fields.map((field) => this.controls[field.name].element),
    );
    if (title === "Schedule") {
      const modes = this.modes.map((radio) => h("label", {}, radio, SCHEDULES[radio.value]));
      return card(title, h("div", { class: "chips", role: "radiogroup", "aria-label": "Schedule" }, modes), grid);
    }
    return title === "Job" ? card(title, null, grid) : h("details", { class: "card" }, h("summary", {}, title), grid);
  }

  /**
   * Bases the form on this version of the job, keeping what was typed.
   * @param {Job} job
   */
  store(job) {
    const rescheduled = Object.keys(SCHEDULES).some((name) => this.controls[name]?.edited);
    const mode = Object.keys(SCHEDULES).find((name) => job[name]) ?? "none";
    for (const [name, control] of Object.entries(this.controls)) control.store(job[name], control.edited);
    if (!rescheduled) for (const radio of this.modes) radio.checked = radio.value === mode;
    this.job = job;
  }

  /**
   * Only what was edited, so that the rest is never written back.
   * @returns {Record<string, unknown>}
   */
  patch() {
    const edited = Object.values(this.controls).filter((control) => control.edited);
    return Object.fromEntries(edited.map((control) => [control.field.name, control.value()]));
  }

  /** @param {Event} event */
  typed(event) {
    Object.values(this.controls)
      .find((control) => control.input === event.target)
      ?.complain("");
    this.refresh();
  }

  refresh() {
    const { kind, command, task_data } = this.controls;
    const mode = this.modes.find((radio) => radio.checked)?.value;
    for (const name of Object.keys(SCHEDULES).filter((name) => name in this.controls)) {
      const { element, input } = this.controls[name];
      element.hidden = input.disabled = name !== mode;
      input.required = true;
    }
    const [label, example] = KINDS[kind.text] ?? KINDS.sql;
    command.label.textContent = label;
    command.input.setAttribute("placeholder", example);
    command.input.required = true;
    update(command.help, kind.text === "handler" && `Live nodes have: ${this.choices.handlers.join(", ") || "none"}.`);
    const keys = this.choices.task_options.filter((option) => option.kind === kind.text);
    /** @type {[string, Child][]} */
    const meanings = [
      ["args", "The job's own parameters."],
      ...keys.map((option) => /** @type {[string, Child]} */ ([option.key, option.meaning])),
    ];
    update(task_data.help, h("details", {}, h("summary", {}, `The keys for kind ${kind.text}`), facts(meanings)));
    try {
      this.sql.textContent = statement(this.patch(), this.job);
    } catch (error) {
      this.sql.textContent = `-- ${messageOf(error)}`;
    }
    this.refreshPreview(mode !== "none");
  }

  /** @param {boolean} scheduled */
  async refreshPreview(scheduled) {
    const timing = TIMING.map((name) => this.controls[name]);
    const draft = JSON.stringify([scheduled, this.job?.version, timing.map((control) => control.text)]);
    if (draft === this.previewed) return;
    this.previewed = draft;
    const keepsPhase = !timing.slice(0, 3).some((control) => control.edited);
    const ask = async () => {
      const columns = Object.fromEntries(timing.map((control) => [control.field.name, control.value()]));
      return get("preview", { ...columns, schedule_set_at: keepsPhase ? this.job?.schedule_set_at : null });
    };
    this.answer = ask().catch((error) => error);
    const answer = await this.answer;
    if (draft !== this.previewed) return;
    for (const control of timing)
      control.complain(answer instanceof ApiError && answer.column === control.field.name ? plain(answer) : "");
    const blank = !timing.slice(0, 3).some((control) => control.text.trim());
    const unscheduled = scheduled
      ? empty("Type a schedule to see its slots")
      : empty("No slots", "It runs only when someone asks.");
    update(
      this.preview,
      answer instanceof Error
        ? empty("No preview", answer.column ? "See the marked field." : answer.message)
        : blank
          ? unscheduled
          : slots(answer),
    );
  }

  /** @param {Event} event */
  async save(event) {
    event.preventDefault();
    const { job } = this;
    this.submit.disabled = true;
    this.notice.replaceChildren();
    for (const control of Object.values(this.controls)) control.complain("");
    try {
      // The table would take a schedule that never fires.
      const answer = await this.answer;
      if (answer instanceof ApiError && this.controls[answer.column ?? ""]?.edited) throw answer;
      /** @type {Job} */
      const saved = await (job
        ? send("PATCH", `jobs/id:${job.id}`, { ...this.patch(), version: job.version })
        : send("POST", "jobs", this.patch()));
      toast(job ? "Saved." : "The job is created.");
      location.hash = `#/jobs/${saved.id}`;
      return;
    } catch (error) {
      if (job && error instanceof ApiError && error.kind === "stale_version")
        await this.catchUp(job).catch(() => this.refuse(error));
      else this.refuse(error);
    }
    this.submit.disabled = false;
  }

  /** @param {unknown} error */
  refuse(error) {
    const control = error instanceof ApiError && this.controls[error.column ?? ""];
    if (!control || control.element.hidden) return this.announce(notice("bad", messageOf(error)));
    control.complain(plain(error));
    reveal(control.element);
    control.input.focus();
  }

  /**
   * Shows what someone else changed, so that saving again is a decision.
   * @param {Job} old
   */
  async catchUp(old) {
    /** @type {Job} */
    const job = await get(`jobs/id:${old.id}`);
    const changed = [...Object.keys(this.controls), "enabled", "deleted_at"].filter(
      (name) => valueText(job[name]) !== valueText(old[name]),
    );
    const lines = changed.map((name) =>
      h(
        "li",
        {},
        h("code", {}, name),
        " is now ",
        h("code", {}, valueText(job[name])),
        this.controls[name]?.edited && ", which yours would replace",
      ),
    );
    this.store(job);
    this.refresh();
    const advice = "What you typed is still here. Save again to apply it on top.";
    this.announce(
      notice(
        "warn",
        h(
          "div",
          {},
          h("strong", {}, "Not saved: the job was changed while you edited it."),
          h("ul", {}, lines),
          advice,
        ),
      ),
    );
  }

  /** @param {HTMLElement} content */
  announce(content) {
    this.notice.replaceChildren(content);
    this.notice.focus();
  }
}

/** @param {Element} field */
function reveal(field) {
  field.closest("details")?.setAttribute("open", "");
}

/**
 * Beside its field, a message need not name the job or the column.
 * @param {unknown} error @returns {string}
 */
function plain(error) {
  return messageOf(error).replace(/^(job ".*?"|[a-z_]+): /, "");
}

/** @param {Preview} preview @returns {Child} */
function slots({ schedule, slots: times, warning }) {
  const rows = times.map(({ at, local }) => {
    const yours = !local.includes(dateTime(at)) && h("small", {}, `${dateTime(at)} in your zone`);
    return h(
      "li",
      {},
      h("div", {}, h("time", { datetime: at }, local), yours),
      h("span", { class: "muted" }, relative(at)),
    );
  });
  return [h("p", { class: "words" }, schedule), warning && notice("warn", warning), h("ul", { class: "rows" }, rows)];
}

/** @param {string} id Empty for a new job. @returns {Page} */
export function editorPage(id) {
  const title = id ? "Edit job" : "New job";
  if (session.read_only)
    return { title, show: () => empty("This token is read-only", "Sign in with PGCHIME_TOKEN to edit jobs.") };
  /** @type {Editor} */
  let editor;
  return {
    title,
    async load() {
      editor ??= new Editor(...(await Promise.all([get("choices"), id ? get(`jobs/id:${id}`) : undefined])));
    },
    show: () => [
      h("div", { class: "heading" }, h("h1", {}, editor.job ? `Edit ${editor.job.name}` : title)),
      editor.form,
    ],
  };
}
