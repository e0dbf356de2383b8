import shutil

import openai
import pytest
from safetensors.numpy import load_file, save_file

from tests.serving.harness import SMALL, Server


def test_without_the_flag_there_are_no_such_routes(server):
    assert [server.http.get(path).status_code for path in ("/update_model_weight", "/clear_load_weight")] == [404, 404]


def test_weights_are_cleared_and_reloaded_from_the_folder_behind_the_key(checkpoint, tmp_path):
    file = shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors"
    tensors = {name: values.copy() for name, values in load_file(file).items()}
    with Server(file.parent, tmp_path / "log", *SMALL, "--dynamic-load-weight", "--api-key", "k", key="k") as server:

        def answer():
            return server.post(temperature=0, return_token_ids=True).json()["choices"][0]["message"][
                "completion_token_ids"
            ]

        before = answer()
        for path in ("/update_model_weight", "/clear_load_weight"):
            assert server.http.get(path, headers={"Authorization": "Bearer x"}).status_code == 401
        file.write_bytes(b"")
        assert server.http.get("/update_model_weight").status_code == 400
        assert answer() == before

        # FastDeploy's clients clear the weights under load, and try again.
        with server.chat(max_tokens=1000, ignore_eos=True, n=128, stream=True) as stream:
            for _ in range(2):
                assert "msg" in server.http.get("/clear_load_weight").raise_for_status().json()
            with pytest.raises(openai.APIError, match="weights are cleared"):
                list(stream)
        assert (server.post().status_code, server.http.get("/health").status_code) == (503, 503)
        save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"][::-1].copy()}, file)
        assert "msg" in server.http.get("/update_model_weight").raise_for_status().json()
        assert answer()[0] == 319 - before[0]
