"""English and Persian captions. The text determines an ad's topic and part of its click bias."""

from typing import NamedTuple

import numpy as np


class Topic(NamedTuple):
    category: str
    english: tuple[str, ...]
    persian: tuple[str, ...]


class Template(NamedTuple):
    lift: float
    english: str
    persian: str


# Each category has two topics, so a caption has more information than the product table.
TOPICS = (
    Topic(
        "electronics", ("smartphones", "phone cases", "phone chargers"), ("گوشی هوشمند", "قاب گوشی")
    ),
    Topic(
        "electronics",
        ("video games", "game consoles", "gaming mice"),
        ("بازی ویدیویی", "کنسول بازی"),
    ),
    Topic(
        "fashion", ("running shoes", "trail shoes", "running shirts"), ("کفش ورزشی", "لباس ورزشی")
    ),
    Topic(
        "fashion", ("gold rings", "gold necklaces", "silver rings"), ("انگشتر طلا", "گردنبند طلا")
    ),
    Topic("food", ("fresh coffee", "coffee beans", "iced coffee"), ("قهوه تازه", "دانه قهوه")),
    Topic(
        "food",
        ("family pizza", "pizza and pasta", "spicy pizza"),
        ("پیتزا خانواده", "پیتزا و پاستا"),
    ),
    Topic("leisure", ("flight tickets", "flights and hotels"), ("بلیط هواپیما", "بلیط و هتل")),
    Topic(
        "leisure", ("new books", "audio books", "children's books"), ("کتاب‌های تازه", "کتاب صوتی")
    ),
)
TEMPLATES = (
    Template(0.5, "Free delivery on {}", "ارسال رایگان {}"),
    Template(0.35, "Half price today: {}", "۵۰٪ تخفیف امروز برای {}"),
    Template(0.0, "Discover our {}", "معرفی {}"),
    Template(-0.25, "Browse the catalogue of {}", "فهرست کامل {}"),
    Template(-0.5, "Sign up for news about {}", "عضویت در خبرنامه {}"),
)
PERSIAN_FRACTION = 0.3


def generate_caption(topic: int, template: int, rng: np.random.Generator) -> str:
    if rng.random() < PERSIAN_FRACTION:
        return TEMPLATES[template].persian.format(rng.choice(TOPICS[topic].persian))
    return TEMPLATES[template].english.format(rng.choice(TOPICS[topic].english))
