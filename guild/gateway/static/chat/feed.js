// Follows a user's events on a WebSocket.

import { Problem } from "../session.js";

/** After this long without a frame the gateway gets a ping. After as long again, the socket is given up. */
const SILENCE_MS = 10_000;

/**
 * Gives `take` each frame after the cursor. It resolves once `signal` is aborted, and rejects with the reason when
 * the socket fails. A stalled socket takes minutes to close, so it is abandoned without waiting for that.
 */
export function follow(session, cursor, signal, take) {
  if (signal.aborted) return Promise.resolve();
  const socket = session.socket(cursor);
  let opened = false;
  let timer;

  return new Promise((resolve, reject) => {
    const lost = () => reject(new Problem({ detail: "The connection was lost." }));
    const watch = () => {
      clearTimeout(timer);
      timer = setTimeout(() => {
        if (opened) socket.send(JSON.stringify({ kind: "ping", ref: "ping" }));
        timer = setTimeout(lost, SILENCE_MS);
      }, SILENCE_MS);
    };
    watch();
    signal.onabort = resolve;
    socket.onopen = () => (opened = true);
    socket.onclose = () => (opened ? lost() : whyRefused(session).catch(reject));
    socket.onmessage = ({ data }) => {
      const frame = JSON.parse(data);
      watch();
      if (frame.kind === "error") reject(new Problem(frame));
      else if (frame.kind !== "ok") take(frame);
    };
  }).finally(() => {
    clearTimeout(timer);
    socket.onclose = socket.onmessage = null;
    socket.close();
  });
}

/** A browser does not tell a page why a socket was refused. The event stream is refused alike, and says why. */
async function whyRefused(session) {
  await (await session.request("GET", "v1/events")).body.cancel();
  throw new Problem({
    code: "no_socket",
    detail: "The gateway answers, but no WebSocket reaches it. A proxy on the way may not pass them on.",
  });
}
