"""A tiny model that has been taught to think, and to call tools in XML."""

import taught_model

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}"
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
)
PLACE = {"type": "object", "properties": {"days": {"type": "integer"}, "zip": {"type": "string"}}, "required": ["zip"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": PLACE}}]
SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}

DRAFT = "<tool_call>\n<function=sky>\n<parameter=zip>\n99\n</parameter>\n</function>\n</tool_call>"
CALL = DRAFT.replace("99\n</parameter>", "10\n</parameter>\n<parameter=days>\n3\n</parameter>")
# For each question: its tools, the thought, and what follows that.
LESSONS = {
    "Rain?": (TOOLS, f"{DRAFT} No.", CALL),
    "Hi": (TOOLS, "No <tool_call> here.", "Hello!"),
    "6+7": (None, 'So {"sum": 12}? No.', '{"sum": 13}'),
}


def asking(question):
    return [{"role": "user", "content": question}]


def write(folder):
    lessons = [
        ({"conversation": asking(question), "tools": tools}, f"<think>\n{thought}\n</think>\n\n{answer}")
        for question, (tools, thought, answer) in LESSONS.items()
    ]
    return taught_model.write(folder, TEMPLATE, ["<think>", "</think>", "<tool_call>", "</tool_call>"], lessons)
