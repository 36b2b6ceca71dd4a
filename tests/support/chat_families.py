"""Chat templates that behave as each family's published one does, with the tokens that its vocabulary adds.

Each keeps what the server depends on: how calls and reasoning are written, and what the template drops or refuses.
"""

from dataclasses import dataclass

BAR = "\N{FULLWIDTH VERTICAL LINE}"


@dataclass(frozen=True)
class ChatFamily:
    template: str
    special: tuple = ()
    added: tuple = ()
    two_calls: str = ""  # How the model calls `weather` for Oslo over 2 days, and then `weather_now` with nothing.
    thought: str = ""  # How it writes the reasoning "Hm" before that, if it reasons.


def turns(call="", before="", after="", between="", listing="{{ tools | tojson }}", prompt="", turn=None):
    turn = turn or "{{ m.role }}{{ m.tool_call_id }}: {{ m.content }}"
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{{ '' if loop.last else '" + between + "' }}"
    )
    calls = "{% if m.tool_calls %}" + before + calls + "{% endfor %}" + after + "{% endif %}"
    generation = "{% if add_generation_prompt %}assistant: " + prompt + "{% endif %}"
    return listing + "{% for m in messages %}" + turn + calls + "<|end|>{% endfor %}" + generation


def each_argument(text):
    value = "{{ v if v is string else v | tojson }}"
    return (
        "{% for k, v in f.arguments.items() %}"
        + text.replace("KEY", "{{ k }}").replace("VALUE", value)
        + "{% endfor %}"
    )


def deepseek(name):
    return f"<{BAR}tool▁{name}{BAR}>"


THINK = ("<think>", "</think>")
SHOWS_THOUGHT = (
    "{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
OSLO = '{"city": "Oslo", "days": 2}'
CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = DEEPSEEK_TAGS = tuple(
    map(deepseek, ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"])
)
GLM_TAGS = (*THINK, "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
KIMI_TAGS = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# It shows only the first system message and the first call of a message, and reasoning only before a call.
HARMONY_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('Not both content and thinking') }}{% endif %}"
    "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

GPT_OSS = ChatFamily(
    HARMONY_TEMPLATE, special=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")
)
FAMILIES = {
    # It lists no tools, and takes arguments only as text.
    "deepseek-r1": ChatFamily(
        turns(
            CALL_BEGIN + "function" + SEP + "{{ f.name + '\\n```json\\n' + f.arguments + '\\n```' }}" + CALL_END,
            before=CALLS_BEGIN,
            after=CALLS_END,
            between="\\n",
            listing="",
            turn="{{ m.role }}: {{ (m.content or '').split('</think>')[-1] }}",
            prompt="<think>\n",
        ),
        added=(*THINK, *DEEPSEEK_TAGS),
        two_calls=f"{CALLS_BEGIN}{CALL_BEGIN}function{SEP}weather\n```json\n{OSLO}\n```{CALL_END}\n"
        f"{CALL_BEGIN}function{SEP}weather_now\n```json\n{{}}\n```{CALL_END}{CALLS_END}",
        thought="Hm\n</think>\n\n",
    ),
    "deepseek-v3.1": ChatFamily(
        turns(CALL_BEGIN + "{{ f.name + '" + SEP + "' + f.arguments }}" + CALL_END, CALLS_BEGIN, CALLS_END, listing=""),
        added=DEEPSEEK_TAGS,
        two_calls=f"{CALLS_BEGIN}{CALL_BEGIN}weather{SEP}{OSLO}{CALL_END}{CALL_BEGIN}weather_now{SEP}{{}}{CALL_END}"
        + CALLS_END,
    ),
    "kimi": ChatFamily(
        turns(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
            before="<|tool_calls_section_begin|>",
            after="<|tool_calls_section_end|>",
        ),
        added=KIMI_TAGS,
        two_calls=f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{OSLO}"
        "<|tool_call_end|><|tool_call_begin|>functions.weather_now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "glm-4.5": ChatFamily(
        turns(
            "<tool_call>{{ f.name }}\n"
            + each_argument("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n")
            + "</tool_call>",
            between="\\n",
            turn=SHOWS_THOUGHT,
            prompt="{% if enable_thinking is false %}<think></think>{% endif %}",
        ),
        added=GLM_TAGS,
        two_calls="<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>weather_now\n</tool_call>",
        thought="\n<think>Hm</think>\n",
    ),
    "glm-4.7": ChatFamily(
        turns(
            "<tool_call>{{ f.name }}"
            + each_argument("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>")
            + "</tool_call>",
            turn=SHOWS_THOUGHT,
            prompt="<think>",
        ),
        added=GLM_TAGS,
        two_calls="<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>weather_now</tool_call>",
        thought="Hm</think>",
    ),
    "minimax-m2": ChatFamily(
        turns(
            '<invoke name="{{ f.name }}">\n'
            + each_argument('<parameter name="KEY">VALUE</parameter>\n')
            + "</invoke>\n",
            before="<minimax:tool_call>\n",
            after="</minimax:tool_call>",
            turn=SHOWS_THOUGHT,
            prompt="<think>\n",
        ),
        added=(*THINK, "<minimax:tool_call>", "</minimax:tool_call>"),
        two_calls='<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="weather_now">\n</invoke>\n</minimax:tool_call>',
        thought="Hm\n</think>\n\n",
    ),
    "gemma-4": ChatFamily(
        GEMMA_VALUE
        + turns(
            "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
            before="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
            prompt="{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
        ),
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        two_calls='<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:weather_now{}<tool_call|>",
        thought="<|channel>thought\nHm\n<channel|>",
    ),
    "llama-4": ChatFamily(
        turns(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            before="<|python_start|><|python_end|>",
        ),
        special=("<|python_start|>", "<|python_end|>"),
        two_calls=f'<|python_start|><|python_end|>{{"name": "weather", "parameters": {OSLO}}}'
        '{"name": "weather_now", "parameters": {}}',
    ),
    # It knows only of tools in the system message, and nothing of calls.
    "phi-4-mini": ChatFamily(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}<|end|>{% endfor %}<|assistant|>",
        added=("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"),
        two_calls=f'<|tool_call|>[{{"name": "weather", "arguments": {OSLO}}}, '
        '{"name": "weather_now", "arguments": {}}]<|/tool_call|>',
    ),
    # It has no tools, and demands that the user and the model take turns.
    "gemma-3": ChatFamily(
        "{% for m in messages | rejectattr('role', 'eq', 'system') %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{{ messages[0].content if loop.first and messages[0].role == 'system' }}{{ m.role }}: {{ m.content }}<|end|>"
        "{% endfor %}",
        two_calls=f'<tool_call>[{{"name": "weather", "arguments": {OSLO}}}, '
        '{"name": "weather_now", "arguments": {}}]</tool_call>',
    ),
}
