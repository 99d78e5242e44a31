"""The streams that the caller has declared: each is a directory, and an output for each sink."""

import pickle

from steptally.core.memory import DECLARED_BYTES
from steptally.formats.jsonl.sink import Jsonl
from steptally.formats.sink import Sink
from steptally.schema.layout import ALERTS_STREAM, HEALTH_STREAM
from steptally.writer.encoding import Job, OutputKey, extend_import_path, load_encoder
from steptally.writer.output import Host, Output
from steptally.writer.threads import in_thread


class Streams:
    """Makes an output for each declared sink, and the jobs that encode rows for them."""

    def __init__(self, host: Host) -> None:
        self.outputs: dict[int, list[Output]] = {}
        self.all_outputs: list[Output] = []
        self.directory_names: dict[int, str] = {}
        self.root_sinks: list[Sink] = []
        self._host = host
        self._declared_bytes = 0
        self._sources: dict[OutputKey, bytes | str] = {}
        self._import_path: dict[str, None] = {}
        self._read_streams: tuple[int, ...] = ()

    def has_new_declarations(self) -> bool:
        return self._host.memory.words[DECLARED_BYTES] > self._declared_bytes

    async def refresh(self) -> None:
        """Take in new declarations. Each comes before the first record that needs it."""
        found, self._declared_bytes = self._host.memory.read_declarations(self._declared_bytes)
        for stream, directory_name, sinks, import_path in found:
            self._import_path |= dict.fromkeys(import_path)
            extend_import_path(import_path)
            outputs = []
            for index, (name, source) in enumerate(sinks):
                key = (stream, index)
                self._sources[key] = await in_thread(self._importable, name, source, not stream)
                encoder = load_encoder(self._sources[key])
                outputs.append(Output(self._host, key, directory_name, encoder))
                if not stream:
                    self.root_sinks.append(encoder.sink)
            self.outputs[stream], self.directory_names[stream] = outputs, directory_name
            self.all_outputs = [*self.all_outputs, *outputs]
            if directory_name in (ALERTS_STREAM, HEALTH_STREAM):
                self._read_streams += (stream,)

    def job(self, rows: int, outputs: list[Output], want_latest: bool) -> Job:
        return Job(
            rows,
            range(rows),
            {output.key: self._sources[output.key] for output in outputs},
            {output.key: output.state for output in outputs if output.state},
            tuple(self._import_path),
            want_latest,
            read_streams=self._read_streams,
        )

    def _importable(self, name: str, source: bytes | str, is_root: bool) -> bytes | str:
        try:
            load_encoder(source)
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
        return source
