// One dead letter: as an item of a list, and in full.

import { element } from "../dom.js";
import { fates, letterButtons } from "./actions.js";
import { between, date } from "./format.js";
import { read } from "./operator.js";
import { badge, facts, muted, name, opener, paragraph, span, terms } from "./parts.js";

export const letterParts = ({ id, reason, agent, type, error, at }, now) => [
  facts(badge(reason, "bad"), name(agent), type, span("openers", opener("Open", "letter", { id }))),
  paragraph("brief", error),
  muted(`${between(at, now)} ago`),
];

export const letterDetails = {
  unchanging: true,
  title: ({ id }) => `Dead letter ${id}`,
  read: ({ id }) => read(`dead/${encodeURIComponent(id)}`),
  actions: ({ id }, controls, tell) => (fates.get(id)?.done ? [] : letterButtons(() => [id], controls, tell)),
  draw: (letter) => [
    terms({
      At: date(letter.at),
      Instance: letter.agent,
      Conversation:
        letter.conversation_id && opener(letter.conversation_id, "trace", { conversation: letter.conversation_id }),
      User: letter.user_id,
      Reason: letter.reason,
      Attempts: String(letter.attempts),
      Error: letter.error,
      Message: letter.type,
    }),
    element("pre", {}, letter.payload),
  ],
};
