// Asks for a token, or in development for a name.

import { byId } from "./dom.js";

const PROMPTS = {
  token: { label: "Token", type: "password", hint: "Paste your access token. It is kept in this tab only." },
  development: { label: "User", type: "text", hint: "This gateway is in development mode. Pick any name." },
  host: { hint: "Sign in to this site, then continue." },
};
const NOT_A_TOKEN = "That is not a token. A token has only letters, digits, dots, dashes and underscores.";

/** Resolves once the session has something new to try. */
export function signIn(session, reason = "") {
  const { label, type, hint } = PROMPTS[session.kind];
  const [form, input] = [byId("sign-in"), byId("credential")];
  byId("sign-in-hint").textContent = hint;
  byId("sign-in-problem").textContent = reason;
  Object.assign(byId("credential-label"), { textContent: label, hidden: !label });
  Object.assign(input, { type, value: "", hidden: !label, disabled: !label });
  form.hidden = false;
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      const typed = input.value.trim();
      const credential = session.kind === "token" ? typed.replace(/^bearer\s+/i, "") : typed;
      // A header cannot carry every character that one might paste.
      if (session.kind === "token" && !/^[\w.-]+$/.test(credential)) {
        byId("sign-in-problem").textContent = NOT_A_TOKEN;
        return input.select();
      }
      session.credential = credential;
      input.value = "";
      form.hidden = true;
      resolve();
    };
  });
}
