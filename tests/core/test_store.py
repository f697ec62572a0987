import gc
import json
import random
import re
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import kvactors as kv
from kvactors.api.prefixes import keep_prefix
from kvactors.history.transcript import Entry, Transcript
from kvactors.history.tree import History
from kvactors.options import Options
from kvactors.store import tables
from kvactors.store.record import Record
from tests import crash
from tests.hash_engine import PAGE_BYTES
from tests.helpers import computed, exactly, ids, until
from tests.tiny import write_tiny_model


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(tiny, hashed, folder):
    return lambda **settings: kv.start(tiny, devices=["CPU"], store=folder, **settings)


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def kv_files(folder):
    return sorted(folder.rglob("*.kvblock"))


def test_a_restart_keeps_everything_and_recomputes_nothing(tiny, engine, folder, oracle):
    def facts(chat):
        return chat.tree, chat.tokens, chat.options, chat.parent, chat.forked_at, chat.kv_length

    with kv.start(tiny, devices=["CPU"], engine=engine, store=folder) as rt:
        chat = rt.open("ann", "Rules", temperature=1, **exactly(20))
        chat.generate("one")
        chat.regenerate()
        chat.set_options(top_k=7)
        before = [facts(chat), facts(chat.fork(name="bob"))]
    with kv.start(tiny, devices=["CPU"], engine=engine, store=folder) as rt:
        assert (rt.stored(), rt.conversations, rt.get("ann")) == (["ann", "bob"], [], None)
        assert [facts(rt.open(name, "Ignored", top_k=1)) for name in rt.stored()] == before
        assert computed(rt) == 0
        assert oracle.check(rt.get("ann"), "two").usage.cached_tokens == before[0][-1]


def test_kills_lose_nothing_that_was_acknowledged(tiny, hashed, folder):
    assert crash.run(tiny, folder, kills=2)[0] >= 40


def test_an_outcome_waits_for_its_commit_and_a_crowd_shares_one(start, monkeypatch):
    inside, gate, put, statements = threading.Event(), threading.Event(), tables.put, []
    with start() as rt:
        first, *crowd = (rt.spawn(**exactly(1)) for _ in range(9))
        database = rt._ctx.persistence.database
        database._db.set_trace_callback(statements.append)
        monkeypatch.setattr(tables, "put", lambda *a, **k: (inside.set(), gate.wait(60), put(*a, **k)))
        pending = [first.submit("Hello")]
        inside.wait(60)
        pending += [chat.submit("Hello") for chat in crowd]
        until(lambda: database._changes.qsize() == 8)
        assert not any(each.done() for each in pending)
        gate.set()
        assert all(each.result().tokens for each in pending)
        assert statements.count("COMMIT") == 2


def test_a_full_disk_fails_the_message_and_changes_nothing(start):
    with start() as rt:
        chat, writer = rt.open("ann", "Rules"), rt._ctx.persistence.database._db
        chat.generate("Hello", regex="ok")
        before, long = (chat.tree, chat.tokens), "x" * 6000
        writer.execute("PRAGMA max_page_count = 1")
        for verb in (lambda: chat.edit(0, long), lambda: chat.append(long), lambda: rt.open("bob", long)):
            with pytest.raises(kv.StoreError, match="disk is full"):
                verb()
        assert ((chat.tree, chat.tokens), rt.conversations, rt.stored()) == (before, [chat], ["ann"])
        writer.execute("PRAGMA max_page_count = 100000")
        chat.append(long)
    with start() as rt:
        assert rt.open("ann").history == chat.history


def test_idle_conversations_leave_memory_and_come_back(start):
    with start(max_idle=2) as rt:
        held = rt.open("held")
        held.feed(ids(40))
        gc.disable()
        try:
            for number in range(6):
                rt.open(f"user{number}").feed(ids(20, number + 1))
            until(lambda: [chat.name for chat in rt.conversations] == ["held", "user4", "user5"])
        finally:
            gc.enable()
        assert (rt.stats().devices[0].conversations, held.kv_length, held.tokens) == (2, 0, ids(40))
        assert rt.open("held") is held
        assert held.generate(tokens=[9], **exactly(1)).usage.cached_tokens == 40
        assert rt.open("user0").tokens == ids(20, 1)
    with start(idle_timeout=0.01) as rt:
        rt.open("user1")
        until(lambda: not rt.conversations)
        rt.save(rt._ctx.settings.store + "-saved")
        world = rt.restore(rt._ctx.settings.store + "-saved", prefix="copy/")
        assert (len(world), len(rt.stored()), world.by_name["user3"].tokens) == (7, 14, ids(20, 4))


def test_kv_is_shared_bounded_and_only_a_cache(start, folder):
    with start() as rt:
        root = rt.open("root")
        root.feed(ids(40))
        for number in range(5):
            root.fork(name=f"fork{number}")
    assert sum(path.stat().st_size == PAGE_BYTES for path in kv_files(folder)) == 10
    (folder / "kv-cache-2" / "@eaDir").mkdir()  # A file server's thumbnails
    for harmed in ("*.kvblock", "*.manifest"):
        for path in folder.rglob(harmed):
            path.write_bytes(b"junk" * 50)
        with start() as rt:
            assert rt.open("root").fork().generate(**exactly(1)).usage.cached_tokens == 0
    with start(store_kv_budget=2000) as rt:
        for number in range(8):
            with rt.open(f"other{number}") as chat:
                chat.feed(ids(40, number + 1))
            assert sum(path.stat().st_size for path in kv_files(folder)) <= 2000
    with start() as rt:
        assert [rt.open(name).kv_length for name in ("other0", "other7")] == [0, 40]


def test_delete_erases_what_is_its_alone(start, folder):
    with start() as rt:
        chat = rt.open("ann", "SHARED", template_args={"note": "SECRET"}, **exactly(2))
        twin = chat.fork(name="bob")
        twin.set_options(template_args=None)
        chat.generate("SECRET one")
        chat.edit(1, "SECRET two")
        chat.close()
        assert kv_files(folder)
        assert b"SECRET" in on_disk(folder)
        chat.delete()
        assert (rt.stored(), kv_files(folder), b"SECRET" in on_disk(folder)) == (["bob"], [], False)
        again = rt.open("ann")
        chat.delete()
        assert (again.history, again.closed) == ([], False)
        again.tell(kv.Delete())
    with start() as rt:
        assert (rt.stored(), rt.open("bob").history) == (["bob"], twin.history)
        rt.delete("bob")
        assert (rt.conversations, b"SHARED" in on_disk(folder)) == ([], False)


def test_delete_also_erases_the_ids_that_a_fork_has_since_rewound(start, folder):
    with start() as rt:
        rt.open("ann").feed(ids(40))
        rt.open("ann").fork(name="bob").close()
        assert kv_files(folder)
        rt.open("bob").rewind(to=3)
        killed = shutil.copytree(folder, folder.with_name("killed"), ignore=shutil.ignore_patterns("lock"))
        rt.delete("ann")
        assert (kv_files(folder), list(folder.rglob("*.manifest"))) == ([], [])
    shutil.rmtree(folder)
    killed.rename(folder)
    with start() as rt:
        rt.delete("ann")
        assert (kv_files(folder), list(folder.rglob("*.manifest"))) == ([], [])


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_a_deleted_conversation_leaves_no_kv_in_a_page_that_it_shared(tiny, tmp_path, oracle, kernels):
    def stored_kv(secret):
        settings = {
            "devices": ["CPU"],
            "engine": "paged",
            "kernels": kernels,
            "store": tmp_path / str(secret),
        }
        with kv.start(tiny, **settings) as rt:
            rt.open("ann").feed(ids(40))
            twin = rt.open("ann").fork(name="bob")
            twin.feed(ids(10, secret))  # It goes into the page in which ann's log ends.
            twin.delete()
        files = sorted(path.read_bytes() for path in settings["store"].rglob("*.kvblock"))
        with kv.start(tiny, **settings) as rt:
            assert oracle.check(rt.open("ann"), tokens=[7]).usage.cached_tokens == 40
        return files

    assert stored_kv(1) == stored_kv(2)


def test_no_deleted_text_lingers_however_the_pages_were_shuffled(tmp_path):
    draw, kept, stamp = random.Random(1), [], tables.Stamp(1, 0.0, "", "")
    with closing(sqlite3.connect(tmp_path / "test.db")) as db, db:
        db.executescript(f"PRAGMA secure_delete = ON; PRAGMA synchronous = OFF; {tables.SCHEMA}")
        for number in range(3000):
            entry = Entry(role="user", content=f"<<{number}>>" * draw.randint(8, 90), start=0, body=0, stop=0)
            tables.put(
                db, Record(str(number), History().advanced(Transcript((), (entry,))), Options()), stamp, set()
            )
            kept.append(number)
            if draw.random() < 0.6:
                tables.delete(db, str(kept.pop(draw.randrange(len(kept)))), stamp.serial, set())
    assert set(map(int, set(re.findall(rb"<<(\d+)>>", on_disk(tmp_path))))) == set(kept)


def test_any_name_is_safe_and_files_are_private(start, folder, tmp_path):
    names = ["../up", "a", "A", "CON", "'; DROP TABLE nodes; --", "é" * 200, "007", "7", " ", "lock"]
    with start() as rt:
        for name in names:
            with rt.open(name, name) as chat:
                chat.feed([5])
        with pytest.raises(kv.InvalidRequest, match="name"):
            rt.open("a\0b")
        if sys.platform != "win32":
            assert [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077] == []
    with start() as rt:
        assert [rt.open(name).history[0]["content"] for name in rt.stored()] == names
    assert list(tmp_path.iterdir()) == [folder]


def test_a_stored_name_is_never_given_away_and_temporary_work_is_not_stored(start):
    with start() as rt:
        rt.spawn("Mine", name="chat-2").close()
    with start() as rt:
        other = rt.spawn()
        for verb in (rt.spawn, other.fork):
            with pytest.raises(kv.InvalidRequest, match="already"):
                verb(name="chat-2")
        rt.complete([{"role": "user", "content": "Hello"}], max_tokens=1)
        list(rt.map(["Hello"], max_tokens=1))
        assert (rt.stored(), rt.open("chat-2").history[0]["content"]) == (["chat-2", "chat-3"], "Mine")


def test_threads_that_open_and_close_one_name_lose_nothing(start):
    def visit(number):
        while True:
            try:
                with rt.open("ann") as chat:
                    return chat.append(str(number))
            except kv.Closed:
                continue

    with start() as rt, ThreadPoolExecutor(4) as pool:
        list(pool.map(visit, range(24)))
        assert sorted(int(message["content"]) for message in rt.open("ann").history) == list(range(24))


def test_open_and_delete_work_without_a_store(quick):
    chat = quick.open("ann", "Rules")
    assert (quick.open("ann"), quick.get("ann"), quick.stored()) == (chat, chat, [])
    chat.delete()
    assert (quick.get("ann"), quick.open("ann").history) == (None, [])


def test_a_store_that_cannot_be_used_is_refused_and_left_as_it_is(start, folder, tmp_path):
    file, other = folder / "conversations.db", write_tiny_model(tmp_path / "other")
    vocabulary = other / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text("utf-8").replace("endoftext", "eot"), "utf-8")
    with start() as rt:
        rt.open("ann", "Precious")
        rt.open("bob", "Sound")
        with pytest.raises(kv.StoreError, match="in use"):
            start()
    good = file.read_bytes()
    with pytest.raises(kv.StoreError, match="another tokenizer"):
        kv.start(other, devices=["CPU"], store=folder)
    newer = good[:60] + (3).to_bytes(4) + good[64:]
    for bad, cause in [
        (b"", "damaged"),
        (newer, "newer"),
    ]:
        file.write_bytes(bad)
        with pytest.raises(kv.StoreError, match=cause):
            start()
        assert file.read_bytes() == bad
    file.write_bytes(good.replace(b"Precious", b"Previous"))
    with start() as rt:
        with pytest.raises(kv.StoreError, match=r"'ann'.*damaged"):
            rt.open("ann")
        assert (rt.stored(), rt.open("bob").history[0]["content"]) == (["ann", "bob"], "Sound")
        rt.delete("ann")
        assert rt.stored() == ["bob"]


def test_a_version_1_store_opens_whole(start, folder):
    shutil.copytree(Path(__file__).with_name("store1"), folder)
    with start() as rt:
        alice, bob = map(rt.open, rt.stored())
        assert [node.content for node in alice.tree] == ["Be brief.", "Hello", "and", "the world"]
        assert (alice.options.seed, bob.name, bob.parent, bob.tokens) == (7, "b/ob", "alice", [5, 6, 7])
        alice.select(-1, 0)
        alice.generate("More", regex="ok")
    with start() as rt:
        assert rt.open("alice").tree == alice.tree


def test_a_released_servers_responses_become_meta_whenever_the_migration_is_killed(
    start, folder, monkeypatch
):
    released, rename, states = Path(__file__).with_name("store1-served"), Path.replace, []
    shutil.copytree(released, folder)

    def copy_then_rename(path, target):
        states.append(shutil.copytree(folder, folder.with_name(f"killed{len(states)}")))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        start().close()
    assert {path.name for path in folder.iterdir()} <= {"conversations.db", "lock", "receipts"}
    files = {path.stem: json.loads(path.read_bytes()) for path in (released / "responses").iterdir()}
    assert len(states) >= 4
    for state in states:
        shutil.rmtree(folder)
        state.rename(folder)
        with start() as rt:
            calls, *responses = rt.catalog()
            assert rt.open(calls.name).history[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
            assert [len(rt.open(each.name).history) for each in responses] == [3, 5]
            kept = {each.name: each.meta["response"] for each in responses}
            assert {
                name: each | {"document": json.loads(each["document"])} for name, each in kept.items()
            } == files


def test_a_save_keeps_the_sound_and_the_earlier_copy_of_the_damaged(start, folder, tmp_path):
    with start() as rt:
        for name in "abc":
            rt.open(name).append(f"SAID BY {name}")
        rt.open("b").feed([5])
        rt.save(tmp_path / "saved")
    assert kv_files(tmp_path / "saved")
    for block in kv_files(tmp_path / "saved"):  # Damaged KV must not cost the earlier copy of the text.
        block.write_bytes(b"junk")
    file = folder / "conversations.db"
    file.write_bytes(file.read_bytes().replace(b"SAID BY b", b"SAID BY x"))
    with start() as rt:
        rt.open("a").append("More")
        with pytest.raises(kv.StoreError, match=r"was saved, but 1 .*\['b'\]"):
            rt.save(tmp_path / "saved")
        for block in kv_files(tmp_path / "saved"):
            block.unlink()
        world = rt.restore(tmp_path / "saved", prefix="copy/")
        assert {name: len(chat.history) for name, chat in world.by_name.items()} == {"a": 2, "b": 1, "c": 1}


def test_a_delete_that_cannot_erase_raises_and_can_be_repeated(start, folder):
    with start() as rt:
        rt.open("ann").append("SECRET")
        writer = rt._ctx.persistence.database._db
        assert writer.execute("PRAGMA fullfsync").fetchone() == (1,)
        writer.execute("PRAGMA busy_timeout = 0")
        with closing(sqlite3.connect(folder / "conversations.db")) as other:
            other.executescript("BEGIN; SELECT * FROM cells")
            with pytest.raises(kv.StoreError, match="another program is reading"):
                rt.delete("ann")
        rt.delete("ann")
        assert b"SECRET" not in on_disk(folder)


def test_the_executor_keeps_named_conversations_only(tiny, hashed, folder):
    config = kv.ExecutorConfig(devices=["CPU"], store=str(folder))
    for length in (3, 6):
        with kv.Executor(tiny, config) as executor:
            for name in ("ann", None):
                request = kv.Request([5, 6], max_tokens=1, conversation=name)
                executor.await_responses(executor.enqueue_request(request))
            assert (executor.runtime.stored(), len(executor.runtime.open("ann").tokens)) == (["ann"], length)


async def test_a_kept_prefix_survives_a_restart_under_its_own_salt(tiny, folder):
    async def cached(rt, questions, *, keep=True, **options):
        messages = [
            {"role": "system", "content": "Rules " * 20},
            *({"role": "user", "content": q} for q in questions),
        ]
        chat = await rt.spawn(messages=messages, temporary=True, **exactly(4), **options)
        if keep:
            await keep_prefix(chat)
        reply = await chat.submit(kv.Generate()).then_close()
        return reply.usage.cached_tokens, reply.tokens

    async with kv.open_runtime(tiny, devices=["CPU"], store=folder) as rt:
        _, tokens = await cached(rt, ["one"], cache_salt="ann")
        await cached(rt, ["one", "two " * 9], cache_salt="ann")
        await cached(rt, ["one"], cache_salt="bob", keep=False)
    assert len(list(folder.rglob("*.manifest"))) == 1
    async with kv.open_runtime(tiny, devices=["CPU"], store=folder) as rt:
        assert await cached(rt, ["one"], cache_salt="bob") == (0, tokens)
        reused, again = await cached(rt, ["one"], cache_salt="ann")
        assert (reused > 100, again, rt.stored()) == (True, tokens, [])
