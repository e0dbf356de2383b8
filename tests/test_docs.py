import re
from pathlib import Path

from tests.cases import picture

ROOT = Path(__file__).parents[1]


def test_the_python_examples_run(checkpoint, loaded, monkeypatch, tmp_path):
    monkeypatch.setattr("qwen3vl_jax.load", lambda model: loaded(prefill_chunk=32), raising=False)
    monkeypatch.chdir(tmp_path)
    picture(1, 96, 160).save("photo.jpg")
    names = {}
    for page in ("README.md", "docs/generating.md"):
        for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            exec(example.replace("Qwen/Qwen3-VL-2B-Instruct", str(checkpoint())), names)
    assert [reply.index for reply in names["replies"]] == [0, 1, 0, 1]
    assert names["reply"].finish_reason
    assert names["logits"].shape == (len(names["reply"].prompt_token_ids), 320)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
