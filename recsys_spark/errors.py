import difflib
import re
from collections.abc import Iterable
from importlib.util import find_spec


class UserError(Exception):
    """Invalid input or usage. The message gives the cause and a fix; no traceback is printed."""


class ModelRejectedError(Exception):
    """A new model failed the promotion gate, and was not published."""


def extract_causes(error: Exception) -> list[str]:
    """Return the Java and Python exception lines in a Spark error message, root cause last."""
    return re.findall(r"^(?:Caused by: |: )?([\w.$]*(?:Error|Exception)\b.*)", str(error), re.M)


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint with the closest match of `name` in `valid_names`, or else with all of them."""
    choices = list(valid_names)
    matches = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."


def create_missing_extra_error(module: str, extra: str, alternative_hint: str = "") -> UserError:
    install_hint = (
        f"{module} is required. In recsys-spark's checkout, run: pip install '.[{extra}]'"
    )
    return UserError(f"{install_hint}\n{alternative_hint}".strip())


def require_extra(extra: str, *modules: str) -> None:
    """Check that the top-level `modules` are installed, without the cost of importing them."""
    for module in modules:
        if find_spec(module) is None:
            raise create_missing_extra_error(module, extra)
