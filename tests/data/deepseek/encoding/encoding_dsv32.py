"""A stand-in for DeepSeek V3.2's script: its constants' names and forms, with made-up texts."""

TOOLS_SYSTEM_TEMPLATE = """Call <{dsml_token}function_calls> after {thinking_start_token}{thinking_end_token}:
{tool_schemas}
"""
