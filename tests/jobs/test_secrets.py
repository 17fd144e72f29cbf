import gzip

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
        f"https://hooks.slack.com/services/T0001/B0002/{PLANTED}",
        f"git clone https://{PLANTED}abcd@host/repo",
        f"postgres://me:p@{PLANTED}@db/x",
        f"DefaultEndpointsProtocol=https;AccountName=a;AccountKey={PLANTED}==;EndpointSuffix=x",
        f"Driver={{SQL}};Uid=me;Pwd={{a;{PLANTED}}}",
        f"host=db user=me password={PLANTED}",
        f"Cookie: theme=dark; session={PLANTED}",
        f"machine api.example.invalid login me password {PLANTED}",
        f"https://host/maps?key={PLANTED}",
        f"logged in with hf_{PLANTED}",
        f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.{PLANTED}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{PLANTED}\n-----END RSA PRIVATE KEY-----",
    ],
)
@pytest.mark.parametrize("thorough", [False, True])
def test_what_looks_like_a_credential_is_removed(line, thorough):
    cleaned = scrubbed(f"before\n{line}\nafter", [], thorough=thorough)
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
    assert scrubbed(line, [], thorough=True) == line


@pytest.mark.parametrize(
    "line",
    [
        "    next_token = sample(logits2, top_k=50)",
        "    token = vocabulary_v2[index]",
        '{"token": "the", "key": "layer1.weight"} token: hello',
        "loss/token: 2.30258512 Missing key: resnet50backbone --run-key resnet50run2024",
        "PWD=/home/a/run20260101abcdef;OLDPWD=/tmp --state-key model_ema --cache-key=v2",
    ],
)
def test_code_and_predictions_stay_in_logs_and_incidents(line):
    assert scrubbed(line) == line


INSIDE_ARGUMENTS = [
    ["--config", f'{{"lr": 3, "db": {{"api_key": "{PLANTED}"}}}}'],
    ["--config", f"""{{"password": "it's {PLANTED}"}}"""],
    [f"--comet-key={PLANTED}"],
    ["--neptune_key", PLANTED],
    ["--header", f"Authorization: Bearer {PLANTED}"],
    ["--header", f"X-Api-Key: {PLANTED}"],
    ["--url", f"https://example.invalid/x?a=1&token={PLANTED}"],
    [f"--odbc=Server=h;Pwd={PLANTED}"],
    [f"logger.token={PLANTED}"],
    [f"postgresql://me:a/{PLANTED}@db/x"],
    [f"root:{PLANTED}@tcp(db:3306)/x"],
    [f"jdbc:oracle:thin:me/{PLANTED}@db"],
    [f"cache:6380,password={PLANTED},ssl=True"],
    [f'{{"api_keys": ["{PLANTED}"]}}'],
    [f'[{{"name": "WANDB_API_KEY", "value": "{PLANTED}"}}]'],
    [f'[["X-Api-Key", "{PLANTED}"]]'],
    [f'{{"pwd": "{PLANTED}!"}}'],
]


@pytest.mark.parametrize("arguments", INSIDE_ARGUMENTS)
def test_a_secret_inside_an_argument_is_removed_and_known(arguments):
    assert PLANTED not in " ".join(without_secrets(arguments))
    assert any(PLANTED in known for known in known_secrets(arguments, {}))


@pytest.mark.slow
def test_no_secret_reaches_a_file_a_page_or_a_bundle(project):
    printed = "m3Hv8bN2cXz5Qw7e"
    project.write(f"""
        import sys, torch
        print(sys.argv, file=sys.stderr)
        for piece in ("posting to https://hooks.slack.com/services/T0/B0/", "{printed[:8]}" + "{printed[8:]}\\n"):
            sys.stderr.write(piece)
            sys.stderr.flush()
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([{{"params": model.parameters(), "config": sys.argv[2]}}])
        model(torch.ones(1)).backward()
        optimizer.step()
        raise ConnectionError("cannot reach Server=h;Uid=me;Pwd={printed};")
    """)
    result = project.relight("run", "--dir", "run", "train.py", *(word for words in INSIDE_ARGUMENTS for word in words))
    assert printed in result.stderr  # The terminal shows what it would under python.
    project.relight("report", "run", "--html", "run/page.html")
    project.relight("bundle", "run", "-o", "bundle.tar.gz")
    files = {path.name: path.read_bytes() for path in (project.path / "run").rglob("*") if path.is_file()}
    files["bundle"] = gzip.decompress((project.path / "bundle.tar.gz").read_bytes())
    assert {"output.log", "events.jsonl", "page.html"} <= files.keys()
    assert [name for name, content in files.items() if PLANTED.encode() in content or printed.encode() in content] == []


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
