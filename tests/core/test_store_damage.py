"""Damages a store's files in a few hundred seeded ways."""

import mmap
import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

import kvactors as kv
from kvactors.cli import app
from kvactors.history.transcript import Entry, Transcript
from kvactors.history.tree import History
from kvactors.options import Options
from kvactors.store import cells, files, recovery, sqlite, tables
from kvactors.store.database import Database
from kvactors.store.record import Origin, Record

CASES = 150
ORIGIN, DB, LOG, PAGE = Origin("model", "", "tokenizer"), "conversations.db", "conversations.db-wal", 4096


def said(history, text):
    entry = Entry(role="user", content=text, start=0, body=0, stop=0)
    return history.advanced(Transcript((), (*history.log.entries, entry)))


def record(name, history):
    return Record(name, history, Options(), meta={"title": f"SAID of {name}"})


def facts(record):
    return record.history.log, [node.id for node in record.history.nodes()], record.options, record.meta


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name in (DB, LOG, "receipts")}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    connect = sqlite.connect
    monkeypatch.setattr(files.os, "fsync", lambda _: None)
    monkeypatch.setattr(
        sqlite, "connect", lambda path: (db := connect(path), db.execute("PRAGMA synchronous = OFF"))[0]
    )


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A store's files after a kill and after a close, its records, and the bytes that each record needs."""
    folder, draw, records = tmp_path_factory.mktemp("store"), random.Random(0), {}
    with closing(Database(folder, ORIGIN)) as database:
        for step in range(36):
            name = f"user{step % 12}"
            history = records[name].history if step >= 12 else said(History(), f"SHARED {step % 4}")
            records[name] = record(name, said(history, f"SAID {step} " * draw.choice([1, 9, 40, 500])))
            database.put(records[name]).result()
            if step == 27:
                database.delete("user5").result()
        killed = contents(folder)
    needs = {}
    with sqlite.read_only(folder / DB) as db, (folder / DB).open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            found = [(cell.key, mapped[at : at + 36 + len(cell.data)]) for at, cell in cells.scan(mapped)]
        for name, key in db.execute("SELECT name, key FROM conversations"):
            keys = {key, *(node.id for node in records[name].history.nodes())}
            needs[name] = [data for key, data in found if key in keys]
    return (
        {"killed": killed, "closed": {k: v for k, v in contents(folder).items() if k != LOG}},
        records,
        needs,
    )


def damaged(image, draw):
    name = draw.choice([DB] * 6 + [LOG] * 3 * (LOG in image) + ["receipts"])
    data, kind = (
        bytearray(image[name]),
        draw.choice(["bit"] * 5 + ["bytes", "zeros", "zeros", "cut", "swap", "gone"]),
    )
    page, other = (draw.randrange(0, len(data), PAGE) for _ in range(2))
    if kind == "bit":  # Pointers and keys are at a page's two ends, and most other bytes are text or zeros.
        at = page + draw.choice([draw.randrange(12), draw.randrange(PAGE), PAGE - 1 - draw.randrange(300)])
        data[min(at, len(data) - 1)] ^= 1 << draw.randrange(8)
    elif kind == "bytes":
        for _ in range(20):
            data[draw.randrange(100, len(data))] ^= 255
    elif kind == "cut":
        del data[draw.choice([page, draw.randrange(len(data))]) :]
    else:
        data[page : page + PAGE] = bytes(PAGE) if kind == "zeros" else data[other : other + PAGE]
    return {k: v for k, v in (image | {name: bytes(data)}).items() if kind != "gone" or k != name}, kind


def write(folder, image):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, data in image.items():
        (folder / name).write_bytes(data)


def readable(database, records):
    """Each conversation is exactly as it was acknowledged, or raises."""
    assert sorted(database.names()) == sorted(records)
    sound = set()
    for name, expected in records.items():
        try:
            found = database.read(name)
        except kv.StoreError:
            continue
        assert facts(found) == facts(expected)
        sound.add(name)
    assert {each.name for each in database.catalog() if not each.damaged} >= sound
    return sound


@pytest.mark.parametrize("state", ["killed", "closed"])
def test_damage_costs_only_the_conversations_that_it_touches(stores, tmp_path, state):
    (images, records, needs), folder, losses = stores, tmp_path / "store", 0
    for seed in range(CASES):
        print(seed)
        image, kind = damaged(images[state], random.Random(seed))
        write(folder, image)
        everything = b"".join(image.values())
        untouched = {name for name, parts in needs.items() if all(part in everything for part in parts)}
        try:
            database = Database(folder, ORIGIN)
        except kv.StoreError:
            assert not image.get(DB)
            assert contents(folder) == image
            continue
        with closing(database):
            sound = readable(database, records)
            # A flipped pointer also costs those that it leads to, at most the three with one opening.
            assert len(untouched - sound) <= (3 if kind == "bit" else 12 * (kind in ("bytes", "swap")))
            losses += sound != set(records)
            new = {
                f"new{n}": record(f"new{n}", said(said(History(), f"SHARED {n}"), "SAID")) for n in range(4)
            }
            database.put(*new.values()).result()
            for name in records.keys() - sound:
                database.delete(name).result()
        with closing(Database(folder, ORIGIN)) as database:
            kept = {name: records[name] for name in sound} | new
            assert readable(database, kept) == set(kept)
            for deletion in [database.delete(name) for name in kept]:
                deletion.result()
            left = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
            assert (b"SAID" in left, b"SHARED" in left) == (False, False)
    assert losses > CASES / 10


def test_a_new_conversation_mends_the_opening_that_it_shares(stores, tmp_path):
    images, records, _ = stores
    write(
        folder := tmp_path / "store",
        {k: v.replace(b"SHARED 2", b"SHARED x") for k, v in images["closed"].items()},
    )
    with closing(Database(folder, ORIGIN)) as database:
        assert len(readable(database, records)) == 9
        database.put(new := record("new", said(History(), "SHARED 2"))).result()
        assert len(readable(database, records | {"new": new})) == 13


def test_backup_copies_the_sound_and_names_the_rest(stores, tmp_path):
    images, records, _ = stores
    image = images["closed"] | {DB: bytes(PAGE) + images["closed"][DB][PAGE:].replace(b"SAID 35", b"SAID 53")}
    write(folder := tmp_path / "store", image)
    result = CliRunner().invoke(app, ["backup", str(folder), str(tmp_path / "copy")])
    assert (result.exit_code, contents(folder)) == (1, image)
    assert "Cannot read 'user11': it is damaged" in result.stderr
    assert "11 of 12 conversations were copied" in result.stderr
    with closing(Database(tmp_path / "copy", ORIGIN)) as database:
        assert readable(database, records) == records.keys() - {"user11"}
        with pytest.raises(kv.StoreError, match="in use"):
            recovery.back_up(tmp_path / "copy", tmp_path / "other")


def test_a_version_1_store_with_a_lost_page_is_backed_up_as_far_as_it_can_be(tmp_path):
    released = (Path(__file__).with_name("store1") / DB).read_bytes()
    images = [released[:at] + bytes(PAGE) + released[at + PAGE :] for at in range(PAGE, len(released), PAGE)]
    for number, image in enumerate([*images, released[:-PAGE]]):
        write(folder := tmp_path / "store", {DB: image})
        copied, unread = recovery.back_up(folder, tmp_path / str(number))
        assert copied + len(unread) == 2
        if number == 0:  # That page only names the model.
            with closing(Database(tmp_path / "0", ORIGIN)) as database:
                assert database.read("b/ob").history.log.tokens == (5, 6, 7)


def texts(folder):
    """Returns the messages of each conversation that can be read, and the names of the others."""
    found, damaged = {}, []
    with closing(Database(folder, ORIGIN)) as database:
        for name in database.names():
            try:
                found[name] = [entry.content for entry in database.read(name).history.log.entries]
            except kv.StoreError:
                damaged.append(name)
    return found, damaged


@pytest.fixture
def released(tmp_path):
    """A version 1 database of 20 conversations, and their messages."""
    data = (Path(__file__).with_name("store1-many") / DB).read_bytes()
    write(tmp_path / "sound", {DB: data})
    expected, _ = texts(tmp_path / "sound")
    assert [len(messages) for messages in expected.values()] == [3] * 20
    return data, expected


def test_a_version_1_store_opens_whole_after_sqlites_own_upkeep(released, tmp_path):
    write(folder := tmp_path / "store", {DB: released[0]})
    with closing(sqlite3.connect(folder / DB)) as db:
        db.executescript("VACUUM; ANALYZE")
    assert texts(folder) == (released[1], [])


def test_a_version_1_store_opens_whole_whatever_befell_its_first_page(released, tmp_path):
    (data, expected), folder, draw = released, tmp_path / "store", random.Random(0)
    firsts = [bytes(PAGE), draw.randbytes(PAGE), data[PAGE : 2 * PAGE]]
    for at in (
        0,
        16,
        18,
        20,
        31,
        59,
        68,
        100,
        104,
        data.index(b"checksum"),
        data.index(b"CREATE TABLE nodes") - 1,
    ):
        firsts.append(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 : PAGE])
    for first in firsts:
        write(folder, {DB: first + data[PAGE:]})
        assert texts(folder) == (expected, [])
        assert {path.name for path in folder.iterdir()} <= {DB, "receipts", "lock"}


def test_a_killed_version_1_store_with_no_first_page_keeps_what_its_log_has(released, tmp_path):
    (data, expected), folder = released, tmp_path / "store"
    write(folder, {DB: data})
    with closing(sqlite3.connect(folder / DB)) as db:
        db.executescript("DELETE FROM conversations WHERE name = 'user7'")
        image = contents(folder) | {DB: bytes(PAGE) + data[PAGE:]}
    write(folder, image)
    assert recovery.back_up(folder, tmp_path / "copy") == (19, {})
    assert contents(folder) == image
    assert texts(tmp_path / "copy") == (
        {name: said for name, said in expected.items() if name != "user7"},
        [],
    )


def test_a_version_1_store_that_is_cut_short_loses_nothing_in_silence(released, tmp_path):
    (data, expected), folder, counts = released, tmp_path / "store", []
    for size in range(50, len(data), 1500):
        write(folder, {DB: data[:size]})
        try:
            found, damaged = texts(folder)
        except kv.StoreError:
            assert size < 3 * PAGE  # The names are at the end of the third page.
            assert (folder / DB).read_bytes() == data[:size]
            continue
        assert found.items() <= expected.items()
        assert {*found, *damaged} >= expected.keys() or tables.NAMELESS in damaged
        counts.append(len(found))
    assert counts == sorted(counts)
    assert counts[-1] >= 17


def test_another_programs_database_is_not_taken_for_a_version_1_store(tmp_path):
    with closing(sqlite3.connect(tmp_path / DB)) as db:
        db.executescript("CREATE TABLE a (x); CREATE TABLE b (id, name); INSERT INTO b VALUES (1, 'ann')")
    before = contents(tmp_path)
    with pytest.raises(kv.StoreError, match="nothing that this release can read"):
        Database(tmp_path, ORIGIN)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("loss", [None, lambda data: b"", lambda data: bytes(len(data))])
def test_losing_both_the_log_and_the_receipts_is_noticed(stores, tmp_path, loss):
    killed, folder = stores[0]["killed"], tmp_path / "store"
    lost = {name: loss(killed[name]) for name in (LOG, "receipts") if loss}
    write(folder, image := {DB: killed[DB]} | lost)
    with pytest.raises(kv.StoreError, match=r"was not closed.*kvactors backup"):
        Database(folder, ORIGIN)
    assert contents(folder) == image
    copied, unread = recovery.back_up(folder, tmp_path / "copy")
    assert (copied, list(unread)) == (11, [tables.NAMELESS])
    assert "may lack messages" in unread[tables.NAMELESS]
    assert texts(tmp_path / "copy")[1] == [tables.NAMELESS]


def test_a_store_is_marked_open_from_its_start_to_its_close(tmp_path, caplog):
    def opens(*names):
        write(tmp_path / "copy", {name: (folder / name).read_bytes() for name in names})
        with suppress(kv.StoreError):
            return texts(tmp_path / "copy")

    folder, ann = tmp_path / "store", ({"ann": ["Hello"]}, [])
    with closing(Database(folder, ORIGIN)) as database:
        assert opens(DB, "receipts") == ({}, [])
        database.put(record("ann", said(History(), "Hello")), record("bob", History())).result()
        assert opens(DB) is None
        database.delete("bob").result()
        assert (opens(DB), opens(DB, "receipts"), caplog.text) == (None, ann, "")
        assert (opens(DB, LOG), "has no receipts" in caplog.text) == (ann, True)
    caplog.clear()
    assert (opens(DB), caplog.text) == (ann, "")


@pytest.fixture
def open_store(tmp_path):
    """An open database whose last commits are only in its log, and its records."""
    records = {f"user{n}": record(f"user{n}", said(History(), f"SAID {n}")) for n in range(6)}
    with closing(Database(tmp_path / "store", ORIGIN)) as database:
        database.put(*records.values()).result()
        database.delete("user5").result()
        records = {name: record(name, said(records[name].history, "more")) for name in database.names()}
        database.put(*records.values()).result()
        database._db.execute("PRAGMA shrink_memory")  # A large store is not all in SQLite's cache.
        yield database, tmp_path / "store", records


@pytest.mark.parametrize("first", ["read", "put", "delete"])
def test_an_open_store_whose_logs_index_is_damaged_gives_nothing_stale(open_store, first):
    database, folder, records = open_store
    with (folder / f"{DB}-shm").open("r+b") as file:
        file.seek(136)
        file.write(bytes(32768 - 136))
    if first == "put":
        records["user0"] = record("user0", said(records["user0"].history, "again"))
        database.put(records["user0"]).result()
    elif first == "delete":
        database.delete(records.pop("user0").name).result()
    assert readable(database, records) == set(records)


def test_an_open_store_whose_log_is_cut_takes_new_conversations(open_store):
    database, folder, _ = open_store
    os.truncate(folder / LOG, 100)
    database.put(record("new", said(History(), "Hello"))).result()
    assert database.read("new").history.head.entry.content == "Hello"


def test_an_open_store_acknowledges_no_commit_to_a_removed_file(open_store, tmp_path):
    database, folder, records = open_store
    (folder / LOG).unlink()
    database.put(record("new", History())).result()
    write(tmp_path / "killed", contents(folder))
    assert sorted(texts(tmp_path / "killed")[0]) == ["new", *records]
    shutil.rmtree(folder)
    Database(folder, ORIGIN).close()
    with pytest.raises(kv.StoreError, match="removed or replaced"):
        database.put(record("newer", History())).result()
    database.close()
    assert texts(folder) == ({}, [])


def test_a_delete_erases_what_a_killed_repair_or_migration_left(open_store):
    database, folder, _ = open_store
    (folder / "kv-cache-1").mkdir()
    for path in (left := [folder / "conversations.new", folder / "kv-cache-1" / "index"]):
        path.write_bytes(b"SAID 0")
    database.delete("user0").result()
    assert not any(path.exists() for path in left)


def test_another_version_does_not_read_the_whole_history_again(open_store, monkeypatch):
    database, history, reads = open_store[0], History(), []
    for number in range(100):
        history = said(history, str(number))
    database.put(record("long", history)).result()
    monkeypatch.setattr(cells, "read", lambda *given: reads.append(given))
    database.put(record("long", history.without_turns(2, keep=False))).result()
    assert not reads


def test_a_lone_database_file_that_is_cut_short_shows_that_names_may_be_lost(stores, tmp_path):
    data = stores[0]["closed"][DB]
    write(folder := tmp_path / "store", {DB: data[: len(data) // 2]})
    assert tables.NAMELESS in texts(folder)[1]
    with closing(Database(folder, ORIGIN)) as database:
        database.delete(tables.NAMELESS).result()
    assert tables.NAMELESS not in texts(folder)[1]


def test_the_catalog_follows_commits_and_finds_words_in_names_and_meta(tmp_path):
    with closing(Database(tmp_path, ORIGIN)) as database:
        ann = record("ann", said(History(), "Hello"))
        database.put(ann, replace(ann, name="bob", meta={"city": "İstanbul", "long": "x" * 9000})).result()
        assert [(each.name, each.messages) for each in database.catalog()] == [("ann", 1), ("bob", 1)]
        assert [each.name for each in database.catalog("istanbul BOB")] == ["bob"]
        database.put(replace(ann, meta={"say": 'a"b'})).result()
        database.delete("bob").result()
        assert database.catalog('a"b') == database.catalog() == [database.summary("ann")]
        assert (database.summary("ann").meta, database.summary("bob")) == ({"say": 'a"b'}, None)
