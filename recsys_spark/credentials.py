"""Removes passwords and access keys from all text that is printed or stored."""

import re
from typing import Any
from urllib.parse import unquote

from recsys_spark.errors import UserError

SECRET_KEY_PATTERN = (
    r"secret|passw|pwd|token|credential|sig\b|signature"
    r"|(?:access|account|encryption|private|api).?key"
)
# An S3 secret key may contain a slash. In other schemes, digits followed by a slash are a port.
URI_CREDENTIALS_PATTERN = (
    r"(?P<scheme>(?P<s3>s3a?)|[\w+]+)://(?P<user>[^\s/:@]*):(?(s3)|(?!\d+/))"
    r"(?P<password>(?(s3)\S*?|\S*))@(?P<host>[^\s/@]+)"
)


def redact_secrets(text: str) -> str:
    """
    >>> redact_secrets("--set fs.s3a.secret.key=abc at https://me:p@ss/w@host/x?token=1")
    '--set fs.s3a.secret.key=*** at https://***@host/x?token=***'
    """
    text = re.sub(URI_CREDENTIALS_PATTERN, r"\g<scheme>://***@\g<host>", text)
    return re.sub(rf"(?i)((?:{SECRET_KEY_PATTERN})[\w.-]*[=:])[^\s&]+", r"\1***", text)


def extract_uri_credentials(value: Any, spark_options: dict[str, str | bool]) -> Any:
    """Return `value` without the credentials of its s3a://KEY:SECRET@bucket URIs.

    The credentials are added to `spark_options`. Dicts and lists are processed recursively.
    """
    if isinstance(value, dict):
        return {key: extract_uri_credentials(item, spark_options) for key, item in value.items()}
    if isinstance(value, list):
        return [extract_uri_credentials(item, spark_options) for item in value]
    if not isinstance(value, str) or not (match := re.match(URI_CREDENTIALS_PATTERN, value)):
        return value
    if match["scheme"] != "s3a":
        raise UserError(
            f"{redact_secrets(value)} contains a password. Pass it in a spark.hadoop setting."
        )
    for key, group_name in (("access.key", "user"), ("secret.key", "password")):
        spark_options[f"spark.hadoop.fs.s3a.bucket.{match['host']}.{key}"] = unquote(
            match[group_name]
        )
    return f"s3a://{match['host']}{value[match.end() :]}"
