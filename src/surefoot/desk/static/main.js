// The frame around every view: navigation, theme and the token.
import { connection, get, setToken } from "./api.js";
import { useKept } from "./kept.js";
import { Badge, Empty, Notice, Pending } from "./parts.js";
import { link, useRoute } from "./route.js";
import { About, html, render, useErrorBoundary, useLayoutEffect, useRef, useState } from "./ui.js";

// Each view is loaded when it is first opened. Its tab comes second.
const VIEWS = new Map([["overview", "overview"], ["runs", "runs"], ["run", "runs"], ["streams", "streams"], ["stream", "streams"], ["lab", "lab"]]);
const TABS = [["overview", "Overview"], ["runs", "Runs"], ["streams", "State"], ["lab", "Lab"]];
const ICON = new URL("icon.svg", import.meta.url).href;

function View({ view, parameters }) {
  const [loaded, setLoaded] = useState({});
  const [fault] = useErrorBoundary();
  useLayoutEffect(() => {
    if (VIEWS.has(view)) import(`./${view}.js`).then(setLoaded, () => setLoaded({ error: "The page did not load. Reload." }));
  }, []);
  if (!VIEWS.has(view)) return html`<${Empty} title="There is no such page"><a href=${link("runs")}>See the runs</a><//>`;
  if (fault) return html`<${Notice}>This view could not be drawn: ${fault.message}<//>`;
  return loaded.default ? html`<${loaded.default} parameters=${parameters} />` : html`<${Pending} error=${loaded.error} />`;
}

function Theme() {
  const [chosen, choose] = useKept("localStorage", "theme");
  const next = { null: "dark", dark: "light", light: null }[chosen];
  useLayoutEffect(() => void (document.documentElement.style.colorScheme = chosen ?? ""), [chosen]);
  return html`
    <button class="quiet theme" title="Change the theme" aria-label="Theme: ${chosen ?? "system"}" onClick=${() => choose(next)}>
      <i /><span class="wide-only">${chosen ?? "system"}</span>
    </button>`;
}

function TokenForm({ onGiven, wasWrong }) {
  const submit = (event) => {
    event.preventDefault();
    setToken(event.target.elements.token.value.trim());
    onGiven();
  };
  return html`
    <form class="panel gate" onSubmit=${submit}>
      <h1>This desk needs its token</h1>
      <p class="hint">Whoever started the desk chose it. It is kept until this tab closes.</p>
      <label class="field"><span>Token</span><input name="token" type="password" pattern="\\s*[!-~]+\\s*" required autofocus /></label>
      <${Notice}>${wasWrong && "That is not the token."}<//>
      <button class="primary">Open the desk</button>
    </form>`;
}

function Desk() {
  const { view, parameters } = useRoute();
  const [about, setAbout] = useState({ read_only: true });
  const ask = (hasNewToken) => get("view/desk").then(setAbout, (error) => {
    if (error.status === 401) return setAbout({ read_only: true, isLocked: true, wasWrong: hasNewToken });
    setTimeout(() => ask(hasNewToken), 2000);
  });
  const main = useRef();
  const place = JSON.stringify(["run", "stream"].includes(view) ? [view, parameters.id, parameters.name, parameters.tenant] : [view]);
  const first = useRef(place);
  useLayoutEffect(() => {
    connection.addEventListener("unauthorized", () => setAbout((old) => (old.isLocked ? old : { read_only: true, isLocked: true })));
    connection.addEventListener("reconnected", () => ask(false));
    ask(false);
  }, []);
  useLayoutEffect(() => {
    if (place === first.current) return;
    first.current = null;
    if (!main.current.contains(document.activeElement)) main.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [place]);
  return html`
    <header class="top">
      <a class="brand" href=${link("overview")} aria-label="Surefoot"><img src=${ICON} alt="" width="24" height="24" /><span class="wide-only">Surefoot</span></a>
      <nav aria-label="Views">
        ${TABS.map(([tab, name]) => html`<a href=${link(tab)} aria-current=${VIEWS.get(view) === tab ? "page" : null}>${name}</a>`)}
      </nav>
      <span class="store wide-only">${about.store}</span>
      ${about.store && about.read_only && html`<${Badge} state="read-only" />`}
      <${Theme} />
    </header>
    <main ref=${main} tabindex="-1">
      <${About.Provider} value=${about}>
        ${about.isLocked
          ? html`<${TokenForm} wasWrong=${about.wasWrong} onGiven=${() => ask(true)} />`
          : html`<${View} key=${place} view=${view} parameters=${parameters} />`}
      <//>
    </main>`;
}

history.scrollRestoration = "manual"; // rows arrive after the browser would have scrolled; see useReturnPoint
render(html`<${Desk} />`, document.getElementById("desk"));
