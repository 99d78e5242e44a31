"""Configs as people pass them. Every secret here is made up."""

import argparse
import collections
import copy
import dataclasses
import datetime
import decimal
import functools
import json
import math
import types
from collections.abc import Mapping
from pathlib import Path

import attrs
import ml_collections
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from integrations.pages import hparams
from omegaconf import OmegaConf

from steptally import EventStorage, open_run
from steptally.storage.values.plain_config import check_config

FIELDS = {"rate": 0.1, "layers": [8, 8]}


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slots:
    __slots__ = ("layers", "rate", "unset")

    def __init__(self, rate, layers):
        self.rate, self.layers = rate, layers


class Properties:
    def __init__(self, rate, layers):
        self._rate, self.layers, self._calls = rate, layers, 0

    @property
    def rate(self):
        raise AssertionError("a property was run")


class Constants:
    rate = 0.5
    layers = (8, 8)


class Derived(Constants):
    rate = 0.1


class ModelConfig(Plain):
    def __repr__(self):
        return "as Transformers has it"


@attrs.define
class Attrs:
    rate: float
    layers: list
    hidden: str = attrs.field(default="made-up", repr=False)


class Pydantic(pydantic.BaseModel, extra="allow"):
    rate: float
    hidden: str = pydantic.Field("made-up", repr=False)


class Hostile:
    def __getattr__(self, name):
        raise KeyError(name)

    def __repr__(self):
        raise RuntimeError


class Unread:
    """A tensor on a device, which must not be fetched."""

    shape, dtype = (4096, 4096), "float32"

    def item(self):
        raise AssertionError

    detach = cpu = item


RECORDS = [
    FIELDS,
    types.MappingProxyType(FIELDS),
    argparse.Namespace(**FIELDS),
    types.SimpleNamespace(**FIELDS),
    dataclasses.make_dataclass("Data", FIELDS, slots=True)(**FIELDS),
    collections.namedtuple("Named", FIELDS)(**FIELDS),
    OmegaConf.create({"rate": 0.1, "layers": [8, "${.0}"]}),
    ml_collections.ConfigDict(FIELDS),
    ml_collections.FrozenConfigDict(FIELDS),
    Derived,
]
OBJECTS = [kind(**FIELDS) for kind in (Plain, Slots, Properties, ModelConfig, Attrs, Pydantic)]
OBJECTS += [Derived()]


def stored(value):
    return check_config({"v": value})["v"]


def doubling(wrap):
    value = 1
    for _ in range(40):
        value = wrap(value)
    return value


@pytest.mark.parametrize("config", RECORDS + OBJECTS, ids=lambda config: type(config).__name__)
def test_fields_are_kept_at_the_top_and_below(config):
    assert check_config(config) == FIELDS
    is_object = any(config is other for other in OBJECTS)
    assert stored(config) == FIELDS | ({"_type": type(config).__name__} if is_object else {})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({1: Path("a"), None: {"b", "a"}}, {"1": "a", "None": ["a", "b"]}),
        ({0: "a", "0": "b", "0_": "c"}, {"0_2": "a", "0": "b", "0_": "c"}),
        (collections.deque([np.float32(0.5), np.eye(1)]), [0.5, [[1.0]]]),
        (
            [datetime.timedelta(1), decimal.Decimal(2), range(3)],
            ["1 day, 0:00:00", "2", "range(0, 3)"],
        ),
        ([2**64, b"x", "\ud800"], [str(2**64), "b'x'", "\\ud800"]),
        ([int, stored, object()], ["<class 'int'>", "<function stored>", "<object object>"]),
        (Plain, f"<class '{__name__}.Plain'>"),
        (pydantic.SecretStr("made-up"), "**********"),
        (Unread(), "<Unread of shape (4096, 4096), float32>"),
        (
            functools.partial(stored, 1, of=Plain(rate=2)),
            {
                "_type": "partial",
                "func": "<function stored>",
                "args": [1],
                "keywords": {"of": {"_type": "Plain", "rate": 2}},
            },
        ),
    ],
)
def test_other_values(value, expected):
    assert stored(value) == expected


@pytest.mark.parametrize(
    "config", [[1], "config.yaml", Path("a"), 1, np.ones(2), stored, OmegaConf.create([1])]
)
def test_what_has_no_fields_is_refused(config):
    with pytest.raises(TypeError, match="config must be a mapping"):
        EventStorage(None, config=config)


def test_an_unreadable_entry_costs_only_itself():
    class Broken(Mapping):
        __getitem__ = __iter__ = __len__ = None

        def __repr__(self):
            return "broken"

    @dataclasses.dataclass
    class Late:
        rate: float = 0.1
        steps: int = dataclasses.field(init=False)

    hydra = OmegaConf.create({"rate": 0.1, "data": "???", "list": [1, "${nowhere}"]})
    assert check_config(hydra) == {
        "rate": 0.1,
        "data": "<unreadable: MissingMandatoryValue>",
        "list": [1, "<unreadable: InterpolationKeyError>"],
    }
    circle = {"late": Late(), "odd": Hostile(), "broken": Broken(), "child": Plain(rate=1)}
    circle["self"] = circle["child"].parent = circle
    assert check_config(circle) == {
        "late": {"rate": 0.1, "steps": "<unreadable: AttributeError>"},
        "odd": "<Hostile>",
        "broken": "broken",
        "child": {"_type": "Plain", "rate": 1, "parent": "<dict of 5>"},
        "self": "<dict of 5>",
    }


def test_an_object_keeps_its_settings_and_not_its_data():
    model = doubling(lambda inner: Plain(**{f"layer{n}": inner for n in range(50)}))
    data = Plain(samples=list(range(10**6)), text="x" * 10**6, batch=32)
    config = stored(Plain(model=model, weights=np.ones(101), data=data, betas=(0.9, 0.99)))
    assert config["weights"] == "<ndarray of shape (101,), float64>"
    assert (config["data"]["samples"], config["data"]["batch"]) == ("<list of 1,000,000>", 32)
    assert config["betas"] == [0.9, 0.99]
    assert len(json.dumps(config)) < 20_000
    assert stored(Plain(text="x" * 10**6 + "a")) != stored(Plain(text="x" * 10**6 + "b"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: {"a": inner, "b": inner},
        lambda inner: [inner, inner],
        lambda inner: argparse.Namespace(a=inner, b=inner),
        lambda inner: Attrs(inner, inner),
        lambda inner: [[inner]],
    ],
)
def test_a_config_past_a_limit_is_refused(wrap):
    with pytest.raises(ValueError, match="config/tree"):
        EventStorage(None, config={"tree": doubling(wrap)})


def test_no_file_holds_a_secret(run):
    class Client:
        def __repr__(self):
            return "Client(api_key='made-up', retries=3)"

    config = argparse.Namespace(
        tracker_api_key="made-up",
        hub=Plain(token=b"made-up"),
        client=Client(),
        mix={"https://me:made-up@data.invalid": 1},
        eos_token="end",
        max_tokens=8,
    )
    with EventStorage(run, config=config) as storage:
        storage.log({"a": 1})
    assert not [path for path in run.rglob("*") if path.is_file() and b"made-" in path.read_bytes()]
    assert config.tracker_api_key == "made-up"
    assert open_run(run).config["hub"] == {"_type": "Plain", "token": "***"}
    assert hparams(run).items() >= {"eos_token": "end", "max_tokens": 8}.items()
    assert hparams(run)["client"] == "Client(api_key='***', retries=3)"


@pytest.mark.parametrize(("wrap", "limit"), [(UserWarning, 1 << 16), (lambda t: Plain(a=t), 2000)])
def test_a_secret_is_masked_before_its_text_is_cut(wrap, limit):
    text = " " * (limit - len("db://me:made-up")) + "db://me:made-up@host.invalid " + "x" * 100
    stored = str(check_config({"v": wrap(text)}))
    assert "db://me:***@" in stored and "checksum" in stored and "made-up" not in stored


keys = st.sampled_from([0, "0", "0_", "0_2", None, "None", "", "rate"])
numbers = st.integers(0, 99) | st.floats(0, 1)
configs = st.recursive(
    numbers,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(keys, inner)
        | st.builds(argparse.Namespace, a=inner, b=inner)
        | st.builds(Attrs, inner, inner)
    ),
)


def leaves(value):
    if isinstance(value, Attrs):
        value = [value.rate, value.layers]
    elif isinstance(value, argparse.Namespace | dict):
        value = [item for key, item in getattr(value, "__dict__", value).items() if key != "_type"]
    return [n for item in value for n in leaves(item)] if isinstance(value, list) else [value]


@given(configs)
def test_no_number_is_lost_and_a_stored_config_stays_as_it_is(value):
    config = check_config({"v": value, "clip": math.inf})
    assert leaves(config["v"]) == leaves(value)
    assert check_config(config) == json.loads(json.dumps(config)) == config


def test_reopening_a_run_with_secrets_in_clear_shows_none(run, warned):
    login = collections.namedtuple("Login", "user password")("me", "made-up")
    config = {"api_key": "made-up", "login": login, "all": [login], "opt": Plain(token="made-up")}
    old = {"api_key": "made-up", "login": login, "all": [login], "opt": "<Optimizer object>"}
    EventStorage(run, config={}).open().close()
    (run / "config.json").write_text(json.dumps(old))
    EventStorage(run, config=config | {"all": [login, login]}).open().close()
    assert len(warned) == 1 and "made-up" not in warned[0] and "api_key" not in warned[0]


@pytest.mark.slow
def test_a_long_list_of_files_is_kept(run):
    config = {"files": [f"/data/{'train/' * 30}{number}.jpg" for number in range(100_000)]}
    EventStorage(run, config=config).open().close()
    assert open_run(run).config == config


def test_a_deep_copy_of_a_model_logs_to_the_same_storage(run):
    with EventStorage(run) as storage:
        model = Plain(log=storage, stream=storage.stream("side"))
        assert vars(copy.deepcopy(model)) == vars(model)
