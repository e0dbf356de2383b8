import json

import pytest

from qwen3vl_jax.errors import CheckpointError, InputError
from qwen3vl_jax.processing import Processor, ProcessorSettings
from tests.processing.samples import TOOL_CHAT, image, noise, shown, user, video, write_checkpoint
from tests.tokenizer import TOKEN_IDS


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def update(path, **changes):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


def test_the_template_is_looked_for_in_the_references_order(folder):
    update(folder / "chat_template.json", chat_template="json")
    (folder / "chat_template.jinja").write_text("jinja")
    update(folder / "tokenizer_config.json", chat_template="config")
    for name, expected in (
        ("chat_template.json", "json"),
        ("chat_template.jinja", "jinja"),
        ("tokenizer_config.json", "config"),
    ):
        assert Processor.from_folder(folder).settings.chat_template == expected
        (folder / name).unlink()
    with pytest.raises(CheckpointError, match="no chat template"):
        Processor.from_folder(folder)


def test_processor_config_wins_over_the_separate_files(folder):
    common = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.25}
    update(
        folder / "processor_config.json",
        image_processor={**common, "size": {"shortest_edge": 1024, "longest_edge": 9999}, "max_pixels": 4096},
        video_processor={**common, "fps": 1, "max_frames": 6},
    )
    processor = Processor.from_folder(folder)
    assert (processor.image_mean, processor.image_std) == ((0.1, 0.2, 0.3), (0.25, 0.25, 0.25))
    assert processor.count_image_tokens(640, 640) == 4
    assert [processor.count_video_tokens(n, 640, 640, source_fps=10) for n in (40, 900)] == [2 * 400, 3 * 400]


def test_the_unit_of_resizing_comes_from_the_config(tmp_path):
    processor = Processor.from_folder(write_checkpoint(tmp_path, patch_size=8, merge_size=3))
    item = processor([user(image(noise(70, 125)))]).media[0]
    assert (item.grid_thw, item.patches.shape) == ((1, 9, 15), (1, 1, 135, 192))


def test_vision_markers_are_those_of_the_config(folder):
    others = {"vision_start": "box_start", "vision_end": "box_end", "image_pad": "fim_pad", "video_pad": "file_sep"}
    update(
        folder / "config.json",
        **{f"{k.removesuffix('_pad')}_token_id": TOKEN_IDS[f"<|{v}|>"] for k, v in others.items()},
    )
    chat = [user(image(noise(64, 64)), video(noise(2, 64, 64)))]
    with pytest.raises(CheckpointError, match="wrote 0 image placeholders"):
        Processor.from_folder(folder)(chat)
    template = (folder / "chat_template.jinja").read_text()
    for old, new in others.items():
        template = template.replace(old, new)
    (folder / "chat_template.jinja").write_text(template)
    processor = Processor.from_folder(folder)
    expected = f"<|box_start|>{'<|fim_pad|>' * 4}<|box_end|><0.2 seconds><|box_start|>{'<|file_sep|>' * 4}<|box_end|>"
    assert expected in shown(processor, processor(chat))


def test_a_checkpoint_saved_by_a_windows_editor_is_the_same_checkpoint(folder, processor):
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8") + "\n \n\n", "utf-8-sig", newline="\r\n")
    saved = Processor.from_folder(folder)
    assert (saved.config, saved.settings.options) == (processor.config, processor.settings.options)
    assert saved(TOOL_CHAT).token_ids.tolist() == processor(TOOL_CHAT).token_ids.tolist()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_file_that_must_be_utf8_says_so(folder, name):
    (folder / name).write_text((folder / name).read_text("utf-8"), "utf-16")
    with pytest.raises(CheckpointError, match=f"{name}, line 1: it is not UTF-8"):
        Processor.from_folder(folder)


def test_a_key_in_another_letter_case_is_not_passed_over(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    update(folder / "config.json", text_config=text | {"Rope_Scaling": {"Rope_Type": "yarn", "Factor": 2}})
    update(folder / "preprocessor_config.json", Max_Pixels=4096)
    processor = Processor.from_folder(folder)
    assert (processor.config.text.longest_context, processor.count_image_tokens(640, 640)) == (2**19, 4)


@pytest.mark.parametrize("name", ["tokenizer.json", "preprocessor_config.json"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_missing_or_damaged_file_is_named(folder, name, damage):
    damage(folder / name)
    with pytest.raises(CheckpointError, match=name):
        Processor.from_folder(folder)


@pytest.mark.parametrize(
    "change", [{"patch_size": 14}, {"resample": 2}, {"image_mean": [0, 0, 0]}, {"image_std": [1, None, 1]}, {"fps": -1}]
)
def test_settings_that_cannot_be_honoured_are_refused(folder, change):
    update(folder / "video_preprocessor_config.json", **change)
    with pytest.raises(CheckpointError, match=f"video_preprocessor_config.json: {next(iter(change))}"):
        Processor.from_folder(folder)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{% if", CheckpointError, "template is broken .line 1"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", InputError, "unsafe"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_errors_are_ours(processor, template, error, message):
    with pytest.raises(error, match=message):
        Processor(processor.config, processor.tokenizer, ProcessorSettings(template))([user("Hi")])
