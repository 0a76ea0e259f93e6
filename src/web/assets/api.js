// Calls to the JSON API. Paths are relative, so they work under any prefix.

export class ApiError extends Error {
  /** @param {{error: string, hint?: string, kind?: string, column?: string}} problem */
  constructor({ error, hint, kind, column }) {
    super(hint ? `${error.replace(/\.$/, "")}. ${hint}` : error);
    this.kind = kind;
    this.column = column;
  }
}

export const session = { read_only: true };

/**
 * A number that a double would round keeps its digits, so that editing `task_data` never alters it.
 * @param {string} text @returns {any}
 */
export function parseJson(text) {
  /** @param {string} _key @param {unknown} value @param {{source?: string}} [context] */
  const exact = (_key, value, context) =>
    typeof value === "number" && context?.source && context.source !== String(value) && JSON.rawJSON
      ? JSON.rawJSON(context.source)
      : value;
  return JSON.parse(text, exact);
}

/**
 * Leaves out what is unset.
 * @param {Record<string, unknown>} parameters @returns {string}
 */
export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return given.length ? `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : "";
}

/** @param {string} path @param {RequestInit} options @returns {Promise<Response>} */
export async function request(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new ApiError({ error: "The node does not answer." });
  });
  if (response.ok) return response;
  // The page itself asks for the token. A form that is being edited stays, so that nothing typed is lost.
  if (response.status === 401 && !document.querySelector("form.editor")) location.reload();
  throw new ApiError(
    await response.json().catch(() => ({ error: `The server answered with status ${response.status}.` })),
  );
}

/** @param {string} method @param {string} path @param {object} [body] @returns {Promise<any>} */
export async function send(method, path, body) {
  const options = { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  return parseJson(await (await request(path, options)).text());
}

/** @param {string} path @param {Record<string, unknown>} [parameters] @returns {Promise<any>} */
export function get(path, parameters = {}) {
  return send("GET", path + query(parameters));
}

/** @param {unknown} error @returns {string} */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
