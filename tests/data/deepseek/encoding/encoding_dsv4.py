"""A stand-in for DeepSeek V4's script: its constants' names and forms, with made-up texts."""

REASONING_EFFORT_PROMPTS: dict[str, str] = {
    "low": "",
    "high": "Ponder.",
    "max": (
        "Ponder "  # in two parts
        "long."
    ),
}
DEFAULT_REASONING_EFFORT = "low"

TOOLS_TEMPLATE = """Call <{dsml_token}tool_calls> with {{JSON}}:
{tool_schemas}
"""
