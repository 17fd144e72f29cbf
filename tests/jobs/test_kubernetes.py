"""On a real cluster. Pods mostly wait, so each test has several jobs under way at once."""

import json
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest
import yaml

import relight
from relight.util.secrets import REMOVED
from support.commands import RELIGHT, wait_until
from support.jobs import WAITING, last_weights
from support.services import free_port
from support.services.kubernetes import CLAIM, IMAGE, Kubernetes
from support.services.minio import SECRET, Minio

pytestmark = [pytest.mark.slow, pytest.mark.cold]

# It knows nothing of relight. It crawls until there is a file `hurry`, so whatever stops it does so in mid-epoch.
DDP = """
    import hashlib, os, pathlib, time
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    torch.manual_seed(0)
    data = torch.randn(240, 4) + sum(int(each.read_text()) for each in pathlib.Path("numbers").glob("[0-9]"))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    sampler = None
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model, sampler = torch.nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    loader = DataLoader(data, 2, sampler=sampler)
    for epoch in range(6):
        if sampler:
            sampler.set_epoch(epoch)
        for x in loader:
            optimizer.zero_grad()
            model(x).pow(2).mean().backward()
            optimizer.step()
            time.sleep(0 if os.path.exists("hurry") else 0.5)
    weights = str([each.tolist() for each in model.parameters()])
    print(f"rank {os.environ.get('RANK')} ends with weights {hashlib.sha256(weights.encode()).hexdigest()}")
"""
ODD = ["a b", 'it\'s "so"', "$(HOSTNAME)", "a$$b", "$", "one\r\ntwo", "", "--", "1e3", "y", "é"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Kubernetes(tmp_path_factory.getbasetemp())
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def on(cluster, jobs, project, monkeypatch):
    """The options for a job whose image has a bare Python. With `--pod-template=torch.yaml` it has torch."""
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare := project.path / ".bare"], check=True)
    (bare / ".gitignore").write_text("*")
    project.write(yaml.dump(cluster.template(bare)), "bare.yaml")
    project.write(yaml.dump(cluster.template(sys.prefix)), "torch.yaml")
    with cluster.network.entered():
        yield ["--on=kubernetes", f"--image={IMAGE}", f"--volume={CLAIM}:{cluster.volume}", "--pod-template=bare.yaml"]
        for namespace in ("team", "full"):
            cluster.kubectl("delete", "jobs", "--all", f"--namespace={namespace}", "--wait=false")


@pytest.fixture
def s3(on, tmp_path_factory, monkeypatch, home):
    """In the cluster's network. The credentials are in a profile, whose file the pods do not see."""
    server = Minio(tmp_path_factory.mktemp("minio"))
    key, secret = server.variables["AWS_ACCESS_KEY_ID"], server.variables["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.variables["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (home / "aws-credentials").write_text(f"[lab]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    yield server
    server.kill()


def from_afar(jobs, *words, **options):
    """As on a machine that knows no run folder."""
    return jobs.call(*words, cwd="/", env={"XDG_STATE_HOME": str(jobs.project.path / "elsewhere")}, **options)


def own_objects(cluster):
    return cluster.get("jobs,services,secrets,pods", "--selector=app.kubernetes.io/managed-by=relight")


def test_a_refused_job_is_explained_and_leaves_nothing(cluster, jobs, project, on):
    project.write(WAITING)
    project.write("spec: {dnsPolicy: Sometimes}", "wrong.yaml")
    cluster.kubectl("create", "quota", "secrets", "--hard=secrets=0", user="admin")
    refusals = {
        f"--volume=other:{cluster.volume}": "there is no volume claim other in kubectl's namespace. It has shared.",
        "--namespace=kube-system": 'User "user" cannot list resource "persistentvolumeclaims"',
        "--namespace=watched": 'User "user" cannot create resource "jobs"',
        f"--volume={CLAIM}:/absent": "there is no /absent here. Submit from a machine that mounts shared there",
        f"--dir={cluster.volume.parent}/run": "is not on the volume",
        "--pod-template=wrong.yaml": 'Unsupported value: "Sometimes"',
        "--gpus=0": "quota: secrets",
    }
    for option, words in refusals.items():
        assert words in jobs.call("submit", *on, option, "train.py", code=2).stderr
    cluster.kubectl("delete", "quota", "secrets", user="admin")
    assert own_objects(cluster) == []
    assert not list(project.path.rglob("run.json"))

    manifests = jobs.call("submit", *on, "--dry-run", "--gpus=a100:2", "train.py", *ODD).stdout
    job = cluster.kubectl("create", "--dry-run=server", "--filename=-", "-o=jsonpath={.spec.template}", given=manifests)
    assert json.loads(job)["spec"]["containers"][0]["args"][-len(ODD) :] == [each.replace("$", "$$") for each in ODD]


def test_the_reason_for_a_wait_or_a_failure_is_given_also_from_afar(cluster, jobs, project, on):
    project.write(WAITING)
    project.write("hoard = b'x' * (1 << 30)", "hoard.py")
    project.write("spec: {}", "nothing.yaml")
    reasons = {
        "--gpus=1": "No node can take pod 0 now: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu.",
        "--image=localhost/absent:1": "Pod 0 cannot pull its image",
        "--namespace=full": "exceeded quota: none-left",
    }
    waiting = {jobs.submit(*on, option, "train.py", "go"): words for option, words in reasons.items()}
    no_python = jobs.submit(*on, "--pod-template=nothing.yaml", "--image", IMAGE, "train.py")
    hoarding = jobs.submit(*on, "--memory=400M", "hoard.py")
    deaf = jobs.submit(*on, "sh", "-c", "trap '' TERM; echo deaf; while :; do sleep 1; done")
    for job, words in waiting.items():
        assert jobs.wait_for_reason(job, words)["status"] == "queued"
    unplaced, no_image, over_quota = waiting
    assert "Insufficient nvidia.com/gpu" in from_afar(jobs, "status", unplaced).stdout
    assert f"NAMESPACE/{over_quota}" in from_afar(jobs, "status", over_quota, code=2).stderr
    seen = json.loads(from_afar(jobs, "status", f"full/{over_quota}", "--json").stdout)
    assert (seen["status"], "exceeded quota" in seen["reason"]) == ("queued", True)
    assert seen.keys() == jobs.json(over_quota).keys()

    jobs.call("cancel", unplaced)
    assert jobs.json(unplaced)["reason"] == "It was cancelled."
    from_afar(jobs, "cancel", no_image)
    assert jobs.json(no_image)["status"] == "interrupted"

    assert "Pod 0 ended with exit code" in jobs.wait_for_end(no_python, "failed")["incidents"][0]["summary"]
    assert jobs.wait_for_end(hoarding, "failed")["incidents"][0]["cause"] == "host-out-of-memory"
    jobs.wait_for_log(deaf, "deaf")
    jobs.call("cancel", "--force", deaf)
    assert (jobs.json(deaf)["status"], cluster.pods(deaf)) == ("interrupted", [])


def write_wheel(project):
    with zipfile.ZipFile(project.path / "extra-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "WORD = 'installed'")
        wheel.writestr("extra-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        wheel.writestr("extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("extra-1.0.dist-info/RECORD", "")
    project.write("--no-index\n./extra-1.0-py3-none-any.whl\n", "requirements.txt")


def test_a_bug_fails_the_job_at_once_and_a_deleted_pod_resumes(cluster, jobs, project, on, monkeypatch):
    write_wheel(project)
    project.write(DDP)
    source = """
        import extra, json, os, sys
        print(json.dumps([extra.WORD, *sys.argv[1:-2]]))
        assert (sys.argv[-1][8:], os.environ["HF_TOKEN"][8:]) == ("in-an-$(argument)", "in-a-variable")
        assert os.environ["GIT_TOKEN"][8:] == "in-the-template"
        raise PermissionError(f"{sys.argv[-1]} and {os.environ['HF_TOKEN']} are refused")
    """
    monkeypatch.setenv("HF_TOKEN", "planted-in-a-variable")
    template = cluster.template(sys.prefix)
    template["spec"]["containers"][0]["env"].append({"name": "GIT_TOKEN", "value": "planted-in-the-template"})
    project.write(yaml.dump(template), "torch.yaml")
    settings = {"on": "kubernetes", "image": IMAGE, "volume": f"{CLAIM}:{cluster.volume}", "pod_template": "torch.yaml"}
    single = relight.submit("train.py", **settings, resume=True, pin_code=True, label={"team": "vision"})
    words = [project.write(source, "bug.py"), *ODD, "--api-key", "planted-in-an-$(argument)"]
    bug = relight.submit(*words, **settings, requirements="requirements.txt")
    project.write("raise SystemExit('the edit was run')")

    jobs.wait_for_step(single.id, 2)
    assert len(cluster.get("jobs,pods", "--selector=team=vision")) == 2
    cluster.kubectl("delete", "pod", *cluster.pods(single.id))
    saved = single.status()["checkpoint"]
    (project.path / single.status()["code"]["pinned"] / "hurry").touch()

    status = bug.wait()
    assert (status["status"], status["requeues"], status["incidents"][0]["line"]) == ("failed", 0, 5), bug.logs()
    assert json.dumps(["installed", *ODD]) in bug.logs()
    wait_until(lambda: cluster.pods(bug.id, "Failed") or time.sleep(0.5), "the pod has ended")
    assert f"PermissionError: {REMOVED} and {REMOVED} are refused" in from_afar(jobs, "status", bug.id).stdout
    assert "are refused" in from_afar(jobs, "logs", bug.id).stdout
    assert "planted-in" not in cluster.kubectl("get", "jobs,pods,services", "--output=json")
    for path in (project.path / status["dir"]).rglob("*"):
        assert not (path.is_file() and b"planted-in" in path.read_bytes()), path
    cluster.kubectl("wait", f"job/{bug.id}", "--for=jsonpath={.status.conditions[0].reason}=PodFailurePolicy")
    cluster.kubectl("delete", "job", bug.id)
    assert bug.status()["incidents"] == status["incidents"]

    status = single.wait()
    assert (status["status"], status["steps"], status["requeues"]) == ("finished", 720, 1), single.logs()
    assert [each["step"] for each in status["resumes"]] == [saved["step"]]
    wait_until(lambda: bug.id not in json.dumps(own_objects(cluster)) or time.sleep(0.5), "all of it has gone")


def check_tools(cluster, jobs, project, job):
    workers = jobs.json(job)["workers"]
    assert [(each["rank"], each["host_limit_bytes"]) for each in workers] == [(0, 2 << 30), (1, 2 << 30)]
    assert all(50 << 20 < each["host_bytes"] < 2 << 30 for each in workers)
    assert jobs.call("stack", job).stdout.count('train.py", line') >= 2
    peer = (
        f"import os, socket; print(socket.gethostname(), os.getcwd(), socket.gethostbyname('{job}-0.{job}')); exit(7)"
    )
    said = jobs.call("shell", job, "--node=1", "--", "python3", "-c", peer, code=7).stdout
    first = cluster.kubectl("get", "pod", cluster.pods(job)[0], "--output=jsonpath={.status.podIP}")
    assert said == f"{job}-1 {project.path} {first}\n"
    assert "its pods are 0 and 1" in jobs.call("shell", job, "--node=2", code=2).stderr


def test_two_pods_are_evicted_and_suspended_and_end_as_an_undisturbed_run(cluster, jobs, project, on, s3):
    bucket = s3.new_bucket({f"numbers/{number}": b"%d" % number for number in range(3)})
    data = [f"--stage=s3://{bucket}/numbers", f"--mirror=s3://{bucket}/run"]
    job = jobs.submit(
        *on, "--pod-template=torch.yaml", "--nodes=2", "--memory=2G", "--resume", *data, project.write(DDP)
    )
    following = project.start([*RELIGHT, "job", "logs", "--follow", job])
    jobs.wait(job, lambda status: len(status["workers"]) == 2 and status["steps"] >= 2)
    check_tools(cluster, jobs, project, job)

    (first, second), seen_at = cluster.pods(job), jobs.json(job)["steps"]
    cluster.evict(second)
    assert "Pod 1 is being evicted" in relight.Job(job).status()["reason"]
    evicted_at = jobs.wait(job, lambda status: status["resumes"])["resumes"][0]["step"]
    assert evicted_at >= seen_at
    jobs.wait_for_step(job, evicted_at + 2)
    assert cluster.pods(job)[0] == first

    cluster.suspend(job, True)
    status = jobs.wait(job, lambda status: not status["nodes"] and status["status"] == "queued")
    suspended_at = status["checkpoint"]["step"]
    assert ("is suspended" in status["reason"], "lost a pod" in status["reason"]) == (True, True)
    assert status["steps"] == suspended_at
    (project.path / "hurry").touch()
    cluster.suspend(job, False)

    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [project.start([sys.executable, "train.py"], env=group | {"RANK": rank}) for rank in "01"]
    undisturbed = last_weights("".join(project.finish(each).stdout for each in ranks))
    status = jobs.wait_for_end(job, "finished")
    log = project.finish(following).stdout
    assert (len(undisturbed), last_weights(log), log.count("ends with weights")) == (1, undisturbed, 2)
    assert [each["step"] for each in status["resumes"]] == [evicted_at, suspended_at]
    assert (status["steps"], status["requeues"], status["incidents"]) == (360, 2, [])
    assert (log.count("3 downloaded"), status["mirror"]["step"] >= suspended_at) == (1, True)
    assert "rank 0" not in jobs.call("logs", job, "--rank=1").stdout

    cluster.kubectl("wait", f"job/{job}", "--for=condition=Complete")
    assert json.loads(from_afar(jobs, "status", job, "--json").stdout)["steps"] == 360
    assert last_weights(from_afar(jobs, "logs", "--follow", job).stdout) == undisturbed
    with tarfile.open(project.relight("bundle", job).stdout.splitlines()[0]) as archive:
        members = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
    assert "completionMode: Indexed" in members["jobs/1/job.yaml"]
    assert f"On {job}-1:" in members["jobs/1/doctor-1.txt"]
    assert SECRET not in "".join(members.values()) + cluster.kubectl("get", "jobs,pods", "--output=json")
