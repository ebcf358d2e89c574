// The operator's calls to the gateway.

import { Session } from "../session.js";

const STORED = `guild:${location.pathname}`;

/** Keeps its token apart from the chat page's, so that neither page acts with the other's. */
class OperatorSession extends Session {
  get credential() {
    return sessionStorage.getItem(STORED) ?? "";
  }

  set credential(value) {
    sessionStorage.setItem(STORED, value);
  }
}

export const session = new OperatorSession();

/** A query string of the parameters that have a value. */
export const query = (parameters) =>
  String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));

export const read = (path, parameters = {}) => session.call("GET", `console/${path}?${query(parameters)}`);
export const post = (path, body) => session.call("POST", `console/${path}`, body);
