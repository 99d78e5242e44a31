"""The channels that the caller has declared: each is a directory, and an output for each sink."""

import pickle

from steptally.channel.memory import DECLARED_BYTES
from steptally.sinks import Jsonl, Sink
from steptally.writer.encoding import Job, OutputKey, extend_import_path, load_sink
from steptally.writer.output import Host, Output
from steptally.writer.threads import in_thread


class Channels:
    def __init__(self, host: Host) -> None:
        self.outputs: list[list[Output]] = []
        self.directory_names: list[str] = []
        self.root_sinks: list[Sink] = []
        self._host = host
        self._declared_bytes = 0
        self._pickles: dict[OutputKey, bytes] = {}
        self._import_path: dict[str, None] = {}

    def all_outputs(self) -> list[Output]:
        return [output for outputs in self.outputs for output in outputs]

    def has_news(self) -> bool:
        return self._host.memory.words[DECLARED_BYTES] > self._declared_bytes

    async def refresh(self) -> None:
        """Take in new declarations. Each comes before the first record that needs it."""
        found, self._declared_bytes = self._host.memory.read_declarations(self._declared_bytes)
        for directory_name, sinks, import_path in found:
            self._import_path |= dict.fromkeys(import_path)
            extend_import_path(import_path)
            channel = len(self.outputs)
            outputs = []
            for index, (name, pickled) in enumerate(sinks):
                key = (channel, index)
                self._pickles[key] = await in_thread(self._importable, name, pickled, not channel)
                sink = load_sink(self._pickles[key])
                outputs.append(Output(self._host, key, directory_name, sink))
                if not channel:
                    self.root_sinks.append(sink)
            self.outputs.append(outputs)
            self.directory_names.append(directory_name)

    def job(self, records: int, outputs: list[Output], *, want_latest: bool = False) -> Job:
        return Job(
            records,
            range(records),
            {output.key: self._pickles[output.key] for output in outputs},
            {output.key: output.table for output in outputs if output.table},
            tuple(self._import_path),
            want_latest,
        )

    def _importable(self, name: str, pickled: bytes, is_root: bool) -> bytes:
        try:
            load_sink(pickled)
        except Exception as error:
            problem = (
                f"The writer cannot load the sink for {name!r}: {error!r}. Define its class in a "
                'module on sys.path, or pass writer="thread".'
            )
            if is_root:
                raise ValueError(problem) from error
            # A stream's rows were accepted without asking us, so they must go somewhere.
            stand_in = Jsonl(f"{name[:200]}.rejected.jsonl")
            self._host.warn(f"{problem} Its rows go to {stand_in.name} instead.")
            return pickle.dumps(stand_in)
        return pickled
