"""An app on LiteLLM's router. For each line that it reads, it asks twice, and prints who answered."""

import asyncio
import json
import os
import sys
from pathlib import Path

import yaml


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"{host} is not loopback")


async def main():
    import litellm

    litellm.suppress_debug_info = True
    recipe = yaml.safe_load(Path(__file__).with_name("litellm.yaml").read_text().replace(*sys.argv[1:]))
    router = litellm.Router(recipe["model_list"], **recipe["router_settings"])
    question = {"model": "flagship", "messages": [{"role": "user", "content": "Hello"}]}

    while sys.stdin.readline():
        whole = await router.acompletion(**question)
        stream = await router.acompletion(**question, stream=True)
        streamed = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        print(json.dumps([whole.choices[0].message.content, streamed]), flush=True)


if __name__ == "__main__":
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or it downloads its price list.
    sys.addaudithook(refuse_other_hosts)
    asyncio.run(main())
