"""The declarations of labels, and of the targets that models learn from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from recsys_spark.config import Declarations, LabelSettings, parse_duration


@dataclass(frozen=True)
class Label:
    """A column of the samples: the outcome of each display within `window_us` after it.

    `match` is what the outcome must share with the display, besides the user. A dwell label that
    the log does not record is the rest of the session, and has no fixed window.
    """

    name: str
    event: str  # "click", "order", "dwell", or another value of `event_type`
    window_us: int
    match: Literal["ad", "product", "user"]
    column: str | None = None  # the label is the sum of this column over the matching events


@dataclass(frozen=True)
class Target:
    """An outcome that a model predicts: a probability, an expected sum, or else a duration."""

    name: str
    label: str
    prediction: str
    binary: bool
    title: str
    is_sum: bool = False

    @property
    def learnable(self) -> str:
        """The boolean column of the samples: whether the label window closed within the split."""
        return f"learn_{self.name}"


def define_labels(settings: LabelSettings, declarations: Declarations) -> list[Label]:
    order_match: Literal["product", "user"] = "product" if settings.own_product_orders else "user"
    return [
        Label("label_click", "click", settings.click_window, "ad"),
        Label("label_order_24h", "order", settings.order_window, order_match),
        Label("label_order_7d", "order", settings.long_order_window, order_match),
        Label("label_dwell_sec", "dwell", settings.click_window, "user"),
        *(
            Label(f"label_{name}", item.event, parse_duration(item.window), item.match, item.column)
            for name, item in declarations.targets.items()
        ),
    ]


LABEL_NAMES = tuple(label.name for label in define_labels(LabelSettings(), Declarations()))
CLICK_TARGET = Target("ctr", "label_click", "p_ctr", binary=True, title="Clicks")
DEFAULT_TARGETS = (
    CLICK_TARGET,
    Target("order", "label_order_24h", "p_order", binary=True, title="Orders"),
    Target("dwell", "label_dwell_sec", "pred_dwell_sec", binary=False, title="Dwell"),
)


def define_targets(declarations: Declarations) -> tuple[Target, ...]:
    declared_targets = (
        Target(
            name,
            f"label_{name}",
            f"pred_{name}" if item.column else f"p_{name}",
            binary=not item.column,
            title=name.replace("_", " ").capitalize(),
            is_sum=bool(item.column),
        )
        for name, item in declarations.targets.items()
    )
    return (*DEFAULT_TARGETS, *declared_targets)


def list_outcome_columns(targets: Iterable[Target]) -> list[str]:
    """Return the columns of the samples that select and label the training rows of `targets`."""
    return list(dict.fromkeys(["split", *(*(item.label, item.learnable) for item in targets)]))
