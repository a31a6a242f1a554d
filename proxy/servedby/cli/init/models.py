"""Which of an upstream's models to audit."""

import re
from collections.abc import Sequence

import typer
from msgspec.structs import replace
from rich.cells import cell_len, set_cell_size

from servedby.bank.bank import BankIndex
from servedby.cli.shared.terminal import err, print_note
from servedby.config.schema import Config, Target, Upstream
from servedby.config.values import suggestion
from servedby.dialects.base import Api
from servedby.dialects.model_names import LONGEST_NAME, is_agent
from servedby.errors import UserError
from servedby.probes.sender import Sender

MOST_UNLISTED_SHOWN = 40  # Routers list hundreds. Any of them can still be picked by name.

# Lists of models don't say what each is for, so the name decides.
_NOT_FOR_CHAT = re.compile(
    r"embed|rerank|similarity|minilm|moderation|whisper|transcri|realtime|turbo-instruct|^blindtest/"
    r"|dall-?e|diffusion|midjourney|cogv|ideogram|recraft|seedream|seedance|hailuo"
    r"|(?<![a-z])(?:tts|stt|asr|speech|voice|audio|music|lyria|suno|bge|gte|e5|voyage|clip|ocr|guard|aqa"
    r"|image|imagen|imagine|mj|flux|sdxl|video|sora|veo|kling|[ti]2[vi]|ada|davinci|babbage)(?![a-z])"
)

# A router lists these beside the plain model. They add a search, or choose another host or queue for it.
_VARIANT = re.compile(r":(?:free|nitro|floor|exacto|extended|thinking|beta|batch|flex)\b", re.IGNORECASE)


async def list_models(upstream: Upstream, apis: Sequence[Api]) -> tuple[list[str], Api]:
    """The models, and the dialect in which the upstream listed them."""
    config, causes = Config(upstreams={"main": upstream}), []
    for api in apis:
        async with Sender.for_target(config, Target(model="", upstream="main", api=api)) as sender:
            try:
                return await sender.list_models(), api
            except UserError as error:
                causes.append(str(error))

    key_advice = "" if upstream.has_key else " No key was sent; name its variable with --api-key-env."
    raise UserError(
        f"the upstream's models could not be listed: {causes[0].rstrip('.')}.{key_advice} "
        "If it has no list, name each model with --model"
    )


def choose_models(listed: Sequence[str], bank: BankIndex, *, take_all: bool) -> list[str]:
    known = [name for name in listed if bank.resolve(name).model and not _is_variant(name)]
    others = [name for name in listed if name not in known and not _NOT_FOR_CHAT.search(name.lower())]
    others.sort(key=lambda name: (_is_variant(name), not bank.resolve(name).candidates))
    if not known and not others:
        raise UserError("the upstream lists no model that chats; name one with --model")

    shown = known + others[:MOST_UNLISTED_SHOWN]
    width = max(map(cell_len, ["Model", *shown]))
    print_note(f"     {'Model':<{width}}  The bank's name for it")
    for number, name in enumerate(shown, start=1):
        resolution = bank.resolve(name)
        status = resolution.model or "; ".join(filter(None, ("not in the bank", resolution.hint)))
        variant = "; a variant, taken only if you pick it" if _is_variant(name) else ""
        print_note(f"{number:>3}  {set_cell_size(name, width)}  {status}{variant}")
    if hidden := len(others) - len(shown) + len(known):
        err.print(f"     and {hidden} more, which you can pick by name")

    if take_all and not known:
        raise UserError(
            "the bank has none of these models. Leave out --yes to pick some, and watch their drift"
        )
    while not take_all:
        usual = "; Enter takes all that the bank has" if known else ""
        answer = typer.prompt(
            f"Models to audit (as in 1,3-5, or names{usual})", "", show_default=False, err=True
        )
        try:
            if picked := _picked(answer, shown, listed) or known:
                return picked
        except ValueError as error:
            print_note(str(error))
    return known


def target_for(name: str, bank: BankIndex) -> Target:
    """With the bank's effort, at which its answers and its token counts were taken."""
    if not (0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise UserError(f"--model: a name is 1 to {LONGEST_NAME} printable characters")

    target = Target(model=name, expect=bank.resolve(name).model)
    return replace(target, reasoning_effort=bank.probe_effort(target))


def _is_variant(name: str) -> bool:
    return is_agent(name) or bool(_VARIANT.search(name))


def _picked(answer: str, shown: Sequence[str], listed: Sequence[str]) -> list[str]:
    picked: list[str] = []
    for word in re.sub(r"(?<=\d) +- *(?=\d)", "-", answer).replace(",", " ").split():
        if word in listed or word == "all":
            picked += [word] if word in listed else shown
        elif span := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word):
            first, last = int(span[1]), int(span[2] or span[1])
            if not 1 <= first <= last <= len(shown):
                raise ValueError(f"{word} is not between 1 and {len(shown)}")
            picked += shown[first - 1 : last]
        else:
            raise ValueError(f"the upstream lists no {word!r}; {suggestion(word, listed)}")
    return picked
