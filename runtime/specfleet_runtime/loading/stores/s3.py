"""A checkpoint under a prefix of an S3 bucket: s3://BUCKET/FOLDER.

A bucket has no commits, so we make one: a digest of the names, sizes and ETags of the checkpoint's files.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
)

from specfleet_runtime.loading.stores.interface import (
    CHUNK_BYTES,
    TIMEOUT_SECONDS,
    Blob,
    Listing,
    StoreRefusal,
    StoreUnavailable,
    is_loadable,
)

S3Object = dict[str, Any]  # An object, one of its versions or a delete marker, as the API lists it.

COMMIT_LENGTH = 40
UNVERSIONED = "null"  # The version id of an object that was written while its bucket kept no versions.
TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class S3Store:
    def __init__(self, location: str) -> None:
        self._bucket, _, folder = location.partition("/")
        self._prefix = f"{folder.rstrip('/')}/" if folder else ""
        self._is_anonymous = False

        config = Config(connect_timeout=TIMEOUT_SECONDS, read_timeout=TIMEOUT_SECONDS, retries={"mode": "standard"})
        with self._explained_errors():
            session = boto3.Session()
            self._is_anonymous = session.get_credentials() is None
            if self._is_anonymous:  # The bucket may be public.
                config = config.merge(Config(signature_version=UNSIGNED))
            self._client = session.client("s3", config=config)

    def resolve(self, revision: str | None) -> Listing:
        with self._explained_errors():
            objects = self._list_objects("list_objects_v2", "Contents")
        if revision is not None and revision != self._commit_of(objects):
            objects = self._objects_at(revision, current_commit=self._commit_of(objects))
        if not objects:
            raise StoreRefusal("was not found: that folder of the bucket holds no config.json, tokenizer or weights")
        return Listing(self._commit_of(objects), [self._blob(item) for item in objects])

    def _list_objects(self, operation: str, *fields: str) -> list[S3Object]:
        """Subfolders are left out, since a training run keeps its earlier checkpoints there."""
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
        items = (item for page in pages for field in fields for item in page.get(field, ()))
        return [item for item in items if is_loadable(self._name_of(item))]

    def _objects_at(self, commit: str, current_commit: str) -> list[S3Object]:
        """Finds the files as they once were, by undoing a versioned bucket's changes from the newest back."""
        advice = f"Put the files back as they were, or deploy today's with the revision {current_commit!r}"
        try:
            with self._explained_errors():
                versions = self._list_objects("list_object_versions", "Versions", "DeleteMarkers")
        except StoreRefusal as refusal:
            raise StoreRefusal(
                f"is not at revision {commit!r}, and s3:ListBucketVersions is denied. {advice}"
            ) from refusal

        # Times are in whole seconds, so a state that lasted less than one may be missed.
        # For one key, the sort keeps the API's own order, which is the newest first.
        versions.sort(key=lambda version: (version["LastModified"], version["IsLatest"]), reverse=True)
        versions_by_key = defaultdict(list)
        for version in versions:
            versions_by_key[version["Key"]].append(version)

        for newest in versions:
            latest = [remaining[0] for remaining in versions_by_key.values() if remaining]
            objects = [version for version in latest if "Size" in version]  # A delete marker has no size.
            if self._commit_of(objects) == commit:
                return objects
            versions_by_key[newest["Key"]].pop(0)
        raise StoreRefusal(f"is not at revision {commit!r}, and the bucket has kept no such version. {advice}")

    def _name_of(self, item: S3Object) -> str:
        return str(item["Key"]).removeprefix(self._prefix)

    def _identity_of(self, item: S3Object) -> tuple[str, int, str]:
        return self._name_of(item), item["Size"], item["ETag"].strip('"')

    def _commit_of(self, objects: list[S3Object]) -> str:
        return _digest(sorted(map(self._identity_of, objects)))[:COMMIT_LENGTH]

    def _blob(self, item: S3Object) -> Blob:
        return Blob(self._name_of(item), item["Size"], _digest(self._identity_of(item)), partial(self._read, item))

    def _read(self, item: S3Object, offset: int) -> Iterator[bytes]:
        request = {"Bucket": self._bucket, "Key": item["Key"], "Range": f"bytes={offset}-"}
        if "VersionId" in item:
            request["VersionId"] = item["VersionId"]
        if item.get("VersionId", UNVERSIONED) == UNVERSIONED:
            # A file that is overwritten during its download must not end up as half of each.
            request["IfMatch"] = item["ETag"]
        with self._explained_errors(), closing(self._client.get_object(**request)["Body"]) as body:
            yield from body.iter_chunks(CHUNK_BYTES)

    @contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            raise self._explain_response(error) from error
        except (ParamValidationError, PartialCredentialsError, ProfileNotFound, ValueError) as error:
            raise StoreRefusal(f"cannot be asked for: {' '.join(str(error).split())}") from error
        except BotoCoreError as error:
            raise StoreUnavailable(str(error)) from error

    def _explain_response(self, error: ClientError) -> Exception:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code", status)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in TRANSIENT_STATUSES:
            return StoreUnavailable(f"the store answered {code}")
        if status == HTTPStatus.PRECONDITION_FAILED or code == "NoSuchKey":
            return StoreUnavailable("a file was changed during its download")
        if status == HTTPStatus.NOT_FOUND:
            return StoreRefusal(f"was not found: the store answered {code}")
        if self._is_anonymous:
            return StoreRefusal(f"is not public ({code}), and no AWS credentials were found")
        return StoreRefusal(f"cannot be read with these credentials ({code}): they need s3:ListBucket and s3:GetObject")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
