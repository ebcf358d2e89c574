// Turns picked files into the parts of a message, and parts into what is shown.

import { element } from "../dom.js";

const INLINE_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/i;
/** Of a message's limit, this much is left for its text, the files' names and the JSON around them. */
const RESERVED_BYTES = 4096;

export const nameOf = ({ type, alt, name }) => alt || name || (type === "image" ? "Image" : "File");

/** How many more bytes of files fit beside these parts. In a `data:` URL, three bytes take four. */
export function roomBeside(parts, maxMessageBytes) {
  const taken = parts.reduce((sum, part) => sum + part.url.length, 0);
  return Math.max(0, Math.floor(((maxMessageBytes - RESERVED_BYTES - taken) * 3) / 4));
}

/** A size is rounded up and a limit down, so that one which is over the other also reads so. */
export function inWords(bytes, round) {
  if (bytes >= 1e6) return `${round(bytes / 1e4) / 100} MB`;
  return bytes >= 1e3 ? `${round(bytes / 1e3)} kB` : `${bytes} bytes`;
}

export async function partOf(file) {
  const reader = new FileReader();
  const url = await new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
  if (file.type.startsWith("image/")) return { type: "image", url, alt: file.name };
  return { type: "file", url, name: file.name, media_type: file.type || undefined };
}

export function attachment(part) {
  const [{ type, url }, name] = [part, nameOf(part)];
  const figure = (...children) => element("figure", { className: "attachment" }, ...children);
  const caption = (...children) => element("figcaption", { dir: "auto" }, ...children);
  if (type === "image" && INLINE_IMAGE.test(url)) return figure(element("img", { src: url, alt: name }), caption(name));
  if (/^https?:\/\//i.test(url)) {
    return figure(caption(element("a", { href: url, target: "_blank", rel: "noopener noreferrer nofollow" }, name)));
  }
  // Its own media type is dropped, so that the browser can only save it, and never run it.
  const data = /^data:[^,]*?((?:;base64)?,.*)$/is.exec(url);
  if (data)
    return figure(caption(element("a", { href: `data:application/octet-stream${data[1]}`, download: name }, name)));
  return figure(caption(name), url ? "" : element("small", {}, "Delivered, but too large to keep in this chat."));
}
