// Runs model.onnx on the inputs that feeds.json lists, and writes outputs.json.
import { readFileSync, writeFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync("model.onnx"));
const runs = [];
for (const inputs of JSON.parse(readFileSync("feeds.json"))) {
  const feeds = {};
  for (const { name, file, shape } of inputs) {
    const values = new Float32Array(new Uint8Array(readFileSync(file)).buffer);
    feeds[name] = new ort.Tensor("float32", values, shape);
  }
  const outputs = await session.run(feeds);
  const read = ({ data, dims }) => ({ values: Array.from(data, Number), shape: dims });
  runs.push(session.outputNames.map((name) => read(outputs[name])));
}
writeFileSync("outputs.json", JSON.stringify(runs));
