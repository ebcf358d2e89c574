// Calls the gateway as the signed-in user. Addresses are relative, so it works wherever it is mounted.

const STORED = `guild:${new URL(".", location.href).pathname}`;
/** A call is given up after this long, plus the time that its body takes on a slow link. */
const PATIENCE_MS = 20_000;
const SLOW_BYTES_PER_MS = 20;

export class Problem extends Error {
  constructor({ status = 0, code = "", detail }) {
    super(detail);
    this.status = status;
    this.code = code;
  }

  /** Whether the same request may well succeed in a moment. */
  get passing() {
    return this.status === 0 || this.status >= 500 || this.code === "rate_limited";
  }
}

/** Waits longer after each failure, with jitter, so that a restarted gateway is not stormed. */
export function backOff(failures) {
  const longest = Math.min(250 * 2 ** failures, 8000);
  return new Promise((resolve) => setTimeout(resolve, longest * (0.5 + Math.random() / 2)));
}

export class Session {
  /** "token", "development" or "host", once `about` has answered. */
  kind = null;
  /** Once this is set, the gateway refuses any call that would act for another user. */
  user = null;

  /** The token, or the name in development. Each tab has its own, which ends with the tab. */
  get credential() {
    return sessionStorage.getItem(STORED) ?? "";
  }

  set credential(value) {
    sessionStorage.setItem(STORED, value);
  }

  async about() {
    const about = await this.call("GET", "about");
    this.kind = about.sign_in;
    return about;
  }

  /** Resolves with the answer's JSON, and rejects with a `Problem`. */
  async call(method, path, body, headers) {
    const response = await this.request(method, path, body, headers);
    return response.status === 204 ? null : response.json().catch(unreachable);
  }

  /** For calls that are safe to repeat: rides out a restart of the gateway. */
  async insist(method, path, body, headers) {
    for (let failures = 0; ; failures++) {
      try {
        return await this.call(method, path, body, headers);
      } catch (problem) {
        if (!problem.passing || failures === 6) throw problem;
        await backOff(failures);
      }
    }
  }

  /** Like `call`, but resolves with the response as soon as it begins. */
  async request(method, path, data, given = {}) {
    const [headers, body] = [{ ...given }, data && JSON.stringify(data)];
    if (this.kind === "token") headers.Authorization = `Bearer ${this.credential}`;
    if (this.user) headers["Guild-User"] = encodeURIComponent(this.user);
    if (body) headers["Content-Type"] = "application/json";
    const signal = AbortSignal.timeout(PATIENCE_MS + Math.ceil((body?.length ?? 0) / SLOW_BYTES_PER_MS));
    const response = await fetch(this.#address(path), { method, headers, body, signal }).catch(unreachable);
    if (response.ok) return response;
    const told = await response.json().catch(() => null);
    throw new Problem({ status: response.status, detail: `The gateway answered ${response.status}.`, ...told });
  }

  socket(cursor) {
    const address = this.#address("v1/ws");
    address.protocol = address.protocol.replace("http", "ws");
    if (cursor) address.searchParams.set("after", cursor);
    return new WebSocket(address, this.kind === "token" ? ["guild", `bearer.${this.credential}`] : ["guild"]);
  }

  #address(path) {
    const address = new URL(path, location.href);
    if (this.kind === "development") address.searchParams.set("user", this.credential);
    return address;
  }
}

function unreachable(error) {
  throw new Problem({
    detail: `The gateway ${error.name === "TimeoutError" ? "does not answer" : "cannot be reached"}.`,
  });
}
