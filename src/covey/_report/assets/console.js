const VIEWS = new Map(Object.entries({ runs: runsView, run: runView, inbox: inboxView, talk: talkView }));
const main = document.querySelector("main");
const links = ["Runs", "Inbox", "Talk"].map((label) => html("a", { href: `#/${label.toLowerCase()}` }, label));
let viewing = new AbortController();

function display(title, ...parts) {
  document.title = `${title} · covey console`;
  fill(main, offline, parts);
  main.querySelector("h1").focus({ preventScroll: true });
}

async function route() {
  viewing.abort();
  const { signal } = (viewing = new AbortController());
  const [, view, name, search] = location.hash.match(/^#\/(\w+)\/?([^?]*)\??(.*)$/s) ?? [];
  const kind = VIEWS.has(view) ? view : "runs";
  for (const link of links) link.setAttribute("aria-current", link.hash.startsWith(`#/${kind}`) && "page");
  while (!signal.aborted) {
    try {
      // Any caller may list groups and their own runs. The inbox tells who is an operator.
      const [listed] = await Promise.all([read("groups", signal), read("console/inbox", signal)]);
      const groups = listed.map((group) => group.name);
      return display(...VIEWS.get(kind)({ name: decodeURIComponent(name ?? ""), params: new URLSearchParams(search), groups }, signal));
    } catch (error) {
      if (!signal.aborted) display("Console", heading("Console"), notice("bad", error.message));
      await pause(POLL_MS);
    }
  }
}

onLockedOut = (refused) => {
  viewing.abort();
  const hadToken = sessionStorage.getItem(TOKEN) != null;
  sessionStorage.removeItem(TOKEN);
  const box = html("input", { type: "password", required: "", autocomplete: "off", pattern: "[ -~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN, box.value.trim());
    route();
  };
  const reason = refused.status === 403 ? "The console is for operators, and you are not one." : hadToken && "That token was not accepted.";
  display(
    "Sign in",
    heading("Sign in"),
    reason && html("p.notice.bad", { role: "alert" }, reason),
    html("p.soft", "Give the server's COVEY_TOKEN. If this site has its own login, log in there as an operator and come back."),
    html("form.line.filters", { onsubmit }, field("Token", box), html("button.primary", "Sign in")),
  );
  box.focus();
};

main.before(
  html(
    "header.masthead",
    html("p.brand", html("b", "covey"), " console"),
    html("nav.line", { "aria-label": "Views" }, links),
    html("label.soft", "Your name ", yourName),
  ),
);
addEventListener("hashchange", route);
route();
