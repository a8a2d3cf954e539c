// Search, tenant and paging, for the lists of runs and of streams.
import { keep, recall } from "./kept.js";
import { TenantChoice } from "./parts.js";
import { amend, current, link } from "./route.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

const TYPING_MS = 200;
export const FIRST_PAGE = { page: null, earlier: null };

export function Narrow({ view, parameters, tenants, placeholder }) {
  const [typed, setTyped] = useState(null);
  const timer = useRef();
  useEffect(() => () => clearTimeout(timer.current), []);
  // From the address as it is now: what was drawn may be older than the last choice.
  function narrow(change) {
    if (current().view === view) amend(view, { ...current().parameters, ...FIRST_PAGE, ...change });
  }
  function type({ target: { value } }) {
    setTyped(value);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      narrow({ search: value });
      setTyped(null);
    }, TYPING_MS);
  }
  return html`
    <div class="narrow" role="search">
      <input type="search" aria-label="Search" placeholder=${placeholder} maxlength="512" value=${typed ?? parameters.search ?? ""} onInput=${type} />
      <${TenantChoice} tenant=${parameters.tenant} tenants=${tenants} onChange=${(tenant) => narrow({ tenant })} />
    </div>`;
}

// A cursor leads only forward, so the address keeps those of the earlier pages.
export function Pager({ view, parameters, next }) {
  const { page } = parameters;
  const earlier = parameters.earlier?.split(",") ?? [];
  const to = (label, page, earlier) => html`<a class="button" href=${link(view, { ...parameters, page, earlier: earlier.join() })}>${label}</a>`;
  return (next || page) && html`
    <nav class="pager" aria-label="Pages">
      ${earlier.length > 0 && to("First page", null, [])}
      ${page && to("Previous page", earlier.at(-1), earlier.slice(0, -1))}
      ${next && to("Next page", next, page ? [...earlier, page] : [])}
    </nav>`;
}

// Remembers a list's address and how far it was scrolled, and goes back there once its rows are drawn again.
export function useReturnPoint(view, isDrawn) {
  const address = location.hash;
  useLayoutEffect(() => {
    if (!isDrawn) return;
    const last = recall("sessionStorage", `list.${view}`);
    scrollTo(0, last?.address === address ? last.top : 0);
    const note = () => location.hash === address && keep("sessionStorage", `list.${view}`, { address, top: scrollY });
    note();
    const moves = ["scroll", "click"]; // a scroll is reported a frame later, and a click may have left by then
    moves.forEach((name) => addEventListener(name, note));
    return () => moves.forEach((name) => removeEventListener(name, note));
  }, [address, isDrawn]);
}

export const BackLink = ({ view, children }) =>
  html`<a class="back" href=${recall("sessionStorage", `list.${view}`)?.address ?? link(view)}>${children}</a>`;
