"""What people and other programs do to a live run's directory. It is on the disk at once."""

import json

from simulation.judge import FORMATS, STREAMS, files_of, snapshot


class Meddler:
    """Each method says whether it found something to do."""

    def __init__(self, world):
        self._world, self._system, self._judge = world, world.system, world.judge
        self._chance = world.chance
        self._in_the_way = []

    @property
    def is_in_the_way(self):
        return bool(self._in_the_way)

    def move(self):
        world, node = self._world, self._system.find(self._world.home)
        if node is not self._system.descriptors[world.claim.anchor.fd].node:
            return False  # It has been deleted, and may be half made again.
        vacated, world.home = world.home, self._new_path()
        self._change([(*self._entry(world.home), node), (*self._entry(vacated), None)])
        self._maybe_start_another_run(vacated)
        return True

    def delete(self):
        world = self._world
        if not self._delete(world.home, STREAMS):
            return False
        vacated, world.home = world.home, str(world.claim.anchor.path)
        self._maybe_start_another_run(vacated)
        return True

    def delete_stream(self):
        stream = self._chance.choice(STREAMS[1:])
        if self._is_strange(self._world.home) or not self._delete(
            path := f"{self._world.home}/{stream}", [stream]
        ):
            return False
        self._maybe_start_another_run(path)
        return True

    def replace_file(self):
        """As an editor saves it."""
        if (found := self._pick_file()) is None:
            return False
        _, _, name, node = found
        self._change([(node.parent, name, self._file(bytes(node.data)))])
        return True

    def delete_file(self):
        return self._damage(lambda name, node: self._change([(node.parent, name, None)]))

    def cut_file(self):
        def cut(name, node):
            self._system.change_data(node, self._chance.randint(0, len(node.data)), None)
            self._system.make_durable(node)
            self._world.may_be_torn = True  # Until its next row, or the next open.

        return self._damage(cut)

    def clear_the_way(self):
        """Move the other runs off the paths that ours may need."""
        while self._in_the_way:
            path, node = self._in_the_way.pop()
            self._change(
                [
                    (*self._entry(self._new_path()), node),
                    (node.parent, path.rpartition("/")[2], None),
                ]
            )

    def _damage(self, harm):
        if (found := self._pick_file()) is None:
            return False
        stream, kind, name, node = found
        before = set(self._judge.numbers_in(self._world.home, stream, kind))
        harm(name, node)
        after = set(self._judge.numbers_in(self._world.home, stream, kind))
        self._judge.owed[stream, kind] -= before - after
        self._world.forget_marks()
        return True

    def _pick_file(self):
        stream, kind = self._chance.choice(STREAMS), self._chance.choice(FORMATS)
        home, path = self._world.home, f"{self._world.home}/{stream}"
        files = files_of(self._system.find(path), kind)
        if not files or self._is_strange(home) or self._is_strange(path):
            return None
        # Rows that are in it, but not yet confirmed, may be written again.
        numbers = self._judge.numbers_in(home, stream, kind)
        self._judge.may_repeat |= {number for number in numbers if number > self._judge.flushed}
        name = next(name for name, node in files[-1].parent.entries.items() if node is files[-1])
        return stream, kind, name, files[-1]

    def _delete(self, path, streams):
        if (top := self._system.find(path)) is None or self._is_strange(path):
            return False
        if any(node in self._system.nodes(top) for _, node in self._in_the_way):
            self.clear_the_way()
        for stream in streams:
            for kind in FORMATS:
                lost = set(self._judge.numbers_in(self._world.home, stream, kind))
                self._judge.owed[stream, kind] -= lost
                self._judge.owed_images -= lost
        for node in reversed(self._system.nodes(top)):
            for name in list(node.entries):
                self._change([(node, name, None)])
        self._change([(*self._entry(path), None)])
        self._world.forget_marks()
        return True

    def _maybe_start_another_run(self, path):
        if self._chance.random() < 0.5:
            return
        manifest = {"id": "another", "kind": "run", "format": 1, "closed": {"files": {}}}
        private = {"run.json": json.dumps(manifest).encode(), "owner.lock": b"", "writer.lock": b""}
        node = self._directory(
            {
                ".steptally": self._directory({k: self._file(v) for k, v in private.items()}),
                "history.json": self._file(b'{"iter":0,"_time":2e9,"n":500.0}\n' * 9),
                "progress.csv": self._file(b"iter,_time,n\r\n" + b"0,2e9,500.0\r\n" * 9),
            }
        )
        self._change([(*self._entry(path), node)])
        self._judge.strangers.append((node, snapshot(node)))
        self._in_the_way.append((path, node))

    def _is_strange(self, path):
        return any(self._system.find(path) is node for node, _ in self._judge.strangers)

    def _new_path(self):
        return f"/moved{self._chance.getrandbits(40)}"

    def _entry(self, path):
        above, _, name = path.rpartition("/")
        return self._system.find(above), name

    def _change(self, change):
        self._system.change_entries(change)
        for directory, _, _ in change:
            self._system.make_durable(directory)

    def _file(self, data):
        node = self._system.new_node(is_directory=False)
        self._system.change_data(node, 0, data)
        self._system.make_durable(node)
        return node

    def _directory(self, entries):
        node = self._system.new_node(is_directory=True)
        self._change([(node, name, child) for name, child in entries.items()])
        return node
