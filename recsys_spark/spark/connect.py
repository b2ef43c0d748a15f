"""Sessions on a Spark Connect server."""

import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from pyspark.sql import SparkSession

from recsys_spark.errors import UserError, require_extra
from recsys_spark.spark.options import REQUIRED_OPTIONS, select_modifiable_options
from recsys_spark.spark.shipping import ship_package

DEFAULT_PORT, CONNECT_TIMEOUT_SECONDS = 15002, 10


def require_connect_client() -> None:
    require_extra("connect", "grpc", "grpc_status", "zstandard")


def connect_to_server(url: str, user_options: Mapping[str, str]) -> SparkSession:
    """Start a session with the SQL and Hadoop options. The server has fixed all other options."""
    require_connect_client()
    _require_reachable(url)
    spark = SparkSession.builder.remote(url).getOrCreate()
    for key, value in select_modifiable_options(spark).items():
        if key in REQUIRED_OPTIONS or spark.conf.get(key, None) is None:
            spark.conf.set(key, value)
    for key, value in user_options.items():
        if key.startswith("spark.hadoop."):
            spark.conf.set(key.removeprefix("spark.hadoop."), value)
        elif spark.conf.isModifiable(key) and key not in REQUIRED_OPTIONS:
            spark.conf.set(key, value)
    ship_package(spark)
    return spark


def _require_reachable(url: str) -> None:
    """Fail at once, because the client would retry an unreachable server for ten minutes."""
    try:
        address = urlsplit(url)
        if address.scheme != "sc" or not address.hostname:
            raise ValueError
        host, port = address.hostname, address.port or DEFAULT_PORT
    except ValueError:
        raise UserError("--remote must have the form sc://HOST:PORT.") from None
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"Cannot connect to a Spark Connect server at {host}:{port}: {error}"
        ) from None
