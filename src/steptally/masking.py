"""Keeping secrets out of what a run stores about itself: its config, command line and error.

A secret is known by the name that it is given, by its place in a URL, or by a well-known prefix.
Masking twice changes nothing more, and takes time in proportion to the text.
"""

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"

# These are matched against a name's last words, in lower case and joined by "_".
_PASSWORD = "password|passwd|passphrase|passcode|pgpassword|(?:db|user|smtp|mail|proxy)_pass|_pwd"
_KEY_OWNERS = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|client|comet|consumer|encryption|hf|"
    "hmac|hub|licen[cs]e|master|openai|private|secret|service|signing|ssh|subscription|wandb"
)
_SECRET_NAME = (
    rf"(?:(?:{_PASSWORD}|secret|credential|(?:_(?:{_KEY_OWNERS})_?|api)(?:key|token))s?"
    r"|_(?:token|auth|authorization|bearer|cookies?|creds|jwt|amz_signature|goog_signature)"
    r"|_webhook(?:_url)?)(?:_(?:value|str|string|b|base))?$"
)
# Any other token is taken for a secret: no list of services would be whole.
_MODELS_TOKEN = (
    r"_(?:audio|blank|bo[a-z]|class|cls|delimiter|end|eo[a-z]|first|image|img|initializer|instance|"
    r"last|mask|max|min|modifier|n|new|next|num|oov|pad|padding|per|placeholder|prefix|sep|"
    r"separator|sos|special|start|stop|suffix|think|unk|unknown|video|vision)_token$"
)
_NO_SECRET = r"(?i)|true|false|none|null|<[^<>\s]*>|\[[a-z]+\]"  # Such as "<s>" and "[CLS]".

# In text: `name=`, `"name": `, `--name ` and `"--name", `; also `name: ` and `name = `, but not in
# a sentence.
_NAMING = (
    r"(?<![\w.-])(?:([\w.-]++)=|(--[\w.-]++)(?:[\"'],)? ++(?![\"']?--)"
    r"|(?<!\w )([\w.-]++)[\"']?(?::(?!//)| =) *)"
)
_VALUE = (
    r"""b?(["'])((?:\\.|(?!\1)[^\\])*+)"""
    r"|\[[^\]]*+\]?|(?:(?i:basic|bearer|token) +)?[^\s\"'&;,)}]*+"
)
_PREFIXED = r"(?:hf_[A-Za-z]{30,}|sk-[\w-]{32,}|gh[opsu]_\w{30,}|github_pat_\w{30,})"
_UNNAMED = (
    r"(://[^\s/:@\[]*+:)(?!\d+/)[^\s@]{1,256}+(?:@[^\s@/]*+(?=@))*+(?=@(?!sha256:))"  # A password.
    r"|(https?://)[^\s/:@]++(?=@)"  # A token in the place of the user.
    r"|([?&]sig=)[^\s&\"']++"
    rf"|(?<![\w-]){_PREFIXED}"
)


def mask_argv(argv: Sequence[str]) -> list[str]:
    """Return a command line without its secrets, be they `--name x`, `--name=x` or `a.name=x`."""
    masked, option = [], ""
    for argument in argv:
        is_option = re.match(r"--|-[a-zA-Z]$", argument)
        name, equals, value = argument.partition("=")
        if option and not is_option and _is_secret(option, argument):
            masked.append(MASK)
            option = option if option.endswith("s") else ""  # `--api-keys a b`
            continue
        if equals and re.fullmatch(r"[\w.+~/@-]+", name) and _is_secret(name, value):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(argument))
        # Without dashes, yacs takes `HUB.TOKEN x`.
        option = argument if re.fullmatch(r"-[\w.-]+|[A-Z]+[_.][A-Z\d_.]+", argument) else ""
    return masked


def mask_config(value: Any, name: str = "", is_inside_secret: bool = False) -> Any:
    """Return a copy of plain data without its secrets. All text below a secret's name is one."""
    is_inside_secret = is_inside_secret or bool(name and _is_secret_name(name))
    if isinstance(value, dict):
        return {
            key: mask_config(item, f"{name}/{key}", is_inside_secret) for key, item in value.items()
        }
    if isinstance(value, list):
        if not is_inside_secret and all(isinstance(item, str) for item in value):
            return mask_argv(value)
        return [
            item if isinstance(item, int | float) else mask_config(item, "", is_inside_secret)
            for item in value
        ]
    if isinstance(value, str):
        return MASK if is_inside_secret and _may_be_secret(value) else mask_text(value)
    # YAML reads a password of digits as a number.
    is_pin = is_inside_secret and re.search(f"(?:{_PASSWORD})$", _last_words(name))
    return MASK if is_pin and type(value) is int else value


def mask_text(text: str) -> str:
    """Mask the secrets inside a URL, a connection string, a command, JSON or an object's repr."""
    if not ("=" in text or ":" in text or "--" in text or re.search(_PREFIXED, text)):
        return text  # A config may list a million file names.
    text = re.sub(_UNNAMED, lambda found: "".join(found.groups("")) + MASK, text)
    parts, done = [], 0
    for naming in re.finditer(_NAMING, text):
        if naming.start() < done or not _is_secret_name("".join(naming.groups(""))):
            continue
        value = re.compile(_VALUE).match(text, naming.end())
        assert value  # It may be empty.
        start, end = value.span(2 if value[1] else 0)
        if _may_be_secret(text[start:end]):
            parts += [text[done:start], MASK]
            done = end
    return "".join([*parts, text[done:]])


def _is_secret(name: str, value: str) -> bool:
    return _is_secret_name(name) and _may_be_secret(value)


def _is_secret_name(name: str) -> bool:
    words = _last_words(name)
    return bool(re.search(_SECRET_NAME, words)) and not re.search(_MODELS_TOKEN, words)


def _may_be_secret(value: str) -> bool:
    return not re.fullmatch(_NO_SECRET, value)


def _last_words(name: str) -> str:
    """`hub.APIKey2` gives `_hub_api_key`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-100:])
    return "_".join(["", *words[-3:]]).lower()
