// Search, tenant and paging, for the lists of runs and of streams.
import { Select } from "./parts.js";
import { amend, link } from "./route.js";
import { html, useEffect, useState } from "./ui.js";

const TYPING_MS = 200;

export function Narrow({ view, parameters, tenants = [], placeholder }) {
  const narrow = (change) => amend(view, { ...parameters, page: null, ...change });
  const search = parameters.search ?? "";
  const [typed, setTyped] = useState(null);
  useEffect(() => {
    if (typed === null || typed === search) return setTyped(null);
    const timer = setTimeout(() => narrow({ search: typed }), TYPING_MS);
    return () => clearTimeout(timer);
  }, [typed, parameters]);
  const choices = [["", "All tenants"], ...tenants.map((tenant) => [tenant, tenant])];
  return html`
    <div class="narrow" role="search">
      <input type="search" aria-label="Search" placeholder=${placeholder} maxlength="512" value=${typed ?? search}
        onInput=${(event) => setTyped(event.target.value)} />
      ${(tenants.length > 1 || parameters.tenant) &&
      html`<${Select} bare label="Tenant" value=${parameters.tenant ?? ""} choices=${choices} onChange=${(tenant) => narrow({ tenant })} />`}
    </div>`;
}

export const Pager = ({ view, parameters, next }) =>
  (next || parameters.page) && html`
    <nav class="pager" aria-label="Pages" onClick=${() => scrollTo(0, 0)}>
      ${parameters.page && html`<a class="button" href=${link(view, { ...parameters, page: null })}>First page</a>`}
      ${next && html`<a class="button" href=${link(view, { ...parameters, page: next })}>Next page</a>`}
    </nav>`;
