import { createHash } from "node:crypto";

/** A deterministic random number generator. */
export class Random {
  readonly #seed: string;
  #drawCount = 0;

  constructor(seed: string) {
    this.#seed = seed;
  }

  /** Returns a number in [0, 1). */
  nextFraction(): number {
    return (
      createHash("sha256")
        .update(`${this.#seed} ${this.#drawCount++}`)
        .digest()
        .readUInt32BE() /
      2 ** 32
    );
  }

  nextInteger(end: number): number {
    return Math.floor(this.nextFraction() * end);
  }

  nextBoolean(probability: number): boolean {
    return this.nextFraction() < probability;
  }

  pick<Item>(items: readonly Item[]): Item {
    return items[this.nextInteger(items.length)] as Item;
  }

  shuffle<Item>(items: readonly Item[]): Item[] {
    const remaining = [...items];
    return items.flatMap(() => remaining.splice(this.nextInteger(remaining.length), 1));
  }
}
