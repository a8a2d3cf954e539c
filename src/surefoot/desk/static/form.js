// A form made from a JSON Schema. It holds what was typed, and gives JSON text, so that no number is ever rounded.
import { json, words } from "./format.js";
import { Select } from "./parts.js";
import { html, useState } from "./ui.js";

const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
const EXAMPLES = { decimal: "12.50", "date-time": "2026-03-14T09:30:00Z", date: "2026-03-14", time: "09:30:00", duration: "PT90S" };

// "X or null" is drawn as an X that may be left empty.
function withoutNull(schema) {
  const others = schema.anyOf?.filter((each) => each.type !== "null");
  return others?.length === 1 ? { ...schema, anyOf: undefined, ...others[0] } : schema;
}
const takesNull = (schema) => schema.type === "null" || schema.anyOf?.some(takesNull);
const choicesOf = (schema) => schema.enum ?? (schema.type === "boolean" ? [true, false] : null);

function kindOf(schema) {
  if (choicesOf(schema)) return "choice";
  if (schema.properties) return "fields";
  if (["string", "integer", "number"].includes(schema.type)) return schema.type;
  return schema.type || schema.anyOf?.every((each) => each.type !== "string") ? "json" : "any";
}

// Undefined if nothing was entered. Throws if what was entered cannot be of that type.
function toJson(whole, typed, label) {
  const schema = withoutNull(whole);
  const kind = kindOf(schema);
  if (kind === "fields") {
    const fields = Object.entries(schema.properties).map(([name, field]) => [name, toJson(field, typed?.get(name), name), field]);
    if (fields.every(([, text]) => text === undefined)) return undefined;
    const members = fields.flatMap(([name, text, field]) => {
      if (text === undefined && !schema.required.includes(name)) return [];
      if (text === undefined && !takesNull(field)) throw new Error(`${name} is required.`);
      return [`${JSON.stringify(name)}:${text ?? "null"}`];
    });
    return `{${members}}`;
  }
  const text = typed?.trim();
  if (!text) return undefined;
  if (kind === "choice") return JSON.stringify(choicesOf(schema)[text]);
  if (kind === "json") return checkedJson(text, label);
  if (kind === "integer" && !/^-?(0|[1-9]\d*)$/.test(text)) throw new Error(`${label} must be a whole number, such as 1200.`);
  if ((kind === "number" || schema.format === "decimal") && !NUMBER.test(text)) throw new Error(`${label} must be a number, such as 12.50.`);
  return kind === "string" || kind === "any" ? JSON.stringify(text) : text;
}

function checkedJson(text, label) {
  try {
    JSON.parse(text);
  } catch {
    throw new Error(`${label} is not valid JSON. Text needs quotes, as in "re_123".`);
  }
  return text;
}

function Field({ schema: whole, label, typed, onInput, isOptional }) {
  const schema = withoutNull(whole);
  const kind = kindOf(schema);
  const remarks = [{ json: `JSON ${schema.type ?? ""}`.trim(), any: "text" }[kind], isOptional && "optional"].filter(Boolean);
  const caption = remarks.length ? `${label} (${remarks.join(", ")})` : label;
  if (kind === "fields") {
    return html`
      <fieldset class="fields"><legend>${caption}</legend>
        ${Object.entries(schema.properties).map(([name, field]) => html`
          <${Field} schema=${field} label=${words(name)} typed=${typed?.get(name)} isOptional=${!schema.required.includes(name) || takesNull(field)}
            onInput=${(value) => onInput(new Map(typed).set(name, value))} />`)}
      </fieldset>`;
  }
  if (kind === "choice") {
    const choices = choicesOf(schema).map((each, index) => [`${index}`, typeof each === "string" ? each : json(each)]);
    return html`<${Select} label=${caption} value=${typed ?? ""} choices=${[["", "Choose…"], ...choices]} onChange=${onInput} />`;
  }
  const placeholder = schema.default != null ? `${schema.default}` : EXAMPLES[schema.format];
  const common = { value: typed ?? "", placeholder, spellcheck: false, onInput: (event) => onInput(event.target.value) };
  const isLine = kind === "integer" || kind === "number" || schema.format;
  return html`
    <label class="field"><span>${caption}</span>
      ${isLine ? html`<input ...${common} />` : html`<textarea class=${kind === "json" ? "code" : "grows"} rows=${kind === "json" ? 3 : 1} ...${common} />`}
    </label>`;
}

// Gives the form, and a function that reads its value as `toJson` does.
export function useForm(schema, label) {
  const [typed, setTyped] = useState();
  const [raw, setRaw] = useState(null);
  const read = () => (raw === null ? toJson(schema, typed, label) : raw.trim() ? checkedJson(raw, label) : undefined);
  const toRaw = () => {
    try {
      setRaw(read() ?? "");
    } catch {
      setRaw("");
    }
  };
  const form = html`
    <div class="stack tight">
      ${raw === null
        ? html`<${Field} schema=${schema} label=${label} typed=${typed} onInput=${setTyped} />`
        : html`<label class="field"><span>${label} (JSON)</span>
            <textarea class="code" rows="3" spellcheck=${false} value=${raw} onInput=${(event) => setRaw(event.target.value)} /></label>`}
      ${kindOf(withoutNull(schema)) !== "json" && html`
        <button type="button" class="quiet aside" onClick=${raw === null ? toRaw : () => setRaw(null)}>${raw === null ? "Enter JSON" : "Use the form"}</button>`}
    </div>`;
  return [form, read];
}
