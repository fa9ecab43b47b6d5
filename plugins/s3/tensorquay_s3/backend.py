"""The S3 backend."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from email.utils import parsedate_to_datetime
from typing import Any

from tensorquay_fs import errors
from tensorquay_fs.backend import Ability, OpenUpload, Reader, Stat, Stream, Upload
from tensorquay_fs.remote import options
from tensorquay_fs.remote.buckets import (
    BucketBackend,
    bucket_and_key,
    bucket_and_prefix,
    nanoseconds,
)
from tensorquay_fs.transfer.parallel import parallel_map, split
from tensorquay_fs.transfer.retry import best_effort, persistently
from tensorquay_fs.transfer.upload import part_size
from tensorquay_s3 import failures, listing
from tensorquay_s3.client import Client
from tensorquay_s3.objects import S3Reader, S3Upload, address, copy_source, get_range, outcome
from tensorquay_s3.settings import ENVIRONMENT, Settings

_NOT_IN_XML = re.compile("[\0-\x1f\ufffe\uffff]")


class S3Backend(BucketBackend):
    """Takes the fields of `Settings` as its options."""

    contract_version = 1
    environment = ENVIRONMENT
    abilities = (
        Ability.PARALLEL_PARTS
        | Ability.ATOMIC_COMMIT
        | Ability.PINNED_READS
        | Ability.MKDIR
        | Ability.COPY
        | Ability.COPY_PARTS
        | Ability.RECURSIVE_LIST
        | Ability.LIST_UPLOADS
    )

    def __init__(self, **given: Any) -> None:
        self.settings = options.parse(Settings, "S3", given)
        self.limits = self.settings.limits()
        if self.settings.conditional_writes:
            self.abilities |= Ability.CREATE_IF_ABSENT | Ability.REPLACE_IF_UNCHANGED
        self._client = Client(self.settings)
        self._is_minio = False

    def head(self, path: str) -> Stat:
        try:
            head = self._client.call("head_object", **address(path))
        except (errors.PermissionDeniedError, errors.InvalidArgumentError):
            self._look_closer(path)
            head = self._client.call("head_object", **address(path))
        modified = nanoseconds(head["LastModified"])
        return Stat(path, head["ContentLength"], modified, False, head["ETag"])

    def scan(self, bucket: str, prefix: str, *, recursive: bool, page: int) -> Iterator[Stat]:
        request = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": page}
        if not recursive:
            request["Delimiter"] = "/"
        return listing.scan(self._client, request)

    def buckets(self) -> Iterator[str]:
        return (bucket["Name"] for bucket in self._client.call("list_buckets")["Buckets"])

    def open(self, path: str) -> Reader:
        return S3Reader(self._client, self.head(path))

    def open_start(self, path: str, size: int) -> tuple[Reader, Stream | None]:
        try:
            reply = get_range(self._client, path, 0, size)
        except (errors.OutOfRangeError, errors.PermissionDeniedError):
            # An empty object has no range, and a missing one may be reported as forbidden.
            return self.open(path), None
        total = reply.file_size(0)
        modified = nanoseconds(parsedate_to_datetime(reply.headers["Last-Modified"]))
        return S3Reader(
            self._client, Stat(path, total, modified, False, reply.headers["ETag"])
        ), reply

    def create(self, path: str, size: int | None, expect: str | None) -> Upload:
        return S3Upload(self._client, path, size, expect)

    def delete(self, path: str) -> None:
        self._client.call("delete_object", **address(path))

    def marker(self, path: str) -> str | None:
        return f"{path}/" if "/" in path else None

    def delete_files(self, paths: Sequence[str]) -> None:
        batches: dict[str, Any] = {}
        for path in paths:
            if len(paths) == 1 or _NOT_IN_XML.search(path):
                self.delete(path)
            else:
                bucket, key = bucket_and_key(path)
                batches.setdefault(bucket, []).append({"Key": key})
        for bucket, keys in batches.items():
            request = {"Objects": keys, "Quiet": True}
            reply = self._client.call("delete_objects", Bucket=bucket, Delete=request)
            for failed in reply.get("Errors", ()):  # They come inside a 200.
                if (code := failed.get("Code", "")) != "NoSuchKey":
                    message = f"{failed.get('Key')!r}: {failed.get('Message')}"
                    raise failures.from_reply(200, code, message)

    def copy(self, source: Stat, target: str) -> None:
        limits = dataclasses.replace(self.limits, part_size=self.settings.copy_part_size)
        step = part_size(source.size, limits.max_part_size * limits.concurrency, limits)
        if source.size <= step:
            request = copy_source(source) | address(target) | self.settings.object_parameters()
            outcome(self._client.call("copy_object", **request).get("CopyObjectResult"))
            return
        upload, url = S3Upload(self._client, target, None, None), f"s3://{target}"

        def copy_part(span: range) -> None:
            persistently("copy to", url, upload.write_from, span.start // step, source, span)

        try:
            parallel_map(copy_part, split(source.size, step), limits.concurrency)
            persistently("copy to", url, upload.commit)
        except BaseException:
            with best_effort():
                persistently("abort", url, upload.abort)
            raise

    def list_uploads(self, path: str, prefix: str) -> Iterator[OpenUpload]:
        def is_wanted(upload: Any) -> bool:
            key: str = upload["Key"]
            return key.startswith(directory + prefix) and "/" not in key.removeprefix(directory)

        bucket, directory = bucket_and_prefix(path)
        found = [] if self._is_minio else self._uploads(bucket, directory + prefix)
        if self._is_minio:
            # It takes a prefix for a whole key and, given none, lists the uploads of all buckets.
            keys = {upload["Key"] for upload in self._uploads(bucket, "") if is_wanted(upload)}
            found = [upload for key in keys for upload in self._uploads(bucket, key)]
        for upload in filter(is_wanted, found):
            began = nanoseconds(upload["Initiated"])
            yield OpenUpload(f"{bucket}/{upload['Key']}", upload["UploadId"], began)

    def abort_upload(self, upload: OpenUpload) -> None:
        self._client.call("abort_multipart_upload", UploadId=upload.handle, **address(upload.path))

    def _uploads(self, bucket: str, prefix: str) -> Sequence[Any]:
        request, uploads = {"Bucket": bucket, "Prefix": prefix}, []
        while True:
            page = self._client.call("list_multipart_uploads", **request)
            self._is_minio |= page["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO"
            uploads += page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return uploads
            for name in ("KeyMarker", "UploadIdMarker"):
                if marker := page.get(f"Next{name}"):
                    request[name] = marker

    def _look_closer(self, path: str) -> None:
        """Raise what lay behind a refused HEAD, if a listing can tell.

        Its answer has no body to name the cause, such as an expired token. And S3 calls a missing
        key forbidden to a user who may list only certain prefixes.
        """
        bucket, key = bucket_and_key(path)
        try:
            first = next(self.scan(bucket, key, recursive=True, page=1), None)
        except errors.PermissionDeniedError:
            return
        if first is None or first.path != path:
            raise errors.NotFoundError("no such object")
