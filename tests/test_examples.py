import re
from pathlib import Path

from fastapi.testclient import TestClient

import kvactors as kv
from examples import town_study
from examples.web_chat import app
from tests.conftest import SMOLLM


def test_the_web_chat_streams_edits_regenerates_and_survives_a_restart(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(tiny))
    monkeypatch.setenv("STORE", str(tmp_path))
    with TestClient(app) as web:
        assert web.post("/ann").status_code == 400
        web.post("/ann", json={"text": "Hello"})
        to_bob = web.post("/bob", json={"text": "Hi"}).text
        web.post("/ann?edit=0", json={"text": "Bye"})
    with TestClient(app) as web:
        to_ann = web.post("/ann").text
        seen = [[(m["content"], m["versions"]) for m in web.get(user).json()] for user in ("/ann", "/bob")]
    assert seen == [[("Bye", 2), (to_ann, 2)], [("Hi", 1), (to_bob, 1)]]


def test_the_town_study_is_short_and_repeats(tiny):
    def effects():
        with kv.start(tiny, devices=["CPU"], seed=7) as rt:
            return town_study.study(rt, agents=4, rounds=2)

    first = effects()
    assert (first, len(first), all(first)) == (effects(), 2, True)
    assert len(Path(town_study.__file__).read_text("utf-8").splitlines()) < 30


def test_the_recipe_for_a_reproducible_run(tiny):
    page = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text("utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    exec(code.replace(f'"{SMOLLM}"', "tiny"), names := {"tiny": tiny})
    assert len(set(names["run"](tiny))) == 2
