"""The tests' tokenizer and preprocessor settings."""

from pathlib import Path

from demo_recipe import files

# Ġ is a space and Ċ a newline. The merges with "<" show whether a timestamp is tokenized with the text before it.
_MERGES = [
    (pair.split()[0], pair.split()[1])
    for pair in ("Ġ <", ". <", "Ċ Ċ", "Ġ t", "h e", "Ġt he", "i s", "Ġ is", "e r", "u s", "us er", "a n", "o n", "Ġ s")
]
TOKEN_IDS, MARKER_IDS = files.token_ids(_MERGES), files.marker_ids(_MERGES)


def write_processor_files(folder, thinking=False, patch_size=16, merge_size=2):
    image, video = (
        {"patch_size": patch_size, "merge_size": merge_size, "size": {"shortest_edge": 4096, "longest_edge": pixels}}
        for pixels in (512 * 512, 2 * 512 * 512)
    )
    files.write_processor_files(Path(folder), _MERGES, image, video, thinking)
