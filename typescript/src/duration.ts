/** A length of time with its unit, such as `"500ms"`, `"30s"` or `"7d"`. */
export type Duration = `${number}${"ms" | "s" | "m" | "h" | "d"}`;
