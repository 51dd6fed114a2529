// MiniLM through @huggingface/transformers: node embed.mjs MODEL_FOLDER TEXTS ANSWERS
// Each line of TEXTS is a batch, with tabs between its texts. It prints the milliseconds that they took.
import { readFileSync, writeFileSync } from "node:fs";
import { pipeline } from "@huggingface/transformers";

const [folder, texts, answers] = process.argv.slice(2);
const embed = await pipeline("feature-extraction", folder, { dtype: "fp32", local_files_only: true });
const batches = readFileSync(texts, "utf8").trim().split("\n");
const made = [];
const started = performance.now();
for (const batch of batches) {
  made.push((await embed(batch.split("\t"), { pooling: "mean", normalize: true })).data);
}
console.log(performance.now() - started);
writeFileSync(answers, Buffer.concat(made.map((each) => Buffer.from(each.buffer))));
