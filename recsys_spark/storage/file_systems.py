"""Resolves a URI to an Arrow file system. S3 is configured with the keys of Hadoop's connector."""

import os
import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
from pyarrow import fs

from recsys_spark.errors import UserError

S3_SCHEMES = ("s3", "s3a")
# For each credential argument of Arrow, the key of Hadoop's connector and the environment variable.
CREDENTIAL_SOURCES = {
    "access_key": ("access.key", "AWS_ACCESS_KEY_ID"),
    "secret_key": ("secret.key", "AWS_SECRET_ACCESS_KEY"),
    "session_token": ("session.token", "AWS_SESSION_TOKEN"),
}

_hadoop_options: dict[str, str] = {}


def configure_file_systems(spark_options: Mapping[str, str | bool]) -> None:
    """Use the `spark.hadoop.` entries of `spark_options`, and Hadoop's core-site.xml."""
    _hadoop_options.clear()
    for variable in ("HADOOP_CONF_DIR", "SPARK_CONF_DIR"):
        if (
            variable in os.environ
            and (site := Path(os.environ[variable], "core-site.xml")).exists()
        ):
            for entry in ElementTree.parse(site).iter("property"):
                _hadoop_options[entry.findtext("name", "")] = entry.findtext("value", "").strip()
    for key, value in spark_options.items():
        _hadoop_options[key.removeprefix("spark.hadoop.")] = str(value)
    _create_file_system.cache_clear()


def get_file_system(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `uri`, and the path within it. `uri` is not percent-encoded."""
    scheme, _, location = uri.partition(":")
    authority = location[2:].partition("/")[0] if location.startswith("//") else ""
    path = location.removeprefix(f"//{authority}").rstrip("/")
    file_system, root = _create_file_system(scheme, authority)
    return file_system, f"{root.rstrip('/')}{path}" or "/"


@cache
def _create_file_system(scheme: str, authority: str) -> tuple[fs.FileSystem, str]:
    if scheme in S3_SCHEMES:
        return _create_s3_file_system(authority), authority
    try:
        file_system, root = fs.FileSystem.from_uri(f"{scheme}://{authority}/")
    except (pa.ArrowException, OSError) as error:
        hint = " HDFS needs libhdfs, which HADOOP_HOME locates." if scheme == "hdfs" else ""
        raise UserError(f"Cannot open {scheme}://{authority}: {error}.{hint}") from error
    return file_system, root


def _create_s3_file_system(bucket: str) -> fs.FileSystem:
    get_option = partial(_get_s3_option, bucket)
    encryption = get_option("encryption.algorithm") or get_option(
        "server-side-encryption-algorithm"
    )
    if encryption not in ("", "AES256"):  # S3 applies AES256 by default
        raise UserError(
            f"Files cannot be written with the S3 encryption setting {encryption}. Make it the "
            f"default encryption of the bucket {bucket}, and unset it for this job."
        )
    endpoint = get_option("endpoint")
    region = get_option("endpoint.region") or os.environ.get("AWS_REGION")
    if not region and endpoint:
        match = re.search(r"s3[.-]([a-z]{2}-[a-z-]+\d)", endpoint)
        region = match[1] if match else None if "amazonaws.com" in endpoint else "us-east-1"
    return fs.S3FileSystem(
        **_get_s3_credentials(bucket),
        endpoint_override=endpoint or None,
        region=region or fs.resolve_s3_region(bucket),
        scheme="http" if get_option("connection.ssl.enabled").lower() == "false" else "https",
        force_virtual_addressing=get_option("path.style.access").lower() != "true",
    )


def _get_s3_credentials(bucket: str) -> dict[str, str | bool | None]:
    """Keys are passed explicitly, because executors do not have the driver's environment."""
    providers = _get_s3_option(bucket, "aws.credentials.provider")
    keys = {name: _get_s3_option(bucket, key) for name, (key, _) in CREDENTIAL_SOURCES.items()}
    if "AssumedRole" in providers:
        if keys["access_key"]:
            raise UserError(
                "An S3 role cannot be assumed with keys from the settings. Put the keys in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, on the executors too."
            )
        return {"role_arn": _get_s3_option(bucket, "assumed.role.arn")}
    if not keys["access_key"]:
        keys = {name: os.environ.get(key, "") for name, (_, key) in CREDENTIAL_SOURCES.items()}
    if "Anonymous" in providers and not ("," in providers and keys["access_key"]):
        return {"anonymous": True}
    return {name: value or None for name, value in keys.items()}


def _get_s3_option(bucket: str, key: str) -> str:
    """Return the bucket's own value or else the general one, with `${env.NAME}` expanded."""
    general_value = _hadoop_options.get(f"fs.s3a.{key}", "")
    value = _hadoop_options.get(f"fs.s3a.bucket.{bucket}.{key}", general_value)
    return re.sub(r"\$\{env\.(\w+)\}", lambda match: os.environ.get(match[1], ""), value)
