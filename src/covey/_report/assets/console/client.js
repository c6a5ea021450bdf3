// Talking to the server. Paths are relative, so the console works under any prefix.

const POLL_MS = 1500;
const TOKEN = `covey token ${location.pathname}`;
const escaped = encodeURIComponent;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const offline = html("p.notice.warn", { role: "alert", hidden: "" }, "The server does not answer. This page will catch up when it does.");

class Refused extends Error {
  constructor(status, { code, message }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// Is told when the server does not let this person in.
let onLockedOut = () => {};

// The token is sent in a header and kept for this tab alone. A login's cookies go by themselves.
async function send(path, { body, signal, headers = {} } = {}) {
  const token = sessionStorage.getItem(TOKEN);
  if (token) headers.Authorization = `Bearer ${token}`;
  if (body) headers["Content-Type"] = "application/json";
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal, cache: "no-store" });
  } catch (error) {
    if (signal?.aborted) throw error;
    offline.hidden = false;
    throw new Error(body ? "The server did not answer, so this may or may not have been done." : "The server does not answer.");
  }
  offline.hidden = true;
  if (response.ok || response.status === 304) return response;
  const problem = await response.json().catch(() => ({}));
  const refused = new Refused(response.status, problem.error ?? { message: `The server answered ${response.status}.` });
  if (response.status === 401 || refused.code === "NOT_AN_OPERATOR") onLockedOut(refused);
  throw refused;
}

const read = async (path, signal) => (await send(path, { signal })).json();
const post = async (path, body) => (await send(path, { body: typeof body === "string" ? body : JSON.stringify(body) })).json();

// Calls `look` again and again until `signal` ends the view. Each look reads all that the view
// shows, so nothing is missed while the server is away. Gives a function that looks at once.
function keepLooking(signal, look, problems) {
  let wake = () => {};
  let wanted = true;
  (async () => {
    while (!signal.aborted) {
      if (wanted || !document.hidden) {
        wanted = false;
        try {
          await look();
          fill(problems);
        } catch (error) {
          if (error instanceof Refused && problems.textContent !== error.message) fill(problems, notice("bad", error.message));
        }
      }
      if (!wanted) await Promise.race([pause(POLL_MS), new Promise((resolve) => (wake = resolve))]);
    }
  })();
  return () => {
    wanted = true;
    wake();
  };
}

// What a run's agents are saying and doing now, which the record does not have yet.
class UnderWay {
  constructor(id, signal, onStep) {
    Object.assign(this, { id, signal, onStep, after: 0, turns: new Map(), following: false });
    this.node = html("div.stack", { hidden: "" });
  }

  // An EventSource cannot send the token, so the stream is read by hand.
  async follow() {
    if (this.following) return;
    this.following = true;
    try {
      const response = await send(`runs/${escaped(this.id)}/events?after=${this.after}`, { signal: this.signal });
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      for (let piece; reader && !(piece = await reader.read()).done; ) {
        const lines = (rest + piece.value).split("\n");
        rest = lines.pop();
        for (const line of lines) {
          if (line.startsWith("id: ")) this.after = line.slice(4);
          if (line.startsWith("data: ")) this.hear(JSON.parse(line.slice(6)));
        }
        this.draw();
      }
    } catch {
      // The next look at the run follows it again, from the last event that came.
    } finally {
      this.following = false;
    }
  }

  hear(event) {
    const turn = this.turns.get(event.turn);
    if (event.type === "started" || event.type === "complete") this.turns.clear();
    else if (event.type === "agent_started") this.turns.set(event.turn, { agent: event.agent, text: "" });
    else if (event.type === "agent_completed" || event.type === "error") this.turns.delete(event.turn);
    else if (event.type === "text_chunk") this.turns.set(event.turn, { agent: event.agent, text: (turn?.text ?? "") + event.text });
    else if (event.type === "tool_call_started" && turn) turn.text += `\n[calls ${event.tool}]\n`;
    if (event.type === "agent_completed" || event.type === "complete") this.onStep();
  }

  stop() {
    this.turns.clear();
    this.draw();
  }

  draw() {
    this.node.hidden = this.turns.size === 0;
    const line = ({ agent, text }) => html("p.said", badge("accent", "at work"), " ", html("b", agent), " ", text.trim().slice(-2000));
    fill(this.node, [...this.turns.values()].slice(0, 20).map(line));
  }
}
