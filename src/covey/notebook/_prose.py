"""What a role's reply means when it calls no tool. Each function is a role's `on_prose`."""

import re

from covey._patterns.role_ports.pattern import State
from covey._stored_names import stored_as
from covey.notebook._cells import MAX_CELL_CHARACTERS, clip
from covey.notebook._state import Analysis

Meant = tuple[str, dict[str, str]] | None

# Code, or a call that the model's server did not recognise. Neither has run.
_NOT_A_COMMENT = re.compile(r"```\s*(py|json|tool)|<tool_call|<function|\A\s*\[?\s*\{", re.I)


@stored_as("prose_of_planner")
def of_planner(state: State, text: str, last: bool) -> Meant:
    """In the end take the plan as it stands, or the text as the step's task.

    Args:
        state: The run's state.
        text: The reply.
        last: Whether the model will not be asked again.

    Returns:
        An action with its arguments, or None to ask again.
    """
    if not last:
        return None
    if state.name == "STEP_RUNNING":
        return "delegate_task", {"task": clip(text, 2000)}
    return "complete_planning", {}


@stored_as("prose_of_worker")
def of_worker(state: State, text: str, last: bool) -> Meant:
    """Take words about a step whose outputs exist as the comment on it.

    Args:
        state: The run's state.
        text: The reply.
        last: Whether the model will not be asked again.

    Returns:
        An action with its arguments, or None to ask again.
    """
    analysis: Analysis = state.data
    has_result = any(cell.result for cell in analysis.step_cells)
    if has_result and (last or not analysis.missing()) and not _NOT_A_COMMENT.search(text):
        return "comment_result", {"text": clip(text, MAX_CELL_CHARACTERS - 100)}
    return None


@stored_as("prose_of_reflector")
def of_reflector(state: State, text: str, last: bool) -> Meant:
    """In the end go on with a repair, or leave the verdict to covey's own checks and say so.

    Args:
        state: The run's state.
        text: The reply.
        last: Whether the model will not be asked again.

    Returns:
        An action with its arguments, or None to ask again.
    """
    analysis: Analysis = state.data
    if not last:
        return None
    if (bug := analysis.bug) is None:
        analysis.session.warnings.append(
            f'the Reflector gave no verdict on "{analysis.step.title}", so only its outputs were '
            f"checked. It said: {' '.join(text.split()):.300}"
        )
        return "complete_reflection", {}
    if bug.new_version:
        return "exec_new_version", {}
    return None if bug.analysis else ("bug_analysis", {"cause": clip(text, 2000)})
