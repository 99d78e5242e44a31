"""Which names and texts hold a secret. Every secret here is made up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steptally.masking import mask_argv, mask_config, mask_text

SECRET_NAMES = """
    api_key apiKey APIKey apikey API_KEY x-api-key tracker_api_key OPENAI_API_KEY api_keys api_key2
    password db.password dbPassword PGPASSWORD passwd db_pass MYSQL_PWD passphrase secret
    client_secret aws_secret_access_key secretKey private_key wandb_key wandb.key credentials
    token hub_token hub.token HF_TOKEN accessToken authtoken use_auth_token some_service_token
    Authorization auth cookie slack_webhook_url token_value
""".split()  # noqa: SIM905
OTHER_NAMES = """
    eos_token bos_token pad_token padToken unk_token mask_token cls_token image_token max_tokens
    tokens num_tokens stop_tokens loss_per_token tokenizer token_type token_file eos_token_id key
    sort_key cache_key monkey keys image_key author password_file api_key_path secret_name bypass
    forward_pass api_url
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
        (["-H", "Authorization: Bearer abc"], ["-H", "Authorization: ***"]),
        (["postgres://me:p:s/s@db.invalid/x"], ["postgres://me:***@db.invalid/x"]),
        (["--db=redis://:p@ss@db.invalid:1/0"], ["--db=redis://:***@db.invalid:1/0"]),
        (["s3://id:a/b+c@bucket/x"], ["s3://id:***@bucket/x"]),
        (["https://abc@git.invalid/x"], ["https://***@git.invalid/x"]),
        (["https://blob.invalid/x?sv=1&sig=a%2F"], ["https://blob.invalid/x?sv=1&sig=***"]),
        (["Server=x;Password=abc;User=me"], ["Server=x;Password=***;User=me"]),
        (["[db]\npassword = abc\nuser = me"], ["[db]\npassword = ***\nuser = me"]),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["a", "a=", "token=", 'token="', "token=[", "token=<", "://a:", "://a:b@", "--a ", "@"]
)
def test_a_long_text_takes_no_quadratic_time(piece):
    mask_argv([piece * 100_000])


pieces = st.sampled_from([*"=:@/ ,\"'-&a", "token", "--api-key", "https://", "x", "lr"])


@given(st.lists(pieces, max_size=12).map("".join))
def test_a_secret_is_masked_after_any_arguments_and_masking_twice_changes_nothing(text):
    assert mask_argv([text, "--password", "made-up"])[1:] == ["--password", "***"]
    assert mask_text(mask_text(text)) == mask_text(text)
