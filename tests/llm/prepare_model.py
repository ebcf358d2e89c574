"""Makes a folder from which `transformers serve` can serve SmolLM2 with tools. It runs in `.tools/llm`.

The model was trained to call tools, but its own chat template has no place for them, and the server does not
know the form of its calls. This adds both, and changes no weight.
"""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# So small a model calls a tool whenever it has one, and repeats any call that it sees. So the tools are
# listed only until one has answered, and it is shown the result without the call. The system prompt's last
# line is repeated there.
CHAT = """\
{%- set offered = tools and not messages | selectattr("role", "eq", "tool") | list -%}
{%- for message in messages if not message.tool_calls -%}
<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{% if message.role == "system" and offered -%}
Call one of these functions to find out what the question asks for.
<tools>{{ tools | tojson }}</tools>
Write nothing but the call, in this form:
<tool_call>[{"name": "the function", "arguments": {"parameter": "value"}}]</tool_call>
{%- elif message.role == "tool" -%}
{{ message.content }}
{{ messages[0].content.splitlines() | last }}
{%- else -%}
{{ message.content }}
{%- endif %}<|im_end|>
{% endfor -%}
<|im_start|>assistant
{{ "" }}"""

CALL = {
    "open_pattern": r"\s*<tool_call>\s*\[",
    "close_pattern": r"\]\s*</tool_call>",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {"tool_calls": CALL, "content": {"close_pattern": r"\s*<\|im_end\|>", "content": "text"}},
}

source, folder = (
    Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])),
    Path(sys.argv[1]),
)
tokenizer = AutoTokenizer.from_pretrained(source)
tokenizer.chat_template, tokenizer.response_template = CHAT, RESPONSE
tokenizer.save_pretrained(folder)
for name in ("config.json", "generation_config.json", "model.safetensors"):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(source / name)
