"""A batch over several processes, which are killed and started again."""

import time

import numpy as np
import pytest

from demo_recipe.scenes import random_scene, random_video
from qwen3vl_jax.jobs.folder import RunFolder
from tests.evaluation.files import predictions
from tests.hosts import run_hosts, start_hosts
from tests.jobs.demo_files import DEMO
from tests.processing.samples import write_video

SUFFIXES = ["jpg", "png", "jpg", "webp", "pdf", "jpg", "png", "tif", "bmp", "mp4"]


def write_mixed_files(folder, count):
    """Every 97th file is damaged. Documents have two pages."""
    rng, names = np.random.default_rng(0), [f"{n % 7}/{n}.{SUFFIXES[n % 10]}" for n in range(count)]
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if number % 97 == 0:
            path.write_bytes(b"torn")
        elif path.suffix == ".mp4":
            write_video(path, [np.asarray(scene.draw().resize((128, 96))) for scene in random_video(rng, 8)[0]], rate=8)
        else:
            first, second = (random_scene(rng).draw().reduce(2) for _ in range(2))
            first.save(path, **{"save_all": True, "append_images": [second]} if path.suffix in (".pdf", ".tif") else {})
    return names


@pytest.mark.slow
@pytest.mark.optimised
def test_two_processes_that_are_killed_once_answer_1000_files_as_one_process_does(tmp_path):
    names = write_mixed_files(tmp_path / "data", 1000)
    job = [*DEMO, "--data", tmp_path / "data", "--prompt", "Describe this image.", "--max-new-tokens", 24]
    both = [[*job, "--mesh", "data=2", "--output", tmp_path / "two"]] * 2
    run_hosts("batch.py", [*job, "--output", tmp_path / "one"])

    def saved():
        return sum(map(bool, map(RunFolder(str(tmp_path / "two"), "batch").predictions().get, names)))

    processes = start_hosts("batch.py", *both)
    try:
        while saved() < 300:
            assert all(process.poll() is None for process in processes)
            time.sleep(0.5)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert saved() < 900 and list((tmp_path / "two/lock").glob("*.json"))
    run_hosts("batch.py", *both)

    lines = predictions(tmp_path / "two")
    assert [line["id"] for line in lines] == sorted(names)
    assert lines == predictions(tmp_path / "one")
    assert sum("error" in line for line in lines) == 11 and len({line.get("response") for line in lines}) > 200
    by_host = RunFolder(str(tmp_path / "two"), "batch").attempts()[1]["samples_by_host"]
    assert min(by_host) > 0 and sum(by_host) <= 700 + 11
