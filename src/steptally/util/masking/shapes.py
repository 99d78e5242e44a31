"""Secrets that need no name beside them: well-known tokens, private keys and parts of URLs.

A pattern's group, if it has one, is what stays in front of the mask.
"""

import re

MASK = "***"

_TOKENS = (
    r"sk-(?:admin|ant|lf|or|proj|svcacct)-[\w-]{20,}",  # Anthropic, Langfuse, OpenRouter, OpenAI
    r"sk-(?=[\w-]*?[^\W_]{16})[\w-]{20,}",  # OpenAI's older form, which many others copy
    r"sk-(?=[\w-]*?\d[a-zA-Z]++\d)[\w-]{32,}",  # The same, with a uuid or dashes in it
    r"(?:hf|api_org|gsk|r8|npm)_[^\W_]{30,}",  # Hugging Face, Groq, Replicate, npm
    r"(?:xai|pplx|csk)-[^\W_]{32,}",  # xAI, Perplexity, Cerebras
    r"(?:nvapi-|tgp_v1_|lsv2_(?:pt|sk)_|pcsk_|tvly-)[\w-]{30,}",  # NVIDIA, Together, LangSmith...
    r"wandb_v1_\w{30,}|local-[\da-f]{40}\b",  # The older key of wandb's cloud looks like a commit.
    r"AIza[\w-]{30,}|GOCSPX-[\w-]{20,}|ya29\.[\w.-]{20,}",  # Google
    r"A[KS]IA[A-Z\d]{16}\b",  # AWS
    r"(?:gh[oprsu]|github_pat)_\w{30,}",
    r"gl(?:pat|dt|rt|ptt|cbt|oas)-[\w-]{20,}(?:\.[\w-]+)*",  # GitLab
    r"(?:xox[a-z]|xapp)-\d[\w-]{10,}",  # Slack
    r"(?:[rs]k_(?:live|test)|whsec)_\w{16,}",  # Stripe
    r"SG\.[\w-]{22}\.[\w-]{43,}",  # SendGrid
    r"dapi[\da-f]{32}\b|pypi-AgE[\w-]{50,}|dckr_pat_[\w-]{20,}",  # Databricks, PyPI, Docker
    r"(?:bot)?\d{8,10}:AA[\w-]{30,}",  # Telegram
    r"eyJ[\w-]{8,}+\.[\w-]{2,}+\.[\w.-]*",  # A JSON web token
)
_MIN_TOKEN_CHARS = 16
# In a repr, a line break before a token is spelled with a letter.
_TOKEN = rf"(?:(?<![\w-])|(?<=\\n))(?=[\w.:-]{{{_MIN_TOKEN_CHARS}}})(?:{'|'.join(_TOKENS)})"

_PRIVATE_KEY = (
    r"-----BEGIN [A-Z\d ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:[\w\s+/=\\:,.]|-(?!----))*+(?:-----END [A-Z\d ]{1,40}-----)?"
)

_NOTIFIERS = (  # Apprise's URLs, which are made of secrets.
    "bark|dingtalk|discord|feishu|gchat|gotify|ifttt|lark|mmost|msteams|ntfy|opsgenie|pagerduty|"
    "pbul|pover|rocket|schan|slack|tgram|twilio|wecombot|workflow|wxteams|zulip|form|json|xml"
)
_REST = r"[^\s\"'<>,;)\]}]++"
_URL_PARTS = (
    rf"(\b(?:{_NOTIFIERS})s?://){_REST}",
    # A password, which may have an `@` of its own. Neither a port nor an image's tag is one.
    r"(://[^\s/:@\[\"]*+:)(?!\d+[/?])(?:(?!://|\*\*\*)[^\s@\"])++"
    r"(?:@[^\s@/\"]*+(?=@))*+(?=@(?!sha256:))",
    r"(https?://)[^\s/:@\"]++(?=@)",  # A token in the place of the user.
    rf"(://(?:hooks\.(?:slack|zapier)\.com/\w+|maker\.ifttt\.com|hc-ping\.com|ntfy\.sh)/){_REST}",
    r"(://[\w.:-]++(?:/[\w-]++){0,3}?/hooks?/)[\w-]{20,}+(?!\.\w)",  # Mattermost, Feishu
    # These go without their host, since an HTTP client's error may give the path alone.
    r"(/services/)T[A-Z\d]++/B[A-Z\d]++/\w+",  # Slack
    r"(/api/(?:v\d+/)?webhooks/)\d++/[\w-]+",  # Discord
    r"(/webhook(?:b2)?/)[\da-f-]{36}@[\w/@-]+",  # Teams
    r"(/bot)\d++:[\w-]+",  # Telegram
)
# Without a scheme, only a port or Go's `tcp(` tells `me:x@host` from `mailto:me@host`.
_BARE_LOGIN = (
    r"(?<![\w./:@-])([\w.-]++:)[^\s/,\"']{1,128}"
    r"(?=@(?!sha256:|\d+:)(?:[\w.-]++:\d{2,5}\b|tcp\(|unix\())"
)
_QUERY = (
    r"([?&;](?i:sig|(?:x-\w++-)?signature)=)[^\s&\"']++"  # S3, GCS, CloudFront, Azure
    r"|([?&]key=)(?![a-z_-]{0,15}+(?![\w%]))[^\s&\"']++"  # A word, as in `?key=loss`, is kept.
)


def mask_shapes(text: str) -> str:
    """Mask each such secret. A quick test spares most text each of the slower searches."""
    if "-----BEGIN " in text:
        text = re.sub(_PRIVATE_KEY, MASK, text)
    if "://" in text or re.search("/(?:services|api|webhook|bot)", text):
        text = re.sub("|".join(_URL_PARTS), _mask_after_group, text)
    if "@" in text:
        text = re.sub(_BARE_LOGIN, _mask_after_group, text)
    if "?" in text or "&" in text:
        text = re.sub(_QUERY, _mask_after_group, text)
    return re.sub(_TOKEN, MASK, text) if len(text) >= _MIN_TOKEN_CHARS else text


def _mask_after_group(found: re.Match[str]) -> str:
    return "".join(found.groups("")) + MASK
