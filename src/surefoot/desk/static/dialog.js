// A modal confirmation. Nothing is sent until its button is pressed, and a refusal is shown in place.
import { Notice } from "./parts.js";
import { html, useLayoutEffect, useRef, useState } from "./ui.js";

export function Confirm({ title, verb, isRisky, isWide, isReady = true, dismiss = "Go back", onConfirm, onClose, children }) {
  const dialog = useRef();
  const [state, setState] = useState({});
  useLayoutEffect(() => dialog.current.showModal(), []);

  async function submit(event) {
    event.preventDefault();
    if (state.isBusy || !isReady) return;
    setState({ isBusy: true });
    try {
      await onConfirm();
      dialog.current?.close();
    } catch (error) {
      setState({ error: error.message });
    }
  }

  return html`
    <dialog ref=${dialog} class=${isWide ? "wide" : null} aria-label=${title} onClose=${onClose}>
      <form class="stack" onSubmit=${submit}>
        <h2>${title}</h2>
        ${children}
        <footer>
          <${Notice}>${state.error}<//>
          <button type="button" onClick=${() => dialog.current.close()}>${dismiss}</button>
          <button class=${isRisky ? "danger" : "primary"} disabled=${state.isBusy || !isReady}>${verb}</button>
        </footer>
      </form>
    </dialog>`;
}
