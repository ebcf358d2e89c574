import { InvalidValue } from "./errors.js";

const UNITS = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

/** A length of time with its unit, such as `"500ms"`, `"30s"` or `"7d"`. */
export type Duration = `${number}${keyof typeof UNITS}`;

/** As everywhere in Guild, a bare number counts seconds. */
export function milliseconds(duration: Duration): number {
  const [, amount, unit = "s"] = /^(\d+\.?\d*|\.\d+)(ms|s|m|h|d)?$/.exec(duration) ?? [];
  if (!amount) throw new InvalidValue(`${duration} is not a duration. Write one such as 500ms, 30s or 7d.`);
  return Number(amount) * UNITS[unit as keyof typeof UNITS];
}
