"""Secrets and settings as programs have them. Each secret is drawn here, and opens nothing."""

import base64
import random
import string

HEX, DIGITS = "0123456789abcdef", string.digits
ALNUM = string.ascii_letters + DIGITS
URL_SAFE = ALNUM + "-_"


def fake(alphabet, length):
    return "".join(random.Random(length).choices(alphabet, k=length))


def pem(kind, body):
    return "\n".join([f"-----BEGIN {kind}-----", body, f"-----END {kind}-----"])


UUID = "-".join(fake(HEX, length) for length in (8, 4, 4, 4, 12))
COMMIT, SHA256 = fake(HEX, 40), fake(HEX, 64)
BASIC = base64.b64encode(b"me:made-up-password").decode()

RANDOM_VALUES = [
    fake(HEX, 16),
    fake(HEX, 40),
    fake(ALNUM, 20),
    fake(ALNUM, 32),
    fake(string.ascii_lowercase + DIGITS, 25),
    fake(URL_SAFE, 43),
    f"/{fake(ALNUM, 18)}/{fake(ALNUM, 20)}",
    fake(ALNUM + "+/", 342) + "==",
    UUID,
    UUID[:24] + fake(DIGITS, 12),
]

TOKENS = [
    prefix + fake(alphabet, length)
    for prefix, alphabet, length in [
        ("sk-", ALNUM, 48),
        ("sk-", HEX, 32),
        (f"sk-{UUID[:24]}", HEX, 12),
        ("sk-proj-", URL_SAFE, 156),
        ("sk-ant-api03-", URL_SAFE, 95),
        ("sk-or-v1-", HEX, 64),
        ("hf_", string.ascii_letters, 34),
        ("gsk_", ALNUM, 52),
        ("xai-", ALNUM, 80),
        ("pplx-", ALNUM, 48),
        ("r8_", ALNUM, 37),
        ("nvapi-", URL_SAFE, 64),
        ("wandb_v1_", ALNUM + "_", 77),
        ("local-", HEX, 40),
        ("AIza", URL_SAFE, 35),
        ("ya29.", URL_SAFE, 120),
        ("AKIA", string.ascii_uppercase + "234567", 16),
        ("ghp_", ALNUM, 36),
        ("github_pat_", ALNUM + "_", 82),
        ("glpat-", URL_SAFE, 20),
        (f"xoxb-{fake(DIGITS, 12)}-{fake(DIGITS, 13)}-", ALNUM, 24),
        ("sk_live_", ALNUM, 24),
        ("dapi", HEX, 32),
        (f"{fake(DIGITS, 10)}:AA", URL_SAFE, 33),
        (f"eyJ{fake(URL_SAFE, 33)}.eyJ{fake(URL_SAFE, 70)}.", URL_SAFE, 43),
    ]
] + [
    pem("PRIVATE KEY", fake(ALNUM + "+/", 64) + "\nAA=="),
    pem("OPENSSH PRIVATE KEY", fake(ALNUM + "+/", 70)).replace("\n", "\\n"),
    pem("RSA PRIVATE KEY", f"Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n{BASIC}"),
]

# Each text has `%s` in the place of its secret.
TEXTS = [
    ("https://api.invalid/v1/models:generate?key=%s&alt=sse", "abc123"),
    ("https://hooks.slack.com/services/%s", f"T0123/B0456/{fake(ALNUM, 24)}"),
    ("Max retries exceeded with url: /services/%s (Caused by", f"T0123/B0456/{fake(ALNUM, 24)}"),
    ("https://discord.com/api/webhooks/%s", f"{fake(DIGITS, 18)}/{fake(URL_SAFE, 68)}"),
    ("https://a.webhook.office.com/webhookb2/%s", f"{UUID}@{UUID}/IncomingWebhook/{COMMIT}/{UUID}"),
    ("https://api.telegram.org/bot%s/sendMessage", f"123456:{fake(URL_SAFE, 35)}"),
    ("https://open.feishu.cn/open-apis/bot/v2/hook/%s", UUID),
    ("https://chat.invalid/hooks/%s", fake(ALNUM, 26)),
    ("['tgram://%s', 'a']", f"123456:{fake(ALNUM, 35)}/42"),
    ("jsons://%s", f"hooks.lab.example/{fake(ALNUM, 24)}"),
    ("slack://%s", f"T0123/B0456/{fake(ALNUM, 24)}/#runs"),
    ("pover://%s", f"{fake(ALNUM, 30)}@{fake(ALNUM, 31)}"),
    ("https://b.invalid/x?X-Amz-Expires=60&X-Amz-Security-Token=%s&X-Amz-Signature=%s", SHA256),
    ("https://b.invalid/x?X-Goog-Date=20250101&X-Goog-Signature=%s", SHA256),
    ("https://b.invalid/x?Expires=1&Signature=%s&Key-Pair-Id=K1", "a%2Fb~c_"),
    ("https://aws:%s@packages.invalid/simple", fake(URL_SAFE, 1500)),
    ("AccountName=a;AccountKey=%s;EndpointSuffix=core", fake(ALNUM + "+/", 86) + "=="),
    ("sent Bearer %s to the judge", "made-up"),
    ("Basic %s", BASIC),
    ("{'Authorization': '%s', 'Accept': '*/*'}", f"Basic {BASIC}"),
    ("wandb login --relogin %s", COMMIT),
    ("wandb.login(key='%s')", COMMIT),
    ("Using API key: %s", COMMIT),
    ("logging in with password: %s", "hunter"),
    ("export MISTRAL_KEY=%s && python train.py", "made-up"),
    ("Client(auth=%s, retries=3)", "('me', 'made-up')"),
    ("Client(credentials=%s, retries=3)", "{'me': 'made-up'}"),
    ("Client(api_key=%s, retries=3)", "Secret('made-up')"),
    (r'{"body": "{\"api_key\": \"%s\", \"n\": 1}"}', "made-up"),
    ("me:%s@proxy:8080", "made-up"),
    ("me:%s@tcp(db.invalid:3306)/x", "made@up"),
    ("X-Amz-Signature: %s", SHA256),
    ("train --use_wandb %s --lr 3", COMMIT),
    # Dumps of a config.
    *[
        (f"{prefix}api_key{link}%s\nlr{link}3", "sunshine")
        for prefix in ["", "INFO "]
        for link in ["      = ", "     : ", " : ", ":\t", "\t=\t", " => ", " ........ "]
    ],
    # A traceback's source lines.
    ("os.environ['WANDB_API_KEY'] = '%s'", "sunshine"),
    ('os.environ["HF_TOKEN"]="%s"', "sunshine"),
    ("judge(os.getenv('JUDGE_API_KEY', '%s'), 3)", "sunshine"),
    ('os.getenv("JUDGE_API_KEY", default="%s")', "sunshine"),
    ("api_key = %s", "os.getenv('JUDGE', 'sunshine')"),
    ("assert api_key == '%s'", "sunshine"),
    ("wandb.login('%s')", COMMIT),
    *[
        (f"api_key: {kind} = '%s'", "sunshine")
        for kind in ["str", "str | None", "Optional[str]", "SecretStr"]
    ],
    # Punctuation inside a value, and after it.
    *[
        (text, f"ab{mark}cdefgh")
        for text in ["password=%s", "f(password=%s, n=1)", "a=1;Password=%s;User Id=me"]
        for mark in "&,;)]}'"
    ],
    # A random value near a credential's name.
    *[
        (text, fake(ALNUM, 24))
        for text in [
            "Incorrect API key provided: %s",
            "Invalid token '%s'",
            "the wandb key is %s",
            "| api_key | %s |",
            "api_key:\n  %s",
        ]
    ],
    ("a key that was cut: %s", pem("EC PRIVATE KEY", fake(ALNUM, 64))[:60]),
]

SETTINGS = [
    # Tokens of a model's vocabulary, and ways to choose one.
    *[("good_token", value) for value in ["+", "Yes", " yes", "▁Yes", "Ġno", "1", "正确", "✓"]],
    *[("step_token", value) for value in ["ки", "\n\n", "<extra_0>", "[STEP]", "<|step 1|>"]],
    *[
        ("answer_token", value)
        for value in ["####", "Final Answer:", "\\boxed{", "### Response:\n"]
    ],
    *[("pool_token", value) for value in ["cls", "mean", "last_non_pad", "first-last-avg"]],
    ("eos_token", "<|im_end|>"),
    ("hub_token", "<HUB_TOKEN>"),  # What TrainingArguments.to_dict() leaves.
    ("include_num_input_tokens_seen", "non_padding"),
    ("loss_agg_mode", "token-mean"),
    ("token_level_loss", "seq-mean-token-sum-norm"),
    ("ppo_max_token_len_per_gpu", "16384"),
    ("max_num_batched_tokens", "8192"),
    ("tokenizer_name", "meta-llama/Llama-3.1-8B-Instruct"),
    *[("token", value) for value in ["cls", "mean", "<|im_end|>"]],
    ("wait_token", "Wait"),
    ("tgt_token", "fra_Latn"),
    ("user_token", "USER:"),
    ("tool_token", "<tool_call>"),
    ("eostoken", "END"),
    # Counts of tokens.
    *[
        (name, value)
        for name in ["max-tokens", "train_tokens", "train_token", "total_token", "decay_token"]
        for value in ["300000000000", "300_000_000_000", "10B", "1.5B", "1e9", "375e6"]
    ],
    ("global_batch_tokens", "137438953472"),
    ("rampup_tokens", "100000000000,200000000000"),
    ("save_tokens", "300000000000tok"),
    ("ckpt_key", "iter_000000100000"),
    # Keys that look something up.
    ("reward_key", "return"),
    ("reward_fn_key", "data_source"),
    ("prompt_key", "context_messages"),
    ("metric_key_prefix", "eval"),
    ("metric_key", "val/top1_accuracy"),
    ("obs_key", "observation.images.camera0_rgb"),
    ("env_key", "BreakoutNoFrameskip-v4"),
    ("model_key", "Qwen/Qwen2.5-Math-7B-Instruct"),
    ("model_key", "Qwen2ForSequenceClassification"),
    ("state_key", "meanEpisodeRewardPerStep"),
    ("s3_key", f"runs/{COMMIT}/model.safetensors"),
    ("sort_key", "length"),
    ("cache_key", SHA256),
    ("run_key", UUID),
    ("public_key", pem("PUBLIC KEY", fake(ALNUM, 64))),
    ("key", "loss"),
    ("lora_target_keys", "q_proj,k_proj"),
    ("num_key_value_heads", "8"),
    # Where a secret is, and not the secret.
    ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/gcp/service-account.json"),
    ("ssh_key", "~/.ssh/id_ed25519"),
    ("api_key_env_var", "OPENAI_API_KEY"),
    # Names, ids and places.
    ("model_revision", COMMIT),
    ("hub_model_id", "xai-org/grok-1"),
    ("hub_strategy", "every_save"),
    ("data_sha256", SHA256),
    ("run_id", UUID),
    ("run_name", "sk-learn-baseline-on-all-features-2024-seed-1"),
    ("_target_", "hf_models.Wav2Vec2ForPreTraining"),
    ("output_dir", f"/cache/models--a--b/snapshots/{COMMIT}"),
    ("script", "https://git.invalid/a/hooks/exponential_moving_average.py"),
    ("image", f"docker://registry.invalid/train:1.0@sha256:{SHA256}"),
    ("vllm_server_base_url", "http://judge.invalid:8000/v1?key=loss"),
    ("pass_at_k", "1,8,64"),
    ("pass", "forward"),
    ("first_pass", "greedy"),
    ("metric", "math:pass@1:16"),
    ("rdzv_endpoint", "me@node1:29500"),
    ("contact", "mailto:me@host.invalid"),
    ("server", "http://localhost:8000?email=me@host.invalid"),
    ("wandb_run_id", fake(HEX, 16)),
    ("secret_word", "crane"),
]

LOG_LINES = [
    "step=10 loss=0.31 tokens=8192 pass@1=0.42 ms/token: 12.5 latency/token=3.1ms",
    "Basic usage: the bearer of a token = a word; login failed",
    "Unexpected token: 'foo' after the key: 'reward'",
    "loss/token: 2.31 tokens: 123456789012 pass: 0.5",
    f"No entry for the key {UUID}, nor the cache key {COMMIT}",
    f"KeyError: '{UUID}'",
    f"Loaded commit {COMMIT} of run {UUID}",
    '{"url":"http://judge.invalid:port","owner":"me@host.invalid"}',
    '  File "/lib/mmengine/hooks/checkpoint_saver_hook.py", line 3, in after_train_iter',
]
