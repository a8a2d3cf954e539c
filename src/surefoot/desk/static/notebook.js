// Notes that stay in this browser, one page for each run, stream and experiment.
import { download, keep, recall, useKept } from "./kept.js";
import { Notice, Panel } from "./parts.js";
import { html } from "./ui.js";

// Notes on a run or a stream belong to its store. Those from before they named one go to the first store that opens them.
function keyFor(topic, store, subject) {
  const [bare, key] = [`notes.${topic}.${subject}`, `notes.${store}.${topic}.${subject}`];
  if (!store) return bare;
  const earlier = recall("localStorage", bare);
  if (earlier && !recall("localStorage", key) && keep("localStorage", key, earlier)) keep("localStorage", bare, null);
  return key;
}

export function Notebook({ topic, store, subject, settings }) {
  const [text, setText, isSaved] = useKept("localStorage", keyFor(topic, store, subject));
  const exportNotes = () => {
    const lines = [`# ${subject}`, "", ...settings.map(([name, value]) => `- ${name}: ${value}`), "", text, ""];
    download(`surefoot-${topic}-notes.md`, "text/markdown", lines.join("\n"));
  };
  return html`
    <${Panel} title="Notebook" hint="kept in this browser" tools=${html`<button disabled=${!text} onClick=${exportNotes}>Export notes</button>`}>
      <textarea aria-label="Notes" rows="3" placeholder="What did you expect, and what did you see?" value=${text ?? ""}
        onInput=${(event) => setText(event.target.value || null)} />
      <${Notice} tone="warn">${!isSaved && "This browser will not keep the notes. Export them before you leave."}<//>
    <//>`;
}
