"""Checkpoints and fine-tuning runs in an emulated bucket, through gcsfs, TensorStore and Orbax."""

import json

import pytest

from tests.buckets.emulator import URL
from tests.checkpoint.formats import assert_same_bits, read_all, small_config, write_shards
from tests.checkpoints import random_tensors
from tests.training.rows import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    config = small_config()
    return write_shards(tmp_path / "model", config, random_tensors(config))


def download(bucket, prefix, folder):
    for name, content in bucket.read(prefix).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_a_conversion_that_the_bucket_cut_off_resumes_and_exports_every_bit(bucket, model, tmp_path):
    convert = "convert", bucket.upload(model, "released"), f"{URL}/converted"
    bucket.refuses = lambda method, name: method == "POST" and "lm_head" in name and "/c/" in name
    assert "Run the same command again" in bucket.run(*convert, status=2)
    assert "unfinished" in bucket.run("export", f"{URL}/converted", tmp_path / "early", status=2)

    saved = {f"converted/{name}" for name in bucket.read("converted") if "/c/" in name}
    bucket.refuses = lambda method, name: method == "POST" and name in saved
    bucket.run(*convert)
    assert saved and "--overwrite" in bucket.run(*convert, status=2)

    bucket.run("export", f"{URL}/converted", f"{URL}/exported", "--shard-gb", 0.0001)
    for prefix in ("converted", "exported"):
        assert_same_bits(read_all(download(bucket, prefix, tmp_path / prefix)), read_all(model))


def test_overwrite_leaves_nothing_of_the_earlier_checkpoint(bucket, model, checkpoint, tmp_path):
    bucket.run("convert", checkpoint(), f"{URL}/my model")
    bucket.run("convert", model, f"{URL}/my model", "--overwrite")
    assert not [name for name in bucket.read("my model") if "blocks_1" in name or "blocks.1" in name]
    assert_same_bits(read_all(download(bucket, "my model", tmp_path / "copy")), read_all(model))


def test_fine_tuning_from_and_into_a_bucket_resumes_and_exports(bucket, model, tmp_path):
    (rows := tmp_path / "data").mkdir()
    write_rows(rows, 3)
    data, base = f"{bucket.upload(rows, 'data')}/rows.jsonl", bucket.upload(model, "base")
    flags = "--steps", 3, "--batch-size", 1, "--save-every", 1, "--max-model-len", 256, "--lora-rank", 2

    def steps(printed):
        reports = [json.loads(line) for line in printed.splitlines() if line.startswith('{"')]
        return {report["step"]: report["loss"] for report in reports}

    command = "finetune", "--model", base, "--data", data, "--output", f"{URL}/run", *flags
    bucket.refuses = lambda method, name: method == "POST" and name.startswith("run/checkpoints/2/moments/")
    refused = bucket.start("-m", "qwen3vl_jax", *command)
    first = steps(printed := refused.communicate(timeout=600)[0])
    # TensorStore may print "Event loop is closed" with a traceback, for each write that outlives Orbax's failed save.
    assert refused.returncode == 2 and "orbax/checkpoint" not in printed, printed
    assert f"Error: Cannot write {URL}/run/checkpoints: PERMISSION_DENIED" in printed and "DOCTYPE" not in printed
    bucket.refuses = lambda method, name: False
    second = steps(bucket.run(*command))
    assert list(second) == [2, 3] and second[2] == first[2]
    assert {name.split("/")[1] for name in bucket.read("run") if name.startswith("checkpoints/")} == {"3"}

    bucket.run("export", f"{URL}/run/checkpoints/3", f"{URL}/tuned")
    bucket.run("export", download(bucket, "run", tmp_path / "run"), tmp_path / "tuned")
    tuned = read_all(download(bucket, "tuned", tmp_path / "from the bucket"))
    assert_same_bits(tuned, read_all(tmp_path / "tuned"))
    assert any((tuned[name] != values).any() for name, values in read_all(model).items())
