"""Time to the first token with one new image. Run it from tests/ as `python -m vision.speed URL`."""

import base64
import json
import statistics
import sys
import time
import urllib.request

from .pictures import saved, sign


def first_token_seconds(url: str, word: str) -> float:
    image = f"data:image/png;base64,{base64.b64encode(saved(sign(word))).decode()}"
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "What word is written?"}]
    body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.urlopen(request) as reply:
        answer = json.load(reply)
    seconds = time.perf_counter() - start
    print(f"{seconds:.2f} s, {answer['usage']['prompt_tokens']} tokens: {answer['choices'][0]['message']['content']!r}")
    return seconds


if __name__ == "__main__":
    times = [first_token_seconds(sys.argv[1], word) for word in ["RIVER", "WINDOW", "GARDEN"]]
    print(f"median: {statistics.median(times):.2f} s")
