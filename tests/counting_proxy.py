"""An HTTP proxy on loopback that logs each request, and holds it for as long as a file says. It is run as a script."""

import asyncio
import json
import re
import sys
from contextlib import suppress
from pathlib import Path


def _header(head, name):
    found = re.search(rf"^{name}: *(.*?)\r$", head, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else ""


async def _requests(client, server, folder):
    while True:
        head = await client.readuntil(b"\r\n\r\n")
        text = head.decode("latin-1")
        body = await client.readexactly(int(_header(text, "content-length") or 0))
        method, target, _ = text.split(" ", 2)
        with open(folder / "requests", "a") as log:
            log.write(json.dumps([method, target, _header(text, "range")]) + "\n")
        await asyncio.sleep(float((folder / "delay").read_text() or 0))
        server.write(head + body)
        await server.drain()


async def _answers(server, client):
    while content := await server.read(2**20):
        client.write(content)
        await client.drain()


async def _serve(port, server_port, folder):
    async def connect(from_client, to_client):
        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", server_port)
            ways = _requests(from_client, to_server, folder), _answers(from_server, to_client)
            tasks = [asyncio.create_task(way) for way in ways]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            to_server.close()
        to_client.close()

    server = await asyncio.start_server(connect, "127.0.0.1", port, backlog=1024)
    print(flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])))
