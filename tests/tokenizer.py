"""A tokenizer, chat template and preprocessor settings that behave as Qwen's, small enough to write in a test."""

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
ADDED_TOKENS = [
    *("<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
    *("<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>", "<think>", "</think>"),
]
# Ġ is a space and Ċ a newline. The merges with "<" show whether a timestamp is tokenized with the text before it.
_MERGES = [
    (pair.split()[0], pair.split()[1])
    for pair in ("Ġ <", ". <", "Ċ Ċ", "Ġ t", "h e", "Ġt he", "i s", "Ġ is", "e r", "u s", "us er", "a n", "o n", "Ġ s")
]
_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in _MERGES)]
TOKEN_IDS: dict[str, int] = {token: index for index, token in enumerate(_TOKENS + SPECIAL_TOKENS + ADDED_TOKENS)}

# transformers' Qwen2Tokenizer splits words this way, whatever tokenizer.json says.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_TEMPLATE = r"""
{%- set seen = namespace(image=0, video=0, question=messages | length) %}
{%- macro body(content) %}
  {%- for part in ([{'type': 'text', 'text': content}] if content is string else content) %}
    {%- if part.type == 'image' %}
      {%- set seen.image = seen.image + 1 %}
      {{- ('Picture %d: ' % seen.image if add_vision_id else '') ~ '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- elif part.type == 'video' %}
      {%- set seen.video = seen.video + 1 %}
      {{- ('Video %d: ' % seen.video if add_vision_id else '') ~ '<|vision_start|><|video_pad|><|vision_end|>' }}
    {%- else %}{{ part.text }}{% endif %}
  {%- endfor %}
{%- endmacro %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}
{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or tools %}
  {{- '<|im_start|>system\n' ~ (body(messages[0].content) if has_system else '') }}
  {%- if tools %}
    {{- ('\n\n' if has_system else '') ~ '# Tools\n\n' }}
    {{- 'You may call one or more functions to assist with the user query.\n\n' }}
    {{- 'You are provided with function signatures within <tools></tools> XML tags:\n' }}
    {{- '<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>\n\n' }}
    {{- 'For each function call, return a json object with function name and arguments within ' }}
    {{- '<tool_call></tool_call> XML tags:\n' }}
    {{- '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for turn in messages %}
  {%- set text = body(turn.content) %}
  {%- if turn.role == 'assistant' %}
    {%- set thought = turn.reasoning_content or '' %}
    {%- if THINKING and turn.reasoning_content is not string and '</think>' in text %}
      {%- set thought = text.partition('</think>')[0].rpartition('<think>')[2] %}
      {%- set text = text.rpartition('</think>')[2].lstrip('\n') %}
    {%- endif %}
    {{- '<|im_start|>assistant\n' }}
    {%- if THINKING and loop.index0 > seen.question and (loop.last or thought) %}
      {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' ~ text.lstrip('\n') }}
    {%- else %}{{ text }}{% endif %}
    {%- for call in turn.tool_calls %}
      {%- set f = call.function or call %}
      {{- ('\n' if text or not loop.first else '') ~ '<tool_call>\n{"name": "' ~ f.name ~ '", "arguments": ' }}
      {{- (f.arguments if f.arguments is string else f.arguments | tojson) ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif turn.role == 'tool' %}
    {{- '' if loop.previtem and loop.previtem.role == 'tool' else '<|im_start|>user' }}
    {{- '\n<tool_response>\n' ~ text ~ '\n</tool_response>' }}
    {{- '' if loop.nextitem and loop.nextitem.role == 'tool' else '<|im_end|>\n' }}
  {%- elif turn.role == 'user' or (THINKING and not loop.first) %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' ~ ('<think>\n' if THINKING else '') }}{% endif %}
"""


def write_processor_files(folder, thinking=False, patch_size=16, merge_size=2):
    """Everything that a processor reads from a checkpoint but config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)

    tokenizer = Tokenizer(models.BPE({token: TOKEN_IDS[token] for token in _TOKENS}, _MERGES))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))

    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("THINKING", str(thinking)).strip())
    common = {
        "patch_size": patch_size,
        "temporal_patch_size": 2,
        "merge_size": merge_size,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
        },
        "preprocessor_config.json": {
            **common,
            "size": {"shortest_edge": 4096, "longest_edge": 512 * 512},
            "image_processor_type": "Qwen2VLImageProcessorFast",
        },
        "video_preprocessor_config.json": {
            **common,
            "size": {"shortest_edge": 4096, "longest_edge": 2 * 512 * 512},
            "video_processor_type": "Qwen3VLVideoProcessor",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
