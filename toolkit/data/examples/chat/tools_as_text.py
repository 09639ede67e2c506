"""Teach tool use to a template that has none, in the Hermes form, which servers can parse.

It is done in Jinja, so that the export's template gives at inference what was trained on.
"""

from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.template import CALL, NAME, RESULT, TOOL, USER, Template

# It rewrites `messages` for the template that follows, and leaves a conversation without tools as it is.
_PREAMBLE = r"""{%- set rewritten = namespace(messages=[], tools=tools if AS_TEXT_TOOLS else none, is_result=false) %}
{%- for message in messages %}
    {%- set is_result = AS_TEXT_RESULTS and message.role in ['tool', 'ipython'] %}
    {%- set is_user = is_result or message.role == 'user' %}
    {%- set has_calls = AS_TEXT_CALLS and message.tool_calls %}
    {%- set has_parts = message.content and message.content is not string %}
    {%- if is_result or has_calls or (is_user and (rewritten.tools or rewritten.is_result)) %}
        {%- set own = namespace(text=message.content | map(attribute='text') | join if has_parts else message.content or '') %}
        {%- for call in (message.tool_calls if has_calls else []) %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set own.text = own.text ~ ('\n' if own.text else '') ~ '<tool_call>\n{"name": ' ~ function.name | tojson
                ~ ', "arguments": ' ~ arguments ~ '}\n</tool_call>' %}
        {%- endfor %}
        {%- if is_result %}
            {%- set own.text = '<tool_response>\n' ~ own.text ~ '\n</tool_response>' %}
        {%- endif %}
        {%- if is_user and rewritten.tools %}
            {%- set own.text = '<tools>\n' ~ rewritten.tools | map('tojson') | join('\n') ~ '\n</tools>\n\n' ~ own.text %}
            {%- set rewritten.tools = none %}
        {%- endif %}
        {%- if is_user and rewritten.is_result %}
            {%- set own.text = rewritten.text ~ '\n' ~ own.text %}
            {%- set rewritten.messages = rewritten.messages[:-1] %}
        {%- endif %}
        {%- set content = [{'type': 'text', 'text': own.text}] if has_parts else own.text %}
        {%- set rewritten.messages = rewritten.messages + [{'role': 'user' if is_user else 'assistant', 'content': content}] %}
        {%- set rewritten.text = own.text %}
    {%- else %}
        {%- set rewritten.messages = rewritten.messages + [message] %}
    {%- endif %}
    {%- set rewritten.is_result = is_result %}
{%- endfor %}
{%- set messages = rewritten.messages %}
"""  # noqa: E501


def uses_tools(conversation: Conversation) -> bool:
    messages = conversation.messages
    return bool(conversation.tools) or any(each.calls or each.is_result for each in messages)


def with_tools(template: Template) -> str | None:
    """The template's source, extended by what it lacks. None if it can say calls and their results."""
    calling = Message("assistant", calls=(CALL,))
    result = Message("tool", RESULT, other={"name": NAME, "tool_call_id": CALL["id"]})
    lacks = {
        "CALLS": NAME not in template.probe(USER, calling),
        "RESULTS": RESULT not in template.probe(USER, calling, result, prompt=True),
        "TOOLS": TOOL["name"] not in template.probe(USER, prompt=True, tools=[{"type": "function", "function": TOOL}]),
    }
    if not (lacks["CALLS"] or lacks["RESULTS"]):
        return None
    preamble = _PREAMBLE
    for part, is_lacking in lacks.items():
        preamble = preamble.replace(f"AS_TEXT_{part}", str(is_lacking).lower())
    return preamble + ("{%- set tools = none %}\n" if lacks["TOOLS"] else "") + template.source
