/** Buttons, fields, tabs, badges and callouts. */
export const CONTROL_STYLE: string = `
button, .button, input:not([type=checkbox]) {
  min-height: 2.125rem; padding: 0 0.75rem; border: 1px solid var(--edge); border-radius: 8px;
  background: var(--surface); color: var(--text); font: inherit; box-shadow: var(--shadow);
}
button, .button {
  display: inline-flex; align-items: center; justify-content: center; gap: 0.5rem;
  font-size: 0.8125rem; font-weight: 550; white-space: nowrap; cursor: pointer;
}
button:hover, .button:hover { background: var(--sunken); text-decoration: none; }
button.danger { color: var(--error); }
button.primary { border-color: transparent; background: #4f46e5; color: #fff; }
button.solid { border-color: transparent; background: #c0262d; color: #fff; }
button.primary:hover, button.solid:hover { filter: brightness(1.12); }
:is(button, .button).quiet { border-color: transparent; background: none; box-shadow: none; color: var(--muted); }
:is(button, .button).quiet:hover { color: var(--text); }
td button, .card-head button, .callout button { min-height: 1.875rem; }
.card:not(:has([name=ids]:checked)) #selection button { color: var(--faint); box-shadow: none; border-color: var(--line); }
#refresh::before, .badge::before { content: ""; flex: none; width: 6px; height: 6px; border-radius: 50%; background: currentColor; }
#refresh[data-variant=success]::before { background: var(--success); box-shadow: 0 0 0 3px color-mix(in srgb, var(--success) 20%, transparent); }
#refresh[data-variant=warning] { color: var(--warning); }
#refresh[data-variant=error] { color: var(--error); }

label { display: grid; gap: 0.25rem; color: var(--muted); font-size: 0.75rem; font-weight: 500; }
label input:not([type=checkbox]) { width: 100%; font-size: 0.875rem; font-weight: 400; outline-offset: -1px; }
input[type=checkbox] { width: 1rem; height: 1rem; vertical-align: middle; accent-color: var(--accent); }
::placeholder { color: var(--faint); }
.fields { display: flex; flex-wrap: wrap; align-items: end; gap: 0.5rem; }
.fields label { flex: 1 1 9rem; }
summary { width: fit-content; color: var(--muted); cursor: pointer; }
details pre { margin-top: 0.5rem; }

.tabs {
  display: flex; flex-wrap: wrap; gap: 2px; width: fit-content; padding: 3px; border-radius: 10px;
  background: color-mix(in srgb, var(--text) 6%, transparent);
}
.tabs a { padding: 0.3rem 0.75rem; border-radius: 7px; color: var(--muted); font-size: 0.8125rem; font-weight: 500; }
.tabs a:hover { color: var(--text); text-decoration: none; }
.tabs a[aria-current=true] { background: light-dark(#fff, #333745); color: var(--text); box-shadow: var(--shadow); }
.tabs b { margin-left: 0.2rem; color: var(--text); }
.card-head .tabs a { padding: 0.125rem 0.6rem; font-size: 0.75rem; }

.badge {
  display: inline-flex; align-items: center; gap: 0.375rem; padding: 0.1rem 0.55rem; border-radius: 1rem;
  background: color-mix(in srgb, currentColor 10%, transparent); font-size: 0.75rem; font-weight: 550;
  vertical-align: middle; white-space: nowrap;
}
.callout {
  display: flex; align-items: center; gap: 0.625rem; min-height: 2.875rem; padding: 0.45rem 0.5rem 0.45rem 0.875rem;
  border: 1px solid color-mix(in srgb, currentColor 25%, transparent); border-radius: 10px;
  background: color-mix(in srgb, currentColor 7%, var(--surface));
}
.callout.warning { border-color: light-dark(#f3d999, #5a4519); background: light-dark(#fff9e8, #241e12); }
.callout > div { flex: 1; color: var(--text); }
.callout + .callout { margin-top: -0.5rem; }

@media (max-width: 40rem) {
  button, .button, td button, .card-head button, .callout button { min-height: 2.5rem; }
  /* Safari zooms in on a field with smaller text. */
  label input:not([type=checkbox]) { min-height: 2.5rem; font-size: 1rem; }
  input[type=checkbox] { width: 1.25rem; height: 1.25rem; }
}
`;
