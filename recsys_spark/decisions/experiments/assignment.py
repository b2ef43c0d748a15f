from collections.abc import Mapping
from itertools import accumulate

from pyspark.sql import Column
from pyspark.sql import functions as F

HEX_DIGITS = 13  # 52 bits, which a double represents exactly


def assign_arm(user_id: Column, experiment: str, arms: Mapping[str, float]) -> Column:
    """Assign an arm by the SHA-256 of `<experiment>:<user_id>`, reproducible in any language.

    The arms are adjacent intervals of [0, 1), so moving one boundary reassigns only the users
    between its old and new values.
    """
    digest = F.sha2(F.concat(F.lit(f"{experiment}:"), user_id), 256)
    unit_hash = F.conv(F.substring(digest, 1, HEX_DIGITS), 16, 10).cast("double") / 16**HEX_DIGITS
    *boundaries, total = accumulate(arms.values())
    arm_index = sum(
        ((unit_hash >= boundary / total).cast("int") for boundary in boundaries), F.lit(0)
    )
    return F.array(*map(F.lit, arms))[arm_index]
