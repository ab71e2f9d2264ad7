"""Files as people save them, in every place where clients put them."""

import base64
import struct
import zlib

import pytest
from harness import MODELS, Daemon
from harness.asking import CHAT, MESSAGES, RESPONSES, ROUTES
from PIL import Image

from .asking import distance, part, scored, send, user
from .pictures import mosaic, saved

QWEN = MODELS / "qwen3_5_moe"
PICTURE = mosaic((96, 64))
PNG, TOKENS = saved(PICTURE), 6
PAD, START, END = 382, 380, 381
KINDS = ["png", "jpeg", "webp", "gif"]
ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def qwen():
    with Daemon(QWEN, "--vision", "--kv", "f32", "--max-context", "512") as daemon:
        yield daemon.ready()


def turned(kind, **options):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return saved(PICTURE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def alike():
    """Pairs of a file and the plain picture that a viewer shows for it."""
    grey, palette, white = PICTURE.convert("L"), PICTURE.quantize(), Image.new("RGBA", PICTURE.size, "white")
    clear = Image.merge("RGBA", [*PICTURE.split(), grey.rotate(180)])
    deep = Image.frombytes("I;16", grey.size, bytes(value for value in grey.tobytes() for _ in range(2)))
    return {
        "webp": (saved(PICTURE, "webp", lossless=True), PICTURE),
        "turned png": (turned("png"), PICTURE),
        "turned webp": (turned("webp", lossless=True), PICTURE),
        "grey": (saved(grey), grey),
        "16 bits": (saved(deep), grey),
        "palette": (saved(palette), palette),
        "transparent": (saved(clear), Image.alpha_composite(white, clear)),
        "animation": (saved(palette, "gif", save_all=True, append_images=[palette.rotate(180)]), palette),
        "cmyk jpeg": (saved(Image.new("CMYK", PICTURE.size), "jpeg"), white),
    }


@pytest.mark.parametrize("kind", alike())
def test_a_file_is_seen_as_a_viewer_shows_it(qwen, kind):
    file, shown = alike()[kind]
    found, expected = (scored(qwen, user(CHAT, each))[1] for each in (file, saved(shown.convert("RGB"))))
    assert distance(found, expected) < 1e-3 < distance(found, scored(qwen, user(CHAT, saved(mosaic((97, 64)))))[1])


def test_base64_as_people_write_it(qwen):
    expected = scored(qwen, user(CHAT, PNG))[1]
    wrapped, url_safe = base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    headers = ["DATA:image/jpeg;charset=utf-8;base64", "data:image/png", "data:image/png;base64;name=a.png"]
    for url in [wrapped, url_safe, *(f"{header},{wrapped}" for header in headers)]:
        assert distance(scored(qwen, user(CHAT, {"type": "image_url", "image_url": url}))[1], expected) < 1e-3


def tool_result(route, *said):
    content = user(route, *said)["content"]
    if route == MESSAGES:
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
    if route == RESPONSES:
        return {"type": "function_call_output", "call_id": "a", "output": content}
    return {"role": "tool", "tool_call_id": "a", "content": content}


ONLY_LISTS = (
    "{% for m in messages %}{% for p in m.content %}{% if p.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% elif p.type == 'text' %}{{ p.text }}{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}"
)


@pytest.mark.parametrize("template", [None, ONLY_LISTS], ids=["strings", "lists"])
def test_images_in_messages_and_tool_results_reach_the_engine_in_order(serve, tmp_path, template):
    (tmp_path / "template").write_text(template or "")
    daemon = serve(QWEN, "--vision", *(["--chat-template", tmp_path / "template"] if template else []), script={})
    files, forged = [PNG, saved(mosaic((64, 128)), "gif"), turned("jpeg")], "<|image_pad|>\ufdd0\ufdd20;"
    for route in ROUTES:
        messages = [user(route, files[0], forged, files[1]), tool_result(route, "taken", files[2])]
        usage, job = send(daemon, route, messages).json()["usage"], daemon.jobs()[-1]
        prompt, images = job["prompt"], job["images"]
        assert [base64.b64decode(image["file"]) for image in images] == files
        assert [image["grid"] for image in images] == [[3, 2], [2, 4], [3, 2]]
        assert prompt.count(PAD) == 20 and prompt.count(START) == 3
        assert prompt[images[2]["starts"][0] - 1 :][: TOKENS + 2] == [START, *[PAD] * TOKENS, END]
        assert usage.get("prompt_tokens", usage.get("input_tokens")) == len(prompt)
        if route == MESSAGES:
            counted = daemon.post("/v1/messages/count_tokens", {"messages": messages})
            assert counted.json()["input_tokens"] == len(prompt)
    assert daemon.get("/health").json()["images"] and daemon.get("/props").json()["modalities"]["vision"]


def claiming(width, height):
    """A small PNG whose header says that it has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def by_url(route, url):
    if route == MESSAGES:
        return {"type": "image", "source": {"type": "url", "url": url}}
    return part(route, b"") | {"image_url": url if route == RESPONSES else {"url": url}}


@pytest.mark.parametrize("route", ROUTES)
def test_a_refusal_says_which_image_and_why(qwen, route, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for said, cause in [
        (by_url(route, f"{qwen.url}/page/icon.svg"), "never fetches"),
        (by_url(route, f"file://{tmp_path}/a.png"), "never fetches"),
        (by_url(route, f"{tmp_path}/a.png"), "never fetches"),
        (by_url(route, "data:image/png;base64,%%%"), "not valid base64"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        (b"", "not a PNG"),
        (saved(PICTURE, "bmp"), "not a PNG"),
        (PNG[:60], "broken image"),
        *((file[: len(file) * 3 // 4], "broken image") for file in (saved(PICTURE, kind) for kind in KINDS)),
        (saved(PICTURE, "jpeg")[:100], "broken image"),
        (claiming(9000, 9000), "9000 x 9000 pixels, over the limit"),
        (claiming(40_000, 1), "over the limit"),
    ]:
        reply = send(qwen, route, [user(route, PNG, said)])
        message = reply.json()["error"]["message"]
        assert reply.status == 400 and cause in message and "[0].content[1]`" in message, message
    assert "512" in send(qwen, route, [user(route, *[PNG] * 100)]).json()["error"]["message"]
    assert "limit of 1024" in send(qwen, route, [user(route, *[PNG] * 1025)]).json()["error"]["message"]


@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (30_000, 2)])
def test_any_shape_fits_the_bound(qwen, size):
    assert scored(qwen, user(CHAT, saved(mosaic(size))))[0]["prompt_tokens"] < 64 + 20


def test_strata_chat_shows_files(serve, tmp_path):
    daemon, file = serve(QWEN, "--vision", script={}), tmp_path / "a b.png"
    file.write_bytes(PNG)
    daemon.admin("chat", "--image", file, "--image", file, "--max-tokens", "2", "what?")
    assert daemon.jobs()[-1]["prompt"].count(PAD) == 2 * TOKENS
    for path, cause in [(tmp_path / "absent.png", "cannot read"), (QWEN / "config.json", "not a PNG")]:
        done = daemon.cli("chat", "--image", path, "what?")
        assert done.returncode == 1 and cause in done.stderr and path.name in done.stderr
