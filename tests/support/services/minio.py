import io
import itertools
import json
import os
import shutil
import tarfile

import botocore.config
import botocore.exceptions
import botocore.session

from support.commands import CHECKOUT, wait_until
from support.services import free_port, start_daemon, unavailable

KEY, SECRET = "dummykey", "dummysecret"


class Minio:
    def __init__(self, folder, region=None):
        self._region = {"MINIO_REGION": region} if region else {}
        self._program = shutil.which("minio") or shutil.which("minio", path=CHECKOUT / "build/minio/bin")
        if not self._program:
            unavailable("MinIO is not installed")
        self._folder, self.port, self._numbers = folder, free_port(), itertools.count()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={})
        self.client = botocore.session.Session().create_client(
            "s3",
            region or "us-east-1",
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=config,
        )
        self.start()

    def start(self):
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        login = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        # A key of the server's own, so that it can encrypt as Amazon's KMS does.
        kms = {"MINIO_KMS_SECRET_KEY": "test-key:" + "A" * 43 + "="}
        command = [self._program, "server", "--address", f"127.0.0.1:{self.port}", self._folder / "data"]
        variables = {"PATH": os.environ["PATH"], "HOME": str(self._folder), **quiet, **login, **kms, **self._region}
        self._process = start_daemon(command, self._folder / "log", variables)
        wait_until(self._answers, "MinIO answers")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def new_bucket(self, objects=()):
        name = f"bucket-{next(self._numbers)}"
        self.client.create_bucket(Bucket=name)
        for key, content in dict(objects).items():
            self.client.put_object(Bucket=name, Key=key, Body=content)
        return name

    def put_many(self, bucket, objects):
        """In one request: MinIO unpacks an archive that is marked so."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for key, content in objects.items():
                entry = tarfile.TarInfo(key)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        unpack = {"snowball-auto-extract": "true"}
        self.client.put_object(Bucket=bucket, Key="all.tar", Body=packed.getvalue(), Metadata=unpack)

    def put_in_parts(self, bucket, key, parts, numbers=None):
        which = {"Bucket": bucket, "Key": key}
        which["UploadId"] = self.client.create_multipart_upload(**which)["UploadId"]
        done = [
            {"PartNumber": number, "ETag": self.client.upload_part(**which, PartNumber=number, Body=part)["ETag"]}
            for number, part in zip(numbers or itertools.count(1), parts, strict=False)
        ]
        self.client.complete_multipart_upload(**which, MultipartUpload={"Parts": done})

    def make_public(self, bucket, *, listed, keys=("*",), but=()):
        """Says what a client without credentials may do."""
        rules = [("Allow", "s3:GetObject", f"{bucket}/{key}") for key in keys]
        rules += [("Deny", "s3:GetObject", f"{bucket}/{key}") for key in but]
        rules += [("Allow", "s3:ListBucket", bucket)] * listed
        statements = [
            {"Effect": effect, "Principal": "*", "Action": action, "Resource": f"arn:aws:s3:::{resource}"}
            for effect, action, resource in rules
        ]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        self.client.put_bucket_policy(Bucket=bucket, Policy=policy)

    def keys(self, bucket):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            return self.client.list_buckets()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False
