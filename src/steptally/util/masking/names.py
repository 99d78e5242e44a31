"""Telling a secret from a setting by its name and, where the name leaves doubt, by its value."""

import re
from functools import lru_cache

# How strongly a name suggests a secret. Each level masks all that the one before it does.
PLAIN = 0  # `lr`, `cache_key`: no value is masked.
SOME_KEY = 1  # `judge_key`, `eos_token`: a value that looks random.
SOME_WORD = 2  # The "token" of a sentence, which may be no name at all: any value but words.
SOME_TOKEN = 3  # `token`, `acme_token`: a word too, since people choose such tokens themselves.
CREDENTIAL = 4  # `api_key`, `hf_token`: any value but a path, a placeholder or a usual choice.
PASSWORD = 5  # Any value.

# Every name above PLAIN has one of these in it. Most text has none, and needs no closer look.
HINTS = (
    r"key|token|pass|pw|secret|cred|auth|bearer|basic|cookie|jwt|webhook|login|pat(?!h)|"
    r"signature|wandb"
)

# The patterns for names are matched against their last words, in lower case and each after a "_".
_SERVICES = (
    "anthropic|aws|azure|bedrock|brave|cerebras|claude|clear_?ml|cohere|comet|databricks|"
    "datadog|deepinfra|deep_?seek|discord|exa|fireworks|gcp|gemini|gh|git_?hub|git_?lab|"
    "google|grok|groq|hf|hub|hugging_?face|jupyter|kaggle|langfuse|lang_?smith|mistral|mlflow|"
    "neptune|ngc|nvidia|open_?ai|open_?router|perplexity|pinecone|replicate|runpod|sendgrid|"
    "serper|slack|stripe|swan_?lab|tavily|telegram|together|twilio|vault|voyage|wandb|xai"
)
_PURPOSES = (
    "access|account|admin|api|app|auth|bearer|client|consumer|encryption|hmac|licen[cs]e|master|"
    "oauth|private|refresh|sas|secret|security|service|signing|ssh|subscription"
)
_PASSWORD = (
    "pass(?:word|wd|phrase|code)s?|_pwd|_(?:admin|db|ftp|mail|mysql|pg|proxy|redis|root|smtp|user)"
    "_?(?:pass|pw)"
)
_CREDENTIAL = (
    rf"(?:secret|credential|(?:_(?:{_SERVICES}|{_PURPOSES})_?|api)(?:key|token))s?"
    rf"|_(?:key|token|secret)s?_(?:{_SERVICES})|_(?:gh|github|gitlab)_pat"
    r"|_(?:auth|authorization|bearer|cookies?|creds|jwt|webhook(?:_url)?|(?:amz|goog)_signature)"
)
_ABOUT_A_SECRET = (
    "arn|checksum|col|column|commit|count|digest|dir|enabled|endpoint|env|error|expiry|"
    "field|file|filename|format|hash|header|id|ids|len|length|method|mode|name|names|path|policy|"
    "prefix|prompt|provider|required|revision|sha|size|source|type|uri|url|var|version"
)
_LOOKUP_KEYS = (
    "artifact|cache|checkpoint|commit|config|content|data|dataset|dedup|experiment|group|hash|"
    "idempotency|job|object|partition|primary|prng|public|rng|run|sample|shard|sort|task|trial"
)
_MODELS_TOKENS = (  # The role of a token in a vocabulary, or what a count of tokens is for.
    "action|answer|audio|bad|batch|begin|blank|bo[a-su-z]|budget|class|cls|completion|concept|"
    "context|correct|decoder|delimiter|end|eo[a-z]|false|first|good|image|img|incorrect|"
    "initializer|input|instance|label|lang|language|last|level|mask|max|middle|min|modifier|n|neg|"
    "negative|new|next|no|num|oov|output|pad|padding|pause|per|placeholder|pool|pooling|pos|"
    "positive|prefix|prompt|readout|reasoning|response|score|sentinel|sep|separator|sos|special|"
    "src|start|step|stop|sub|suffix|summary|target|task|tgt|think|thinking|total|train|trigger|"
    "true|unk|unknown|video|vision|wait|warmup|yes"
)
_ENCODING = "(?:_(?:value|str|string|b|base))?"  # The digits of `_b64` are not among the words.
_QUALIFIER = "(?:_[a-z]+){0,2}"  # As in `password_db` and `api_key_for_judge`.
_RULES = (  # The first that matches decides.
    (rf"(?:{_PASSWORD}){_ENCODING}$", PASSWORD),
    (rf"(?:{_CREDENTIAL}){_ENCODING}$", CREDENTIAL),
    (rf"_(?:{_ABOUT_A_SECRET})$|_(?:{_LOOKUP_KEYS})_?keys?$", PLAIN),
    (rf"_(?:{_MODELS_TOKENS})_?token$|_(?:for|back)ward_pass$", SOME_KEY),
    (rf"(?:_password|_passwd){_QUALIFIER}$", PASSWORD),
    (rf"_(?:(?:access|api|auth|secret)_?(?:key|token)s?|client_secret){_QUALIFIER}$", CREDENTIAL),
    (rf"(?:token|_pw){_ENCODING}$", SOME_TOKEN),
    (r"_pass$", SOME_WORD),
    (rf"(?:key|token|secret|credential)s?{_QUALIFIER}$", SOME_KEY),
    (r"_(?:basic|(?:re)?login|pat|use_wandb|wandb_api)$", SOME_KEY),  # OpenRLHF's is `use_wandb`.
)

_UNSET = r"(?i)|true|false|none|null"
_CHOICES = (
    "all|auto|average|avg|backward|bos|cls|default|eos|first|forward|last|max|mean|min|no|non|off|"
    "on|pad|random|sep|sum|yes"
)
# "<s>", "[CLS]", "last_non_pad", "0" and the "12.5ms" of "time/token: 12.5ms".
_PLACEHOLDER = (
    rf"<[^<>\s=:]*>|\[[A-Za-z_]+\]|(?i:(?:(?:{_CHOICES})(?:[_-]|$)){{1,4}})"
    r"|-?\d{1,3}|-?\d{1,6}\.\d+(?:e[-+]?\d+)?[a-z]{0,2}"
)
_AMOUNT = r"\d{1,6}(?:\.\d+)?(?:e[-+]?\d\d?|[kKmMbBgGtT]|(?:[_,]?000){1,5})"  # "1e9", "1.5B"
# Pieces of a vocabulary that nobody would choose as a secret: "+", "<|step 1|>", " yes", "Answer:".
_MARKUP = r"(?s)(?!\d+$)[\W\d_]{1,8}|<.*>|(?=[\s#<\\[]|.*(?::\s*+$|[^\0-~]))\D{1,40}"
_WORDS = r"\d{1,15}|\W*+(?:[^\W\d_]{1,15}+(?:[\s_]++|(?!-\w)\W++|$)){1,6}"
_WORD_PARTS = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"


def level_of(name: str) -> int:
    """Return how strongly a name, or a path of names such as `hub.APIKey2`, suggests a secret."""
    ending = name[-100:]
    return _level_of_ending(ending) if re.search(HINTS, ending.lower()) else PLAIN


def is_secret(level: int, value: str) -> bool:
    """Say whether `value` must be masked under a name of this level."""
    if level == PLAIN or re.fullmatch(_UNSET, value):
        return False
    if level == PASSWORD:
        return True
    if re.fullmatch(_PLACEHOLDER, value) or is_path(value):
        return False
    if level == CREDENTIAL or _looks_random(value):
        return True
    if level == SOME_KEY or re.fullmatch(_AMOUNT, value) or re.fullmatch(_MARKUP, value):
        return False
    return level == SOME_TOKEN or not re.fullmatch(_WORDS, value)


def in_doubt(level: int) -> int:
    """Return the level for a word that may be no name at all, as in `["token", "label"]`."""
    return level if level == PASSWORD else min(level, SOME_WORD)


@lru_cache(maxsize=1024)
def _level_of_ending(name: str) -> int:
    words = "_".join(["", *re.findall(_WORD_PARTS, name)[-4:]]).lower()
    level = next((level for pattern, level in _RULES if re.search(pattern, words)), PLAIN)
    # With no word of its own before it, `pass` is a password's name, and `token` no model's.
    is_alone = re.search(r"(?i)(?:^|[/.+])-*(?:pass|token)\d*$", name)
    return max(level, SOME_TOKEN) if is_alone else level


def is_path(value: str) -> bool:
    """Base64 has slashes too, so a path has an extension, or starts at a root and is readable."""
    if re.fullmatch(r"[\w.:~-]*+/[\w./-]+\.[a-z]{2,11}", value):
        return True
    return bool(re.fullmatch(r"[~.]{0,2}(?:/[\w.-]++){2,}", value)) and not _looks_random(value)


def _looks_random(value: str) -> bool:
    """Look for a stretch of letters and digits that does not read as words, as `ResNet50` does."""
    if re.search(r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", value):
        return True  # A uuid's last part may be all digits, like a count.
    return any(
        len(stretch) >= 32
        or re.fullmatch(r"[\da-fA-F]+", stretch)
        or len(re.findall(r"\d+", stretch)) >= 3
        or len(re.findall(rf"{_WORD_PARTS}|\d+", stretch)) * 3 > len(stretch)
        for stretch in re.findall(r"[A-Za-z\d]{12,}", value)
        if not re.fullmatch(r"\d{1,15}(?:[kKmMbBgGtT]|tok)?", stretch)  # A count, as of tokens.
    )
