"""Secrets are hidden however they are written or split, and ordinary text is left alone."""

import base64
import json
import pprint
import random

import pytest

from gpumon import redact
from gpumon.runlog.privacy import in_values

KNOWN = "Zq7made-up/Value'91"
MADE_UP = "q7Zx41madeUp93kLw0"
_BODY = base64.encodebytes(random.Random(0).randbytes(400)).decode()
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{_BODY}-----END RSA PRIVATE KEY-----\n"
TELLING = [
    f"got {KNOWN} back",
    repr({"x": KNOWN + '"'}),
    f"token={MADE_UP}",
    f"GH_TOKEN_2={MADE_UP}",
    f"password   = 'a {MADE_UP} b'",
    repr({"wandb": {"project": "p", "key": MADE_UP}}),
    repr({"anything": {"key": MADE_UP}}),
    json.dumps(json.dumps({"apiKey": MADE_UP})),
    f"wandb:\n  key: {MADE_UP}",
    f"[('api_key', '{MADE_UP}')]",
    f"['train.py', '--wandb.key', '{MADE_UP}']",
    f"\x1b[32m'secret'\x1b[0m: \x1b[32m'{MADE_UP}'\x1b[0m",
    f"+ wandb login {MADE_UP}",
    f"+ curl -s -u me:{MADE_UP} host",
    f"+ docker login -u me -p {MADE_UP}",
    f"Authorization: Bearer {MADE_UP}",
    f"postgres://me:p@{MADE_UP}@host/db",
    f"https://host/x?X-Amz-Signature={MADE_UP}&y=1",
    f"\x1b[1mhf_{MADE_UP}",
    f"eyJ{MADE_UP}.eyJ{MADE_UP}.{MADE_UP}",
    PEM,
    PEM.replace("\n", "\r\n"),
    PEM.replace("\n", "\n[rank0] 12:00:01 INFO: "),
    PEM[:300],
    repr({"pem": PEM}),
    json.dumps({"private_key": PEM}),
    pprint.pformat({"pem": PEM}),
]
ORDINARY = [
    "step 10 | loss 2.31 | tokens: 123456 | ms/token: 12.3456 | tokens_per_s=51234.5",
    "TOKENIZERS_PARALLELISM=false MAX_TOKENS=409600 TOKEN_BUDGET=1000000 HF_TOKEN_PATH=/a/b/c1",
    "Autotuning kernel matmul with key: (1024, 'torch.float16') key=['M', 'N'] key='n_elements'",
    "Missing key: model.layers.10.weight, label_key='input_ids', eos_token='<|endoftext|>'",
    "{'wandb': {'project': 'p'}, 'sort': {'key': 'latency'}} tokenizer=meta-llama/Llama-3-8B",
    "in hf_hub_download_with_retry, see https://example.test:8080/a@b and task-0123456789abcdef",
    "forward pass: 123.456ms, signal: SIGSEGV, author: somebody, the token expired yesterday",
    "İstanbul \udcff\udc80 é █",
]


def secrets():
    return redact.Secrets((), {"MY_TOKEN": KNOWN})


def pieces_of(secret, length=5):
    return {secret[at : at + length] for at in range(len(secret) - length + 1)}


PIECES = pieces_of(KNOWN) | pieces_of(MADE_UP) | pieces_of(_BODY, 8)


def streamed(text, sizes):
    stream, given, at = secrets().stream(), [], 0
    while at < len(text):
        given.append(stream.feed(text[at : (at := at + sizes())]))
    return "".join(given) + stream.close()


@pytest.mark.parametrize("text", TELLING)
def test_no_piece_of_a_secret_is_left(text):
    text = f"before\n{text}\n. after\n"
    hidden = secrets().hide(text)
    assert not [piece for piece in PIECES if piece in hidden]
    assert hidden.startswith("before\n") and hidden.endswith("\n. after\n")
    assert streamed(text, lambda: 1) == hidden
    assert secrets().hide(hidden) == hidden


@pytest.mark.parametrize("line", ORDINARY)
def test_an_ordinary_line_comes_out_at_once_and_unchanged(line):
    assert secrets().stream().feed(line + "\n") == line + "\n"
    assert streamed(line, lambda: 1) == line


def test_a_progress_bar_comes_out_at_once():
    stream = secrets().stream()
    for piece in ("\r 10%|█   | 1/10 [00:01<00:09, 512 tokens/s]", ".", ".", "\rEpoch 3: 45%"):
        assert stream.feed(piece) == piece


@pytest.mark.parametrize("seed", range(30))
def test_how_a_text_is_split_changes_nothing(seed):
    chance = random.Random(seed)
    lines = chance.choices(TELLING + ORDINARY, k=12)
    text = "".join(line + chance.choice(["\n", "\r\n", " "]) for line in lines) + "\n"
    most = chance.choice([3, 20, 400])
    assert streamed(text, lambda: chance.randint(1, most)) == secrets().hide(text)


def test_a_secret_without_end_is_hidden_within_a_bound():
    text = "token=" + "a1b2" * 100_000 + " next\n"
    assert streamed(text, lambda: 9000) == "token=*** next\n"


def test_a_known_value_that_was_cut_leaves_no_piece():
    assert streamed(f"got {KNOWN[:5]}", lambda: 3) == "got ***"
    assert secrets().hide_in_excerpt(f"{KNOWN[7:]} and {KNOWN[:9]}") == "*** and ***"


@pytest.mark.parametrize(
    "name",
    ["GH_TOKEN_2", "TOKEN2", "HF_TOKEN_READ", "SECRET_KEY_BASE", "PGPASSWORD", "npm_authToken"],
)
def test_a_variable_is_known_by_any_word_of_its_name(name):
    assert redact.Secrets((), {name: "correct-horse"}).hide("a correct-horse") == "a ***"


def test_ordinary_variables_are_not_secrets():
    environment = {
        "TOKENIZERS_PARALLELISM": "disabled",
        "MAX_TOKENS": "409600",
        "TOKEN_POOLING": "average",
        "SSH_AUTH_SOCK": "/tmp/agent.123",
        "REMOTE": "ssh://average@host",
        "SORT_KEY": "latency",
        "PWD": "/no/such/folder",
        "DATABASE_URL": f"postgres://me:{MADE_UP}@host/db",
    }
    text = "disabled 409600 average /tmp/agent.123 latency /no/such/folder "
    assert redact.Secrets((), environment).hide(text + MADE_UP) == text + "***"


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["--wandb.key=abc", "--lr=1"], "'--wandb.key=***' --lr=1"),
        (["+logger.wandb.key=a b"], "'+logger.wandb.key=***'"),
        (["--wandb.key", "abc", "--key", "n"], "--wandb.key *** --key n"),
        (["sh", "-c", f"anything {KNOWN}; ls"], "sh -c 'anything ***; ls'"),
        (["wandb", "login", MADE_UP], "wandb login ***"),
        (["--token", "abcdef", "--out=abcdef.log"], "--token *** '--out=***.log'"),
        (["--use-auth-token", "--label_key", "labels"], "--use-auth-token --label_key labels"),
        (["--on-end", "curl host/x"], "--on-end ***"),
        (["x" * 1990 + KNOWN], "'" + "x" * 1990 + "***'"),
    ],
)
def test_a_command_is_shown_without_its_secrets(arguments, line):
    assert redact.shown(arguments, {"MY_TOKEN": KNOWN}) == line


def test_only_a_name_that_is_sure_hides_part_of_a_shape_or_config():
    kept = {"key": MADE_UP, "SPLIT_KEY": "columns", "TOKEN_LAYOUT": "tiled_v2", "token": "prefill"}
    given = kept | {"wandb": {"key": "plain words"}, "HF_TOKEN": MADE_UP, "urls": [KNOWN]}
    hidden = kept | {"wandb": {"key": "***"}, "HF_TOKEN": "***", "urls": ["***"]}
    assert in_values(given, secrets().hide) == hidden


def test_the_start_or_end_of_a_random_value_is_hidden_but_not_that_of_a_word():
    hide = redact.Secrets((), {"A_TOKEN": MADE_UP, "B_TOKEN": "password123"}).hide
    assert hide(f"{MADE_UP[:9]}…{MADE_UP[-8:]} no password") == "***…*** no password"
