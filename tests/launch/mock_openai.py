"""An OpenAI endpoint whose behaviour is known, and an event loop whose clock moves only when all of it is waiting."""

import asyncio
import json
import selectors

from aiohttp import web

KEY = "s3cr3t"


class _Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            assert timeout is not None, "everything waits, and no timer is set"
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    """For Unix sockets, on which what was sent can be read at once."""

    def __init__(self):
        super().__init__(selector := _Skipping())
        self.time = lambda: selector.now


class Mock:
    """Answers after `first` seconds, and then with `burst` tokens each `gap` seconds, `slots` requests at a time.

    A prompt that starts with the name of a fault gets that fault.
    """

    def __init__(self, first=0.0, gap=0.0, burst=1, slots=1000, key=None):
        self.first, self.gap, self.burst, self.key = first, gap, burst, key
        self.bodies, self.times, self._slots = [], [], asyncio.Semaphore(slots)
        self.app = web.Application()
        self.app.add_routes([web.get("/v1/models", self._models), web.post("/v1/{chat:(chat/)?}completions", self._go)])

    async def _models(self, request):
        self._check_key(request)
        return web.json_response({"data": [{"id": "mock <&>"}]})

    def _check_key(self, request):
        if self.key and (given := request.headers.get("Authorization")) != f"Bearer {self.key}":
            raise web.HTTPUnauthorized(text=json.dumps({"error": {"message": f"bad key: {given}"}}))

    async def _go(self, request):
        self._check_key(request)
        self.bodies.append(body := await request.json())
        self.times.append(asyncio.get_running_loop().time())
        chat = bool(request.match_info["chat"])
        words = (body["messages"][-1]["content"] if chat else body["prompt"]).split()
        count, fault = body["max_completion_tokens" if chat else "max_tokens"], words[0]
        if fault in ("429", "307"):
            return web.json_response({"error": {"message": "full"}}, status=int(fault), headers={"Location": "/v1"})
        if fault == "whole":
            return web.json_response({"choices": []})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event):
            data = f": a comment\r\ndata: {event if isinstance(event, str) else json.dumps(event)}\r\n\r\n".encode()
            await response.write(data[:25])
            await response.write(data[25:])

        def choice(text, reason=None):
            output = {"delta": {"role": "assistant", "reasoning": text}} if chat else {"text": text}
            return {"choices": [{"index": 0, "finish_reason": reason, **output}]}

        await send(choice(""))
        async with self._slots:
            for sent in range(0, count, self.burst):
                await asyncio.sleep(self.gap if sent else self.first)
                await send(choice("" if fault == "silent" else "x"))
        if fault == "reset":
            request.transport.abort()
        if fault in ("reset", "ends"):
            return response
        await asyncio.sleep(1000 if fault == "hangs" else 0)
        ends = {"error": {"error": {"message": "a rank\ndied"}}, "garbage": "[1]", "abort": choice("", "abort")}
        await send(ends.get(fault, choice("", "length")))
        usage = {"prompt_tokens": len(words), "completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 1}}
        await send({"choices": [], "usage": None if fault == "bare" else usage})
        await send("[DONE]")
        return response
