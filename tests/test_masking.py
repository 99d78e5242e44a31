"""Which names and texts hold a secret. Every secret here is made up."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from steptally.util.masking import mask_argv, mask_config, mask_message, mask_text, remember_secrets

from support.secrets_and_settings import (
    HEX,
    LOG_LINES,
    RANDOM_VALUES,
    SETTINGS,
    TEXTS,
    TOKENS,
    fake,
)

SECRET_NAMES = """
    api_key apiKey APIKey apikey API_KEY x-api-key tracker_api_key OPENAI_API_KEY api_keys api_key2
    password db.password dbPassword PGPASSWORD passwd db_pass MYSQL_PWD passphrase secret
    client_secret aws_secret_access_key secretKey private_key wandb_key wandb.key credentials
    token hub_token hub.token HF_TOKEN accessToken authtoken use_auth_token some_service_token
    Authorization auth cookie slack_webhook_url token_value gemini_key groq_key mistral_key
    gemini-key GEMINI_KEY DeepSeekKey OPENROUTER_KEY api_key_openai API_KEY_FOR_JUDGE token_hf
    key_gemini password_db secret_key_base GITHUB_PAT AWS_SESSION_TOKEN SharedAccessKey
    pass pw judgetoken JUDGETOKEN bot_token
""".split()  # noqa: SIM905
OTHER_NAMES = """
    eos_token bos_token pad_token padToken unk_token mask_token cls_token image_token max_tokens
    tokens num_tokens stop_tokens loss_per_token tokenizer token_type token_file eos_token_id
    sort_key cache_key monkey keys image_key author password_file api_key_path secret_name bypass
    forward_pass api_url reward_key judge_key key_dim token_pooling password_policy api_key_env
    secret_word auth_method pool_token
""".split()  # noqa: SIM905


def spellings(name, value):
    return [
        [f"--{name}", value],
        [f"--{name}={value}"],
        [f"{name}={value}"],
        [f"++a.{name}={value}"],
        [f"--set=a=1,{name}={value},b=2"],
        ["-c", f"train --{name} {value} --lr 3"],
        [f"Command '['train', '--{name}', '{value}', '--lr', '3']' failed"],
        [f'{{"lr": 1, "{name}": "{value}"}}'],
        [f"a={{{name}:{value}}}"],
        [f"Client(url='u', {name}='{value}')"],
        [f"https://host.invalid/path?a=1&{name}={value}&b=2"],
    ]


@pytest.mark.parametrize("name", SECRET_NAMES + OTHER_NAMES)
def test_one_rule_for_names_in_every_spelling(name):
    shown = "***" if name in SECRET_NAMES else "made-up"
    assert [mask_argv(argv) for argv in spellings(name, "made-up")] == spellings(name, shown)
    assert mask_config({"a": [{name: "made-up"}]}) == {"a": [{name: shown}]}


@pytest.mark.parametrize(
    ("argv", "masked"),
    [
        (["--password=two words, and=more"], ["--password=***"]),
        (["--token", "-abc_def", "data"], ["--token", "***", "data"]),
        (["--api-keys", "a", "b", "-n", "3"], ["--api-keys", "***", "***", "-n", "3"]),
        (["HUB.TOKEN", "x", "LR", "1"], ["HUB.TOKEN", "***", "LR", "1"]),
        (["judge.api_key", "x", "lr", "1"], ["judge.api_key", "***", "lr", "1"]),
        (["api_key", "made-up", "lr", "1"], ["api_key", "***", "lr", "1"]),
        (["-H", "Authorization: Bearer abc"], ["-H", "Authorization: ***"]),
        (["postgres://me:p:s/s@db.invalid/x"], ["postgres://me:***@db.invalid/x"]),
        (["--db=redis://:p@ss@db.invalid:1/0"], ["--db=redis://:***@db.invalid:1/0"]),
        (["s3://id:a/b+c@bucket/x"], ["s3://id:***@bucket/x"]),
        (["https://abc@git.invalid/x"], ["https://***@git.invalid/x"]),
        (["https://blob.invalid/x?sv=1&sig=a%2F"], ["https://blob.invalid/x?sv=1&sig=***"]),
        (["Server=x;Password=abc;User=me"], ["Server=x;Password=***;User=me"]),
        (["[db]\npassword = abc\nuser = me"], ["[db]\npassword = ***\nuser = me"]),
        (["wandb", "login", fake(HEX, 40)], ["wandb", "login", "***"]),
        (["login", "--relogin", fake(HEX, 40)], ["login", "--relogin", "***"]),
        (["login", "hf_" + "a" * 34], ["login", "***"]),
        (['{"token": "a \\" b", "lr": 1}'], ['{"token": "***", "lr": 1}']),
    ],
)
def test_secrets_in_a_command_line(argv, masked):
    assert mask_argv(argv) == masked


@pytest.mark.parametrize(
    "argv",
    [
        ["train.py", "--use-auth-token", "--lr", "3", "--token"],
        ["use_auth_token=True", "hub.token=null", "--password=", "--token", "<|im_end|>"],
        ["http://host.invalid:80/a@b", "ssh://git@host.invalid/x", "docker://a:1.0@sha256:0"],
        ["['train', '--use-auth-token', '--lr', '3']"],
        ["--no-auth", "train.yaml", "api_key", "base_url", "password", "user"],
        ["AUTH", "PAY", "TOKEN", "LABEL"],
        ["auth", "login", "--prompt", "Keep this secret: a token = a word", "\udc80"],
    ],
)
def test_the_rest_of_a_command_line_is_kept(argv):
    assert mask_argv(argv) == argv


def test_a_config_has_secrets_below_a_name_and_inside_text():
    def config(secret, pin):
        return {
            "credentials": {"login": [secret], "expires_s": 60},
            "wandb": {"key": secret, "project": "p"},
            "argv": ["train.py", "--api-key", secret],
            "db": {"url": f"postgres://me:{secret}@db.invalid/x", "password": pin},
            "use_auth_token": True,
            "hub_token": None,
            "api_key": "",
        }

    assert mask_config(config("made-up", 1234)) == config("***", "***")


def test_names_and_values_in_pairs():
    def config(secret):
        return {
            "headers": [["Authorization", secret], ["x-api-key", secret], ["Accept", "text/csv"]],
            "env": [{"name": "HF_TOKEN", "value": secret}, {"name": "LR", "value": "1e-3"}],
            "keys": {"openai": secret, "reward": "return"},
            "columns": ["token", "pos_tag"],
            "text": f"Headers([(b'authorization', b'{secret}'), ('token', 'label')])",
        }

    assert mask_config(config("made-up")) == config("***")


@pytest.mark.parametrize("password", ["cls", "+", "1234", "<a>", "/a/b", "two words"])
@pytest.mark.parametrize("name", ["password", "password_db", "DB_PASS"])
def test_any_password_is_a_secret(name, password):
    assert mask_config({name: password}) == {name: "***"}
    assert mask_argv([f"--{name}", password]) == [f"--{name}", "***"]
    assert mask_text(f"connect({name}={password!r})") == f"connect({name}='***')"


@pytest.mark.parametrize("value", ["root", "mysecret", "hunter2", "123456", "sunshine\n"])
@pytest.mark.parametrize("name", ["jupyter_token", "session_token", "token", "pass", "api_key"])
def test_a_token_that_someone_chose_is_a_secret(name, value):
    assert mask_config({name: value}) == {name: "***"}
    assert mask_config({name: {"a": value}}) == {name: {"a": "***"}}
    assert mask_argv([f"--{name}", value]) == [f"--{name}", "***"]


@pytest.mark.parametrize(
    "name", ["key", "judge_key", "ACME_KEY", "key_acme", "token_acme", "acme_token", "secret_acme"]
)
@pytest.mark.parametrize("value", RANDOM_VALUES, ids=range(len(RANDOM_VALUES)))
def test_a_random_value_is_a_secret_under_the_key_of_an_unknown_service(name, value):
    assert [mask_argv(argv) for argv in spellings(name, value)] == spellings(name, "***")
    assert mask_config({name: value, "a": {name: [value]}}) == {name: "***", "a": {name: ["***"]}}


@pytest.mark.parametrize("token", TOKENS, ids=range(len(TOKENS)))
def test_a_well_known_shape_needs_no_name(token):
    for text in ["{}", "could not use {} here", "login('{}')", "k={}&b=2", "'a\\n{}'"]:
        assert mask_config({"k": text.format(token)}) == {"k": text.format("***")}


@pytest.mark.parametrize(("text", "secret"), TEXTS, ids=[text for text, _ in TEXTS])
def test_a_secret_in_its_place_in_text(text, secret):
    masked = text.replace("%s", "***")
    assert mask_text(text.replace("%s", secret)) == masked
    assert mask_text(masked) == masked


@pytest.mark.parametrize(("name", "value"), SETTINGS)
def test_a_setting_is_kept(name, value):
    config = {name: value, "section": {name: [value]}, "text": f"Config({name}={value!r})"}
    assert mask_config(config) == config
    for argv in [[f"--{name}", value], [f"+actor.{name}={value}"]]:
        assert mask_argv(argv) == argv


@pytest.mark.parametrize("line", LOG_LINES)
def test_an_ordinary_line_is_kept(line):
    assert mask_text(line) == line


def remember(config):
    remember_secrets(config, mask_config(config))


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ({"judge": [{"api_key": "made-up-01\n"}]}, "made-up-01"),
        ({"Authorization": "Bearer made-up-02"}, "made-up-02"),
        ({"argv": ["--password", "made/up@03"]}, "made%2Fup%4003"),
        ({"password": "made\\up-04"}, "made\\\\up-04"),
        ({"dbs": "db://a:made-up-05@x db://b:made-up-06@y"}, "made-up-05"),
        ({"dbs": "db://a:made-up-07@x db://b:made%2Fup-08@y"}, "made/up-08"),
        ({"token": "made-up-09", "password": "made-up-09-and-more"}, "made-up-09-and-more"),
        ({"password": 987654321098}, "987654321098"),
    ],
)
def test_a_secret_once_masked_needs_no_name_in_a_message_and_changes_no_config(config, shown):
    remember(config)
    assert mask_message(f"refused {shown}!") == "refused ***!"
    assert mask_message({"a": [shown, 1]}) == {"a": ["***", 1]}
    assert mask_config({"note": shown}) == {"note": shown}


@pytest.mark.parametrize("value", ["postgres", "pw1", "us-east-1", "20240101", "/data/run1/a"])
def test_an_ordinary_word_is_not_masked_everywhere(value):
    remember({"password": value})
    assert mask_message(f"using {value}") == f"using {value}"


def test_the_environments_secrets_are_known_whenever_they_are_set(monkeypatch):
    text = "made-up-11 made-up-12 made-up-13 /made up 14"
    monkeypatch.setenv("PWD", "/made up 14")
    monkeypatch.setenv("JUDGE_MODEL", "made-up-13")
    assert mask_message(text) == text
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-11")
    assert mask_message(text) == "*** made-up-12 made-up-13 /made up 14"
    monkeypatch.setenv("JUDGE_API_KEY", "made-up-12")
    assert mask_message(text).endswith(" *** made-up-13 /made up 14")


def test_only_the_latest_secrets_are_remembered():
    for number in range(1000):
        remember({"password": "made-up-always1", "api_key": f"made-up-{number:04}"})
    assert mask_message("made-up-0000 made-up-0999 made-up-always1") == "made-up-0000 *** ***"


PIECES = [
    *"=:@/ ,\"'-&a?([{)\\",
    *"token --api-key https:// x lr key password Bearer login sig= slack:// /hooks/".split(),  # noqa: SIM905
    *["api_key", ": str", " = ", ";", "\n", " provided", "@h:80", "User Id="],
    *["Bearer ", "sk-", "eyJ", "-----BEGIN PRIVATE KEY-----", fake(HEX, 32), "hf_" + "a" * 34],
]
REPEATED = ["a=", "key=", "key=[", "token=", 'token="', "token=<", "://a:", "://a:b@", "--a "]


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", [*REPEATED, "('key', '", "a_token=a ", "a:", "key=a,", "key: a[", *PIECES]
)
def test_a_secret_is_found_after_a_long_text(piece):
    """In quadratic time, this would take hours."""
    masked = mask_text(piece * 50_000 + "\n\"']})! password=made-up")
    assert masked.endswith("***") and "made-up" not in masked


@example("token:Bearer:: |")
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_a_secret_is_masked_after_any_arguments_and_masking_twice_changes_nothing(text):
    assert mask_argv([text, "--password", "made-up"])[1:] == ["--password", "***"]
    assert mask_text(mask_text(text)) == mask_text(text)
