"""The registry's entries are whole, and each side loads only its own classes."""

import pytest

from steptally.formats import registry
from steptally.formats.file import SinkFile
from steptally.schema.layout import BUILT_IN_SINKS
from steptally.sinks import Csv

from support.user_sinks import Lines, Rounding


@pytest.mark.parametrize("name", registry.FORMATS)
def test_every_format_has_a_parser(name):
    assert callable(registry.parser_class(name).read)


def test_the_callers_list_of_sinks_is_the_registrys():
    """`import steptally` checks names against its own list, so that it loads no format."""
    sinks = {name: registry.make_sink(name) for name, e in registry.FORMATS.items() if e.sink}
    assert {name: sink.name for name, sink in sinks.items()} == BUILT_IN_SINKS
    for name, sink in sinks.items():
        assert registry.name_of(sink) == name
        assert registry.encoder_for(sink).is_built_in
        assert registry.file_class(sink) is not SinkFile


def test_a_subclass_has_its_bases_file_but_no_name():
    assert registry.file_class(Rounding()) is registry.file_class(Csv())
    assert registry.file_class(Lines("lines")) is SinkFile
    assert not registry.encoder_for(Rounding()).is_built_in
    assert registry.name_of(Rounding()) is registry.name_of(Csv(dialect="unix")) is None


def test_writing_loads_no_parser(script):
    out, _ = script("""
        import sys
        from steptally import EventStorage
        from steptally.formats.registry import FORMATS

        for resume in (None, 1):
            with EventStorage("run", writer="thread", resume=resume) as storage:
                storage.log({"a": 1.0})
        parsers = {"steptally.formats." + entry.parser.split(":")[0] for entry in FORMATS.values()}
        print(parsers & set(sys.modules))
    """).finish()
    assert out == "set()\n"


def test_parsers_load_no_code_that_writes_files(script):
    out, _ = script("""
        import sys
        from steptally.formats.registry import FORMATS, parser_class

        list(map(parser_class, FORMATS))
        print({"steptally.formats.file", "steptally.util.disk"} & set(sys.modules))
    """).finish()
    assert out == "set()\n"
