// Reads something again and again, and knows how old the last answer is.

import { Problem } from "../session.js";

const PAUSE_MS = 2000;
/** An answer that is this late counts as missing, well before its call times out. */
const GRACE_MS = 5000;

export class Poll {
  #read;
  #show;
  #report;
  #ticker = setInterval(() => this.#tell(), 1000);
  #stopped = new AbortController();
  #timer = null;
  #reading = false;
  #again = false;
  #answeredAt = null;
  #expectedAt = Date.now();
  #problem = null;

  /**
   * `show` gets each answer of `read`. `report` gets `{age, problem}` every second: the milliseconds since
   * the last answer or null, and a `Problem` while that answer should not be trusted.
   */
  constructor({ read, show, report }) {
    [this.#read, this.#show, this.#report] = [read, show, report];
    document.addEventListener("visibilitychange", () => this.now(), { signal: this.#stopped.signal });
    this.now();
  }

  stop() {
    this.#stopped.abort();
    clearInterval(this.#ticker);
    clearTimeout(this.#timer);
  }

  /** Reads at once, or right after the read that is under way. A hidden tab reads nothing. */
  async now() {
    this.#again = this.#reading;
    if (this.#reading || this.#stopped.signal.aborted || document.hidden) return;
    clearTimeout(this.#timer);
    this.#reading = true;
    this.#expectedAt = Date.now();
    const answer = await this.#read().catch((problem) => problem);
    this.#reading = false;
    if (this.#stopped.signal.aborted) return;
    const failed = answer instanceof Error;
    // A slow answer has cost Redis much, so the next call waits for longer.
    const pause = failed ? PAUSE_MS : Math.min(Math.max(PAUSE_MS, 3 * (Date.now() - this.#expectedAt)), 5 * PAUSE_MS);
    this.#expectedAt = Date.now() + pause;
    this.#timer = setTimeout(() => this.now(), this.#again ? 0 : pause);
    this.#problem = failed ? answer : null;
    if (!failed) {
      this.#show(answer);
      this.#answeredAt = Date.now();
    }
    this.#tell();
  }

  #tell() {
    const late = Date.now() > this.#expectedAt + GRACE_MS;
    const problem = this.#problem ?? (late ? new Problem({ detail: "The gateway is slow to answer." }) : null);
    this.#report({ age: this.#answeredAt && Date.now() - this.#answeredAt, problem });
  }
}
