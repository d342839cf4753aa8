import { createHash } from "node:crypto";

export interface Random {
  /** From 0 up to, but not including, `limit`. */
  nextInteger(limit: number): number;
  pickItem<Item>(items: readonly Item[]): Item;
}

/** The same `seed` gives the same sequence. */
export function createSeededRandom(seed: number): Random {
  let drawCount = 0;
  const nextInteger = (limit: number): number =>
    createHash("sha256").update(`${seed} ${drawCount++}`).digest().readUInt32BE() % limit;
  return { nextInteger, pickItem: (items) => items[nextInteger(items.length)] as never };
}
