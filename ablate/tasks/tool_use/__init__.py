"""`task=tool_use`: an agent serves requests about papers by calling tools."""

from ablate.tasks.tool_use.task import ToolUse as ToolUse
