import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import kvactors as kv
from tests.helpers import exactly
from tests.tiny import write_tiny_model

VERSION_1 = Path(__file__).with_name("version1.kva")


@pytest.fixture
def saved(rt, tmp_path):
    chat = rt.spawn("Be brief.", name="primes", temperature=1, seed=4, stop=["never"], **exactly(12))
    chat.generate("one")
    chat.generate("two")
    chat.save(tmp_path / "chat.kva")
    return chat, tmp_path / "chat.kva"


def test_a_new_process_continues_the_same_without_recomputing(saved, tiny, engine):
    chat, path = saved
    script = f"""
import json, kvactors as kv
chat = kv.start({str(tiny)!r}, engine={engine!r}).load({str(path)!r})
reply = chat.generate("three")
chat.rewind(turns=2)
other = chat.generate("four")
print(json.dumps([chat.name, reply.tokens, reply.usage.cached_tokens, other.tokens, chat.messages]))
"""
    held, reply = chat.kv_length, chat.generate("three")
    chat.rewind(turns=2)
    expected = ["primes", reply.tokens, held, chat.generate("four").tokens, chat.messages]
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == expected


def test_a_parked_conversation_saves_its_kv(saved, rt, tiny, engine, oracle):
    chat, path = saved
    chat.park()
    chat.rewind(to=40)
    chat.save(path)
    with kv.start(tiny, engine=engine) as other:
        assert oracle.check(other.load(path), tokens=[9]).usage.cached_tokens == 40


@pytest.mark.parametrize("change", ["engine", "kv_precision", "weights", "no kv"])
def test_kv_that_does_not_suit_is_recomputed(saved, tiny, engine, change):
    chat, path = saved
    chat.save(path, kv=change != "no kv")
    others = {
        "engine": "paged" if engine == "stateful" else "stateful",
        "kv_precision": "f32",
        "weights": "f32",
    }
    with kv.start(tiny, **{"engine": engine} | {k: v for k, v in others.items() if k == change}) as other:
        loaded = other.load(path)
        assert (loaded.tokens, loaded.messages, loaded.options) == (chat.tokens, chat.messages, chat.options)
        assert loaded.generate().usage.cached_tokens == 0


def test_another_tokenizer_is_refused(saved, tmp_path):
    folder = write_tiny_model(tmp_path / "other")
    (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text("utf-8").replace("endoftext", "eot"), "utf-8"
    )
    with kv.start(folder) as other, pytest.raises(kv.SnapshotError, match="another tokenizer"):
        other.load(saved[1])


def test_any_cut_or_changed_byte_is_refused(saved, rt):
    chat, path = saved
    good = path.read_bytes()
    for at in [*range(40), *range(40, len(good), 997), len(good) - 1]:
        path.write_bytes(good[:at])
        with pytest.raises(kv.SnapshotError, match="cut short"):
            rt.load(path)
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(kv.SnapshotError, match="damaged"):
            rt.load(path)
    path.write_bytes(good[:12] + struct.pack("<QQ", 2**60, 2**60) + good[28:])
    with pytest.raises(kv.SnapshotError, match="should have"):
        rt.load(path)
    for missing in (path.parent, path.with_name("none")):
        with pytest.raises(kv.SnapshotError, match="Cannot read"):
            rt.load(missing)
    assert rt.conversations == [chat]


def test_a_full_disk_leaves_the_earlier_file_whole(saved, monkeypatch):
    chat, path = saved
    good = path.read_bytes()
    chat.generate("three")
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    with pytest.raises(kv.SnapshotError, match="No space left"):
        chat.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (good, [path])


def test_a_kill_while_saving_leaves_the_earlier_file_whole(saved, tiny):
    path = saved[1]
    good = path.read_bytes()
    script = f"""
import os, kvactors as kv
chat = kv.start({str(tiny)!r}).spawn("Another")
os.fsync = lambda _: os._exit(9)
chat.save({str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert path.read_bytes() == good


def test_a_version_1_file_opens_whole(rt, oracle):
    chat = rt.load(VERSION_1)
    assert [m["content"] for m in chat.messages] == ["Be brief.", "Hello", "the world"]
    assert (chat.name, chat.options.seed, chat.options.logit_bias) == ("version-1", 7, {5: -2.0})
    oracle.check(chat, "More")
    chat.rewind(turns=2)
    assert rt.decode(chat.tokens) == "<|im_start|>system\nBe brief.<|im_end|>\n"


def test_a_version_2_file_opens_with_its_tree(rt, oracle):
    chat = rt.load(VERSION_1.with_name("version2.kva"))
    assert [node.content for node in chat.tree] == ["Be brief.", "Hello", "the", "world", "Bye", "and"]
    assert (chat.name, chat.parent, chat.options.seed) == ("version-2", "trunk", 7)
    chat.select(1, 0)
    assert [m["content"] for m in chat.messages] == ["Be brief.", "Hello", "world"]
    oracle.check(chat, "More")


def test_tool_calls_that_the_first_release_kept_as_given_get_todays_shape(quick):
    history = quick.load(VERSION_1.with_name("version1-calls.kva")).history
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    assert (len(history), history[1]["tool_calls"]) == (6, [call])
    assert history[3] == {"role": "assistant", "content": "and", "unread_tool_calls": "none"}
