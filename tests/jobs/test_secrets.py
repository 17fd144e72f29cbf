import pytest

from relight.supervisor.output.relay import Redactor
from relight.util.secrets import REMOVED, known_secrets, scrubbed, scrubbed_fields, without_secrets

PLANTED = "q7Zk2mW9xLp4Rt8v"


@pytest.mark.parametrize(
    "line",
    [
        f"HF_TOKEN={PLANTED}",
        f"export AWS_SECRET_ACCESS_KEY='{PLANTED}'",
        f"aws_secret_access_key = {PLANTED}",
        f"environ({{'COMET_KEY': '{PLANTED}', 'HOME': '/home/a'}})",
        f'{{"SecretAccessKey": "{PLANTED}"}}',
        f'{{"summary": "KeyError: {{\\"password\\": \\"{PLANTED}\\"}}"}}',
        f"Namespace(lr=0.1, hf_token='{PLANTED}')",
        f"python train.py --api-key {PLANTED} --lr 3",
        f"['train.py', '--token', '{PLANTED}']",
        f"wandb.api_key: {PLANTED}",
        f"PGPASSWORD={PLANTED} psql",
        f"Authorization: Bearer {PLANTED}",
        f"{{'Authorization': 'Basic {PLANTED}=='}}",
        f"postgres://me:{PLANTED}@db/x",
        f"redis://:{PLANTED}@cache",
        f"403 for https://host/x?X-Amz-Signature={PLANTED}&a=1",
        f"GET /data?access_token={PLANTED}&page=2",
        f"logged in with hf_{PLANTED}",
        f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.{PLANTED}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{PLANTED}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_what_looks_like_a_credential_is_removed(line):
    cleaned = scrubbed(f"before\n{line}\nafter", [])
    assert PLANTED not in cleaned
    assert REMOVED in cleaned
    assert cleaned.startswith("before\n")
    assert cleaned.endswith("\nafter")


@pytest.mark.parametrize(
    "line",
    [
        "step 10 tokens=4096 loss=2.5 max_tokens: 512",
        "pad_token='<pad>' eos_token=</s> tokenizer=gpt2 label_key=target",
        "token=None use_auth_token=True next token: 50256",
        "the token was not found, and the password prompt came up",
        'File "/home/a/task-runner-with-a-long-name/train.py", line 3, in http://host:8080/a@b',
    ],
)
def test_ordinary_output_is_left_alone(line):
    assert scrubbed(line, []) == line


def test_values_are_known_by_the_name_of_their_variable_or_option(tmp_path):
    variables = {
        "MY_SERVICE_TOKEN": "first-value",
        "DATABASE_URL": "postgres://me:second-value@db/x",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path),
        "TOKENIZERS_PARALLELISM": "false-and-long",
        "SORT_KEY": "timestamp",
        "SHORT_TOKEN": "1",
        "PWD": "/somewhere/else",
    }
    known = known_secrets(["--password", "third-value", "--name", "not-a-secret"], variables)
    assert set(known) == {"first-value", "second-value", "me:second-value", "third-value"}
    assert scrubbed("said third-value.", known) == f"said {REMOVED}."
    assert scrubbed_fields({"a": ["x first-value", 3]}, known) == {"a": [f"x {REMOVED}", 3]}


def test_a_variables_value_is_removed_under_any_option(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", PLANTED)
    assert without_secrets(["--login", PLANTED, f"-x{PLANTED}"]) == ["--login", REMOVED, f"-x{REMOVED}"]


@pytest.mark.parametrize("read_bytes", [1, 3, 7, 100])
def test_a_log_loses_a_secret_however_the_reads_fall(read_bytes):
    output, censor = b"a sesecret-one, secret-on, secret-two\nsec", Redactor(b"X", b"secret-one", b"secret-two")
    kept = [censor.cleaned(output[start : start + read_bytes]) for start in range(0, len(output), read_bytes)]
    assert (b"".join(kept), censor.held) == (b"a seX, secret-on, X\n", b"sec")
