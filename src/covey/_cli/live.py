"""The terminal view of a run in progress."""

import itertools
from collections import defaultdict

from covey._cli.output import say
from covey._report.captions import brief
from covey._runtime import events

_COLOURS = ("cyan", "magenta", "green", "blue", "yellow", "bright_cyan", "bright_magenta")


class LiveView:
    """Prints events as they come. One speaker at a time has the line; others' text waits."""

    def __init__(self, *, stderr: bool = False) -> None:
        self.last_text = ""
        self._stderr = stderr
        colours = itertools.cycle(_COLOURS)
        self._colour: defaultdict[str, str] = defaultdict(lambda: next(colours))
        self._speaking: tuple[str, str, bool] | None = None
        self._waiting: dict[tuple[str, str, bool], tuple[str, bool]] = {}
        self._replayed: set[str] = set()

    def __call__(self, event: events.GroupEvent) -> None:
        match event:
            case events.AgentStarted(replayed=True):
                self._replayed.add(event.turn)
            case events.TextChunk() | events.ReasoningChunk():
                thinking = isinstance(event, events.ReasoningChunk)
                self._text((event.agent, event.turn, thinking), event.text, event.is_final)
            case events.ToolCallStarted():
                arguments = ", ".join(f"{k}={brief(v)}" for k, v in event.arguments.items())
                self._line(event.agent, f"-> {event.tool}({arguments})", "dim")
            case events.ToolCallCompleted(error=None):
                note = " (recorded, not run again)" if event.replayed else ""
                self._line(event.agent, f"<- {event.tool}: {brief(event.result)}{note}", "dim")
            case events.ToolCallCompleted():
                self._line(event.agent, f"<- {event.error}", "yellow")
            case events.AgentCompleted():
                self.last_text = event.response.text
            case events.Error(recoverable=True):
                self._waiting = {who: t for who, t in self._waiting.items() if who[1] != event.turn}
                self._line(event.agent or "", f"! {event.message}", "yellow")
            case events.Complete():
                self._end_line()

    def _text(self, speaker: tuple[str, str, bool], text: str, final: bool) -> None:
        self._waiting[speaker] = (self._waiting.get(speaker, ("", False))[0] + text, final)
        while self._waiting and (self._speaking is None or self._speaking in self._waiting):
            who = self._speaking or next(iter(self._waiting))
            (agent, turn, thinking), (said, done) = who, self._waiting.pop(who)
            if self._speaking is None and said.strip():
                self._speaking, said = who, said.lstrip()
                self._label(f"{agent} (recorded)" if turn in self._replayed else agent, agent)
            if self._speaking is not None:
                say(said, "dim italic" if thinking else None, stderr=self._stderr, end="")
            if done:
                self._end_line()

    def _label(self, text: str, agent: str) -> None:
        say(f"[{text}] ", f"bold {self._colour[agent]}", stderr=self._stderr, end="")

    def _end_line(self) -> None:
        if self._speaking is not None:
            self._speaking = None
            say(stderr=self._stderr)

    def _line(self, agent: str, text: str, style: str) -> None:
        self._end_line()
        self._label(agent, agent)
        say(text, style, stderr=self._stderr)
