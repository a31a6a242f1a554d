"""``defaults``: target keys that are written once, for every target."""

from msgspec import inspect

from servedby.config import document
from servedby.config.document import YamlValue
from servedby.config.schema import Target

# A target that names its key in one way takes neither way from the defaults.
_KEY_SOURCES = {"api_key_env", "api_key_file"}


def apply_defaults(root: YamlValue, parsers: document.Parsers) -> dict[str, str]:
    """Merge the document's defaults into its targets, and return ``Config.defaults``."""
    sections = root.entries()
    if (defaults := sections.pop("defaults", None)) is None:
        return {}
    document.check_part(defaults, inspect.type_info(Target), parsers)

    places: dict[str, str] = {}
    for target in sections["targets"].items() if "targets" in sections else ():
        own = target.entries()
        replaced = _KEY_SOURCES if _KEY_SOURCES & own.keys() else set()
        shared = {key: value for key, value in defaults.entries().items() if key not in replaced}

        places |= {f"{target.key}.{key}": value.key for key, value in shared.items() if key not in own}
        target.content = _merged(shared, own)
    return places


def _merged(shared: dict[str, YamlValue], own: dict[str, YamlValue]) -> dict[str, YamlValue]:
    """Sections merge key by key. Anything else that the target gives, null too, replaces the default."""
    merged = shared | own
    for key in shared.keys() & own.keys():
        default, given = shared[key].content, own[key]
        if isinstance(default, dict) and (isinstance(given.content, dict) or given.is_blank):
            merged[key] = YamlValue(_merged(default, given.entries()), given.node, given.key)
    return merged
