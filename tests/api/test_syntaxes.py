"""Published chat templates. What one renders for a turn is what its model writes, so that must come back as the turn."""

import json
import os
import re
from datetime import datetime

import jinja2.sandbox
import pytest
from harness.llama_cpp import published
from llguidance import LLMatcher, LLTokenizer

from .dialects import CHAT, CLIENTS, MESSAGES, Answer
from .replay import edit_json

# By the name that the log gives their syntax.
TEMPLATES = {
    "Cohere": "Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "DeepSeek DSML": "deepseek-ai-DeepSeek-V3.2 deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731",
    "DeepSeek": """deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-R1-Distill-Qwen-32B
        deepseek-ai-DeepSeek-R1-Distill-Llama-8B llama-cpp-deepseek-r1""",
    "GLM": """GLM-4.6 GLM-4.7-Flash Spark2.5 inclusionai-ling-3.0-flash poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1
        poolside-Laguna-XS.2 tencent-Hy3""",
    "Gemma": "google-gemma-4-31B-it",
    "Granite": "ibm-granite-granite-3.3-2B-Instruct",
    "Harmony": "openai-gpt-oss-120b llm-jp-llm-jp-4.1-8b-thinking",
    "Hermes": """Bielik-11B-v3.0-Instruct MiMo-VL NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use
        NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Reka-Edge
        ibm-granite-granite-4.0 ibm-granite-granite-4.1""",
    "JSON": """Apertus-8B-Instruct Apriel-1.6-15b-Thinker-fixed GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B MiniMax-M1
        NVIDIA-Nemotron-Nano-v2 meetkai-functionary-medium-v3.1 thinkingmachines-Inkling thinkingmachines-Inkling-2-Small
        unsloth-Apriel-1.5 upstage-Solar-Open-100B""",
    "Kimi": "moonshotai-Kimi-K2 Kimi-K2-Instruct Kimi-K2-Thinking",
    "Kimi XTML": "Kimi-K3",
    "Llama 3": "meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct meta-llama-Llama-3.3-70B-Instruct",
    "MiniMax": "MiniMax-M2",
    "Mistral": """Mistral-Small-3.2-24B-Instruct-2506 mistralai-Ministral-3-14B-Reasoning-2512
        mistralai-Mistral-Nemo-Instruct-2407 unsloth-mistral-Devstral-Small-2507""",
    "Python": "LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-VL",
    "Qwen XML": "ByteDance-Seed-OSS LFM3 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3-Coder Qwen3.5-4B StepFun3.5-Flash",
    "tagged": "IFM-K2-Horizon muse-glimmer muse-spark openbmb-MiniCPM5-1B",
}
SYNTAXES = {template: name for name, templates in TEMPLATES.items() for template in templates.split()}
UNKNOWN = [
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "LFM2.5-Instruct",
    "MiniMax-M3",
    "fireworks-ai-llama-3-firefunction-v2",
    "meetkai-functionary-medium-v3.2",
]
OF_FAMILIES = """Qwen3.5-4B Qwen3-Coder openai-gpt-oss-120b GLM-4.7-Flash google-gemma-4-31B-it MiniMax-M2
    NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Mistral-Small-3.2-24B-Instruct-2506 deepseek-ai-DeepSeek-V4 Kimi-K2-Thinking"""
# They only describe their calls.
NO_CALLS = ["LFM2-8B-A1B", "ibm-granite-granite-3.3-2B-Instruct"]

# No marker comes before a call's name, so up to there it might be text.
UNMARKED = [name for name in SYNTAXES if name.startswith(("meta-llama", "muse", "thinkingmachines"))]

CONTROL = r'<\|[\w:"|]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]'
ENDS = r"""<\|(im_end|eot_id|eom_id|eot|end_of_text|return|call|calls|role_end|ifm\|im_end|END_OF_TURN_TOKEN|end_of_msg)\|>
    |<\|content_model_end_sampling\|>|<turn\|>|<\|tool_response>|<｜end▁of▁sentence｜>|\[e~\[
    |<seed:eos>|<sep>|<SPECIAL_12>|<end_of_sentence>|</assistant>|<\|message_sep\|>\n\n$|\n<\|end\|>\n"""

REASONING = "Is a[i] < b[j]?\nThe file will tell."
TEXT = 'See <b>x</b> and {"k": [1]} → 🙂'
EDIT = {
    "-n": 3,
    "code": "\n  if (a < b) {\n\treturn é;\n  }\n",
    "dry": False,
    "hunks": [{"at": 1.5, "to": "a, b: {c}"}],
}
EDIT |= {"id": "1234"}
HUNK = {"type": "object", "properties": {"at": {"type": "number"}, "to": {"type": "string"}}, "required": ["at", "to"]}
TYPES = {"-n": "integer", "code": "string", "dry": "boolean", "hunks": "array", "id": "string"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
PROPERTIES["hunks"] |= {"items": HUNK}
PROPERTIES["id"] |= {"enum": ["1234", "x"]}


def tool(name, properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


TOOLS = [tool("mcp__fs__edit-file", PROPERTIES), tool("list_jobs", {})]
CALLS = [("mcp__fs__edit-file", EDIT), ("list_jobs", {})]
QUESTION = {"role": "user", "content": "Mend it."}
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


def turn(text, calls=()):
    message = {"role": "assistant", "content": text}
    for number, (name, arguments) in enumerate(calls):
        call = {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
    return message


class Model:
    """A scripted model with a published template, whose markers are control tokens."""

    def __init__(self, name, folder, with_template, edit):
        source = edit((published() / f"templates/{name}.jinja").read_text())
        # Only its GGUF would tell that this ends a turn.
        source = source.replace("<｜hy_eos{}｜>", "<|im_end|>")
        markers = {*re.findall(CONTROL, source), "<|constrain|>", "<|python_tag|>"} - {"<|im_end|>"}

        def add_markers(tokenizer):
            tokenizer["model"] |= {"merges": [], "vocab": dict(list(tokenizer["model"]["vocab"].items())[:256])}
            end = tokenizer["added_tokens"][2]
            tokenizer["added_tokens"] = [end | {"id": 256 + n, "content": text} for n, text in enumerate(markers)]
            tokenizer["added_tokens"].append(end)

        edit_json(folder / "tokenizer.json", add_markers)
        self.name = name
        self.source = source
        self.template = self.compile(source)
        self.replay = with_template(source)

    @staticmethod
    def compile(source):
        def refuse(message):
            raise jinja2.TemplateError(message)

        def dump(value, **options):
            return json.dumps(value, **{"ensure_ascii": False, "default": list} | options)

        extensions = ["jinja2.ext.loopcontrols"]
        jinja = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        jinja.filters["tojson"] = dump
        source = re.sub(r"generation(\s*-?%})", r"with\1", source)
        return jinja.from_string(source, {"raise_exception": refuse, "strftime_now": datetime.now().strftime})

    def render(self, *messages, prompt):
        tokens = {"bos_token": "[PAD377]", "eos_token": "<|im_end|>"}
        messages = [QUESTION, *messages]
        return self.template.render(tokens | THINKING, messages=messages, tools=TOOLS, add_generation_prompt=prompt)

    def writes(self, message):
        """The turn after the generation prompt, up to its end. Templates take reasoning from different fields."""
        message = message | dict.fromkeys(["reasoning_content", "thinking", "reasoning", "tool_plan"], REASONING)
        if "[THINK]" in self.source:
            message["content"] = [
                {"type": "thinking", "thinking": REASONING},
                {"type": "text", "text": message["content"]},
            ]
        elif "Llama-8B" in self.name and "DeepSeek" in self.name and "tool_calls" in message:
            message["content"] = None
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        prompt = self.render(prompt=True).rpartition(QUESTION["content"])[2]
        whole = self.render(message, prompt=False).rpartition(QUESTION["content"])[2]
        shared = os.path.commonprefix([prompt, whole])
        if shared != prompt:
            shared = re.sub(r"<[^<>]*$", "", shared)
        written = whole.removeprefix(shared)
        # The prompt opens a reasoning that the history leaves out.
        if prompt.rstrip().endswith("<think>") and "</think>" not in written:
            written = f"{REASONING}</think>{written}"
        return re.split(ENDS, written, flags=re.VERBOSE)[0]

    def calls(self):
        """As many as the template shows in a turn, and what the model writes for them."""
        try:
            if "list_jobs" in (written := self.writes(turn("", CALLS))):
                return CALLS, written
        except jinja2.TemplateError:
            pass
        return CALLS[:1], self.writes(turn("", CALLS[:1]))

    def request(self, **more):
        return {"messages": [QUESTION], "tools": TOOLS, "chat_template_kwargs": THINKING} | more

    def reads(self, written, **more):
        self.replay.says(written)
        reply = self.replay.post(CHAT, self.request(**more))
        assert reply.status == 200, reply.text
        message = reply.json()["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls") or []]
        calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
        return message.get("reasoning_content") or "", (message["content"] or "").strip(), calls

    def admits(self, written, **more):
        self.replay.says("", finish="MaxTokens")
        if not (grammar := self.replay.job(CHAT, self.request(**more))["grammar"]):
            return True
        matcher = LLMatcher(LLTokenizer("byte"), grammar["lark"], log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(list(written.encode())) and matcher.is_accepting()


@pytest.fixture
def load(model, with_template):
    edit_json(model / "config.json", lambda config: config.update(max_position_embeddings=32768))
    return lambda name, edit=str: Model(name, model, with_template, edit)


def reasoning_in(written):
    return REASONING if REASONING in written else ""


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_templates_own_turns_come_back(load, name):
    model = load(name)
    assert f"tool calls are in the {SYNTAXES[name]} syntax" in model.replay.daemon.log()
    written = model.writes(turn(TEXT))
    assert model.reads(written) == (reasoning_in(written), TEXT, [])
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    assert model.admits(written, tools=strict)
    if name in NO_CALLS:
        return

    assert model.admits(written)
    calls, written = model.calls()
    assert model.reads(written) == (reasoning_in(written), "", calls)
    # Unforced, the values are free, but once a call is opened its name is not.
    assert model.admits(written) and model.admits(written.replace("1234", "1235"))
    assert model.admits(written.replace("edit-file", "edit-files")) == (name in UNMARKED)
    # Where the template prints a value as Python does, or escapes a letter, a grammar asks for plain JSON.
    written = written.replace(r"\u00e9", "é")
    if SYNTAXES[name] != "Python":
        written = written.replace("False", "false").replace(str(EDIT["hunks"]), json.dumps(EDIT["hunks"]))
    for choice in {"tool_choice": "required"}, {"tools": strict}:
        assert model.admits(written, **choice)
        assert not model.admits(written.replace("1234", "1235"), **choice)


@pytest.mark.parametrize("name", OF_FAMILIES.split())
def test_an_agent_of_each_family_calls_a_tool_and_answers_in_every_api(load, name):
    model = load(name, lambda source: "{%- set enable_thinking = true -%}{%- set thinking = true -%}" + source)
    calls, calling = model.calls()
    answering = model.writes(turn(TEXT))
    for kind in CLIENTS:
        client = kind(model.replay.daemon.url, stream=True, tools=[each["function"] for each in TOOLS])
        client.say(QUESTION["content"])
        model.replay.says(calling)
        assert client.answer() == Answer(reasoning_in(calling), "", calls, "calls")
        client.return_results(*["Done."] * len(calls))
        model.replay.says(answering)
        assert client.answer() == Answer(reasoning_in(answering), TEXT, [], "stop")


@pytest.mark.parametrize("name", UNKNOWN)
def test_the_log_warns_of_the_fallback(load, name):
    assert "asked to use the Hermes syntax as a fallback" in load(name).replay.daemon.log()


def test_seven_in_eight_are_known():
    sources = {path.stem: path.read_text() for path in (published() / "templates").glob("*.jinja")}
    assert {name for name, source in sources.items() if re.search(r"tools|tool_calls", source)} == {*SYNTAXES, *UNKNOWN}
    assert len(UNKNOWN) * 7 <= len(SYNTAXES)


def as_client(message, ids):
    """With long ids, and arguments as text."""
    message = json.loads(json.dumps(message).replace("call0000", ids))
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


def history(model, text, calls, **more):
    """A round of calls as templates take it, and the prompt that it becomes."""
    answer = turn(text, calls) | more
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in answer["tool_calls"]]
    sent = [QUESTION, *(as_client(message, "call_Qx7kP2mV9sLw") for message in [answer, *results])]
    return [answer, *results], model.replay.prompt(CHAT, model.request(messages=sent))


@pytest.mark.parametrize(
    "name",
    [
        "GLM-4.6",
        "Kimi-K2-Thinking",
        "MiniMax-M2",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "deepseek-ai-DeepSeek-V4",
        "moonshotai-Kimi-K2",
        "google-gemma-4-31B-it",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    ],
)
def test_history_is_the_templates_own(load, name):
    model = load(name)
    messages, prompt = history(model, "" if "gemma" in name else TEXT, CALLS, reasoning_content=REASONING)
    ids = {"Mistral": "([a-z]{9})", "Kimi": r"(functions\.[\w-]+:\d)"}.get(SYNTAXES[name], "")
    found = re.fullmatch(
        ids.join(map(re.escape, re.split(r"call0000\d", model.render(*messages, prompt=True)))), prompt
    )
    assert found, prompt
    assert len(set(found.groups())) in (0, 2)


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "meta-llama-Llama-3.1-8B-Instruct"])
def test_a_template_with_one_call_a_turn_gets_a_turn_for_each(load, name):
    model = load(name)
    (answer, first, second), prompt = history(model, "", CALLS)
    turns = [answer | {"tool_calls": [call]} for call in answer["tool_calls"]]
    assert prompt == model.render(turns[0], first, turns[1], second, prompt=True)


def test_harmony(load):
    model = load("openai-gpt-oss-120b")
    assert f"analysis<|message|>{REASONING}<|end|>" in history(model, "", CALLS[1:], reasoning_content=REASONING)[1]
    assert "analysis<|message|>Hm.\n\nOn it.<|end|>" in history(model, "On it.", CALLS[1:], reasoning_content="Hm.")[1]

    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.list_jobs <|constrain|>json<|message|>{}"
    preamble = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    assert model.reads(thought + preamble + call) == ("Hm.", "On it.", CALLS[1:])
    assert model.admits(thought + call, tool_choice="required")
    assert model.reads(f"{thought}<|channel|>final<|message|>to=x", tools=None) == ("Hm.", "to=x", [])
    assert model.admits(f"{thought}<|channel|>final<|message|>No.", tool_choice="none")
    assert not model.admits(thought + call, tool_choice="none")

    as_json = {"response_format": {"type": "json_object"}, "tools": None}
    assert model.admits(thought + "<|channel|>final<|message|>{}", **as_json)
    assert not model.admits(thought + "<|channel|>final<|message|>No.", **as_json)
    begun = {"messages": [QUESTION, {"role": "assistant", "content": "So"}], "max_tokens": 9}
    assert model.replay.prompt(MESSAGES, begun).endswith("<|start|>assistant<|channel|>final<|message|>So")


def test_gemmas_turn_stays_open_after_a_call_with_text(load):
    prompt = history(load("google-gemma-4-31B-it"), "On it.", CALLS[1:], reasoning_content="Hm.")[1]
    assert "thought\nHm.\n\nOn it.\n<channel|><|tool_call>" in prompt and prompt.endswith("<tool_response|>")


def test_a_relative_with_other_markers_needs_no_code(load):
    model = load("GLM-4.7-Flash", lambda text: re.sub(r"(</?)(think|tool_call|arg_key|arg_value)>", r"\1new:\2>", text))
    calls, written = model.calls()
    assert "<new:arg_key>" in written and model.reads(written) == (REASONING, "", calls)
