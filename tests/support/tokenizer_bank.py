"""Tokenizer banks for tests, in the published format, built from any functions that count tokens."""

WRAPPER = {"prefix": "Reply with one word. The text is: <<", "suffix": ">> That is all."}

TEXTS = [
    "The committee's unanimously counterrevolutionary reinterpretation",
    "3141592653589793 2,718,281.828 1999-12-31",
    "def parse_line(self, raw_bytes):\n        return raw_bytes[1:-1]",
    "今天的天气很好，我们去公园散步吧。",  # noqa: RUF001
    "東京から大阪まで新幹線で行きます",
    "Быстрая коричневая лиса прыгает",
    "Donaudampfschifffahrtsgesellschaft für Übergrößen",
    "مرحبا بكم في المكتبة الوطنية",
    "오늘 저녁에 도서관에서 만나요",
    "🙂🚀🎉 🧪🧪",
    "a" + " " * 24 + "b\t\t\tc",
    "https://example.com/a/b?query=value&page=2",
    "SHOUTING IN CAPITALS AndCamelCaseWords",
    "नमस्ते दुनिया यह एक परीक्षण है",
    "=====-----*****/////",
    "∑ x² ≤ ∞ → λ",
]


def tokenizer_bank(counters, api_models=()):
    """``counters`` maps a class's id to a function from a text to its number of tokens."""

    def added(count, text):
        return count(WRAPPER["prefix"] + text + WRAPPER["suffix"]) - count(
            WRAPPER["prefix"] + WRAPPER["suffix"]
        )

    return {
        "schema": "tokenizer-bank-v1",
        "wrapper": WRAPPER,
        "probes": [{"id": f"p{index}", "category": "text", "text": text} for index, text in enumerate(TEXTS)],
        "classes": [
            {
                "id": name,
                "lab": "test",
                "lab_name": "Test",
                "series": name,
                "members": [name],
                "aliases": [f"^{name}$"],
                "counts": [added(count, text) for text in TEXTS],
            }
            for name, count in counters.items()
        ],
        "api_models": list(api_models),
    }


TOY_COUNTERS = {
    "bytes": lambda text: len(text.encode()),
    "thirds": lambda text: len(text.encode()) // 3,
    "words": lambda text: len(text.split()),
}
