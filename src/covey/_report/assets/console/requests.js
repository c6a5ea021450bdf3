// What waits for a person, and the forms that answer it.

const runLink = (id) => html("a", { href: `#/run/${escaped(id)}` }, id);
const field = (label, control) => html("label.field", html("span", label), control);
const yourName = html("input", {
  type: "text",
  size: 12,
  autocomplete: "name",
  onchange: () => localStorage.setItem("covey name", yourName.value),
});
yourName.value = localStorage.getItem("covey name") ?? "";

class RequestCard {
  constructor(request, onAnswered) {
    Object.assign(this, { request, onAnswered, busy: false, settled: false });
    this.outcome = html("div", { role: "status", tabindex: -1 });
    this.changed = html("input", { type: "checkbox" });
    this.form = html(
      "div.stack",
      request.changed && html("label", this.changed, " The group has changed since this run began. Go on under today's definition."),
      this[request.kind](),
    );
    this.node = html(
      "article.card.request",
      { "aria-label": `Request ${request.id}` },
      html(
        "div.line",
        badge("warn", request.kind),
        html("span", html("b", request.agent), ` of ${request.group}, in `, runLink(request.run_id)),
        html("span.soft", `since ${when(request.since)}`, request.expires && `; denied at ${when(request.expires)}`),
      ),
      html("p.said", request.text),
      this.form,
      this.outcome,
    );
  }

  button(label, act, fields, classes = "") {
    return html(`button${classes}`, { onclick: () => this.answer(act, fields) }, label);
  }

  approval() {
    const given = this.request.arguments;
    const box = html("textarea", { rows: Math.min(10, given.split("\n").length), spellcheck: false });
    box.value = given;
    const reason = html("input", { type: "text" });
    // The text is sent as it was typed, since parsing it would round a long number.
    const edits = () => {
      if (box.value === given) return {};
      try {
        JSON.parse(box.value);
      } catch (error) {
        throw new Error(`The arguments are not JSON: ${error.message}`);
      }
      return { raw: `"arguments":${box.value}` };
    };
    return [
      html("div.fields", given !== "{}" && field("Arguments, which you may edit", box), field("Reason, if you deny it", reason)),
      html("div.line", this.button("Approve", "approve", edits, ".primary"), this.button("Deny", "deny", () => ({ reason: reason.value }))),
    ];
  }

  question() {
    const box = html("textarea", { rows: 2 });
    const answer = () => {
      if (!box.value.trim()) throw new Error("Write an answer, or decline.");
      return { answer: box.value };
    };
    return [field("Your answer", box), html("div.line", this.button("Answer", "resolve", answer, ".primary"), this.button("Decline", "deny", () => ({})))];
  }

  doubt() {
    const box = html("input", { type: "text" });
    return [
      field("What it returned, if it was done", box),
      html(
        "div.line",
        this.button("It was done", "resolve", () => ({ done: true, result: box.value || null })),
        this.button("It was not done: make it now", "resolve", () => ({ done: false })),
      ),
    ];
  }

  async answer(act, fields) {
    if (this.busy) return;
    this.busy = true;
    const { id, run_id } = this.request;
    try {
      const { raw, ...more } = fields();
      const body = JSON.stringify({ request: id, by: yourName.value.trim() || null, allow_changed: this.changed.checked, ...more });
      await post(`runs/${escaped(run_id)}/${act}`, raw ? `{${raw},${body.slice(1)}` : body);
      this.settle("good", "Your answer is recorded.");
      this.onAnswered();
    } catch (error) {
      if (error.status !== 409 || !(await this.checkIfGone())) fill(this.outcome, notice("bad", error.message));
    } finally {
      this.busy = false;
    }
  }

  // Whether it waits no longer. If so, the card says what became of it.
  async checkIfGone() {
    const run = await read(`console/runs/${escaped(this.request.run_id)}`).catch((error) => error.status === 404 && { status: "deleted" });
    if (!run || run.requests?.some((each) => each.id === this.request.id)) return false;
    const answer = run.moments?.find((moment) => moment.request === this.request.id && moment.kind !== "wait");
    this.settle("plain", answer ? `This is answered already: ${answer.text}.` : `This waits no longer: the run is ${run.status}.`);
    return true;
  }

  settle(tone, text) {
    if (this.settled) return;
    const hadFocus = this.form.contains(document.activeElement);
    this.settled = this.form.hidden = true;
    fill(this.outcome, notice(tone, text));
    if (hadFocus) this.outcome.focus();
  }
}

// A card stays where it is once it is answered, so that nothing slides under a finger about to approve.
class Requests {
  constructor(onAnswered) {
    this.onAnswered = onAnswered;
    this.cards = new Map();
    this.node = html("div.stack", { hidden: "" });
  }

  async show(requests) {
    const waiting = new Map(requests.map((request) => [`${request.id} ${request.run_id}`, request]));
    for (const [key, request] of waiting) {
      if (this.cards.has(key)) continue;
      this.cards.set(key, new RequestCard(request, this.onAnswered));
      this.node.append(this.cards.get(key).node);
    }
    this.node.hidden = this.cards.size === 0;
    for (const [key, card] of this.cards) if (!(waiting.has(key) || card.settled || card.busy)) await card.checkIfGone();
  }
}
