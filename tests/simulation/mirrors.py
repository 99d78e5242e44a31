"""One seed's life of a mirrored run, on machines that are lost, and that fence each other.

The directory, its rewinds, the uploader and the restore are the real ones. The disks and the object
store are in memory. Another machine, or a reader, may act in the middle of any request.

A request may fail, be repeated, land late, or land and lose its reply. Every checkpoint that has
returned must be in the bucket, and must resume to its own history.
"""

import itertools
import random
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import orjson
from obstore.exceptions import AlreadyExistsError, GenericError

from steptally.errors import MirrorError
from steptally.formats.file import Context
from steptally.mirror import bucket, snapshot
from steptally.mirror.commits import LostMirrorError
from steptally.mirror.upload import Uploader
from steptally.rundir import directory
from steptally.rundir.live import LiveFile
from steptally.rundir.run import RunDirectory
from steptally.util import disk
from steptally.writer.encoding import load_encoder

from simulation.system import Killed, System
from simulation.world import live_through

URL = "s3://simulated/run"
STRANGERS = {"run/model.pt": b"mine", f"run/{snapshot.DATA}/1-1-0.bak": b"mine too"}
OUTPUTS = [("", "jsonl"), ("", "csv"), ("episodes", "jsonl")]
REQUEST_FAULTS = {"failed": 4, "reply lost": 4, "repeated": 3, "late": 4}
REQUEST_FAULTS |= {"another writer acts": 4, "another machine opens": 1}
DEATHS = {"killed": 0.6, "disk lost": 0.6, "power loss": 0.3}
WEIGHTS = REQUEST_FAULTS | DEATHS | {"writer restarted": 0.5}


def history_in(files, spoiled):
    """Return the rows of each log, which must be whole. A row's image counts as a part of it."""
    logs, files = [], {name: files[name] for name in files.keys() - spoiled}
    for name in ("history.json", "episodes/history.json", "progress.csv"):
        *lines, rest = files.get(name, b"").split(b"\n")
        assert not rest, f"{name} is torn"
        if name.endswith(".csv"):
            logs.append([line.split(b",")[2].strip() for line in lines[1:]])
        else:
            folder, rows = name.removesuffix("history.json"), map(orjson.loads, lines)
            logs.append([(row, files.get(f"{folder}{row.get('image')}")) for row in rows])
    return logs


def has_all(history, marks):
    pairs = (pair for _, marked in marks for pair in zip(history, marked, strict=True))
    return all(rows[: len(marked)] == marked for rows, marked in pairs)


class Store:
    """obstore's calls, each of which the world may spoil."""

    def __init__(self, world):
        self.objects = dict(STRANGERS)
        self.late = []  # Requests that timed out, and are still on their way.
        self.history = {}  # The heads that were the newest when they landed.
        self._world = world

    def put(self, key, content, mode):
        def land():
            if key in self.objects:
                raise AlreadyExistsError(key)
            if "/heads/" in key and key > max(self.history, default=""):
                self.history[key] = content
            self.objects[key] = content

        assert mode == "create"
        return self._request("put", key, land)

    def get(self, key):
        content = self._request("get", key, lambda: self._content(key))
        return SimpleNamespace(bytes=lambda: content)

    def delete(self, key):
        self._request("delete", key, lambda: self.objects.pop(key, None))

    def list_with_delimiter(self, folder):
        def find():
            keys = (key for key in self.objects if key.rpartition("/")[0] == folder)
            return {"objects": [{"path": key} for key in keys], "common_prefixes": []}

        return self._request("list", folder, find)

    def _content(self, key):
        if key not in self.objects:
            raise FileNotFoundError(key)
        return self.objects[key]

    def _request(self, verb, key, land):
        fault = self._world.on_request(f"{verb} {key[22:]}")
        if self.late and self._world.chance.random() < 0.1:
            with suppress(OSError, AlreadyExistsError):
                self.late.pop(self._world.chance.randrange(len(self.late)))()
        if fault in ("reply lost", "repeated"):
            with suppress(OSError, AlreadyExistsError):
                land()
        if fault in ("late", "writer restarted"):
            self.late.append(land)
        if fault == "writer restarted":
            raise Killed
        if fault in ("failed", "reply lost", "late"):
            raise GenericError(fault)
        return land()


class Machine:
    """One attempt. Each row has a number that no other has, so no two histories look alike."""

    def __init__(self, world, home):
        self.home, self.name = home, f"attempt{next(world.numbers)}"
        self.is_busy, self.step = False, None
        self._world, self._files = world, {}

    def open(self):
        world, self._anchor = self._world, disk.Anchor.open(Path(self.home), create=True)
        context = Context(lambda _: None, lambda: None, lambda: None, frozenset())
        self._run = RunDirectory(self._anchor, "run", None, 0, context)
        self.restart_writer()
        with self._run.root.held(0):
            self._uploader.open(None, lambda: None, context.warn)
        # Any checkpoint that has returned can be resumed, unless a later open has already won.
        marks = world.marks if world.claimant() == self.name else []
        mark, marked = None, None
        if marks and world.chance.random() < 0.7:
            index = max(len(marks) - world.chance.choice([1, 1, 1, 2, 4]), 0)
            mark, marked = marks[index]
            del marks[index + 1 :]
        self._run.open([load_encoder(sink).sink for _, sink in OUTPUTS[:2]], mark)
        self._uploader.note_opened()
        if world.done["power loss"]:  # It may spoil an image that no checkpoint has synced.
            world.spoiled |= {
                n for n, data in self.files().items() if ".png" in n and b"\0" in data
            }
        found = history_in(self.files(), world.spoiled)
        assert marked in (None, found), "the resumed history is not the mark's"
        assert has_all(found, marks), "a checkpoint's rows are gone"
        self.step = len(found[0])
        for stream, sink in OUTPUTS:
            self._files[stream, sink] = LiveFile(
                self._run, stream, load_encoder(sink).sink, None, lambda: None
            )

    def restart_writer(self):
        period_s = self._world.chance.choice([-1, 1e9])  # With the first, each pack has its beat.
        top = self._run.root.path
        self._uploader = Uploader(top, URL, period_s, self.name, self._ends, lambda: None)
        self._run.on_stored = self._uploader.new_paths.add

    def log(self):
        chance, number = self._world.chance, next(self._world.numbers)
        row = {"iter": self.step, "_time": 1.0, "n": number}
        if chance.random() < 0.1:
            row[f"late{chance.randrange(4)}"] = 1
        if chance.random() < 0.1:
            row["image"] = f"image/step_{self.step}_{number:08x}.png"
            for stream in ("", "episodes"):  # A row names a file of its own directory.
                self._run.store(stream, {row["image"]: b"%d" % number})
        for (_, sink), file in self._files.items():
            if not file.is_open:
                file.open()
            content, state = load_encoder(sink).encode([row], file.state)
            if state not in (None, file.state):
                file.approach(state)
            file.writelines([content])
            file.confirm()
        self.step += 1
        if chance.random() < 0.2:  # Half of a write, which must not reach the bucket.
            self._files["", "jsonl"].writelines([b'{"iter":'])
            try:
                self.upload()
            finally:
                self._files["", "jsonl"].abandon()

    def upload(self, **options):
        self._uploader.upload(is_thorough=self._world.chance.random() < 0.2, **options)

    def tidy(self):
        self._uploader.tidy()

    def checkpoint(self):
        extents = dict(self._run.extents_at_open)
        for file in self._files.values():
            if not file.is_open:
                file.open()
            file.sync()
            file.measure(extents)
        for each in self._run.directories.values():
            each.unsynced.sync()
        mark = {"run": self._run.root.manifest.id, "files": self._run.marked_files(extents)}
        history = history_in(self.files(), self._world.spoiled)
        self.upload()
        head = self._uploader._committer.snapshot.head
        landed = self._world.store.history.get(f"run/{snapshot.head_name(head.number)}")
        assert landed == snapshot.encode(head), "a checkpoint returned to a writer that was fenced"
        if self._world.claimant() == self.name:
            self._world.marks.append((mark, history))
        self._world.done["promises checked"] += 1

    def files(self):
        system, found = self._world.system, {}
        folders = [("", system.find(self.home))]
        for above, folder in folders:
            for name, node in folder.entries.items():
                if node.is_directory:
                    folders.append((f"{above}{name}/", node))
                else:
                    found[above + name] = bytes(node.data)
        return found

    def _ends(self):
        named = (
            (f"{stream}/{file.name}".lstrip("/"), file) for (stream, _), file in self._files.items()
        )
        return {name: file.end for name, file in named if file.end}


class World:
    """Takes turns between the machines, and injects the faults."""

    def __init__(self, seed, fault_count):
        self.chance = random.Random(seed)
        self.done, self.story = Counter(), []
        self.numbers = itertools.count(1)
        self.system, self.store = System(self.chance, self._on_disk_call), Store(self)
        self.marks = []  # Those that no resume has gone back past, each with its rows.
        self.spoiled = set()  # Images, which the marks from then on leave out.
        self._machines, self._idle_homes = [], []
        self._faults_left, self._is_calm = fault_count, False
        self._wakefulness = self.chance.choice([0.05, 0.5])  # Of the earlier writers.

    def live(self):
        chance, system = self.chance, self.system

        class File(disk.File):
            def close(self):  # That of a killed writer may be collected after the simulation.
                self._fd = self._fd if disk.os is system else -1
                super().close()

        clock = SimpleNamespace(time=lambda: 1e9)
        pack_bytes = chance.choice([600, 1 << 20, 1 << 20])
        replaced = {
            "steptally.util.disk.File": File,
            "steptally.util.disk.os": system,
            "steptally.util.disk.fcntl": system,
            "steptally.util.disk.reserve_stdio": lambda: None,
            "steptally.mirror.upload.time": clock,
            "steptally.mirror.commits.time": clock,
            "steptally.mirror.bucket._connect": lambda *_: self.store,
            "steptally.mirror.bucket.cloud_environment": dict,
            "steptally.mirror.bucket._processes": set(),
            "steptally.mirror.bucket._REQUESTS_AT_ONCE": 1,
            "steptally.mirror.snapshot.PIECE_BYTES": chance.choice([200, 1 << 20]),
            "steptally.mirror.commits.PACK_BYTES": pack_bytes,
            "steptally.mirror.commits.SMALL_PACK_BYTES": pack_bytes // 2,
            "steptally.mirror.commits.JOINED_AT_ONCE": chance.choice([2, 4]),
            "steptally.mirror.commits.MAX_HEAD_PIECES": chance.choice([4, 20, 96]),
        }
        with ExitStack() as patches:
            for name, value in replaced.items():
                patches.enter_context(patch(name, value))
            patches.enter_context(patch.object(directory.os, "urandom", chance.randbytes))
            while self._faults_left > 0:
                self._take_turn()
            self._end()

    def claimant(self):
        newest = snapshot.zstd.decompress(self.store.history[max(self.store.history)])
        return orjson.loads(newest)["claimant"]

    # Turns.

    def _take_turn(self):
        idle = [machine for machine in self._machines if not machine.is_busy]
        if not idle:
            return self._start()
        machine = self.chance.choice(idle) if self.chance.random() < self._wakefulness else idle[-1]
        work = [machine.log, machine.upload, machine.checkpoint, machine.tidy]
        self._as(machine, self.chance.choices(work, [3, 1, 3, 3])[0])
        return self._read() if self.chance.random() < 0.05 else None

    def _start(self):
        returns = self._idle_homes and self.chance.random() < 0.7
        home = self._idle_homes.pop(self.chance.randrange(len(self._idle_homes))) if returns else ""
        self._machines.append(machine := Machine(self, home or f"/disk{next(self.numbers)}"))
        self._as(machine, machine.open)

    def _as(self, machine, work):
        self.story.append(f"{machine.name} in {machine.home}: {work.__name__}")
        outer, self.system.process, machine.is_busy = self.system.process, machine.name, True
        try:
            work()
        except Killed:
            pass
        except (MirrorError, ValueError) as error:
            if isinstance(error.__context__, AssertionError):  # Of a turn inside this request.
                raise error.__context__ from None
            self.story.append(f"  {error}")
            assert not self._is_calm
            if isinstance(error, ValueError):  # Two machines have each begun a run of their own.
                assert "holds another run" in str(error) and work == machine.open
                self._kill(machine, keeps_disk=False)
            elif isinstance(error, LostMirrorError) or work == machine.open:
                assert "keeps what it has" not in str(error)
                assert work == machine.open or self.claimant() != machine.name
                self._kill(machine)
        finally:
            self.system.process, machine.is_busy = outer, False

    def _kill(self, machine, *, keeps_disk=True):
        if machine in self._machines:
            self.system.kill(machine.name)
            self._machines.remove(machine)
            self._idle_homes += [machine.home] * keeps_disk

    # Faults.

    def _draw(self, likelihood, weights):
        if self.system.process in self.system.dead:
            raise Killed
        if self._is_calm or self._faults_left <= 0 or self.chance.random() >= likelihood:
            return None
        (fault,) = self.chance.choices(list(weights), list(weights.values()))
        self.done[fault] += 1
        self._faults_left -= 1
        self.story.append(f"  FAULT {fault}")
        machine = next(m for m in self._machines if m.name == self.system.process)
        if fault in DEATHS:
            for victim in [*self._machines] if fault == "power loss" else [machine]:
                self._kill(victim, keeps_disk=fault != "disk lost")
            if fault == "power loss":
                self.system.lose_power()
            raise Killed
        if fault == "writer restarted":
            if machine.step is None:  # In the open, which is then begun again.
                self._kill(machine)
            machine.restart_writer()
        return fault

    def _on_disk_call(self, call):
        if call in ("write", "replace", "unlink", "link"):
            self._draw(0.004, DEATHS)

    def on_request(self, request):
        self.story.append(f"  {request}")
        fault = self._draw(0.2, WEIGHTS)
        if fault == "another machine opens":
            self._start()
        for _ in range(self.chance.choice([1, 3, 12]) if fault == "another writer acts" else 0):
            if not all(machine.is_busy for machine in self._machines):
                self._take_turn()
        if self.system.process in self.system.dead:
            raise Killed
        return fault

    # Checks.

    def _read(self):
        """Return the bucket's files, which must have every checkpoint's rows at every moment."""
        was_calm, self._is_calm = self._is_calm, True
        process, self.system.process = self.system.process, "reader"
        late, self.store.late = self.store.late, []
        found = snapshot.load(there := bucket.Bucket(URL))
        files = {
            name: b"".join(
                snapshot.read_piece(there, p, self.store.objects[f"run/{snapshot.DATA}/{p.pack}"])
                for p in file.pieces
            )
            for name, file in found.files.items()
        }
        self._is_calm, self.system.process, self.store.late = was_calm, process, late
        history = history_in(files, self.spoiled)
        assert has_all(history, self.marks), "the bucket lacks a checkpoint's rows"
        assert STRANGERS.items() <= self.store.objects.items()
        return files

    def _end(self):
        """With no more faults, a new machine goes on, and leaves nothing needless in the bucket."""
        self._is_calm, self._idle_homes, self.store.late = True, [], []
        sleepers = [*self._machines]
        self._start()
        machine = self._machines[-1]
        for work in (machine.log, *[machine.checkpoint] * 3, machine.tidy):
            self._as(machine, work)
        local = machine.files()
        assert self._read() == {
            n: local[n] for n in local if not n.endswith((".lock", "mirror.json", "-rewind.json"))
        }
        found = snapshot.load(there := bucket.Bucket(URL))
        ours = set(filter(snapshot.DATA_NAME.fullmatch, there.list(snapshot.DATA)[0]))
        assert ours == {*found.used_bytes, *found.tables}
        self._is_calm = False
        for sleeper in sleepers:
            self._as(sleeper, sleeper.log)
            self._as(sleeper, sleeper.checkpoint)
        assert snapshot.load(there).head == found.head


def simulate(seed, fault_count=25):
    return live_through(World(seed, fault_count), seed, story_lines=60, story_width=200)
