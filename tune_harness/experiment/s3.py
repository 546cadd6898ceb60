"""An experiment on S3, which can neither rename nor append.

Each append to the journal is a numbered object that only one writer can create, which also shuts out a driver that
has been replaced. Now and then a copy of the whole journal spares readers from fetching every one.
"""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from tune_harness.errors import InputError
from tune_harness.experiment.storage import Storage

_SEGMENTS_BETWEEN_COPIES = 200


class S3Storage(Storage):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if "@" in url or parts.query:
            raise InputError(
                "An s3:// address holds only the bucket and the prefix. Give credentials as the AWS tools take them, "
                "such as AWS_ACCESS_KEY_ID, and another server as AWS_ENDPOINT_URL."
            )
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise InputError("s3:// needs the s3 extra: pip install '.[s3]' in the tune_harness directory.") from None
        self.location = url.rstrip("/")
        self._bucket, self._prefix = parts.netloc, parts.path.strip("/") + "/" if parts.path.strip("/") else ""
        self._client = boto3.client(
            "s3", config=Config(connect_timeout=5, max_pool_connections=32, retries={"mode": "standard"})
        )
        self._segment_count = 0
        self._journal = bytearray()

    def read(self, path: str) -> bytes:
        with self._convert_errors(path):
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + path)["Body"].read()

    def write(self, path: str, content: bytes, *, replace: bool = True) -> None:
        try:
            with self._convert_errors(path):
                if replace:
                    self._client.upload_fileobj(io.BytesIO(content), self._bucket, self._prefix + path)
                else:
                    self._client.put_object(Bucket=self._bucket, Key=self._prefix + path, Body=content, IfNoneMatch="*")
        except FileExistsError:
            # A retry after a lost answer collides with its own first attempt.
            if self.read(path) != content:
                raise

    def delete(self, path: str) -> None:
        keys = [item["Key"] for page in self._list_pages(f"{path}/") for item in page.get("Contents", [])]
        with self._convert_errors(path):
            for key in keys or [self._prefix + path]:
                self._client.delete_object(Bucket=self._bucket, Key=key)

    def list_directory(self, directory: str = "") -> list[str]:
        names = []
        for page in self._list_pages(f"{directory}/" if directory else "", Delimiter="/"):
            names += [item["Key"].rpartition("/")[2] for item in page.get("Contents", [])]
            names += [item["Prefix"].split("/")[-2] for item in page.get("CommonPrefixes", [])]
        return sorted(filter(None, names))

    def read_journal(self) -> bytes:
        copies = self.list_directory("journal-copies")
        segments = self.list_directory("journal")
        paths = [f"journal-copies/{name}" for name in copies[-1:]]
        paths += [f"journal/{name}" for name in segments if not copies or name > copies[-1]]
        with ThreadPoolExecutor(32) as pool:
            self._journal = bytearray(b"".join(pool.map(self.read, paths)))
        self._segment_count = int(segments[-1].partition(".")[0]) if segments else 0
        return bytes(self._journal)

    def append_journal(self, content: bytes) -> None:
        self.write(f"journal/{self._segment_count + 1:09d}.jsonl", content, replace=False)
        self._segment_count += 1
        self._journal += content
        if self._segment_count % _SEGMENTS_BETWEEN_COPIES == 0:
            self._copy_journal()

    def truncate_journal(self, length: int) -> None:
        del self._journal[length:]
        self._copy_journal()

    def _copy_journal(self) -> None:
        self.write(f"journal-copies/{self._segment_count:09d}.jsonl", bytes(self._journal))
        # A reader may just have listed the one before.
        for name in self.list_directory("journal-copies")[:-2]:
            self.delete(f"journal-copies/{name}")

    def _list_pages(self, prefix: str, **options: str) -> list[dict[str, Any]]:
        with self._convert_errors(prefix):
            paginator = self._client.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix, **options))

    @contextmanager
    def _convert_errors(self, path: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        error_classes = {
            "NoSuchKey": FileNotFoundError,
            "PreconditionFailed": FileExistsError,
            "ConditionalRequestConflict": FileExistsError,
        }
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            code = error.response["Error"]["Code"] if isinstance(error, ClientError) else ""
            raise error_classes.get(code, OSError)(f"{self.location}/{path}: {error}") from None
